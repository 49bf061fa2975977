"""`comap train` with the world model off, for `benchmarks.online`. Its arguments are a seed and a count of steps."""

import contextlib
import dataclasses
import json
import sys
import tempfile
import time
from collections.abc import Mapping
from typing import Any

import comap_jax
from benchmarks import routing
from comap_jax.api import runtime
from comap_jax.console import Console
from comap_jax.experiment import configuration
from comap_jax.run import loop
from comap_jax.run.opening import open_run
from comap_jax.settable import fixing
from comap_jax.storage.workdir import Workdir

# The run is stopped early in a long schedule, so that its learning rate is as good as constant, as TRL's is.
SETTINGS = f"""
Model.pretrained = {routing.MODEL!r}
Model.share_weights = True
Model.rematerialise = "elementwise"
Lora.rank = {routing.RANK}
Lora.alpha = {routing.ALPHA}
Env.name = "benchmarks.routing:Routing"
Env.workers = 0
Experiment.agent = @React()
Warmup.terms = []
Rounds.terms = [@PolicyGradient()]
PolicyGradient.weight = 1.0
Advantages.step_weight = 0.0
Rounds.count = 1
Rounds.steps = 10000
Rounds.lag = 0
Rounds.tasks = {routing.TASKS}
Rounds.group_size = {routing.GROUP_SIZE}
Rounds.learning_rate = {routing.LEARNING_RATE}
Run.patience = None
Prompting.policy_system = "{{instructions}}"
Prompting.world_system = ""
Prompting.context_length = 192
Prompting.draft_tokens = 4
Prompting.refined_tokens = 4
Prompting.prediction_tokens = 1
Packing.row_length = 192
Packing.batch_decisions = {routing.TASKS * routing.GROUP_SIZE}
Batching.slots = 32
Batching.lanes = 4
Batching.cache_tokens = 1024
Evaluation.dev_tasks = 1
Evaluation.test_tasks = 1
Evaluation.fixed_episodes = 1
Evaluation.audit_episodes = 0
"""


class Enough(Exception):
    pass


class Stopwatch(Console):
    def __init__(self, steps: int) -> None:
        super().__init__(quiet=True)
        self.steps, self.rewards, self.ends = steps, list[float](), list[float]()

    def step(self, number: int, total: int, figures: Mapping[str, Any]) -> None:
        self.rewards.append(figures["reward"])
        self.ends.append(time.time())
        if number == self.steps:
            raise Enough


def main(seed: int, steps: int) -> dict[str, Any]:
    experiment, config = configuration.load([], [*SETTINGS.strip().splitlines(), f"Run.seed = {seed}"])
    experiment = dataclasses.replace(experiment, optimizer=fixing(experiment.optimizer, warmup_share=0.0))
    runtime.start()
    watch = Stopwatch(steps)
    with tempfile.TemporaryDirectory() as folder, open_run(experiment, config, Workdir(folder), watch) as run:
        with contextlib.suppress(Enough):
            loop.finish(run)
        first = run.workdir.trajectories.read(run.workdir.trajectories.path("round_1", 0, 10000))
        assert [it.task for it in first[:: routing.GROUP_SIZE]] == routing.tasks_of(seed, 0)
        later = [line for line in run.log.records() if line["step"] > 1]
    working = sum(line.get("sampling_seconds", 0) + line.get("training_seconds", 0) for line in later)
    overhead = 1 - working / (watch.ends[-1] - watch.ends[0])
    return {"version": comap_jax.__version__, "rewards": watch.rewards, "seconds": watch.ends, "overhead": overhead}


if __name__ == "__main__":
    print(json.dumps(main(*map(json.loads, sys.argv[1:]))))
