"""Monte Carlo tree search, inside a world model or in the real environment."""

import dataclasses
import math
import random
from collections.abc import Iterator, Sequence
from typing import ClassVar

from comap_jax.agents.agent import Turn
from comap_jax.agents.search import Line, ModelScorer, ProgressScorer, Scorer, best_of, choice, imagine, propose
from comap_jax.data.episode import Step
from comap_jax.data.lessons import AuxiliaryExample, Shown


@dataclasses.dataclass(eq=False)
class _Node:
    line: Line
    children: list["_Node"] = dataclasses.field(default_factory=list)
    #: The score of every line that has been valued at it or below it.
    scores: list[float] = dataclasses.field(default_factory=list)

    @property
    def value(self) -> float:
        return sum(self.scores) / len(self.scores)


@dataclasses.dataclass(frozen=True)
class Mcts:
    """Each simulation descends by UCT, expands a leaf with the policy's drafts, and backs their scores up."""

    scorer: Scorer = dataclasses.field(default_factory=ProgressScorer)
    simulations: ClassVar[int] = 5
    candidates: ClassVar[int] = 3
    depth: ClassVar[int] = 3
    exploration: ClassVar[float] = 0.5

    async def decide(self, turn: Turn) -> Step:
        root = _Node(Line.at(turn))
        for _ in range(self.simulations):
            path = self._descend(root)
            leaf = path[-1]
            if not leaf.line.done and len(leaf.line.steps) < self.depth:
                for step in await propose(turn, await self._guided(turn, root, leaf), self.candidates):
                    line = await self._take(turn, leaf.line, step)
                    leaf.children.append(_Node(line, scores=[await self.scorer.score(turn, line)]))
            found = [child.value for child in leaf.children] or [leaf.value]
            for node in path:
                node.scores += found
            if len(root.children) == 1:
                break
        lines = [child.line for child in root.children]
        return choice(lines[0], best_of(lines, (child.value for child in root.children)))

    def _descend(self, root: _Node) -> list[_Node]:
        path = [root]
        while (node := path[-1]).children:
            visits = math.log(len(node.scores))
            bounds = [it.value + self.exploration * math.sqrt(visits / len(it.scores)) for it in node.children]
            path.append(node.children[bounds.index(max(bounds))])
        return path

    async def _take(self, turn: Turn, line: Line, step: Step) -> Line:
        return await imagine(turn, line, step)

    async def _guided(self, turn: Turn, root: _Node, leaf: _Node) -> Line:
        """The leaf's line, as the policy is to read it."""
        return leaf.line


@dataclasses.dataclass(frozen=True)
class Lats(Mcts):
    """Searches the real environment, and drafts with its reflection on a line that failed in view."""

    sees_the_future: ClassVar[bool] = True
    scorer: ClassVar[Scorer] = ModelScorer()  # type: ignore[misc]
    question = "That attempt got nowhere. In a sentence, and with no command: what should be done otherwise?"

    async def _take(self, turn: Turn, line: Line, step: Step) -> Line:
        assert turn.probe
        return line.after(step, await turn.probe([*line.actions, step.action.text]))

    async def _guided(self, turn: Turn, root: _Node, leaf: _Node) -> Line:
        nodes = [*root.children]
        for node in nodes:
            nodes += node.children
        failed = [line for node in nodes if not (line := node.line).solved and (line.done or not line.progress[-1])]
        if not failed:
            return leaf.line
        lesson = await turn.policy.consider(failed[-1].history, self.question, f"lesson/{failed[-1].actions}")
        return dataclasses.replace(
            leaf.line, history=leaf.line.history.noting(_learnt(failed[-1].actions, lesson.text))
        )

    def lessons(
        self, shown: Shown, others: Sequence[Shown], rng: random.Random
    ) -> Iterator[tuple[int, AuxiliaryExample]]:
        for index, move in enumerate(shown.moves):
            if move.action != move.expert:
                yield index, AuxiliaryExample("consider", self.question, move.reason, [(move.action, move.reply)])
                yield (
                    rng.choice((index, min(index + 1, len(shown.moves) - 1))),
                    AuxiliaryExample("draft", _learnt([move.action], move.reason)),
                )


def _learnt(actions: Sequence[str], lesson: str) -> str:
    return f"After trying {'; '.join(actions)}, you thought: {lesson}"
