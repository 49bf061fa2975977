"""The stages of a run, and the tasks and episodes that each one uses."""

import collections
import dataclasses
import hashlib
import itertools
import random
from collections.abc import Callable, Iterator, Sequence

from comap_jax.errors import UserError
from comap_jax.experiment.settings import Experiment
from comap_jax.models.roles import WORLD_MODEL
from comap_jax.objectives.advantages import Advantages
from comap_jax.objectives.objective import Objective
from comap_jax.objectives.policy import ImaginedAction

IMITATION = "imitation"
#: What a round's evaluation keeps, as the splits NAME_round_N. "drafted" is the test tasks without reflection.
EVALUATED = ("dev", "test", "drafted")
_NO_REWARDS = Advantages(use_rewards=False)
#: At least one scene in this many is held out, so that the development split is not a few rooms' luck.
_HELD_OUT_SCENES = 12


def round_name(number: int) -> str:
    return f"round_{number}"


@dataclasses.dataclass(frozen=True)
class Stage:
    """Collect, then train. `name` is also that of its split of episodes and of its checkpoint."""

    name: str
    #: The round that this stage ends. Round 0 is the second half of the warm-up.
    round: int | None
    objective: Objective
    tasks: int
    group_size: int
    epochs: int
    learning_rate: float
    replay: int = 0
    #: Pools of splits, which take turns to supply the replayed episodes.
    replay_from: tuple[tuple[str, ...], ...] = ()
    #: Its episodes are the expert's.
    imitates: bool = False
    #: The warm-up's labels are all the expert's, so it reads no reward.
    advantages: Advantages = _NO_REWARDS
    #: If set, it plays groups until it has taken this many real steps, however many `tasks` that is.
    real_steps: int | None = None
    #: The splits so far, and how many of their episodes are replayed: real ones for the world model alone, and
    #: imagined wins for the policy.
    so_far: tuple[str, ...] = ()
    world_replay: int = 0
    imagined_replay: int = 0


def stages(experiment: Experiment) -> list[Stage]:
    warmup, rounds, objective = experiment.warmup, experiment.rounds, experiment.warmup_objective
    imitation = Stage(
        IMITATION, None, objective, warmup.demonstrations, 1, warmup.epochs, warmup.learning_rate, imitates=True
    )
    reflection = Stage(
        round_name(0),
        0,
        objective,
        tasks=warmup.reflection_episodes,
        group_size=1,
        epochs=warmup.reflection_epochs,
        learning_rate=warmup.reflection_learning_rate,
        replay=warmup.replay,
        replay_from=((IMITATION,),),
    )

    def later(number: int) -> Stage:
        labelled = tuple(map(round_name, range(number if experiment.labeling.dagger else 1)))
        own = experiment.objective_of(number)
        return Stage(
            round_name(number),
            number,
            own,
            tasks=rounds.tasks,
            group_size=rounds.group_size,
            epochs=rounds.epochs,
            learning_rate=warmup.learning_rate if rounds.imitate else rounds.learning_rate,
            replay=rounds.replay,
            replay_from=((IMITATION, reflection.name),) if rounds.imitate else ((IMITATION,), labelled),
            imitates=rounds.imitate,
            advantages=experiment.advantages,
            real_steps=None if rounds.imitate else rounds.real_steps,
            world_replay=rounds.world_replay if any(term.role == WORLD_MODEL for term in own.in_force) else 0,
            imagined_replay=experiment.imagination.replay if own.has(ImaginedAction) else 0,
            so_far=(*(() if warmup.split else (IMITATION, reflection.name)), *map(round_name, range(1, number + 1))),
        )

    return [imitation, reflection, *map(later, range(1, rounds.count + 1))]


def episode_seed(stage_seed: str, group: int, member: int) -> str:
    return f"{stage_seed}/{group}/{member}"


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
