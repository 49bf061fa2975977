"""How collecting scales on the tiny model, and what foresight costs. Each row is a fresh process.

python -m benchmarks.scaling
"""

from typing import Any

from benchmarks.machine import keep
from benchmarks.speed import run
from benchmarks.workload import Workload
from comap_jax.sampling.sampler import Batching


def row(episodes: int, steps: int, foresight: bool = True) -> dict[str, Any]:
    workload = Workload("tiny", episodes, steps)
    figures = run("ours", workload, foresight=foresight, train=False, slots=min(episodes, Batching.slots))
    return {
        "episodes": episodes,
        "steps": steps,
        "ms_per_decision": 1000 * figures["collect"],
        "peak_memory_mb": figures["peak_memory_mb"],
    }


def main() -> None:
    tables = {
        "episodes": [row(episodes, 12) for episodes in (1, 4, 25, 64, 256)],
        "steps": [row(32, steps) for steps in (5, 12, 25, 50)],
        "without_foresight": row(64, 12, foresight=False),
    }
    keep("scaling", tables)


if __name__ == "__main__":
    main()
