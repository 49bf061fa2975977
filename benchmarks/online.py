"""Plain GRPO on one game, here and in TRL's GRPOTrainer: the learning curves, and the time to TRL's final score.

python -m benchmarks.online [--json] [--seeds 0 1 2] [--steps 12]
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from typing import Any

from benchmarks.machine import figures_of, keep

#: A score is the mean reward of this many steps, over all seeds.
WINDOW = 3


def curve(contender: str, seed: int, steps: int) -> dict[str, Any]:
    """Each step's mean reward, and the seconds from starting the process to the step's end."""
    began = time.time()
    figures = figures_of(["-m", f"benchmarks.contenders.{contender}"], [seed, steps])
    return figures | {"seed": seed, "seconds": [ended - began for ended in figures["seconds"]]}


def means(runs: Sequence[dict[str, Any]], name: str) -> list[float]:
    return [statistics.fmean(values) for values in zip(*(run[name] for run in runs), strict=True)]


def scores(runs: Sequence[dict[str, Any]]) -> dict[int, float]:
    rewards = means(runs, "rewards")
    return {step: statistics.fmean(rewards[step - WINDOW : step]) for step in range(WINDOW, len(rewards) + 1)}


def compared(ours: Sequence[dict[str, Any]], theirs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    steps, trl_seconds = len(theirs[0]["rewards"]), means(theirs, "seconds")[-1]
    target = scores(theirs)[steps]
    reached = next((step for step, score in scores(ours).items() if score >= target), None)
    seconds = reached and means(ours, "seconds")[reached - 1]
    return {
        "time_to_score_vs_trl": seconds and seconds / trl_seconds,
        "trl": {
            "final_score": target,
            "mean_reward": statistics.fmean(means(theirs, "rewards")),
            "seconds": trl_seconds,
        },
        "ours": {
            "score_at_the_same_step": scores(ours)[steps],
            "mean_reward": statistics.fmean(means(ours, "rewards")[:steps]),
            "steps_to_score": reached,
            "seconds_to_score": seconds,
            "share_not_sampling_or_training": statistics.fmean(run["overhead"] for run in ours),
        },
        "runs": {"ours": ours, "trl": theirs},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print every figure, and keep them in results/")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=12, help="TRL's; ours goes on for half as many more")
    arguments = parser.parse_args()
    steps = {"online_ours": arguments.steps * 3 // 2, "online_trl": arguments.steps}
    runs = [[curve(name, seed, count) for name, count in steps.items()] for seed in arguments.seeds]
    result = compared(*zip(*runs, strict=True))
    if arguments.json:
        keep("online", result)
    else:
        print(*(f"{name}: {value}" for name, value in result.items() if name != "runs"), sep="\n")


if __name__ == "__main__":
    main()
