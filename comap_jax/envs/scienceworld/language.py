"""ScienceWorld's text as a model reads it."""

import itertools
import re
from collections.abc import Sequence

from comap_jax.envs.protocol import Facts, TypeFirstLanguage, sentences

MENU = "Ambiguous request"
ROOM = re.compile(r"This (?:room|outside location) is called the ([^.\n]+)\.")
ARRIVAL = re.compile(r"You (move|teleport) (?:through the door )?to the ([^.\n]+)\.")

_REFUSAL = re.compile(
    r"No known action|Unknown action|It'?s not clear|I'm not sure|(?:You|That|Something) can't"
    r"|Connections must|That object|The [^.\n]+? (?:is already|is not|isn't|can't) "
)
_MOVED = re.compile(r"You move the ([^.\n]+?) to the ([^.\n]+)\.")
_SWITCHED = re.compile(r"The ([^.\n]+?) is now (\w+)\.")
_FOCUS = re.compile(r"You focus on the ([^.\n]+)\.")
_READING = re.compile(r"(the [^.\n]+? measures) [^\n]+")
_INVENTORY = "In your inventory"


class ScienceLanguage(TypeFirstLanguage):
    def __init__(self, teleports: bool = False) -> None:
        self.instructions = (
            "You carry out a science task in a house with a kitchen, bathroom, bedroom, living room, hallway, "
            "workshop, art studio, greenhouse, foundry and an outside, one command at a time. The commands are: "
            f"look around, inventory, open door to ROOM, go to ROOM, {'teleport to ROOM, ' if teleports else ''}"
            "look at X, look in X, read X, open X, close X, pick up X, put down X, move X to Y, pour X into Y, "
            "dunk X in Y, mix X, activate X, deactivate X, use X on Y, connect X to Y, disconnect X, eat X, flush X, "
            "wait (ten ticks), wait1, focus on X. Focus only on what the task asks for, or the game is lost. "
            "Answer a numbered menu with a number."
        )

    def facts(self, known: Facts, text: str) -> Facts:
        text = text.strip()
        if self.refuses(text) or text.startswith(MENU):
            return known
        if room := ROOM.search(text):
            return _listing(_stating(known, "at", room[1]), f"{room[1]} has", text[room.end() :])
        if arrival := ARRIVAL.match(text):
            return _stating(known, "at", arrival[2])
        if text.startswith(_INVENTORY):
            return _listing(known, "inventory has", text)
        if moved := _MOVED.search(text):
            return _stating(known, f"{moved[1]} is in", moved[2])
        if switched := _SWITCHED.match(text):
            # The reply does not say which door, but it is one of this room's.
            here = next((fact for fact in known if fact.startswith("at: ")), "")
            return _stating(known, f"door ({here}) is" if switched[1] == "door" else f"{switched[1]} is", switched[2])
        if focus := _FOCUS.match(text):
            return _stating(known, "focus", focus[1])
        if reading := _READING.match(text):
            return _stating(known, reading[1], reading[0].removeprefix(reading[1]).strip())
        return known | sentences(text)

    def refuses(self, text: str) -> bool:
        return bool(_REFUSAL.match(text.strip()))

    def episode_score(self, rewards: Sequence[float]) -> float:
        """The highest that it reached, so a lost game keeps the points that it had earned."""
        return max(itertools.accumulate(rewards, initial=0.0))


def _stating(known: Facts, subject: str, *values: str) -> Facts:
    """Replaces all that was believed of `subject`."""
    kept = frozenset(fact for fact in known if not fact.startswith(f"{subject}: "))
    return kept | {f"{subject}: {value}" for value in values}


def _listing(known: Facts, subject: str, text: str) -> Facts:
    lines = (" ".join(line.split()) for line in text.splitlines()[1:])
    return _stating(known, subject, *(line for line in lines if line and not line.endswith(":")))
