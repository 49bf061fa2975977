"""An episode so far. It never changes, so it is its own snapshot."""

import dataclasses
from typing import Any, NamedTuple

from comap_jax.envs.shared.calls import Call
from comap_jax.envs.tau2.worlds import World, as_official, fork

#: The official names of the two sides.
AGENT, USER = "assistant", "user"


class Said(NamedTuple):
    by: str
    text: str


class Called(NamedTuple):
    by: str
    call: Call
    reply: str


@dataclasses.dataclass(frozen=True)
class Conversation:
    #: A `tau2.data_model.tasks.Task`.
    task: Any
    world: World
    turns: tuple[Said | Called, ...] = ()
    over: bool = False

    def saying(self, by: str, text: str) -> "Conversation":
        return dataclasses.replace(self, turns=(*self.turns, Said(by, text)))

    def calling(self, by: str, call: Call) -> "Conversation":
        world = fork(self.world)
        reply = world.get_response(as_official(call, by)).content
        return dataclasses.replace(self, world=world, turns=(*self.turns, Called(by, call, reply)))

    @property
    def last_words(self) -> str:
        last = self.turns[-1]
        return last.text if isinstance(last, Said) else last.reply
