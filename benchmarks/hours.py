"""Estimates the times in docs/reproduce.md, by scaling the plans in results/plans.json. It compiles nothing.

python -m benchmarks.hours
"""

import json

from benchmarks.machine import RESULTS
from benchmarks.plans import RESULT as PLANS
from comap_jax.experiment import configuration
from comap_jax.models.config import HUB_PRESETS, preset
from comap_jax.models.qwen3 import Qwen3
from comap_jax.planning import roofline, workload
from comap_jax.planning.topologies import Topology
from comap_jax.planning.workload import Workload
from comap_jax.training.meter import batch_work

SLICE = Topology.named("v5e-16")
#: The size of an episode, which is a guess, and the tasks of the largest split that is scored.
BENCHMARKS = {
    "alfworld": (Workload(), 140),
    "scienceworld": (Workload(steps=32, opening=192, action=8, observation=48), 211),
    "webshop": (Workload(steps=8, opening=64, action=24, observation=384), 500),
    "stabletoolbench": (Workload(steps=5, opening=1024, action=96, observation=256), 255),
}


def estimate(config: str, size: str, episode: Workload, scored: int) -> dict[str, float]:
    """A step is taken to cost as much for each useful FLOP as the one that was compiled for ALFWorld."""
    plans = json.loads(PLANS.read_text())
    plan = plans[f"comap plan --config alfworld_qwen3_{size.lower()} --config pod --topology {SLICE.name}"]
    experiment, _ = configuration.load([config], [])
    model = Qwen3(preset(HUB_PRESETS[f"Qwen/Qwen3-{size}"]), lora=experiment.model.lora)
    prompts, rows = workload.stand_in_prompts(experiment, episode), plan["mesh"]["fsdp"]
    batches, decisions = workload.batches(experiment, experiment.round_objective, episode, prompts, rows)
    flops = sum(batch_work(model, batch)["flops"] for batch in batches) / len(batches) / decisions
    to_train = flops * plan["roofline_estimate"]["step_seconds"] / plan["step"]["useful_flops"]
    weight_bytes = plan["memory"]["sampling"]["sampler_copy"]
    to_sample = roofline.decision_seconds(experiment, model.shape, episode, weight_bytes, SLICE)
    run = roofline.run_seconds(experiment, episode, SLICE.hosts, to_train, to_sample)
    return {"training_hours": run["run_seconds"] / 3600, "scoring_minutes": scored * episode.steps * to_sample / 60}


def main() -> None:
    result = {
        name: {size: estimate(f"table1/{name}", size, *sizes) for size in ("4B", "8B")}
        for name, sizes in BENCHMARKS.items()
    }
    print(text := json.dumps(result, indent=1))
    (RESULTS / "hours.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
