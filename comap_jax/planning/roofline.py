"""Times at the chips' published peak rates. They are estimates, and real ones will be longer."""

import math

from comap_jax.experiment.plan import plan
from comap_jax.experiment.settings import Experiment
from comap_jax.models.config import Architecture
from comap_jax.models.flops import useful_flops
from comap_jax.planning.hlo import Tally
from comap_jax.planning.topologies import Topology
from comap_jax.planning.workload import REFLECTION_SHARE, Workload


def step_seconds(work: Tally, topology: Topology) -> dict[str, float]:
    """Arithmetic and collectives, which at best overlap. A ring carries data both ways, and an all-reduce twice."""
    carried = sum(totals["bytes"] * (2 if kind == "all-reduce" else 1) for kind, totals in work.collectives.items())
    seconds = {
        "arithmetic_seconds": work.flops / topology.chip.flops,
        "collective_seconds": carried / (2 * topology.chip.link_bytes_per_second),
    }
    return seconds | {"step_seconds": max(seconds.values())}


def decision_seconds(
    experiment: Experiment, shape: Architecture, workload: Workload, weight_bytes: float, topology: Topology
) -> float:
    """One host's time for a decision, with every lane in use. A call reads a chip's `weight_bytes` and its cache."""
    batching, chip, chips = experiment.batching, topology.chip, math.gcd(topology.chips_per_host, shape.kv_heads)
    turn = workload.action + workload.observation
    history = min(2 * workload.opening + turn * workload.steps / 2, experiment.prompting.context_length)
    lane_bytes = 4 * shape.layers * shape.kv_heads * shape.head_dim * history / chips

    def token_seconds(lanes: int, tokens: int, targets: int) -> float:
        arithmetic = useful_flops(shape, tokens, tokens * history, targets) / chips / chip.flops
        return max(arithmetic, (weight_bytes + lanes * lane_bytes) / chip.hbm_bytes_per_second) / tokens

    lanes, pieces = min(batching.lanes, batching.slots), batching.prefill_lanes
    written, read = turn * (1 + REFLECTION_SHARE), 3 * turn + 4 * workload.opening / workload.steps
    to_write, to_read = token_seconds(lanes, lanes, lanes), token_seconds(pieces, pieces * batching.prefill_length, 0)
    return written * to_write + read * to_read


def run_seconds(
    experiment: Experiment, workload: Workload, hosts: int, to_train: float, to_sample: float
) -> dict[str, float]:
    """The whole run, from the seconds that a decision takes to train on, and to sample on one host."""
    evaluation, trained, played = experiment.evaluation, 0.0, 0.0
    # Nothing is known of the test split here, so one that is played whole is taken to be like the development split.
    evaluated = evaluation.dev_tasks + (evaluation.test_tasks or evaluation.dev_tasks) + evaluation.fixed_episodes
    for step in plan(experiment, warms_up=experiment.warmup.demonstrations > 0):
        episodes = step.tasks * step.group_size
        trained += step.epochs * (episodes + step.replay)
        if step.round is not None:
            shard = min(episodes, experiment.run.shard_episodes)
            played += shard * math.ceil(episodes / shard / hosts) + math.ceil(evaluated / hosts) * step.ends_split
    seconds = {
        "training_seconds": trained * workload.steps * to_train,
        "sampling_seconds": played * workload.steps * to_sample,
    }
    return seconds | {"run_seconds": sum(seconds.values())}
