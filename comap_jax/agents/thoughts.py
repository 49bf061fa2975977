"""Baselines that reason before they act, with no world model."""

import collections
import dataclasses
import random
from collections.abc import Iterator, Sequence
from typing import ClassVar

from comap_jax.agents.agent import Agent, Turn
from comap_jax.agents.search import Line, ModelScorer, Scorer, choice, propose
from comap_jax.data.episode import Step
from comap_jax.data.history import command
from comap_jax.data.lessons import AuxiliaryExample, Shown
from comap_jax.envs.protocol import Observation

_PLANNED = "(planned)"


@dataclasses.dataclass(frozen=True)
class ChainOfThought:
    """Writes a thought, and drafts with it in view."""

    writes: ClassVar[str] = "thoughts"
    question = "Give no command yet. Think step by step, briefly: what is done, and what should come next?"

    async def decide(self, turn: Turn) -> Step:
        thought = await turn.policy.consider(turn.history, self.question, "thought")
        draft = await turn.policy.draft(turn.history.noting(_recalled(thought.text)))
        return Step(command(turn.history, draft), draft, note=thought)

    def lessons(
        self, shown: Shown, others: Sequence[Shown], rng: random.Random
    ) -> Iterator[tuple[int, AuxiliaryExample]]:
        for index, move in enumerate(shown.moves):
            yield index, AuxiliaryExample("consider", self.question, move.reason)
            yield index, AuxiliaryExample("draft", _recalled(move.reason))


def _recalled(thought: str) -> str:
    return f"You thought: {thought}\nNow the command."


@dataclasses.dataclass(frozen=True)
class SelfConsistency:
    """Plays the commonest action of several independent decisions."""

    agent: ClassVar[Agent] = ChainOfThought()
    samples: ClassVar[int] = 5

    async def decide(self, turn: Turn) -> Step:
        votes = collections.defaultdict(list)
        for index in range(self.samples):
            policy = dataclasses.replace(turn.policy, seed=f"{turn.policy.seed}/vote/{index}")
            step = await self.agent.decide(dataclasses.replace(turn, policy=policy))
            votes[turn.language.canonical(step.action.text)].append(step)
        return max(votes.values(), key=len)[0]


@dataclasses.dataclass(frozen=True)
class TreeOfThoughts:
    """A beam search over plans, in which a thought is one more action. No outcome is seen or predicted."""

    scorer: ClassVar[Scorer] = ModelScorer()
    candidates: ClassVar[int] = 3
    beam: ClassVar[int] = 2
    depth: ClassVar[int] = 2

    async def decide(self, turn: Turn) -> Step:
        beam, first = [Line.at(turn)], None
        for _ in range(self.depth):
            scored = []
            for line in beam:
                for step in await propose(turn, line, self.candidates):
                    plan = line.after(step, Observation(_PLANNED))
                    scored.append((await self.scorer.score(turn, plan), plan))
            first = first or scored[0][1]
            beam = [plan for _, plan in sorted(scored, key=lambda pair: -pair[0])[: self.beam]]
        assert first
        return choice(first, beam[0])

    def lessons(
        self, shown: Shown, others: Sequence[Shown], rng: random.Random
    ) -> Iterator[tuple[int, AuxiliaryExample]]:
        for index in range(len(shown.moves)):
            line = shown.moves[index : index + rng.randint(1, self.depth)]
            turns = [(move.action, _PLANNED) for move in line]
            if len(line) > 1:
                yield index, AuxiliaryExample("draft", answer=line[-1].expert, turns=turns[:-1])
            if isinstance(self.scorer, ModelScorer):
                yield index, self.scorer.lesson(line, turns)
