"""How long the sampler waits when each step of the game takes 50 to 2,000 ms.

python -m benchmarks.slow_steps [STEPS]
"""

import json
import pathlib
import sys
import tempfile
from typing import Any

import comap_jax
from benchmarks.machine import keep

SETTINGS = """
Env.name = "benchmarks.scripted:SlowHelpdesk"
Rounds.count = 1
Evaluation.dev_tasks = 1
Evaluation.test_tasks = 1
Evaluation.fixed_episodes = 1
"""
#: The last is as the recipe has it by default. `helpdesk_smollm2` saves a CPU most of that work.
VARIANTS = {"default": "Rounds.lag = 1", "no_lag": "Rounds.lag = 0", "all_reflect": "Rounds.reflect_every = 1"}


def measure(steps: int, binding: str) -> dict[str, Any]:
    """The first step is left out, since it compiles."""
    with tempfile.TemporaryDirectory() as folder:
        bindings = [*SETTINGS.strip().splitlines(), f"Rounds.steps = {steps}", binding]
        comap_jax.train("helpdesk_smollm2", workdir=folder, bindings=bindings)
        lines = list(map(json.loads, pathlib.Path(folder, "metrics.jsonl").read_text().splitlines()))
    later = [line for line in lines if line["event"] in ("collect", "train") and line["step"] > 1]
    seconds = {
        name: sum(line.get(f"{name}_seconds", 0) for line in later) for name in ("environment", "sampling", "training")
    }
    each = [line["environment_seconds"] for line in later if line["event"] == "collect"]
    total = sum(seconds.values())
    return {"waiting_share": seconds["environment"] / total, "step_seconds": total / len(each), "waits": each} | seconds


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 4
    keep("slow_steps", {"steps": count} | {name: measure(count, binding) for name, binding in VARIANTS.items()})
