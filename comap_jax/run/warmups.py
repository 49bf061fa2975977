"""Starts a run from another: a fork from any round, or the steps of a warm-up that would come out the same."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from comap_jax.backbones.backbone import Backbone
from comap_jax.distributed.hosts import Hosts
from comap_jax.errors import UserError
from comap_jax.evaluation.transitions import TRANSITIONS
from comap_jax.experiment.plan import EVALUATED, IMITATION, round_name
from comap_jax.experiment.settings import Experiment
from comap_jax.models.roles import Weights
from comap_jax.run.resources import OpenRun
from comap_jax.storage.metrics_log import MetricsLog
from comap_jax.storage.workdir import Workdir
from comap_jax.training.step import TrainState

_READ_BY_ROUNDS = (
    r"Rounds|Advantages|Imagination|Optimizer\.restarts"
    r"|Labeling\.(branches|probes)"
)
_READ_BY_EVALUATION = r"Agent|World_model|Evaluation\.(test_tasks|temperature|top_p|\w+_episodes)|Prompting\.note_"
_READ_BY_TRANSITIONS = re.compile(r"Env|Prompting|Evaluation\.(test_tasks|fixed_episodes)")
_READ_BY_REFLECTION = r"Decoding|Labeling|Warmup\.(reflection_|replay)"


@dataclasses.dataclass(frozen=True)
class CachedWarmup:
    workdir: Workdir
    #: The splits whose episodes and weights to take.
    splits: tuple[str, ...]
    #: The warm-up's evaluation too.
    evaluated: bool


def best_cached(experiment: Experiment, revisions: Mapping[str, Any], others: Iterable[Workdir]) -> CachedWarmup | None:
    """The run that has the most to give. `revisions` are those of the data and the pretrained weights."""
    runs = list(others)
    # One host looks, since a run that is still going could look different to each.
    seen = Hosts().lead(lambda: [_offer(experiment, revisions, run) if run.started else ((), False) for run in runs])
    offers = (CachedWarmup(run, *offer) for run, offer in zip(runs, seen, strict=True))
    return max((o for o in offers if o.splits), key=lambda offer: (len(offer.splits), offer.evaluated), default=None)


def settings_of_imitation(experiment: Experiment) -> dict[str, str]:
    """Runs that agree in these can share the warm-up's first step, or more."""
    later = "|".join((_READ_BY_ROUNDS, _READ_BY_EVALUATION, _READ_BY_REFLECTION))
    return {name: value for name, value in experiment.identity().items() if not re.match(later, name)}


def _offer(experiment: Experiment, revisions: Mapping[str, Any], other: Workdir) -> tuple[tuple[str, ...], bool]:
    manifest, ours = other.manifest(), experiment.identity()
    theirs = other.identity()
    differences = {name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)}
    if experiment.warms_up_as_one:
        differences.discard("Model.share_weights")
    splits: list[str] = []

    def alike(*but_for: str) -> bool:
        return all(re.match("|".join((_READ_BY_ROUNDS, *but_for)), name) for name in differences)

    if not manifest["parent"] and revisions.items() <= manifest["revisions"][0].items():
        if alike(_READ_BY_EVALUATION, _READ_BY_REFLECTION) and other.checkpoints.has(IMITATION):
            splits.append(IMITATION)
        if splits and alike(_READ_BY_EVALUATION) and other.checkpoints.has(round_name(0)):
            splits.append(round_name(0))
    return tuple(splits), alike() and bool(other.rounds())


def take_over(run: OpenRun, cached: CachedWarmup) -> None:
    """A step's checkpoint comes last, as it does in training, so an interruption loses nothing."""
    source, theirs = cached.workdir, MetricsLog(cached.workdir.path, writes=False)
    run.hosts.lead(lambda: run.workdir.add_revisions(source.manifest()["revisions"]))
    for name in cached.splits:
        if not run.workdir.checkpoints.has(name):
            _copy_episodes(run, source, [name])
            run.log.adopt(record for record in theirs.records(stage=name) if record["event"] != "evaluate")
            _save(run, name, run.restore(name, run.experiment.warmup_objective, source))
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
    _save(run, round_name(0), TrainState(weights, {}, {}))


def _save(run: OpenRun, name: str, state: TrainState) -> None:
    run.log.flush()
    run.workdir.checkpoints.save(name, state)
    run.workdir.checkpoints.wait()


def _copy_episodes(run: OpenRun, source: Workdir, splits: Iterable[str]) -> None:
    for split in splits:
        run.hosts.lead(functools.partial(run.workdir.trajectories.copy, source.trajectories, split))
