"""Where episodes are played: the environments and their tasks, and samplers for given weights."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Self

from comap_jax import envs
from comap_jax.agents.policy import Decoding
from comap_jax.backbones.backbone import Backbone
from comap_jax.data.prompts import Prompts
from comap_jax.envs.pool import Call, Pool
from comap_jax.errors import UserError
from comap_jax.experiment.settings import Experiment
from comap_jax.models.roles import Weights
from comap_jax.rollout import moves
from comap_jax.rollout.episodes import Actor, Memories
from comap_jax.rollout.scheduler import Scheduler
from comap_jax.rollout.tasks import Splits
from comap_jax.world_models.protocol import sees_the_future


class RolloutContext(contextlib.AbstractContextManager["RolloutContext"]):
    """`make_env` overrides the experiment's environment."""

    def __init__(self, experiment: Experiment, make_env: Callable[[], envs.Environment] | None = None) -> None:
        self.experiment, settings = experiment, experiment.env
        make_env = make_env or functools.partial(envs.make, settings.name, **settings.options)
        #: Lists tasks and describes the game. It is never played.
        self.env = make_env()
        self.max_steps = settings.max_steps or self.env.step_limit
        trained = settings.train_split, *filter(None, [experiment.warmup.split])
        held_out = experiment.evaluation.dev_tasks, experiment.evaluation.hold_out_scenes
        tested = settings.test_split, *settings.other_test_splits
        self.splits = Splits(self.env, settings.name, trained, tested, *held_out)
        if (experiment.sees_the_future or sees_the_future(experiment.collector_of(1))) and not self.env.has_snapshots:
            raise UserError(f"An oracle, LATS or screening needs snapshots, and this {settings.name} game has none.")
        if experiment.warmup.near_misses and not (self.env.has_snapshots and self.env.has_expert):
            raise UserError(f"Warmup.near_misses needs an expert and snapshots, and {settings.name} lacks one.")
        if experiment.labeling.dagger and not self.env.has_expert:
            raise UserError(f"Labeling.dagger asks the expert, and {settings.name} has none.")
        if experiment.rounds.imitate and not (self.env.has_expert or experiment.warmup.demonstrations_from):
            raise UserError(f"Rounds.imitate needs an expert or a file to imitate, and {settings.name} has no expert.")

        def limited(limit: int | None = settings.max_steps) -> envs.Environment:
            env = make_env()
            if limit:
                env.limit_steps(limit)
            return env

        self._pool = Pool(limited, settings.workers, settings.timeout)
        self._is_timed = settings.workers is not None or experiment.of_logs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.close()
        self.env.close()

    @property
    def is_slow(self) -> bool:
        return self._pool.is_slow

    def training_tasks(self, warming_up: bool = False) -> Sequence[str]:
        """Each as often as it is to be drawn."""
        split = self.experiment.warmup_split if warming_up else self.experiment.env.train_split
        return self.env.weighted(self.splits.tasks(split))

    def scheduler(
        self, backbone: Backbone | None = None, weights: Weights | None = None, longer_by: int = 0
    ) -> Scheduler:
        """A scheduler with empty caches, that samples from `weights`, or only steps environments."""
        if not self._is_timed:  # The pool has to see a step, or a slow game's first episodes would share one worker.
            self._is_timed = True
            with contextlib.suppress(UserError):
                for task in self.env.tasks(self.experiment.env.train_split)[:1]:
                    self._pool.submit([Call(0, moves.try_a_step, (task,))])[0].result()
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
