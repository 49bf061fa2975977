"""Gives a baseline that only imitates as much to train on as another run's rounds had."""

import math
import random
import statistics
from collections.abc import Sequence

import numpy as np

from comap_jax.data.episode import Episode
from comap_jax.data.prompts import Prompts
from comap_jax.data.trees import merge
from comap_jax.experiment.plan import IMITATION, round_name
from comap_jax.experiment.settings import Experiment
from comap_jax.objectives.advantages import decisions
from comap_jax.storage.metrics_log import MetricsLog
from comap_jax.storage.workdir import Workdir

#: An episode's cost is estimated from a sample, so the baseline gets a little more.
_MARGIN = 1.03


def matching(reference: Workdir, baseline: Experiment, prompts: Prompts) -> dict[str, int]:
    """Settings of `Rounds` that spend the reference's expert queries on new demonstrations, as far as its training
    tokens allow, and the tokens that are left on training again on all there are."""
    store, rounds = reference.trajectories, [round_name(scores["round"]) for scores in reference.rounds()[1:]]
    tokens, queries = (
        _MARGIN * spent / max(baseline.rounds.count * baseline.rounds.steps, 1)
        for spent in MetricsLog(reference.path, writes=False).spent(rounds)
    )
    samples = {split: store.read(store.shards(split)[0]) for split in (IMITATION, round_name(0))}
    cost = {split: _tokens_each(episodes, baseline, prompts) for split, episodes in samples.items()}
    sizes = {split: sum(store.splits()[split]) for split in samples}

    price = statistics.fmean(episode.expert_queries for episode in samples[IMITATION])
    affordable = queries / price if price else 0
    new = max(1, math.ceil(min(affordable, tokens / cost[IMITATION])))
    replayed_cost = statistics.fmean(cost.values(), list(sizes.values()))
    epochs = max(1, int(tokens / (new * cost[IMITATION] + sum(sizes.values()) * replayed_cost)))
    replay = max(0, math.ceil((tokens / epochs - new * cost[IMITATION]) / replayed_cost))
    return {"tasks": new, "group_size": 1, "epochs": epochs, "replay": replay}


def _tokens_each(episodes: Sequence[Episode], baseline: Experiment, prompts: Prompts) -> float:
    objective, total = baseline.round_objective, 0
    for episode in episodes:
        made = decisions(episode, [0.0] * len(episode.steps), prompts, baseline.advantages, random.Random(0))
        examples = [example for decision in made for example in objective.examples(decision)]
        for terms in objective.layout.values():
            pieces = merge((pair for pair in examples if pair[0] in terms), baseline.packing.row_length)
            total += sum(np.size(piece.trees.tokens) for piece in pieces)
    return total / len(episodes)
