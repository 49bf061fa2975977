"""Gives each agent of `alfworld_scarce` the one help of screening that needs no world model: it never repeats an
action from the same beliefs.

python -m benchmarks.no_repeats FULL_WORKDIR GIGPO_WORKDIR   # needs ALFWORLD_DATA
"""

import dataclasses
import functools
import math
import statistics
import sys

from benchmarks.machine import keep
from comap_jax.agents.policy import Decoding
from comap_jax.agents.screen import Screen
from comap_jax.api import trained
from comap_jax.run.context import RolloutContext
from comap_jax.settable import fixing


def success(workdir: str, number: str) -> float:
    run = trained.load(workdir, number, [])
    with RolloutContext(run.experiment) as context:
        terms = {"agent": fixing(Screen(), sure=math.inf), "decoding": Decoding(0.0), "predict_actions": False}
        play = dataclasses.replace(context.actor(run.prompts), **terms).play
        tasks = context.splits.tasks(run.experiment.env.test_split)
        jobs = [functools.partial(play, task=task, seed=task) for task in tasks]
        return statistics.fmean(it.success for it in context.scheduler(run.backbone, run.weights).run(jobs))


def main(full: str, gigpo: str) -> None:
    rounds = {"imitation": (gigpo, "0"), "gigpo": (gigpo, "latest"), "full": (full, "latest")}
    keep("no_repeats", {name: success(*source) for name, source in rounds.items()})


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
