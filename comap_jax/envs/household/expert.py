"""The household's expert. It reads only what the player reads, so it has to search."""

from typing import NamedTuple

from comap_jax.envs.household import rules
from comap_jax.envs.household.language import OPENING, HouseholdLanguage
from comap_jax.envs.protocol import Facts

_LANGUAGE = HouseholdLanguage()


class Expert(NamedTuple):
    """The task and what has been seen of it so far. Immutable, so a snapshot of it is free."""

    places: tuple[str, ...]
    treatment: str | None
    item: str
    destination: str
    facts: Facts = frozenset()
    visited: frozenset[str] = frozenset()

    @classmethod
    def of_opening(cls, text: str) -> "Expert":
        match = OPENING.fullmatch(text)
        assert match, "the grammar writes every opening this way"
        return cls(tuple(match[1].split(", ")), match[2], match[3], match[4])

    def after(self, reply: str) -> "Expert":
        facts = _LANGUAGE.facts(self.facts, reply)
        return self._replace(facts=facts, visited=self.visited | {self._recall(facts, "at ")})

    def command(self) -> str:
        here, holding = self._recall(self.facts, "at "), self._recall(self.facts, "holding ")
        if not holding:
            return self._fetch(here)
        if holding != self.item:
            return self._at(here, f"put {holding}")
        if self.treatment:
            appliance, result = rules.TREATMENTS[self.treatment]
            if f"{holding} is {result}" not in self.facts:
                return self._at(appliance, f"{self.treatment} {holding}")
        return self._at(self.destination, f"put {holding}")

    def thought(self) -> str:
        if not (holding := self._recall(self.facts, "holding ")):
            place, here = self._recall(self.facts, f"{self.item} in "), self._recall(self.facts, "at ")
            return f"I need {self.item} " + ("unseen" if not place else "here" if place == here else f"from {place}")
        if holding != self.item:
            return f"I hold {holding} by mistake"
        appliance, result = rules.TREATMENTS[self.treatment] if self.treatment else ("", "")
        treats = appliance and f"{holding} is {result}" not in self.facts
        return f"I hold {holding} for {appliance if treats else self.destination}"

    def _fetch(self, here: str) -> str:
        if place := self._recall(self.facts, f"{self.item} in "):
            return self._at(place, f"take {self.item}")
        if here != self.destination and f"{here} is shut" in self.facts:
            return f"open {here}"
        # An item never starts at its destination.
        order = (place for place in rules.search_order(self.item, self.places) if place != self.destination)
        return f"go {next(p for p in order if p not in self.visited or f'{p} is shut' in self.facts)}"

    def _at(self, place: str, command: str) -> str:
        """`command`, once the player stands at `place` and it is open."""
        if f"at {place}" not in self.facts:
            return f"go {place}"
        return f"open {place}" if f"{place} is shut" in self.facts else command

    @staticmethod
    def _recall(facts: Facts, start: str) -> str:
        """The rest of the one fact that begins with `start`, if there is one."""
        return next((fact.removeprefix(start) for fact in facts if fact.startswith(start)), "")
