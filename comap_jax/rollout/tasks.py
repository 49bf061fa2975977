"""Which tasks are held out, and the order in which the rest are drawn."""

import collections
import contextlib
import functools
import hashlib
import itertools
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from comap_jax.envs.protocol import Environment
from comap_jax.errors import UserError

#: The training tasks that are held out. It is also "dev", unless the experiment names a split of the game's so.
DEV = "held_out"
#: How the names of splits that are never trained on begin, in a run and in data sets.
HELD_OUT = re.compile("dev|test|valid|eval|drafted|transitions", re.IGNORECASE)
#: At least one scene in this many is held out, so that the development split is not a few rooms' luck.
_HELD_OUT_SCENES = 12


def episode_seed(step_seed: str, group: int, member: int) -> str:
    return f"{step_seed}/{group}/{member}"


def spread(tasks: Sequence[str]) -> list[str]:
    """The tasks in an order that is the same for every seed, and any start of which is a fair sample."""
    return sorted(tasks, key=lambda task: hashlib.sha256(task.encode()).digest())


def hold_out(
    tasks: Sequence[str], count: int, scene: Callable[[str], str] | None = None
) -> tuple[list[str], list[str]]:
    """The tasks to train on, and the development split. Given each task's `scene`, the two share none if they
    can: tasks that have too few scenes for that are held out one by one."""
    ordered = spread(tasks)
    scenes = {task: scene(task) if scene else task for task in ordered}
    sizes, held = collections.Counter(scenes.values()), set[str]()
    fewest, found = len(sizes) // _HELD_OUT_SCENES if len(sizes) < len(tasks) else 0, 0
    for name in spread(list(sizes)):
        if found >= count and len(held) >= fewest:
            break
        held.add(name)
        found += sizes[name]
    if len(held) == len(sizes) and scene:
        return hold_out(tasks, count)
    if len(held) == len(sizes):
        raise UserError(f"Evaluation.dev_tasks = {count} leaves none of {len(tasks)} tasks to train on. Lower it.")
    return [task for task in ordered if scenes[task] not in held], [t for t in ordered if scenes[t] in held][:count]


def task_stream(tasks: Sequence[str], seed: str) -> Iterator[str]:
    """Tasks without end, none drawn twice before all have been drawn once."""
    rng = random.Random(seed)
    return itertools.chain.from_iterable(rng.sample(tasks, len(tasks)) for _ in itertools.count())


def draw_tasks(tasks: Sequence[str], count: int, seed: str) -> list[str]:
    return list(itertools.islice(task_stream(tasks, seed), count))


class Splits:
    """A game's splits as a run uses them. `trained` begins with the one that `dev_tasks` are held out of."""

    def __init__(
        self, env: Environment, name: str, trained: Sequence[str], tested: Sequence[str], dev_tasks: int, by_scene: bool
    ) -> None:
        self._env, self._name, self._trained, self._tested = env, name, trained, tested
        self._dev_tasks, self._by_scene = dev_tasks, by_scene

    def tasks(self, split: str) -> list[str]:
        """In an order any start of which is a fair sample."""
        if split == self._trained[0]:
            return self._train_and_dev[0]
        if split == DEV or (split == "dev" and split not in self._tested):
            return self._train_and_dev[1]
        return spread(self._listed(split))

    def scored(self) -> dict[str, str]:
        """Each task that a run is scored on, and its split. A score of the training split is asked for by name."""
        test, *others = self._tested
        splits = (DEV, test, *(it for it in others if it != self._trained[0]))
        return {task: split for split in splits for task in self.tasks(split)}

    def check_unseen(self, scored: Mapping[str, str]) -> None:
        """Refuses to score a task that is trained on."""
        for trained in self._trained:
            if both := [task for task in self.tasks(trained) if task in scored]:
                raise UserError(
                    f"The training split {trained!r} shares {len(both)} of its tasks with the test split "
                    f"{scored[both[0]]!r}, such as {both[0]!r}. Choose splits whose ids differ."
                )

    def check_named(self, split: str) -> None:
        """Refuses "dev" where it could be either of two splits. Some games make up tasks for every name."""
        if (
            split == "dev"
            and split not in (self._trained[0], *self._tested)
            and self._has(split)
            and not self._has(DEV)
        ):
            raise UserError(
                f"{self._name} has a split 'dev' of its own. For that, give --set 'Env.test_split = \"dev\"'. "
                f"For the training tasks that a run holds out, give --split {DEV}."
            )

    def revision(self) -> str:
        """A digest of the ids of the tasks that a run uses, and of the game's instructions, and its release."""
        splits = (self._trained[0], DEV, *self._tested, *self._trained[1:])
        described = repr([*map(self.tasks, splits), self._env.language.instructions])
        return f"{hashlib.sha256(described.encode()).hexdigest()[:16]} {self._env.revision}".strip()

    def _has(self, split: str) -> bool:
        with contextlib.suppress(Exception):  # A game may refuse a name in any way.
            return bool(list(self._env.tasks(split)))
        return False

    def _listed(self, split: str) -> list[str]:
        tasks = self._env.tasks(split)
        listed: list[Any] = list(tasks) if isinstance(tasks, Iterable) and not isinstance(tasks, str) else [None]
        if not all(isinstance(task, str) for task in listed):
            raise UserError(f"tasks({split!r}) of {self._name} must give a list of strings, not {repr(tasks)[:80]}.")
        if not listed:
            raise UserError(f"The split {split!r} of {self._name} has no tasks.")
        return listed

    @functools.cached_property
    def _train_and_dev(self) -> tuple[list[str], list[str]]:
        scene, shares = self._env.scene if self._by_scene else None, self._env.shares(self._listed(self._trained[0]))
        parts = [hold_out(own, max(1, round(share * self._dev_tasks)), scene) for share, own in shares]
        places = {task: (at + 0.5) / len(dev) for _, dev in parts for at, task in enumerate(dev)}
        return spread([task for train, _ in parts for task in train]), sorted(places, key=places.__getitem__)
