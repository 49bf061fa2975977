"""Shallow uses of a world model: looking ahead, verifying a draft, and foresight when it is confident."""

import dataclasses
import random
from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal

from comap_jax.agents.agent import Turn
from comap_jax.agents.search import Line, ProgressScorer, Scorer, best_of, choice, imagine, propose
from comap_jax.data.episode import Step
from comap_jax.data.history import command
from comap_jax.data.lessons import AuxiliaryExample, Shown
from comap_jax.settable import Count, Share


@dataclasses.dataclass(frozen=True)
class Lookahead:
    """Plays each of a few drafts on to `depth` inside the world model, and executes the one that scores best."""

    scorer: Scorer = dataclasses.field(default_factory=ProgressScorer)
    candidates: Count = 3
    depth: Count = 2

    async def decide(self, turn: Turn) -> Step:
        root, lines = Line.at(turn), []
        if len(steps := await propose(turn, root, self.candidates)) == 1:
            return steps[0]
        for step in steps:
            line = await imagine(turn, root, step)
            while len(line.steps) < self.depth and not line.done:
                line = await imagine(turn, line, *await propose(turn, line, 1))
            lines.append(line)
        return choice(lines[0], best_of(lines, [await self.scorer.score(turn, line) for line in lines]))


@dataclasses.dataclass(frozen=True)
class Verifier:
    """Checks a draft against its predicted outcome. To rank drafts, use `Lookahead` with a depth of 1."""

    #: What to do about a draft that is foreseen to do nothing: "screen" draws others, and "rewrite" reflects on it.
    mode: Literal["screen", "rewrite"] = "screen"
    attempts: ClassVar[int] = 4

    async def decide(self, turn: Turn) -> Step:
        root = Line.at(turn)
        first = await imagine(turn, root, *await propose(turn, root, 1))
        if not first.progress[0] and self.mode == "rewrite":
            return await _reflected(turn, choice(first, first))
        line = first
        for attempt in range(1, self.attempts):
            if line.progress[0]:
                break
            draft = await turn.policy.draft(turn.history, f"attempt/{attempt}")
            line = await imagine(turn, root, Step(command(turn.history, draft), draft))
        return choice(first, line if line.progress[0] else first)


@dataclasses.dataclass(frozen=True)
class Foresight:
    """WorldEvolver's agent: it is shown its draft's predicted outcome only if the prediction is confident."""

    #: The least geometric mean of the prediction's token probabilities. With 0, every prediction is shown.
    tau: Share = 0.9

    async def decide(self, turn: Turn) -> Step:
        (step,) = await propose(turn, Line.at(turn), 1)
        step = dataclasses.replace(step, prediction=await turn.predict(turn.history, step.action))
        return await _reflected(turn, step) if step.prediction.confidence >= self.tau else step

    def lessons(
        self, shown: Shown, others: Sequence[Shown], rng: random.Random
    ) -> Iterator[tuple[int, AuxiliaryExample]]:
        """It reflects on good drafts too, so it has to learn to keep them."""
        return ((index, AuxiliaryExample("reflect")) for index in range(len(shown.moves)))


async def _reflected(turn: Turn, step: Step) -> Step:
    reflection, refined = await turn.policy.reflect(turn.history, step.draft, step.prediction)
    action = command(turn.history, refined)
    revised = turn.language.canonical(action.text) != turn.language.canonical(step.action.text)
    return dataclasses.replace(
        step, action=action if revised else step.action, reflection=reflection, refined=refined, revised=revised
    )
