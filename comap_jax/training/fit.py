"""Trains one stage: batches in, metrics and checkpoints out."""

import contextlib
import time
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from comap_jax.data.packing import pack
from comap_jax.errors import UserError
from comap_jax.models.qwen3 import Qwen3, Variables
from comap_jax.training import sharding, speed
from comap_jax.training.experiment import Experiment
from comap_jax.training.journal import Journal
from comap_jax.training.stages import Curriculum
from comap_jax.training.step import Trainer, TrainState
from comap_jax.training.workdir import Workdir

_MOST_SKIPPED_STEPS = 10
_PROFILED_STEPS = range(2, 5)


def fit(
    experiment: Experiment,
    curriculum: Curriculum,
    trainer: Trainer,
    state: TrainState,
    backbone: Variables,
    workdir: Workdir,
    journal: Journal,
    advance: Callable[..., None],
) -> TrainState:
    """Goes on from the stage's latest checkpoint, if it has one, and otherwise from `state`, which it consumes."""
    stage, run = curriculum.stage, experiment.run
    if taken := workdir.checkpoints.steps_within(stage.name):
        state = workdir.checkpoints.state(stage.name, taken, jax.eval_shape(lambda: state), trainer.mesh)
    key = jax.random.fold_in(jax.random.key(run.seed), zlib.crc32(stage.name.encode()))
    batches = pack(curriculum, stage.objective.layout, experiment.packing, sharding.batch_devices(trainer.mesh))
    meter, saved_at, step, episodes, decisions = _Meter(trainer.model), time.monotonic(), 0, 0, 0

    def log() -> None:
        metrics = meter.read()
        journal.record("train", stage.name, step, metrics)
        advance(0, f"loss {metrics['loss']:.3f}")
        if meter.skipped_in_a_row >= _MOST_SKIPPED_STEPS:
            raise UserError(
                f"The loss was not finite for {meter.skipped_in_a_row} steps of {stage.name}. Lower the learning rate."
            )

    with contextlib.ExitStack() as finishing, contextlib.ExitStack() as tracing:
        finishing.callback(journal.flush)
        for step, batch in enumerate(batches, 1):
            new_episodes, new_decisions = curriculum.episodes - episodes, curriculum.decisions - decisions
            episodes, decisions = curriculum.episodes, curriculum.decisions
            advance(new_episodes)
            if step <= taken:
                continue
            # Measured at the middle of the batch, so that neither the first rate nor the last is zero.
            progress = (episodes - max(new_episodes, 1) / 2) / curriculum.total
            rate = stage.learning_rate * experiment.optimizer.schedule(progress)

            if run.profile == stage.name and step - taken == _PROFILED_STEPS.start:
                tracing.enter_context(jax.profiler.trace(workdir.path / "tensorboard"))
                tracing.callback(meter.wait)
            state, metrics = trainer.step(state, backbone, batch, rate, jax.random.fold_in(key, step))
            meter.add(
                metrics | speed.batch_work(trainer.model, batch) | {"learning_rate": rate, "decisions": new_decisions}
            )
            if step - taken == _PROFILED_STEPS[-1]:
                tracing.close()

            if step % run.log_steps == 0:
                log()
                if time.monotonic() - saved_at > run.checkpoint_seconds:
                    journal.flush()
                    workdir.checkpoints.save(stage.name, state, step)
                    saved_at = time.monotonic()
        if meter.steps:
            log()
    return state


class _Meter:
    """Holds steps' metrics on the device until they are read, so that packing runs ahead of training."""

    def __init__(self, model: Qwen3) -> None:
        self.steps: list[dict[str, Any]] = []
        self.skipped_in_a_row = 0
        self._model, self._since = model, time.monotonic()

    def add(self, metrics: dict[str, Any]) -> None:
        self.steps.append(metrics)

    def wait(self) -> None:
        jax.block_until_ready(self.steps)

    def read(self) -> dict[str, float]:
        """Means since the last reading. A term's is over its targets, so steps without any do not count."""
        steps, self.steps = jax.device_get(self.steps), []
        seconds = time.monotonic() - self._since
        columns = {name: np.array([step[name] for step in steps], np.float64) for name in steps[0]}
        for skipped in columns["skipped"]:
            self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        work = (columns["tokens"].sum(), columns["decisions"].sum(), columns.pop("flops").sum())
        metrics = speed.rates(self._model, seconds, *work) | {"training_seconds": seconds}
        for name, values in columns.items():
            weights = columns[name.replace("loss/", "targets/")] if name.startswith("loss/") else np.ones(len(steps))
            if weights.any():
                metrics[name] = np.average(values, weights=weights)
        self._since = time.monotonic()
        return {name: float(value) for name, value in metrics.items()}
