"""EvoAgent on text: a planner that draws on past successes, and a controller that searches the world model."""

import dataclasses
import heapq
import random
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from comap_jax.agents.agent import Turn
from comap_jax.agents.lookahead import Lookahead
from comap_jax.agents.search import Line, as_note
from comap_jax.data.actions import listed
from comap_jax.data.episode import Episode, Step
from comap_jax.data.lessons import AuxiliaryExample, Move, Shown
from comap_jax.envs.protocol import Language
from comap_jax.models.embedding import Embedder
from comap_jax.settable import Count
from comap_jax.world_models.protocol import Ask

#: Each has the `goal` of a task that was solved, and its `subtasks`.
Successes = list[dict[str, Any]]
_MOST_SUCCESSES = 1024


def subtask_request(goal: str, alike: Successes) -> str:
    """The planner reads this after the episode so far."""
    examples = ("\n".join([success["goal"], *success["subtasks"], ""]) for success in alike)
    request = "Split what is left into subtasks, one a line. Word each as what the game will say once it is done."
    return "\n".join([*examples, goal, request])


def subtask_note(subtask: str) -> str:
    return f"Aim for: {subtask}"


@dataclasses.dataclass(frozen=True)
class _Nearness:
    """The discounted mean of each outcome's cosine with the subtask. A line that starts with a refusal scores 0."""

    agent: "EvoAgent"
    subtask: str

    async def score(self, turn: Turn, line: Line) -> float:
        agent = self.agent
        if turn.language.refuses(line.steps[0].observation.text):
            return 0.0
        near = [max(0.0, agent.embedder.cosine(step.observation.text, self.subtask)) for step in line.steps]
        near[-1] = 1.0 if line.solved else near[-1]
        # A subtask that is reached stays so, or reaching it last would score more than reaching it first.
        reached = next((at for at, value in enumerate(near) if value >= agent.reached_at), agent.depth)
        rewards = near[:reached] + [1.0] * (agent.depth - reached)
        weights = [agent.discount**at for at in range(agent.depth)]
        return sum(weight * reward for weight, reward in zip(weights, rewards, strict=False)) / sum(weights)


@dataclasses.dataclass(frozen=True)
class EvoAgent:
    writes: ClassVar[str] = "plans"
    embedder: ClassVar[Embedder] = Embedder()
    #: The controller's sequences of actions, and their length.
    candidates: Count = 3
    depth: ClassVar[int] = 2
    #: A subtask is done once an observation is this near to it. After `patience` steps, the planner plans again.
    reached_at: ClassVar[float] = 0.9
    patience: ClassVar[int] = 4
    #: The weight of each imagined step, as a multiple of the one before.
    discount: ClassVar[float] = 0.7
    #: The policy drafts with the subtask in view. Otherwise the subtask only scores the drafts, as in the paper.
    guided: bool = True

    async def decide(self, turn: Turn) -> Step:
        history, state = turn.history, turn.scratch
        subtasks, now = state.get("subtasks", []), len(history.past)
        if subtasks and self.embedder.cosine(history.latest, subtasks[0]) >= self.reached_at:
            state.update(subtasks=(subtasks := subtasks[1:]), since=now)
        if not subtasks or now - state["since"] >= self.patience:
            state.update(subtasks=await self._plan(turn), since=now)
        subtask = state["subtasks"][0]
        controller = Lookahead(_Nearness(self, subtask), self.candidates, self.depth)
        read = history.noting(subtask_note(subtask)) if self.guided else history
        step = await controller.decide(dataclasses.replace(turn, history=read))
        return dataclasses.replace(step, note=as_note(history, subtask))

    async def _plan(self, turn: Turn) -> list[str]:
        goal = turn.language.goal(turn.history.task)
        alike = heapq.nlargest(2, turn.memory or (), lambda success: self.embedder.cosine(goal, success["goal"]))
        return listed((await turn.policy.consider(turn.history, subtask_request(goal, alike), "plan")).text) or [goal]

    async def learn(
        self, memory: Successes | None, episodes: Sequence[Episode], language: Language, ask: Ask
    ) -> Successes:
        """A success is remembered by its milestones, and by the observation that ended each of its subtasks."""
        successes = {success["goal"]: success for success in memory or ()}
        for episode in (episode for episode in episodes if episode.success and episode.steps):
            goal, steps = language.goal(episode.opening.text), episode.steps
            said = ((step.action.text, step.observation.text) for step in steps)
            moves = [Move("", "", action, action, reply, language.refuses(reply)) for action, reply in said]
            ends = {at for at, step in enumerate(steps) if step is steps[-1] or step.note != steps[at + 1].note}
            kept = (moves[at] for at in sorted({*ends, *Shown(goal, moves).milestones}) if not moves[at].refused)
            successes[goal] = {"goal": goal, "subtasks": list(dict.fromkeys(move.reply for move in kept))}
        return list(successes.values())[-_MOST_SUCCESSES:]

    def lessons(
        self, shown: Shown, others: Sequence[Shown], rng: random.Random
    ) -> Iterator[tuple[int, AuxiliaryExample]]:
        """A subtask is the reply at a milestone. Drafts are shown others', which know no more than a plan can."""

        def subtasks(of: Shown, start: int = 0) -> list[str]:
            return list(dict.fromkeys(move.reply for at, move in of.milestones.items() if at >= start))

        if not shown.success:
            return
        alike = shown.likest(list({other.goal: other for other in others if other.success}.values()), 2)
        for index in {0, rng.randrange(len(shown.moves))}:
            remembered = [{"goal": it.goal, "subtasks": subtasks(it)} for it in rng.choice(([], alike, alike, alike))]
            if left := subtasks(shown, index):
                yield index, AuxiliaryExample("consider", subtask_request(shown.goal, remembered), "\n".join(left))
        for index in range(len(shown.moves)) if alike and self.guided else ():
            reached = {move.reply for move in shown.moves[:index]}
            guesses = subtasks(rng.choice([alike[0], alike[0], *alike]))
            left = [subtask for subtask in guesses if subtask not in reached] or [shown.goal]
            yield index, AuxiliaryExample("draft", subtask_note(left[0] if rng.random() < 0.7 else rng.choice(left)))
