"""What an agent is, and what it is given to decide with."""

import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from comap_jax.agents.policy import Policy
from comap_jax.data.episode import Step, Text
from comap_jax.data.history import History
from comap_jax.envs.endings import Ending
from comap_jax.envs.protocol import Language, Observation
from comap_jax.world_models.beliefs import Beliefs


async def _goes_on(history: History, action: Text, outcome: Text) -> Ending:
    return Ending()


@dataclasses.dataclass(frozen=True)
class Turn:
    history: History
    policy: Policy
    #: The world model's prediction of an action's outcome.
    predict: Callable[[History, Text], Awaitable[Text]]
    language: Language
    #: Reflect whatever p says. Only ever set while collecting.
    explore: bool = False
    #: Given a draft and its prediction, the future to reflect on. Only set to collect on gated states.
    state_gate: Callable[[Text, Text], Awaitable[Text]] | None = None
    #: The last reply to some actions, played for real and taken back. Only an agent that `sees_the_future` has this.
    probe: Callable[[Sequence[str]], Awaitable[Observation]] | None = None
    #: What an agent that `Remembers` has learnt in earlier rounds, or None.
    memory: Any = None
    #: The agent's own, from one decision of an episode to the next.
    scratch: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: Given an action and its predicted outcome, the reward and the end that the world model foresees.
    predict_ending: Callable[[History, Text, Text], Awaitable[Ending]] = _goes_on

    @property
    def beliefs(self) -> Beliefs:
        return Beliefs.of(self.language, self.history.task, self.history.past)


@runtime_checkable
class Agent(Protocol):
    async def decide(self, turn: Turn) -> Step:
        """The action to execute, and how it was reached."""
        ...


def collector_of(agent: Agent) -> Agent:
    """Who plays the real episodes that `agent` learns from: its `collector`, if it has one."""
    return getattr(agent, "collector", agent)
