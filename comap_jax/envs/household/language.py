"""The household's text as a model reads it."""

import dataclasses
import re

from comap_jax.envs.household.rules import TREATMENTS
from comap_jax.envs.protocol import Facts, Language

OPENING = re.compile(r"Places: (.*)\.\nTask: (?:(\w+) \w+, then )?put (\w+) in (\w+)\.")
_VIEW = re.compile(r"\b(At|Opened) (\w+)\.(?: (It is shut)\.| You see ([\w, ]+)\.)?")
_MOVE = re.compile(r"\b(Took|Put) (\w+) (?:from|in) (\w+)\.")
_TREATED = re.compile(r"\bThe (\w+ is (?:clean|hot))\.")


@dataclasses.dataclass(frozen=True)
class HouseholdLanguage(Language):
    instructions = (
        "You do a chore in a kitchen, one command at a time, and can hold one item. The commands are: "
        "go PLACE, open PLACE (if it is shut), take ITEM, put ITEM (where you stand), "
        "wash ITEM (at the sink), warm ITEM (at the stove)."
    )

    def is_foreign(self, action: str) -> bool:
        return not re.match(r"(go|open|take|put|wash|warm)\b", self.canonical(action))

    def facts(self, known: Facts, text: str) -> Facts:
        if view := _VIEW.search(text):
            verb, place, shut, items = view.groups()
            if verb == "At":
                known = frozenset(fact for fact in known if not fact.startswith("at ")) | {f"at {place}"}
            else:
                known = known - {f"{place} is shut"} | {f"{place} is open"}
            if shut:
                known = known - {f"{place} is open"} | {f"{place} is shut"}
            elif items:
                inside = {f"{item} in {place}" for item in re.findall(r"\w+", items) if item != "nothing"}
                known = frozenset(fact for fact in known if not fact.endswith(f" in {place}")) | inside
        if move := _MOVE.search(text):
            verb, item, place = move.groups()
            held, placed = {f"holding {item}"}, {f"{item} in {place}"}
            known = known - placed | held if verb == "Took" else known - held | placed
        if treated := _TREATED.search(text):
            known = known | {treated[1]}
        return known

    def task_type(self, task: str) -> str:
        return task.split("/")[1]

    def solved(self, opening: str, known: Facts) -> bool:
        if not (stated := OPENING.search(opening)):
            return False
        _, treatment, item, destination = stated.groups()
        treated = not treatment or f"{item} is {TREATMENTS[treatment].result}" in known
        return treated and f"{item} in {destination}" in known
