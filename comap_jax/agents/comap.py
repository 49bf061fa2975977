"""The COMAP decision: draft, predict, reflect, gate."""

import dataclasses
import math

from comap_jax.agents.agent import Turn
from comap_jax.data.episode import Step
from comap_jax.data.history import command
from comap_jax.settable import Share


@dataclasses.dataclass(frozen=True)
class Comap:
    """Executes the refined action if p > `tau_p`, q > `tau_q` and it differs from the draft."""

    tau_p: Share = 0.5
    tau_q: Share = 0.6
    #: A prediction whose confidence is below this revises nothing.
    tau_c: Share = 0.0

    async def decide(self, turn: Turn) -> Step:
        history, policy = turn.history, turn.policy

        draft = await policy.draft(history)
        drafted = command(history, draft)
        prediction = await turn.predict(history, drafted)
        future = await turn.state_gate(drafted, prediction) if turn.state_gate else prediction
        p = await policy.revise_probability(history, draft, future)
        step = Step(drafted, draft, prediction, p=p, saw_outcome=future is not prediction)
        warned = p > self.tau_p and (future.confidence >= self.tau_c or not history.prompts.settings.show_future)
        if not (warned or turn.explore):
            return step

        reflection, refined = await policy.reflect(history, draft, future)
        alternative = command(history, refined)
        # A listed action is one choice, however many tokens are then forced to spell it.
        q = math.exp(sum(refined.log_probs)) if history.listed else refined.confidence
        differs = turn.language.canonical(alternative.text) != turn.language.canonical(drafted.text)
        revised = warned and q > self.tau_q and differs
        action = alternative if revised else drafted
        return dataclasses.replace(step, action=action, reflection=reflection, refined=refined, q=q, revised=revised)
