"""Draws the docs' pictures from the files in results/. It needs the `notebooks` extra.

python -m benchmarks.picture [WORKDIR...]

With the workdirs of `helpdesk_smollm2`'s seeds, it first keeps their steps' rewards in results/helpdesk_steps.json.
"""

import json
import pathlib
import sys

import matplotlib.pyplot as plt

from benchmarks.machine import keep
from benchmarks.tables import PAGE, experiment, mean, measured

#: Each line's label, variant, score and style.
LINES = (
    ("Full method", "full", "success_rate", {"color": "C0", "linewidth": 2.5}),
    ("The same weights, with no foresight", "full", "without_reflection.success_rate", {"color": "C0", "ls": "--"}),
    ("GiGPO", "gigpo", "success_rate", {"color": "C3"}),
    ("Online GRPO", "online_grpo", "success_rate", {"color": "C1"}),
)


def rewards(workdir: str) -> list[float]:
    lines = map(json.loads, pathlib.Path(workdir, "metrics.jsonl").read_text().splitlines())
    return [line["reward"] for line in lines if line["event"] == "step"]


def helpdesk(axes: plt.Axes) -> None:
    runs = experiment("helpdesk_smollm2")["full"]
    for run, steps in zip(runs, measured("helpdesk_steps")["rewards"], strict=True):
        colour, tested = f"C{run.seed}", [(it["step"], 100 * it["success_rate"]) for it in run.rounds]
        axes.plot(*zip(*tested, strict=True), "o-", color=colour, label=f"Seed {run.seed}", clip_on=False)
        axes.plot([100 * reward for reward in steps], color=colour, alpha=0.3, linewidth=1)
    axes.set(xlabel="Steps, of 32 episodes each", ylabel="Tickets resolved, %", xlim=(0, None), ylim=(0, 101))
    axes.set_title("SmolLM2-135M on helpdesk: unseen tasks and, faintly, training", loc="left")
    axes.text(0.98, 0.25, "The ends are of 100 tasks, and the middle of 16", ha="right", transform=axes.transAxes)


def sokoban(axes: plt.Axes) -> None:
    variants = experiment("sokoban_tiny") | experiment("sokoban_online")
    for label, variant, score, style in LINES:
        runs, rounds = variants[variant], range(len(variants[variant][0].rounds))
        steps = [mean(runs, "real_steps", number) / 1000 for number in rounds]
        seeds = [[100 * mean([run], score, number) for run in runs] for number in rounds]
        axes.plot(steps, [100 * mean(runs, score, number) for number in rounds], marker="o", label=label, **style)
        axes.fill_between(steps, list(map(min, seeds)), list(map(max, seeds)), color=style["color"], alpha=0.1, lw=0)
    axes.set(xlabel="Thousands of real steps in training", ylabel="Unseen levels solved, %")
    axes.set(xlim=(0, None), ylim=(20, 101))
    axes.set_title("Sokoban: the mean and the range of the seeds", loc="left")


if __name__ == "__main__":
    if workdirs := sys.argv[1:]:
        keep("helpdesk_steps", {"rewards": list(map(rewards, workdirs))})
    for draw in (helpdesk, sokoban):
        figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
        draw(axes)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="lower right", ncols=2)
        figure.savefig(PAGE.with_name(f"{draw.__name__}.png"), dpi=130)
