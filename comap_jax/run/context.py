"""Where episodes are played: the environments and their tasks, and samplers for given weights."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from comap_jax import envs
from comap_jax.agents.policy import Decoding
from comap_jax.data.prompts import Prompts
from comap_jax.envs.pool import Pool
from comap_jax.errors import UserError
from comap_jax.experiment.settings import Experiment
from comap_jax.experiment.tasks import hold_out, spread
from comap_jax.models.roles import Weights
from comap_jax.rollout.episodes import Actor, Memories
from comap_jax.rollout.scheduler import Scheduler
from comap_jax.run.backbone import Backbone

#: The training tasks that are held out. It is also "dev", unless the experiment names a split of the game's so.
DEV = "held_out"


class RolloutContext(contextlib.AbstractContextManager["RolloutContext"]):
    """`make_env` overrides the experiment's environment."""

    def __init__(self, experiment: Experiment, make_env: Callable[[], envs.Environment] | None = None) -> None:
        self.experiment, settings = experiment, experiment.env
        make_env = make_env or functools.partial(envs.make, settings.name, **settings.options)
        #: Lists tasks and describes the game. It is never played.
        self.env = make_env()
        self.max_steps = settings.max_steps or self.env.step_limit
        if experiment.sees_the_future and not self.env.has_snapshots:
            raise UserError(f"An oracle or LATS needs snapshots, and this {settings.name} environment has none.")
        for name in ("near_misses", "minimal_pairs"):
            if getattr(experiment.warmup, name) and not (self.env.has_snapshots and self.env.has_expert):
                raise UserError(f"Warmup.{name} needs an expert and snapshots, and {settings.name} lacks one.")
        if experiment.labeling.dagger and not self.env.has_expert:
            raise UserError(f"Labeling.dagger asks the expert, and {settings.name} has none.")
        if experiment.rounds.imitate and not (self.env.has_expert or experiment.warmup.demonstrations_from):
            raise UserError(f"Rounds.imitate needs an expert or a file to imitate, and {settings.name} has no expert.")

        def limited(limit: int | None = settings.max_steps) -> envs.Environment:
            env = make_env()
            if limit:
                env.limit_steps(limit)
            return env

        self._pool = Pool(limited, settings.workers, settings.timeout, settings.memory_gb)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.close()
        self.env.close()

    def tasks(self, split: str) -> list[str]:
        """A split's tasks, in an order any start of which is a fair sample."""
        if split == self.experiment.env.train_split:
            return self._train_and_dev[0]
        if split == DEV or (split == "dev" and split not in self._test_splits):
            return self._train_and_dev[1]
        return spread(self._listed(split))

    @property
    def _test_splits(self) -> tuple[str, ...]:
        return self.experiment.env.test_split, *self.experiment.env.other_test_splits

    def scored_tasks(self) -> dict[str, str]:
        """Each task that a run is scored on, and its split. A score of the training split is asked for by name."""
        test, *others = self._test_splits
        splits = (DEV, test, *(it for it in others if it != self.experiment.env.train_split))
        return {task: split for split in splits for task in self.tasks(split)}

    def check_unseen(self, scored: Mapping[str, str]) -> None:
        """Refuses to score a task that is trained on."""
        for trained in {self.experiment.env.train_split, self.experiment.warmup_split}:
            if both := [task for task in self.tasks(trained) if task in scored]:
                raise UserError(
                    f"The training split {trained!r} shares {len(both)} of its tasks with the test split "
                    f"{scored[both[0]]!r}, such as {both[0]!r}. Choose splits whose ids differ."
                )

    def check_named(self, split: str) -> None:
        """Refuses "dev" where it could be either of two splits."""
        if split != "dev" or split in (self.experiment.env.train_split, *self._test_splits):
            return

        def has(name: str) -> bool:
            with contextlib.suppress(Exception):  # A game may refuse a name in any way.
                return bool(list(self.env.tasks(name)))
            return False

        if has(split) and not has(DEV):  # Some games make up tasks for every name.
            raise UserError(
                f"{self.experiment.env.name} has a split 'dev' of its own. For that, give --set 'Env.test_split = "
                f'"dev"\'. For the training tasks that a run holds out, give --split {DEV}.'
            )

    def training_tasks(self, warming_up: bool = False) -> Sequence[str]:
        """Each as often as it is to be drawn."""
        split = self.experiment.warmup_split if warming_up else self.experiment.env.train_split
        return self.env.weighted(self.tasks(split))

    def _listed(self, split: str) -> list[str]:
        tasks, name = self.env.tasks(split), self.experiment.env.name
        listed: list[Any] = list(tasks) if isinstance(tasks, Iterable) and not isinstance(tasks, str) else [None]
        if not all(isinstance(task, str) for task in listed):
            raise UserError(f"tasks({split!r}) of {name} must give a list of strings, not {repr(tasks)[:80]}.")
        if not listed:
            raise UserError(f"The split {split!r} of {name} has no tasks.")
        return listed

    @functools.cached_property
    def _train_and_dev(self) -> tuple[list[str], list[str]]:
        tasks, settings = self._listed(self.experiment.env.train_split), self.experiment.evaluation
        scene, shares = self.env.scene if settings.hold_out_scenes else None, self.env.shares(tasks)
        parts = [hold_out(own, max(1, round(share * settings.dev_tasks)), scene) for share, own in shares]
        places = {task: (at + 0.5) / len(dev) for _, dev in parts for at, task in enumerate(dev)}
        return spread([task for train, _ in parts for task in train]), sorted(places, key=places.__getitem__)

    def data_revision(self) -> str:
        """A digest of the ids of the tasks that a run uses, and of the game's instructions, and its release."""
        settings = self.experiment.env
        splits = (settings.train_split, DEV, settings.test_split, *settings.other_test_splits)
        splits += tuple(filter(None, [self.experiment.warmup.split]))
        described = repr([*map(self.tasks, splits), self.env.language.instructions])
        return f"{hashlib.sha256(described.encode()).hexdigest()[:16]} {self.env.revision}".strip()

    def scheduler(
        self, backbone: Backbone | None = None, weights: Weights | None = None, longer_by: int = 0
    ) -> Scheduler:
        """A scheduler with empty caches, that samples from `weights`, or only steps environments."""
        batching, length = self.experiment.batching, self.experiment.prompting.sampling_length + longer_by
        samplers = backbone.samplers(weights, batching, length) if backbone and weights else {}
        return Scheduler(samplers, self._pool, batching.slots, self.experiment.env.in_order)

    def actor(self, prompts: Prompts, memories: Memories | None = None, number: int = 0) -> Actor:
        return actor_of(self.experiment, number, prompts, self.env.language, self.max_steps, memories or {})


def actor_of(
    experiment: Experiment, number: int, prompts: Prompts, language: envs.Language, max_steps: int, memories: Memories
) -> Actor:
    """A round's actor, on evaluation's terms: it has no labeler, so it can only reset and step."""
    return Actor(
        experiment.agent_of(number),
        prompts,
        language,
        Decoding(experiment.evaluation.temperature, experiment.evaluation.top_p),
        max_steps,
        world_model=experiment.world_model,
        memories=memories,
        predicts_endings=experiment.predicts_endings,
    )
