"""Which tasks are held out, and the order in which the rest are drawn."""

import collections
import hashlib
import itertools
import random
from collections.abc import Callable, Iterator, Sequence

from comap_jax.errors import UserError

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
    """The tasks to train on, and the development split. Given each task's `scene`, the two share none."""
    ordered = spread(tasks)
    scenes = {task: scene(task) if scene else task for task in ordered}
    sizes, held = collections.Counter(scenes.values()), set[str]()
    fewest, found = len(sizes) // _HELD_OUT_SCENES if len(sizes) < len(tasks) else 0, 0
    for name in spread(list(sizes)):
        if found >= count and len(held) >= fewest:
            break
        held.add(name)
        found += sizes[name]
    if len(held) == len(sizes):
        raise UserError(f"Evaluation.dev_tasks = {count} leaves none of {len(tasks)} tasks to train on. Lower it.")
    return [task for task in ordered if scenes[task] not in held], [t for t in ordered if scenes[t] in held][:count]


def task_stream(tasks: Sequence[str], seed: str) -> Iterator[str]:
    """Tasks without end, none drawn twice before all have been drawn once."""
    rng = random.Random(seed)
    return itertools.chain.from_iterable(rng.sample(tasks, len(tasks)) for _ in itertools.count())


def draw_tasks(tasks: Sequence[str], count: int, seed: str) -> list[str]:
    return list(itertools.islice(task_stream(tasks, seed), count))
