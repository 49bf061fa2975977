"""ALFWorld's text as a model reads it: its goal, instructions, a compact opening and the player's belief."""

import collections
import dataclasses
import itertools
import re
from typing import NamedTuple

from comap_jax.envs.alfworld.events import NAME, read_events
from comap_jax.envs.alfworld.names import kind_of
from comap_jax.envs.protocol import Facts, Language

OPENING = re.compile(r"you see (?P<places>[^.]*)\.\s*Your task is to: (?P<goal>.*)", re.DOTALL)
_OPPOSITE = {"hot": "cool", "cool": "hot"}
_GOALS = tuple(
    re.compile(pattern)
    for pattern in (
        r"(?:look at|examine the) (?P<thing>\w+) (?:under|with) the (?P<lamp>\w+)\.",
        r"(?:put|find) (?P<two>two) (?P<thing>\w+) (?:and put them )?in (?P<place>\w+)\.",
        r"(?P<state>clean|heat|cool) some (?P<thing>\w+) and put it in (?P<place>\w+)\.",
        r"put (?:a|some) (?:(?P<state>clean|hot|cool) )?(?P<thing>\w+) (?:in|on) (?P<place>\w+)\.",
    )
)


class Goal(NamedTuple):
    """A goal sentence, taken apart. `thing`, `place` and `lamp` are kinds."""

    thing: str
    place: str = ""
    lamp: str = ""
    state: str = ""
    two: str = ""

    @classmethod
    def read(cls, sentence: str) -> "Goal | None":
        if not (match := next(filter(None, (goal.match(sentence) for goal in _GOALS)), None)):
            return None
        goal = cls(**match.groupdict(""))
        return goal._replace(state="hot") if goal.state == "heat" else goal

    def met_by(self, known: Facts) -> bool:
        placed = [fact.split(" in ") for fact in known if " in " in fact]
        if self.lamp:
            lit = (place for lamp, place in placed if kind_of(lamp) == self.lamp and f"{lamp} is on" in known)
            holding = any(fact.startswith(f"holding {self.thing} ") for fact in known)
            return holding and any(f"at {place}" in known for place in lit)
        delivered = collections.Counter(
            place
            for thing, place in placed
            if (kind_of(thing), kind_of(place)) == (self.thing, self.place)
            and (not self.state or f"{thing} is {self.state}" in known)
        )
        return max(delivered.values(), default=0) >= (2 if self.two else 1)


@dataclasses.dataclass(frozen=True)
class AlfworldLanguage(Language):
    """`put_command` is the games' template for putting an object down, such as `move {} to {}`."""

    put_command: str

    @property
    def instructions(self) -> str:  # type: ignore[override]
        return (
            "You do a chore in a room, one command at a time. Name things with their number, as in "
            "`shelf 2`; `shelf 3..1` stands for shelves 3, 2 and 1. You can hold one object, and must go to "
            "a place before using it. With O an object and P a place, the commands are: go to P, open P, "
            f"close P, take O from P, {self.put_command.format('O', 'P')}, clean O with P (a sinkbasin), "
            "heat O with P (a microwave), cool O with P (a fridge), use O (a lamp), examine O, examine P, "
            "inventory, look."
        )

    def opening(self, text: str) -> str:
        match = OPENING.search(text)
        if not match or not (places := NAME.findall(match["places"])):
            return text.strip()
        runs = []
        for kind, names in itertools.groupby(places, kind_of):
            numbers = sorted((int(name.split()[1]) for name in names), reverse=True)
            # Numbers that count down without a gap share their sum with their position.
            for _, run in itertools.groupby(enumerate(numbers), sum):
                first, *rest = (number for _, number in run)
                runs.append(f"{kind} {first}..{rest[-1]}" if rest else f"{kind} {first}")
        return f"You see {', '.join(runs)}.\nYour task is to: {match['goal'].strip()}"

    def outdated(self, action: str) -> str:
        wordings = ("put {} in/on {}", "move {} to {}")
        theirs = next((it for it in wordings if re.fullmatch(it.format(".+", ".+"), action)), "")
        if theirs in ("", self.put_command):
            return ""
        return (
            f"{action!r} would do nothing, since these games say {self.put_command.format('X', 'Y')!r}. "
            "Use demonstrations and games of one ALFWorld release"
        )

    def facts(self, known: Facts, text: str) -> Facts:
        events = read_events(text)
        if not events:
            return known
        facts = set(known)
        for verb, place, things in events:
            if verb == "arrive":
                facts -= {fact for fact in facts if fact.startswith("at ")}
                facts.add(f"at {place}")
            elif verb == "open":
                facts.discard(f"{place} is closed")
                facts.add(f"{place} is open")
            elif verb == "close":
                facts.discard(f"{place} is open")
                facts.add(f"{place} is closed")
            elif verb == "see":
                inside = f" in {place}"
                facts -= {fact for fact in facts if fact.endswith(inside)}
                facts.update(thing + inside for thing in things)
            elif verb in ("take", "carry"):
                facts -= {fact for fact in facts if fact.startswith("holding ")}
                facts.discard(f"{things[0]} in {place}")
                facts.add(f"holding {things[0]}")
            elif verb == "put":
                facts.discard(f"holding {things[0]}")
                facts.add(f"{things[0]} in {place}")
            else:
                facts.discard(f"{things[0]} is {_OPPOSITE.get(verb)}")
                facts.add(f"{things[0]} is {verb}")
        return frozenset(facts)

    def task_type(self, task: str) -> str:
        return task.split("/")[1].partition("-")[0]

    def solved(self, opening: str, known: Facts) -> bool:
        goal = Goal.read(opening.rpartition("Your task is to: ")[2])
        return goal is not None and goal.met_by(known)
