"""An expert that searches as a player must. It is kept regular, so that a small model can imitate it."""

import dataclasses

from comap_jax.envs.alfworld.language import Goal
from comap_jax.envs.alfworld.memory import Memory
from comap_jax.envs.alfworld.names import kind_of
from comap_jax.envs.alfworld.prior import DOORS, Prior

_TREATMENTS = {"clean": ("clean", "sinkbasin"), "hot": ("heat", "microwave"), "cool": ("cool", "fridge")}
_MOST_KINDS = 12


@dataclasses.dataclass(frozen=True)
class Expert:
    """Chooses from `memory` alone, so it cannot know where an unseen object is."""

    memory: Memory
    goal: Goal
    prior: Prior
    put_command: str

    def command(self) -> str:
        holding = self.memory.holding
        if not holding:
            return self._fetch()
        if kind_of(holding) != self.goal.thing:
            return self._put_back()
        if self.goal.lamp:
            return self._light()
        if self.goal.state and holding not in self.memory.ready:
            verb, kind = _TREATMENTS[self.goal.state]
            appliance = self._first(kind)
            return self._go(appliance) or f"{verb} {holding} with {appliance}"
        return self._put(self._first(self.goal.place))

    def thought(self) -> str:
        """What is in hand and what it is for, or else the kind that is wanted and the one of it that was seen."""
        holding, goal = self.memory.holding, self.goal
        if holding and kind_of(holding) != goal.thing:
            return f"I hold {holding} by mistake"
        if holding and not goal.lamp:
            treats = goal.state and holding not in self.memory.ready
            return f"I hold {holding} for {_TREATMENTS[goal.state][1] if treats else goal.place}"
        kind, sighting = (goal.lamp, self._recall(goal.lamp, [])) if holding else (goal.thing, self._wanted())
        # Nothing stands between the two, so that a small model finds the second by looking from the first.
        return f"I need {kind} {sighting[0]}" if sighting else f"I need {kind} unseen{self._trying(kind)}"

    def _trying(self, thing: str) -> str:
        """When the search turns to another kind of place, each likelier kind and what rules it out. A small model
        cannot pick a place out of a list, but it can say of one kind at a time whether the room has it."""
        memory, (verb, *_, kind, number) = self.memory, self._search(thing).split()
        if verb != "go" or f"{kind} {int(number) + 1}" in memory.here:
            return ""
        kinds, present = self.prior.kinds(thing, memory.places), set(map(kind_of, memory.places))
        ruled_out = (f"{it} {'done' if it in present else 'none'}" for it in kinds[: kinds.index(kind)][-_MOST_KINDS:])
        return f", try {' '.join([*ruled_out, kind, kind, number])}"

    def _wanted(self) -> tuple[str, str] | None:
        # An object can be listed in two receptacles, so delivered ones are told apart by name.
        destination = self._first(self.goal.place) if self.goal.two else None
        return self._recall(self.goal.thing, [thing for thing, place in self.memory.sightings if place == destination])

    def _fetch(self) -> str:
        if sighting := self._wanted():
            thing, place = sighting
            return self._go(place) or self._open(place) or f"take {thing} from {place}"
        return self._search(self.goal.thing)

    def _light(self) -> str:
        if sighting := self._recall(self.goal.lamp, []):
            lamp, place = sighting
            return self._go(place) or f"use {lamp}"
        return self._search(self.goal.lamp)

    def _put_back(self) -> str:
        memory = self.memory
        places = (memory.taken_from, *self.prior.route(kind_of(memory.holding), memory.places))
        return self._put(next((p for p in places if kind_of(p) not in memory.refusing), memory.taken_from))

    def _recall(self, kind: str, excluded: list[str]) -> tuple[str, str] | None:
        """An object of `kind` and where it is: the first one within reach, or else the latest seen."""
        seen = [pair for pair in self.memory.sightings if kind_of(pair[0]) == kind and pair[0] not in excluded]
        return min(seen, key=lambda pair: pair[1] not in self.memory.here, default=None)

    def _search(self, kind: str) -> str:
        memory = self.memory
        route = self.prior.route(kind, memory.places)
        # Finish with the place just reached, even if someone else chose it.
        for place in reversed(memory.here):
            if place not in memory.searched and (command := self._open(place)):
                return command
        elsewhere = [place for place in route if place not in memory.here]
        # What stands beside the player can only be seen by walking away and coming back.
        unsearched = (place for place in elsewhere if place not in memory.searched)
        return f"go to {next(unsearched, (elsewhere or route)[0])}"

    def _put(self, place: str) -> str:
        return self._go(place) or self._open(place) or self.put_command.format(self.memory.holding, place)

    def _go(self, place: str) -> str | None:
        return None if place in self.memory.here else f"go to {place}"

    def _open(self, place: str) -> str | None:
        may_be_closed = place in self.memory.closed or kind_of(place) in DOORS
        return f"open {place}" if may_be_closed and place not in self.memory.unblocked else None

    def _first(self, kind: str) -> str:
        """Number 1 of `kind`, or the lowest number that the room lists."""
        if (first := f"{kind} 1") in self.memory.places:
            return first
        return next((place for place in reversed(self.memory.places) if kind_of(place) == kind), first)
