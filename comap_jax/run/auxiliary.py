"""Adds a method's lessons to the demonstrations, and to the warm-up's episodes that the expert labels."""

import collections
import dataclasses
import functools
import random
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any

from comap_jax.data.episode import Episode
from comap_jax.data.lessons import LESSONS, AuxiliaryExample, Move, Shown
from comap_jax.envs.protocol import Language
from comap_jax.rollout.moves import Demonstration
from comap_jax.rollout.scheduler import Slot
from comap_jax.run.context import RolloutContext

#: How many demonstrations stand in for what a method will come to remember.
OTHERS = 64
_Demonstrate = Callable[..., Coroutine[Any, Any, Demonstration]]


class AuxiliaryLabeler:
    """With `by_scene`, a memory is of other tasks in the episode's scene, since those tell as much of it as a real
    memory would. Otherwise, and where a task has a scene to itself, it is of `others`."""

    def __init__(
        self, context: RolloutContext, demonstrate: _Demonstrate, others: Sequence[str], by_scene: bool
    ) -> None:
        self._experiment, self._env, self._demonstrate = context.experiment, context.env, demonstrate
        self._shown: dict[str, Shown] = {}
        self._scenes = collections.defaultdict[str, list[str]](list)
        if others and by_scene and self._experiment.remembers:
            for task in context.tasks(self._experiment.warmup_split):
                self._scenes[self._env.scene(task)].append(task)
        played = context.scheduler().run([functools.partial(self._played, task=task) for task in others])
        self._others = [shown for shown in played if shown.moves]

    def lessons(self, shown: Shown, seed: str, others: Sequence[Shown] = ()) -> list[tuple[int, AuxiliaryExample]]:
        rng, parts = random.Random(f"{seed}/lesson"), self._experiment.teachers if self._teaches(seed) else ()
        return [pair for part in parts if shown.moves for pair in part.lessons(shown, others or self._others, rng)]

    async def teach(self, slot: Slot, episode: Episode, seed: str) -> Episode:
        if not self._teaches(seed):
            return episode
        scene = self._scenes[self._env.scene(episode.task)][:OTHERS] if self._scenes else []
        near = [await self._played(slot, task) for task in scene if task != episode.task]
        steps = list(episode.steps)
        turns = ((it.expert_thought, it.expert.text, it.action.text, it.observation.text) for it in steps)
        shown = _shown(episode.opening.text, turns, episode.success, self._env.language)
        for index, lesson in self.lessons(shown, seed, [other for other in near if other.moves]):
            steps[index] = steps[index].with_extra(LESSONS, [*steps[index].extra(LESSONS, ()), lesson])
        return dataclasses.replace(episode, steps=tuple(steps))

    def _teaches(self, seed: str) -> bool:
        chosen = random.Random(f"{seed}/lessons").random() < self._experiment.warmup.lessons
        return chosen and bool(self._experiment.teachers)

    async def _played(self, slot: Slot, task: str) -> Shown:
        if task not in self._shown:
            self._shown[task] = shown_in(await self._demonstrate(slot, task, f"other/{task}"), self._env.language)
        return self._shown[task]


def shown_in(demonstration: Demonstration, language: Language) -> Shown:
    opening = demonstration.opening if demonstration.prepared else language.opening(demonstration.opening)
    thoughts = iter(demonstration.thoughts)
    turns = (
        (next(thoughts, ""), expert or "", action, reply or "") for expert, action, reply, _ in demonstration.turns
    )
    return _shown(opening, turns, demonstration.success, language)


def _shown(opening: str, turns: Iterable[tuple[str, str, str, str]], success: bool, language: Language) -> Shown:
    moves = list[Move]()
    for thought, expert, action, reply in turns:
        if not (expert and reply):
            break
        moves.append(
            Move(moves[-1].reply if moves else opening, thought, expert, action, reply, language.refuses(reply))
        )
    return Shown(language.goal(opening), moves, success)
