"""How the warm-up plays, whatever the experiment's agent: the policy has not yet learnt to reflect."""

import dataclasses

from comap_jax.agents.agent import Turn
from comap_jax.data.episode import Step
from comap_jax.data.history import command


@dataclasses.dataclass(frozen=True)
class WarmupAgent:
    """Acts on its draft, and records a prediction for reflection to be trained on."""

    async def decide(self, turn: Turn) -> Step:
        draft = await turn.policy.draft(turn.history)
        action = command(turn.history, draft)
        return Step(action, draft, await turn.predict(turn.history, action))
