"""Passes over the policy's drafts that would be refused, for the likeliest that would not."""

import dataclasses
import heapq
import math
from collections.abc import AsyncIterator
from typing import ClassVar

from comap_jax.agents.agent import Agent, Turn
from comap_jax.data.episode import Step, Text
from comap_jax.data.history import command
from comap_jax.envs.near_misses import NearMisses
from comap_jax.models.tokenizer import Tokens
from comap_jax.objectives.policy import NO_OP
from comap_jax.objectives.world import NEAR_MISSES

#: Many drafts differ only in their thoughts, so more are written than are tried.
_MOST_DRAFTS, _MOST_TRIED = 24, 8


@dataclasses.dataclass(frozen=True)
class Screen:
    """The world model says which would be refused. While collecting the game does, and both models learn from that."""

    #: A refusal is believed only if it is this likely. Half of the verdicts learnt are refusals, and few drafts are.
    sure: ClassVar[float] = 0.8

    @property
    def collector(self) -> Agent:
        return Probing()

    async def decide(self, turn: Turn) -> Step:
        draft = await turn.policy.draft(turn.history)
        drafted = command(turn.history, draft)
        first = Step(drafted, draft, await turn.predict(turn.history, drafted))
        async for _, action in _candidates(turn, draft):
            foreseen = first.prediction if action == drafted else await turn.predict(turn.history, action)
            if not turn.language.refuses(foreseen.text) or math.exp(sum(foreseen.log_probs)) < self.sure:
                return _played(turn, dataclasses.replace(first, action=action, revised=action != drafted))
        return _played(turn, first)


@dataclasses.dataclass(frozen=True)
class Probing:
    """Tries each draft for real, and takes it back. The first that is accepted is played, and stands as the draft."""

    sees_the_future: ClassVar[bool] = True

    async def decide(self, turn: Turn) -> Step:
        first, legal, replies = await turn.policy.draft(turn.history), turn.scratch.get("legal", ()), {}
        step, prompts = Step(command(turn.history, first), first).with_extra(NO_OP, True), turn.history.prompts
        assert turn.probe
        async for draft, action in _candidates(turn, first):
            seen = replies[action.text] = await turn.probe([action.text])
            if not turn.language.refuses(seen.text):
                step, turn.scratch["legal"] = Step(action, draft, overruled=draft != first), seen.admissible
                break
        misses = NearMisses([step.action.text, *(action for action, _ in turn.history.past)], turn.policy.seed)
        for miss in (*misses.draw(legal, 1), *misses.pairs(legal, 1)) if legal else ():
            replies[miss] = replies.get(miss) or await turn.probe([miss])
        verdicts = [(prompts.action(it).ids, prompts.observation(seen.text).ids[0]) for it, seen in replies.items()]
        return _played(turn, step.with_extra(NEAR_MISSES, verdicts))


async def _candidates(turn: Turn, first: Text) -> AsyncIterator[tuple[Text, Text]]:
    """Drafts and their actions, `first` and then from likely to unlikely. An action comes once, and never if the
    episode has played it from the same beliefs."""
    known, met, draft = turn.beliefs.known, set[str](), first
    starts: list[tuple[float, Tokens]] = [(0.0, ())]
    for _ in range(_MOST_DRAFTS):
        action = command(turn.history, draft)
        if action.text not in met and (known, action.text) not in turn.scratch.get("played", ()):
            met.add(action.text)
            yield draft, action
        if not starts or len(met) == _MOST_TRIED:
            return
        draft, others = await turn.policy.likeliest(turn.history, heapq.heappop(starts)[1])
        for start, log_prob in others:
            heapq.heappush(starts, (-log_prob, start))


def _played(turn: Turn, step: Step) -> Step:
    turn.scratch.setdefault("played", set()).add((turn.beliefs.known, step.action.text))
    return step
