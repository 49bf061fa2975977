"""What a player remembers of an episode. It is built from the transcript, and never sees the game."""

from typing import NamedTuple

from comap_jax.envs.alfworld.events import NAME, Event, read_events
from comap_jax.envs.alfworld.language import OPENING, Goal
from comap_jax.envs.alfworld.names import kind_of
from comap_jax.envs.protocol import NOTHING_HAPPENS


class Memory(NamedTuple):
    """Immutable, so a snapshot of it is free."""

    goal: Goal | None
    places: tuple[str, ...]
    #: Receptacles within reach. Several can share a spot, and going from one to another does nothing.
    here: tuple[str, ...] = ()
    searched: frozenset[str] = frozenset()
    closed: frozenset[str] = frozenset()
    #: Receptacles that are open, or have no door.
    unblocked: frozenset[str] = frozenset()
    #: (object, receptacle) for the kinds that the goal names, in the order listed.
    sightings: tuple[tuple[str, str], ...] = ()
    holding: str = ""
    taken_from: str = ""
    #: Objects that are as clean, hot or cool as the goal asks.
    ready: frozenset[str] = frozenset()
    #: Kinds of receptacle that would not take the object in hand.
    refusing: frozenset[str] = frozenset()

    @classmethod
    def of_opening(cls, text: str) -> "Memory":
        opening = OPENING.search(text)
        if not opening:
            return cls(None, ())
        return cls(Goal.read(opening["goal"]), tuple(NAME.findall(opening["places"])))

    def after(self, command: str, reply: str, put_command: str) -> "Memory":
        """The memory once the player has typed `command` and read `reply`."""
        if self.goal is None:
            return self
        if reply == NOTHING_HAPPENS:
            return self._after_failure(command.strip(), put_command)
        memory = self
        for event in read_events(reply):
            memory = memory._after_event(event, self.goal)
        return memory

    def _after_failure(self, command: str, put_command: str) -> "Memory":
        place = " ".join(command.split()[-2:])
        if place not in self.here:
            beside = command == f"go to {place}" and place in self.places
            return self._replace(here=(*self.here, place)) if beside else self
        if command == f"open {place}":
            return self._replace(unblocked=self.unblocked | {place})
        if self.holding and command == put_command.format(self.holding, place):
            if place in self.unblocked:
                return self._replace(refusing=self.refusing | {kind_of(place)})
            return self._replace(closed=self.closed | {place})  # A guess, which trying to open it settles.
        return self

    def _after_event(self, event: Event, goal: Goal) -> "Memory":
        verb, place, things = event
        if verb == "arrive":
            return self._replace(here=(place,))
        if verb == "close":
            return self._replace(closed=self.closed | {place}, unblocked=self.unblocked - {place})
        wanted = tuple((thing, place) for thing in things if kind_of(thing) in (goal.thing, goal.lamp))
        if verb == "see":
            return self._replace(
                searched=self.searched | {place},
                unblocked=self.unblocked | {place},
                sightings=wanted + tuple(pair for pair in self.sightings if pair[1] != place),
            )
        if verb == "take":
            left = tuple(pair for pair in self.sightings if pair not in wanted)
            return self._replace(holding=things[0], taken_from=place, sightings=left, refusing=frozenset())
        if verb == "put":
            return self._replace(holding="", sightings=self.sightings + wanted)
        if verb == goal.state:
            return self._replace(ready=self.ready.union(things))
        if {verb, goal.state} == {"hot", "cool"}:
            return self._replace(ready=self.ready.difference(things))
        return self
