"""TextWorldExpress's text as a model reads it."""

import re

from comap_jax.envs.protocol import Facts, TypeFirstLanguage, sentences

UNKNOWN_ACTION = "Unknown action: I'm not sure what you mean."
ROOM = re.compile(r"You are in the ([^.\n]+)\.")

_HANDLING = "look around, inventory, take THING, put THING in PLACE"
_WALKING = "move DIRECTION, open door to DIRECTION (north, south, east or west)"
COMMANDS = {
    "arithmetic": f"{_HANDLING}, read math problem (once you hold it)",
    "coin": f"look around, take coin, {_WALKING}",
    "cookingworld": (
        f"{_HANDLING}, {_WALKING}, open PLACE, read cookbook, chop FOOD, slice FOOD, dice FOOD (these need a knife), "
        "cook FOOD in APPLIANCE (a stove fries, an oven roasts, a barbeque or toaster grills), prepare meal, eat meal"
    ),
    "mapreader": f"{_HANDLING}, {_WALKING}, read map, task",
    "peckingorder": "look around, read instructions book, take THING",
    "simonsays": "the very words that Simon says",
    "sorting": f"{_HANDLING} (a thing's name includes its quantity)",
    "twc": f"{_HANDLING}, {_WALKING}, open PLACE",
}

_REFUSAL = re.compile(
    r"Unknown action|That is already|That is not a command|You can't|You are unable|Can only|Your inventory currently"
)
_SIGHT = re.compile(r"(?:part of the room you see|There is also|You also see) ([^.\n]+)\.")
_EXIT = re.compile(r"[Tt]o the (North|South|East|West) you see ([^.\n]+)\.")
_TAKEN = re.compile(r"You take the ([^.\n]+)\.")
_PUT = re.compile(r"You put the ([^.\n]+?) in the ([^.\n]+)\.")
_SWUNG = re.compile(r"You (open|close) the ([^.,\n]+?)(?:(?:, revealing| to) the ([^.\n]+))?\.")


class ExpressLanguage(TypeFirstLanguage):
    def __init__(self, game: str) -> None:
        self.instructions = f"You play a text game, one command at a time. The commands are: {COMMANDS[game]}."

    def canonical(self, action: str) -> str:
        """The games mind case and spacing."""
        return action.strip()

    def facts(self, known: Facts, text: str) -> Facts:
        if self.refuses(text) or text.startswith("Inventory"):
            return known
        if room := ROOM.search(text):
            # The opening's task is kept, so that hearing it again is no news.
            return _entering(known, room[1], text) | sentences(text[: room.start()])
        if taken := _TAKEN.search(text):
            return _without(known, f"{taken[1]} is in ") | {f"holding {taken[1]}"}
        if put := _PUT.search(text):
            return known - {f"holding {put[1]}"} | {f"{put[1]} is in {put[2]}"}
        if swung := _SWUNG.search(text):
            verb, thing, beyond = swung.groups()
            opened = {f"{thing} to {beyond} is open" if beyond else f"{thing} is open"}
            return (known | opened if verb == "open" else known - opened) | sentences(text[swung.end() :])
        return known | sentences(text)

    def refuses(self, text: str) -> bool:
        return bool(_REFUSAL.match(text.strip()))


def _entering(known: Facts, room: str, view: str) -> Facts:
    sights = {f"{room} has {thing}" for thing in _SIGHT.findall(view)}
    exits = {f"{room} has {beyond} to the {direction.lower()}" for direction, beyond in _EXIT.findall(view)}
    return _without(known, "at ", f"{room} has ") | {f"at {room}"} | sights | exits


def _without(known: Facts, *starts: str) -> Facts:
    return frozenset(fact for fact in known if not fact.startswith(starts))
