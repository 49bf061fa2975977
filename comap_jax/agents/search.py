"""What the agents that search have in common: a line of play, ways to extend it, and ways to score it."""

import dataclasses
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Protocol, runtime_checkable

from comap_jax.agents.agent import Turn
from comap_jax.data.episode import ABSENT, Step, Text
from comap_jax.data.history import History, command
from comap_jax.data.lessons import AuxiliaryExample, Move, Shown
from comap_jax.envs.endings import Ending
from comap_jax.envs.protocol import Observation
from comap_jax.world_models.beliefs import Beliefs


@dataclasses.dataclass(frozen=True)
class Line:
    """Steps that might follow a decision, and where they would lead."""

    history: History
    beliefs: Beliefs
    steps: tuple[Step, ...] = ()
    done: bool = False
    solved: bool = False
    #: Whether each step led to new beliefs or to a reward, and did not lose the game.
    progress: tuple[bool, ...] = ()

    @classmethod
    def at(cls, turn: Turn) -> "Line":
        return cls(turn.history, turn.beliefs)

    @property
    def actions(self) -> list[str]:
        return [step.action.text for step in self.steps]

    def after(self, step: Step, seen: Observation) -> "Line":
        step = dataclasses.replace(step, observation=self.history.prompts.observation(seen.text), reward=seen.reward)
        progress = (*self.progress, self.beliefs.worth(seen).progress and not Ending.of(seen).lost)
        return Line(
            self.history.after(step),
            self.beliefs.after(seen.text),
            (*self.steps, step),
            seen.done,
            seen.success,
            progress,
        )


async def propose(turn: Turn, line: Line, count: int) -> list[Step]:
    """The distinct actions among `count` drafts. A decision's first is the one that ReAct would play."""
    steps: dict[str, Step] = {}
    for index in range(count):
        draft = await turn.policy.draft(line.history, f"{line.actions}/{index}" if index or line.steps else "draft")
        action = command(line.history, draft)
        steps.setdefault(turn.language.canonical(action.text), Step(action, draft))
    return list(steps.values())


async def imagine(turn: Turn, line: Line, step: Step) -> Line:
    """Takes the step inside the world model."""
    prediction = await turn.predict(line.history, step.action)
    ending = await turn.predict_ending(line.history, step.action, prediction)
    seen = Observation(prediction.text, reward=ending.reward, done=ending.done, success=ending.success)
    return line.after(dataclasses.replace(step, prediction=prediction), seen)


def choice(first: Line, best: Line) -> Step:
    """The first line's opening step is the draft, and is revised if the best line opens otherwise."""
    drafted, action = first.steps[0], best.steps[0].action
    return dataclasses.replace(drafted, action=action, revised=action != drafted.action, observation=ABSENT, reward=0.0)


def best_of(lines: Iterable[Line], scores: Iterable[float]) -> Line:
    """The earliest of those that score highest."""
    return max(zip(lines, scores, strict=True), key=lambda pair: pair[1])[0]


def as_note(history: History, text: str) -> Text:
    return Text(text, history.prompts.note(text))


@runtime_checkable
class Scorer(Protocol):
    async def score(self, turn: Turn, line: Line) -> float:
        """From 0 to 1."""
        ...


@dataclasses.dataclass(frozen=True)
class ProgressScorer:
    """Asks no model: a solved task scores highest, and then steps that lead somewhere new, the sooner the better."""

    discount: ClassVar[float] = 0.7

    async def score(self, turn: Turn, line: Line) -> float:
        if line.done:
            return 0.9 + 0.1 * self.discount ** len(line.steps) if line.solved else 0.0
        weights = [self.discount**index for index in range(len(line.steps))]
        return 0.9 * sum(weight for weight, good in zip(weights, line.progress, strict=True) if good) / sum(weights)


@dataclasses.dataclass(frozen=True)
class ModelScorer:
    """The policy's own mark out of ten. A reply with no number counts as five."""

    writes: ClassVar[str] = "scores"
    question = "How likely is this episode to end in success? Reply with a number from 0 to 10, and no command."

    async def score(self, turn: Turn, line: Line) -> float:
        if line.done:
            return float(line.solved)
        reply = await turn.policy.consider(line.history, self.question, f"score/{line.actions}", most=6)
        mark = re.search(r"\d+(?:\.\d+)?", reply.text)
        return min(float(mark[0]) / 10, 1.0) if mark else 0.5

    def lessons(
        self, shown: Shown, others: Sequence[Shown], rng: random.Random
    ) -> Iterator[tuple[int, AuxiliaryExample]]:
        for index, move in enumerate(shown.moves):
            yield index, self.lesson([move], [(move.action, move.reply)])

    def lesson(self, line: Sequence[Move], turns: Sequence[tuple[str, str]]) -> AuxiliaryExample:
        """A line is marked high if it is the expert's throughout."""
        return AuxiliaryExample(
            "consider", self.question, "9" if all(it.action == it.expert for it in line) else "2", turns
        )
