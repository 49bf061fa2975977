"""What a world model is, what it is given to predict with, and how it or an agent learns without training."""

import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from comap_jax.data.episode import Episode, Text
from comap_jax.data.history import History
from comap_jax.envs.protocol import Language
from comap_jax.sampling.requests import Completion

#: The policy's answer to a question.
Ask = Callable[[str], Awaitable[str]]


@dataclasses.dataclass(frozen=True)
class PredictionContext:
    #: Samples from the world model's weights.
    generate: Callable[..., Awaitable[Completion]]
    #: An action's real outcome. Only a world model that `sees_the_future` is given this.
    probe: Callable[[str], Awaitable[str]] | None = None
    language: Language = dataclasses.field(default_factory=Language)
    #: What a world model that `Remembers` has learnt in earlier rounds, or None.
    memory: Any = None


@runtime_checkable
class WorldModel(Protocol):
    async def predict(self, context: PredictionContext, history: History, action: Text) -> Text: ...


@runtime_checkable
class Remembers(Protocol):
    async def learn(self, memory: Any, episodes: Sequence[Episode], language: Language, ask: Ask) -> Any:
        """The memory after a round's training episodes. It is None at first, and is stored as JSON."""
        ...


def sees_the_future(part: object) -> bool:
    """An agent or a world model declares this. Its results are an upper bound, and are labelled as one."""
    return getattr(part, "sees_the_future", False)
