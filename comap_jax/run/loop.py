"""The loop: take a batch of episodes from the sources, update, repeat. Whatever is finished is not done again."""

import contextlib
import functools
import itertools

from comap_jax.errors import Stopped
from comap_jax.experiment.plan import RunStep
from comap_jax.run import monitor
from comap_jax.run.evaluation import evaluate, report
from comap_jax.run.resources import OpenRun
from comap_jax.run.sources import collect
from comap_jax.run.update import Learner
from comap_jax.storage.tracking import tracked

REPORT_SECONDS = 120.0


def finish(run: OpenRun) -> None:
    if len(run.workdir.rounds()) > run.experiment.rounds.count:
        return
    with contextlib.ExitStack() as running:
        if run.experiment.run.wandb and run.hosts.leads:
            run.log.mirror = running.enter_context(tracked(run.experiment, run.workdir))
        running.enter_context(run.hosts.catching_signals())
        running.callback(run.log.flush)
        running.callback(run.workdir.checkpoints.wait)

        learner, reporting = Learner(run), monitor.Cadence(REPORT_SECONDS, at_once=True)
        if (number := len(run.workdir.rounds())) in run.workdir.checkpoints.rounds():
            evaluate(run, number, learner.state)

        shards = 0
        for step, following in itertools.zip_longest(steps := run.plan[learner.steps :], steps[1:]):
            if monitor.has_learnt_all(run, step):
                break
            try:
                if not (shards and step.lags):  # Else it was played while the last step was learnt.
                    shards = collect(run, step, learner.state)
                _remember(run, step, learner)
                updates = monitor.recorded(run, step, learner.begin(step, shards))
                if following and following.lags:
                    collect(run, following, learner.state, meanwhile=updates)
                for _ in updates:
                    pass
            except Stopped:
                learner.save()
                raise

            if step.ends_split:
                learner.save(step.split)
            if step.ends_split and step.round is not None:
                evaluate(run, step.round, learner.state)
            if step.round is not None and reporting.is_due():
                report(run)
        report(run)


def collect_next(run: OpenRun) -> RunStep | None:
    """Collects the episodes of the first step that has not been learnt."""
    if len(run.workdir.rounds()) > run.experiment.rounds.count:
        return None
    with run.hosts.catching_signals():
        learner = Learner(run)
        if step := next(iter(run.plan[learner.steps :]), None):
            collect(run, step, learner.state)
            run.log.flush()
    return step


def _remember(run: OpenRun, step: RunStep, learner: Learner) -> None:
    """An agent or a world model that keeps a memory learns it from each round's episodes."""
    if not (step.round and step.ends_split and run.experiment.remembers) or run.workdir.memories(step.split):
        return
    real = [episode for episode in run.workdir.trajectories.episodes(step.split) if not episode.imagined]
    job = functools.partial(run.actor(step.round - 1).learn, episodes=real, seed=f"{run.seed(step)}/memory")
    scheduler = run.scheduler(learner.state)
    (memories,) = run.hosts.each(lambda: scheduler.run(run.hosts.share([job])))
    run.hosts.lead(lambda: run.workdir.remember(step.split, memories))
