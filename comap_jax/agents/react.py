"""The baseline: act on the first draft."""

import dataclasses

from comap_jax.agents.agent import Turn
from comap_jax.data.episode import Step
from comap_jax.data.history import command


@dataclasses.dataclass(frozen=True)
class React:
    async def decide(self, turn: Turn) -> Step:
        draft = await turn.policy.draft(turn.history)
        return Step(action=command(turn.history, draft), draft=draft)
