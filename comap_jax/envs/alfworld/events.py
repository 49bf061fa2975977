"""Reads ALFWorld's sentences, in either wording. Whatever is garbled is passed over."""

import functools
import re
from typing import NamedTuple

NAME = re.compile(r"\b[a-z]+ \d+\b")


class Event(NamedTuple):
    """One thing that a reply tells the player. `place` is a receptacle, and `things` are objects."""

    verb: str
    place: str = ""
    things: tuple[str, ...] = ()


_PLACE = r"(?P<place>[a-z]+ \d+)"
_THING = r"(?P<things>[a-z]+ \d+)"
_LIST = r"(?P<things>nothing|a [^.]*)"
_SENTENCES = tuple(
    (verb, re.compile(pattern))
    for verb, pattern in (
        # Older games name a location, so the receptacle comes from the next sentence.
        ("arrive", rf"You arrive at (?:loc \d+\. (?:On the|The) )?(?!loc ){_PLACE}"),
        ("open", rf"You open the {_PLACE}"),
        ("open", rf"The {_PLACE} is open"),
        ("close", rf"You close the {_PLACE}"),
        ("close", rf"The {_PLACE} is closed"),
        ("see", rf"On the {_PLACE}, you see {_LIST}"),
        ("see", rf"The {_PLACE} is open\. In it, you see {_LIST}"),
        ("take", rf"You pick up the {_THING} from the {_PLACE}"),
        ("put", rf"You (?:move|put) the {_THING} (?:to|in/on) the {_PLACE}"),
        ("carry", rf"You are carrying: a {_THING}"),
        ("clean", rf"You clean the {_THING}"),
        ("hot", rf"You heat the {_THING}"),
        ("cool", rf"You cool the {_THING}"),
        ("on", rf"You turn on the {_THING}"),
        ("clean", rf"This is a (?:\w+ and )?clean (?:sliced )?{_THING}"),
        ("hot", rf"This is a hot (?:and clean )?(?:sliced )?{_THING}"),
        ("cool", rf"This is a (?:cool|cold) (?:and clean )?(?:sliced )?{_THING}"),
    )
)


@functools.lru_cache(maxsize=4096)
def read_events(text: str) -> tuple[Event, ...]:
    events = []
    for verb, sentence in _SENTENCES:
        if match := sentence.search(text):
            parts = match.groupdict()
            events.append(Event(verb, parts.get("place", ""), tuple(NAME.findall(parts.get("things", "")))))
    return tuple(events)
