"""The COMAP decision: draft, predict, reflect, gate."""

import dataclasses
import math

from comap_jax.agents.agent import Turn
from comap_jax.data.episode import Step, Text
from comap_jax.data.history import command
from comap_jax.settable import Amount, Share


@dataclasses.dataclass(frozen=True)
class Comap:
    """Executes the refined action if p > `tau_p`, q > `tau_q` and it differs from the draft."""

    tau_p: Share = 0.5
    tau_q: Share = 0.6
    #: A prediction whose confidence is below this revises nothing.
    tau_c: Share = 0.0
    #: The refined action and then this many drafts, likeliest first, face the test that the draft failed. The first
    #: to pass is executed. With 0, or if none does, the gate decides alone.
    candidates: Amount = 0

    @property
    def collector(self) -> "Comap":
        """An action that is passed over is never played, so a world model that is wrong about it would stay so."""
        return dataclasses.replace(self, candidates=0)

    async def decide(self, turn: Turn) -> Step:
        history, policy = turn.history, turn.policy

        draft = await policy.draft(history)
        drafted = command(history, draft)
        prediction = await turn.predict(history, drafted)
        future = await turn.state_gate(drafted, prediction) if turn.state_gate else prediction
        p = await policy.revise_probability(history, draft, future)
        step = Step(drafted, draft, prediction, p=p, saw_outcome=future is not prediction)
        if not ((warned := self._warns(turn, p, future)) or turn.explore):
            return step

        reflection, refined = await policy.reflect(history, draft, future)
        # A listed action is one choice, however many tokens are then forced to spell it.
        q = math.exp(sum(refined.log_probs)) if history.listed else refined.confidence
        gated = command(history, refined) if warned and q > self.tau_q else drafted
        chosen = (await self._first_to_pass(turn, drafted, refined) if warned and self.candidates else None) or gated
        revised = turn.language.canonical(chosen.text) != turn.language.canonical(drafted.text)
        action = chosen if revised else drafted
        return dataclasses.replace(step, action=action, reflection=reflection, refined=refined, q=q, revised=revised)

    def _warns(self, turn: Turn, p: float, future: Text) -> bool:
        return p > self.tau_p and (future.confidence >= self.tau_c or not turn.history.prompts.settings.show_future)

    async def _first_to_pass(self, turn: Turn, drafted: Text, refined: Text) -> Text | None:
        """A refined action is a guess too, and a small policy's is wrong about as often as its draft."""
        history, policy, tested = turn.history, turn.policy, {drafted.text}

        async def passes(written: Text) -> bool:
            if (action := command(history, written)).text in tested:
                return False
            tested.add(action.text)
            future = await turn.predict(history, action)
            return not self._warns(turn, await policy.revise_probability(history, written, future), future)

        if await passes(refined):
            return command(history, refined)
        async for draft, action in policy.ranked(history, self.candidates):
            if await passes(draft):
                return action
        return None
