"""Adds a method's lessons to the demonstrations, and to the warm-up's episodes that the expert labels."""

import collections
import dataclasses
import functools
import random
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any

from comap_jax.data.episode import Episode
from comap_jax.data.lessons import LESSONS, AuxiliaryExample, Move, Shown, Teaches
from comap_jax.envs.protocol import Environment, Language
from comap_jax.rollout.moves import Demonstration
from comap_jax.rollout.scheduler import Scheduler, Slot

#: How many demonstrations stand in for what a method will come to remember.
OTHERS = 64
_Demonstrate = Callable[..., Coroutine[Any, Any, Demonstration]]


class AuxiliaryLabeler:
    """A `share` of the episodes get the lessons of the method's `parts`."""

    def __init__(self, env: Environment, parts: Sequence[Teaches], share: float, demonstrate: _Demonstrate) -> None:
        self._env, self._parts, self._share, self._demonstrate = env, parts, share, demonstrate
        self._shown, self._others = dict[str, Shown](), list[Shown]()
        self._scenes = collections.defaultdict[str, list[str]](list)

    def remember(self, scheduler: Scheduler, others: Sequence[str], near: Sequence[str]) -> None:
        """A lesson's memory is of those of `near` that are in the episode's scene, since they tell as much of it as a
        real memory would. Where there are none, it is of `others`."""
        for task in near:
            self._scenes[self._env.scene(task)].append(task)
        played = scheduler.run([functools.partial(self._played, task=task) for task in others])
        self._others = [shown for shown in played if shown.moves]

    def lessons(self, shown: Shown, seed: str, others: Sequence[Shown] = ()) -> list[tuple[int, AuxiliaryExample]]:
        rng, parts = random.Random(f"{seed}/lesson"), self._parts if self._teaches(seed) else ()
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
        return bool(self._parts) and random.Random(f"{seed}/lessons").random() < self._share

    async def _played(self, slot: Slot, task: str) -> Shown:
        if task not in self._shown:
            self._shown[task] = shown_in(await self._demonstrate(slot, task, f"other/{task}"), self._env.language)
        return self._shown[task]


def shown_in(demonstration: Demonstration, language: Language) -> Shown:
    thoughts = iter(demonstration.thoughts)
    turns = (
        (next(thoughts, ""), expert or "", action, reply or "") for expert, action, reply, _ in demonstration.turns
    )
    return _shown(demonstration.opening_as_read(language), turns, demonstration.success, language)


def _shown(opening: str, turns: Iterable[tuple[str, str, str, str]], success: bool, language: Language) -> Shown:
    moves = list[Move]()
    for thought, expert, action, reply in turns:
        if not (expert and reply):
            break
        moves.append(
            Move(moves[-1].reply if moves else opening, thought, expert, action, reply, language.refuses(reply))
        )
    return Shown(language.goal(opening), moves, success)
