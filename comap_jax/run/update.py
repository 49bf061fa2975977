"""Learns from a step's episodes. One state, with its optimiser's, lives through the whole run."""

import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from comap_jax.data.packing import pack
from comap_jax.data.rows import Batch
from comap_jax.distributed import sharding
from comap_jax.errors import UserError
from comap_jax.experiment.plan import RunStep, round_name
from comap_jax.models.qwen3 import Variables
from comap_jax.objectives.objective import Objective
from comap_jax.objectives.term import Term
from comap_jax.run.dataset import Dataset
from comap_jax.run.monitor import Cadence
from comap_jax.run.resources import OpenRun
from comap_jax.storage.checkpoints import within
from comap_jax.storage.metrics_log import Record
from comap_jax.training.meter import Meter, batch_work
from comap_jax.training.step import TrainState

_MOST_SKIPPED_UPDATES = 10
_PROFILED_UPDATES = range(2, 5)


class Learner:
    """It goes on from the latest sound checkpoint. `state` has learnt `steps` steps, and some updates of the next."""

    def __init__(self, run: OpenRun) -> None:
        self._run, self._saving = run, Cadence(run.experiment.run.checkpoint_seconds)
        self._meter = Meter(run.backbone.model)
        name, self.steps, self._updates = run.latest_checkpoint()
        self._saved = self.steps, self._updates
        self._imagined = _imagined_in(it for it in run.log.records("collect") if it["step"] <= self.steps)
        #: The objective that the state has the weights, teachers and moments for.
        self._fitted: Objective | None = None
        if name:
            last = run.plan[self.steps - (not self._updates)] if any(self._saved) else None
            self.state = run.restore(name, last.objective if last else Objective(()))
            self._fitted = last.objective if last and self._updates else None
        else:
            self.state = TrainState(run.backbone.initial_weights(run.experiment.run.seed), {}, {})
            if not run.plan or run.plan[0].round:
                self.save(round_name(0))

    def save(self, split: str | None = None) -> None:
        """Saves the end of a split, or else begins to save wherever the run has got to."""
        place = self.steps, self._updates
        if split or place != self._saved:
            self._run.save(split or within(*place), self.state, wait=bool(split))
        self._saved = place

    def begin(self, step: RunStep, shards: int) -> Iterator[int]:
        """The step's updates, each made as it is asked for. `shards` is how many each step of its split has."""
        self._imagined += _imagined_in(self._run.log.of_step("collect", step.number))
        if step.objective.learners:
            self._prepare(step)
            self.state = self._run.trainer(step.objective).begun(self.state if self._updates else self.state.ended())
        return self._updates_of(step, shards)

    def _updates_of(self, step: RunStep, shards: int) -> Iterator[int]:
        run = self._run
        if step.objective.learners:
            step = dataclasses.replace(step, imagined_replay=min(step.imagined_replay, 2 * self._imagined))
            dataset = self._dataset(step, shards, run.seed(step))
            with run.console.progress(f"{step.split}: train", dataset.total, announce=step.of == 1) as advance:
                yield from self._learn(step, dataset, advance)
        self.state, self.steps, self._updates = self.state.ended() if step.ends_split else self.state, step.number, 0

    def _prepare(self, step: RunStep) -> None:
        """Gives the state what a new objective needs. Teachers start as copies, and live as long as their objective."""
        run, objective, trainer = self._run, step.objective, self._run.trainer(step.objective)
        before = run.plan[step.number - 2] if step.number > 1 else None
        restarts = run.experiment.optimizer.restarts and not (step.index or self._updates)
        if restarts or self._fitted != objective:
            kept = before and before.round and before.objective == objective
            teachers = self.state.teachers if kept else {}
            moments = {} if restarts else self.state.optimizer
            self.state, self._fitted = trainer.start(self.state.weights, teachers, moments), objective

        def past(term: Term) -> Iterator[Variables]:
            if before and before.split in (splits := run.workdir.trajectories.splits()):
                only = Objective((term,), shared=objective.shared)
                alone = dataclasses.replace(before, objective=only, epochs=1, imagined_replay=0)
                batches = self._batches(self._dataset(alone, len(splits[before.split]) // before.of, step.split))
                yield from trainer.gradients(alone.objective, self.state, run.backbone.frozen, batches)

        for learner, penalty in objective.penalised if not (step.index or self._updates) else ():
            teachers = self.state.teachers | penalty.start(self.state.weights[learner], past)
            self.state = trainer.start(self.state.weights, teachers, self.state.optimizer)

    def _learn(self, step: RunStep, dataset: Dataset, advance: Any) -> Iterator[int]:
        """Every host packs every batch, so they agree on the updates, and a run resumes on any number of them."""
        run, meter = self._run, self._meter
        settings, trainer = run.experiment.run, run.trainer(step.objective)
        resumed, episodes, decisions, (start, stop) = self._updates, 0, 0, step.span

        def log() -> None:
            if meter.updates:
                run.log.record("train", step.split, step.number, self._updates, metrics := meter.read())
                advance(0, f"loss {metrics['loss']:.3f}")
            if meter.skipped_in_a_row >= _MOST_SKIPPED_UPDATES:
                raise UserError(f"The loss was not finite {meter.skipped_in_a_row} times. Lower the learning rate.")

        meter.restart()
        with contextlib.ExitStack() as tracing:
            # The last turn has no batch, so that even a step with no updates can save and stop.
            for update, batch in enumerate(itertools.chain(self._batches(dataset), [None]), 1):
                new_episodes, new_decisions = dataset.episodes - episodes, dataset.decisions - decisions
                episodes, decisions = dataset.episodes, dataset.decisions
                advance(new_episodes)
                if update <= resumed or (batch is None and update > 1):
                    continue
                # This comes after packing, since on several hosts it waits for the last update to end.
                saves, stopped = run.hosts.vote(not meter.updates and self._saving.is_due())
                if saves:
                    log()
                    self.save()
                if stopped:
                    raise stopped
                if batch is None:
                    break

                # Measured at the middle of the batch, so that neither the first rate nor the last is zero.
                progress = start + (stop - start) * (episodes - max(new_episodes, 1) / 2) / dataset.total
                rate = step.learning_rate * run.experiment.optimizer.schedule(progress)
                if (settings.profile, step.index, update - resumed) == (step.split, 0, _PROFILED_UPDATES.start):
                    tracing.enter_context(jax.profiler.trace(run.workdir.path / "tensorboard"))
                    tracing.callback(meter.wait)
                seed = zlib.crc32(f"{run.seed(step)}/{update}".encode())
                self.state, metrics = trainer.step(self.state, run.backbone.frozen, batch, rate, seed)
                self._updates, work = update, batch_work(trainer.model, batch)
                meter.add(metrics | work | {"learning_rate": rate, "decisions": new_decisions})
                if update - resumed == _PROFILED_UPDATES[-1]:
                    tracing.close()
                if update % settings.log_steps == 0:
                    log()
                if run.experiment.lags and run.context.is_slow:  # The sampler may have work again once this ends.
                    meter.wait()
                with meter.paused():
                    yield update
            log()

    def _dataset(self, step: RunStep, shards: int, seed: str) -> Dataset:
        run, decisions = self._run, self._run.experiment.packing.batch_decisions
        return Dataset(step, run.workdir.trajectories, shards, run.prompts, seed, decisions)

    def _batches(self, dataset: Dataset) -> Iterator[Batch]:
        layout, run = dataset.step.objective.layout, self._run
        return pack(dataset, layout, run.experiment.rows, sharding.row_shards(run.backbone.mesh))


def _imagined_in(shards: Iterable[Record]) -> int:
    return round(sum(shard.get("imagined_episodes") or 0 for shard in shards))
