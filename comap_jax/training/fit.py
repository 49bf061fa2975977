"""Trains one stage: batches in, metrics and checkpoints out."""

import itertools
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from comap_jax.data.packing import pack
from comap_jax.data.rows import Batch
from comap_jax.errors import UserError
from comap_jax.models.qwen3 import Variables
from comap_jax.training import sharding
from comap_jax.training.checkpoints import Checkpoints
from comap_jax.training.experiment import Experiment
from comap_jax.training.journal import Journal
from comap_jax.training.stages import Curriculum, Stage
from comap_jax.training.step import Trainer, TrainState

_MOST_SKIPPED_STEPS = 10


def fit(
    experiment: Experiment,
    stage: Stage,
    trainer: Trainer,
    state: TrainState,
    backbone: Variables,
    curriculum: Curriculum,
    checkpoints: Checkpoints,
    journal: Journal,
    advance: Callable[..., None],
) -> TrainState:
    """Goes on from the stage's latest checkpoint, if it has one, and otherwise from `state`, which it consumes."""
    if taken := checkpoints.steps_within(stage.name):
        state = checkpoints.state(stage.name, taken, jax.eval_shape(lambda: state), trainer.mesh)
    key = jax.random.fold_in(jax.random.key(experiment.run.seed), zlib.crc32(stage.name.encode()))
    batches = pack(
        curriculum, stage.objective.layout, experiment.packing, sharding.batch_devices(trainer.mesh)
    )
    window: list[dict[str, Any]] = []
    read, skipped, saved_at, logged_at = 0, 0, time.monotonic(), time.monotonic()

    def log(step: int) -> None:
        nonlocal skipped, logged_at
        steps = jax.device_get(window)
        metrics = _summarise(steps, time.monotonic() - logged_at)
        journal.record("train", stage.name, step, metrics)
        advance(0, f"loss {metrics['loss']:.3f}")
        window.clear()
        logged_at = time.monotonic()
        for one in steps:
            skipped = skipped + 1 if one["skipped"] else 0
            if skipped == _MOST_SKIPPED_STEPS:
                journal.flush()
                raise UserError(
                    f"The loss was not finite for {skipped} steps of {stage.name}. Lower the learning rate."
                )

    step = 0
    for step, batch in zip(itertools.count(1), batches):
        # The middle of the batch's episodes, so that neither the first rate nor the last is zero.
        progress = min(read + curriculum.episodes, 2 * curriculum.total - 1) / 2 / curriculum.total
        advance(curriculum.episodes - read)
        read = curriculum.episodes
        if step <= taken:
            continue
        rate = stage.learning_rate * experiment.optimizer.schedule(progress)
        state, metrics = trainer.step(state, backbone, batch, rate, jax.random.fold_in(key, step))
        window.append(metrics | _sizes(batch) | {"learning_rate": rate})
        if step % experiment.run.log_steps == 0:
            log(step)
            if time.monotonic() - saved_at > experiment.run.checkpoint_seconds:
                journal.flush()
                checkpoints.save(stage.name, state, step)
                saved_at = time.monotonic()
    if window:
        log(step)
    journal.flush()
    return state


def _sizes(batch: Batch) -> dict[str, int]:
    """The tokens that the trained passes read, and how many of them are padding."""
    tokens = real = 0
    for rows in batch.values():
        # Padding has position 0, and so has only the first token of a tree, which is then followed by position 1.
        positions = np.asarray(rows.trees.positions)
        tokens += int(positions.any(axis=(1, 2)).sum()) * positions[0].size
        real += np.count_nonzero(positions) + np.count_nonzero(
            (positions[..., :-1] == 0) & (positions[..., 1:] == 1)
        )
    return {"tokens": tokens, "padding": tokens - real}


def _summarise(steps: Sequence[dict[str, Any]], seconds: float) -> dict[str, float]:
    """Means over steps. A term's is over its targets, so that steps without any do not count."""
    columns = {name: np.array([step[name] for step in steps], np.float64) for name in steps[0]}
    metrics = {}
    for name, values in columns.items():
        weights = (
            columns[name.replace("loss/", "targets/")] if name.startswith("loss/") else np.ones(len(steps))
        )
        if weights.any():
            metrics[name] = float(np.average(values, weights=weights))
    return metrics | {"tokens_per_second": (metrics["tokens"] - metrics["padding"]) * len(steps) / seconds}
