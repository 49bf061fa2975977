"""Starts a run from another: a fork from any round, or the steps of a warm-up that would come out the same."""

import functools
import re
from collections.abc import Iterable

from comap_jax.backbones.backbone import Backbone
from comap_jax.errors import UserError
from comap_jax.evaluation.transitions import TRANSITIONS
from comap_jax.experiment.plan import EVALUATED, IMITATION, round_name
from comap_jax.experiment.settings import Experiment
from comap_jax.models.roles import Weights
from comap_jax.run.resources import OpenRun
from comap_jax.storage.metrics_log import MetricsLog
from comap_jax.storage.sharing import CachedWarmup
from comap_jax.storage.workdir import Workdir
from comap_jax.training.step import TrainState

_READ_BY_TRANSITIONS = re.compile(r"Env|Prompting|Evaluation\.(test_tasks|fixed_episodes)")


def take_over(run: OpenRun, cached: CachedWarmup) -> None:
    """A step's checkpoint comes last, as it does in training, so an interruption loses nothing."""
    source, theirs = cached.workdir, MetricsLog(cached.workdir.path, writes=False)
    run.hosts.lead(lambda: run.workdir.add_revisions(source.manifest()["revisions"]))
    for name in cached.splits:
        if not run.workdir.checkpoints.has(name):
            _copy_episodes(run, source, [name])
            run.log.adopt(record for record in theirs.records(stage=name) if record["event"] != "evaluate")
            run.save(name, run.restore(name, run.experiment.warmup_objective, source))
            run.console.say(f"{name}: taken from {source.path}")
    if cached.evaluated:
        splits = (TRANSITIONS, *(f"{name}_{round_name(0)}" for name in EVALUATED))
        _copy_episodes(run, source, [split for split in splits if split in source.trajectories.splits()])
        run.log.adopt(theirs.records("evaluate", round_name(0)))
        run.log.flush()
        run.hosts.lead(lambda: run.workdir.add_round(source.rounds()[0]))


def parent_weights(experiment: Experiment, backbone: Backbone, parent: Workdir, number: int) -> Weights:
    theirs, ours = parent.identity(), experiment.identity()
    kept = ("pretrained", "preset", "world_pretrained", "world_preset", "lora", "lora.rank", "lora.alpha")
    for name in (f"Model.{setting}" for setting in kept):
        if theirs.get(name, "None") != ours.get(name, "None"):
            raise UserError(f"A fork keeps its model, but {name} is {theirs.get(name)} in {parent.path}.")
    return parent.checkpoints.weights(round_name(number), backbone.shapes, backbone.mesh)


def fork(run: OpenRun, parent: Workdir, number: int, weights: Weights) -> None:
    """Takes over the parent's warm-up episodes, which rounds replay, and its weights and memories as round 0."""
    kinds = (it.identity() for it in (parent, run.workdir))
    if len({(kind["Agent"], kind.get("World_model")) for kind in kinds}) == 1 and run.experiment.remembers:
        run.hosts.lead(lambda: run.workdir.remember(round_name(0), parent.memories(round_name(number))))
    _copy_episodes(run, parent, [it for it in (IMITATION, round_name(0)) if it in parent.trajectories.splits()])
    differences = {name for name, _ in parent.identity().items() ^ run.workdir.identity().items()}
    if TRANSITIONS in parent.trajectories.splits() and not any(map(_READ_BY_TRANSITIONS.match, differences)):
        _copy_episodes(run, parent, [TRANSITIONS])
    # The real steps that the parent took to get here count for the fork too.
    spent = [{"real_steps": it["real_steps"]} for it in parent.rounds()[number : number + 1] if "real_steps" in it]
    run.log.record("collect", round_name(0), run.ends[round_name(0)], 0, spent[0] if spent else {})
    run.save(round_name(0), TrainState(weights, {}, {}))


def _copy_episodes(run: OpenRun, source: Workdir, splits: Iterable[str]) -> None:
    for split in splits:
        run.hosts.lead(functools.partial(run.workdir.trajectories.copy, source.trajectories, split))
