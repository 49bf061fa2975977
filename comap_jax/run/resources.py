"""What the steps of a run work with."""

import dataclasses

from comap_jax.backbones.backbone import Backbone
from comap_jax.console import Console
from comap_jax.data.prompts import Prompts
from comap_jax.distributed.hosts import Hosts
from comap_jax.experiment.plan import RunStep, round_name
from comap_jax.experiment.settings import Experiment
from comap_jax.models.qwen3 import Variables
from comap_jax.models.roles import WORLD_MODEL
from comap_jax.objectives.objective import Objective
from comap_jax.rollout.episodes import Actor
from comap_jax.rollout.scheduler import Scheduler
from comap_jax.run.context import RolloutContext
from comap_jax.run.demonstrations import Demonstrations
from comap_jax.storage.metrics_log import MetricsLog
from comap_jax.storage.workdir import Workdir
from comap_jax.training.step import TrainState
from comap_jax.training.trainer import Trainer


@dataclasses.dataclass(frozen=True)
class OpenRun:
    """`open_run` makes one."""

    experiment: Experiment
    plan: list[RunStep]
    workdir: Workdir
    log: MetricsLog
    console: Console
    hosts: Hosts
    context: RolloutContext
    demonstrations: Demonstrations
    prompts: Prompts
    backbone: Backbone
    _trainers: dict[Objective, Trainer] = dataclasses.field(default_factory=dict)

    def seed(self, step: RunStep) -> str:
        return step.seed(self.experiment.run.seed)

    def trainer(self, objective: Objective) -> Trainer:
        """Steps with one objective share a compiled program."""
        if objective not in self._trainers:
            optimizer, lags = self.experiment.optimizer.build(), self.experiment.lags
            self._trainers[objective] = Trainer(self.backbone.models, objective, optimizer, lags)
        return self._trainers[objective]

    def actor(self, number: int) -> Actor:
        """The agent as a round left it."""
        return self.context.actor(self.prompts, self.workdir.memories(round_name(number)), number)

    def scheduler(self, state: TrainState) -> Scheduler:
        return self.context.scheduler(self.backbone, self.backbone.on_this_host(state.weights))

    def teacher(self, objective: Objective, state: TrainState) -> Variables | None:
        """The world model's, for sampling, if the state has one."""
        if not (term := objective.world_teacher) or term.name not in state.teachers:
            return None
        return self.backbone.on_this_host({WORLD_MODEL: state.teachers[term.name]})[WORLD_MODEL]

    @property
    def ends(self) -> dict[str, int]:
        """How many steps the checkpoint at the end of each split has learnt."""
        return {round_name(0): 0} | {step.split: step.number for step in self.plan}

    def latest_checkpoint(self) -> tuple[str | None, int, int]:
        return self.hosts.lead(lambda: self.workdir.checkpoints.latest(self.ends))

    def save(self, name: str, state: TrainState, wait: bool = True) -> None:
        self.log.flush()
        self.workdir.checkpoints.save(name, state)
        if wait:
            self.workdir.checkpoints.wait()

    def restore(self, name: str, objective: Objective, source: Workdir | None = None) -> TrainState:
        """`objective` is that of the last step that the checkpoint learnt from."""
        checkpoints, shapes = (source or self.workdir).checkpoints, self.backbone.shapes
        return checkpoints.state(name, shapes, self.trainer(objective).state_shapes(shapes), self.backbone.mesh)
