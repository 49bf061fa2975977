"""Finds the run that has finished most of a warm-up that would come out the same."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from comap_jax.distributed.hosts import Hosts
from comap_jax.experiment.plan import IMITATION, round_name
from comap_jax.experiment.settings import Experiment
from comap_jax.storage.workdir import Workdir

_READ_BY_ROUNDS = r"Rounds|Advantages|Imagination|Optimizer\.restarts|Labeling\.(branches|probes)"
_READ_BY_EVALUATION = r"Agent|World_model|Evaluation\.(test_tasks|temperature|top_p|\w+_episodes)|Prompting\.note_"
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
