"""Whether a step costs more as a run grows: its time, the workdir's bytes, memory and open files, over 1,100 steps.

python -m benchmarks.growth
"""

import pathlib
import statistics
import tempfile
import time
from collections.abc import Mapping
from typing import Any

import psutil

from benchmarks.machine import keep
from comap_jax.api import runtime
from comap_jax.console import Console
from comap_jax.experiment import configuration
from comap_jax.run import loop
from comap_jax.run.opening import open_run
from comap_jax.storage.workdir import Workdir

#: Each figure is of the hundred steps around one of these, which hold one evaluation and one checkpoint.
PLACES, EPISODES = (100, 1000), 4
# Nothing is learnt, so the episodes stay alike, and a step is so short that any growth shows.
SETTINGS = f"""
Rounds.count = 11
Rounds.steps = 100
Rounds.tasks = 1
Rounds.group_size = {EPISODES}
Rounds.replay = 2
Rounds.learning_rate = 0.0
Run.patience = None
Run.keep_rounds = 1
Env.max_steps = 2
Evaluation.dev_tasks = 2
Evaluation.test_tasks = 2
Evaluation.audit_episodes = 0
"""


class Watcher(Console):
    def __init__(self, folder: pathlib.Path) -> None:
        super().__init__(quiet=True)
        self.folder, self.times, self.sizes = folder, dict[int, float](), dict[int, dict[str, int]]()

    def step(self, number: int, total: int, figures: Mapping[str, Any]) -> None:
        if any(abs(number - place) == 50 for place in PLACES):
            # Old checkpoints are deleted, so their bytes are bounded, and belong to no episode.
            files = (it for it in self.folder.rglob("*") if it.is_file() and "checkpoints" not in it.parts)
            process = psutil.Process()
            held = {"memory_mb": process.memory_info().rss // 10**6, "open_files": process.num_fds()}
            self.sizes[number] = {"bytes": sum(it.stat().st_size for it in files)} | held
        self.times[number] = time.monotonic()

    def around(self, place: int) -> dict[str, float]:
        seconds = [self.times[step + 1] - self.times[step] for step in range(place - 50, place + 49)]
        before, after = self.sizes[place - 50], dict(self.sizes[place + 50])
        written = (after.pop("bytes") - before["bytes"]) / (100 * EPISODES)
        times = {"median_seconds": statistics.median(seconds), "mean_seconds": statistics.fmean(seconds)}
        return times | {"bytes_per_episode": written} | after


def main() -> None:
    experiment, config = configuration.load(["smoke"], SETTINGS.strip().splitlines())
    runtime.start()
    loop.REPORT_SECONDS = 1e9
    with tempfile.TemporaryDirectory() as folder:
        watcher = Watcher(pathlib.Path(folder))
        with open_run(experiment, config, Workdir(folder), watcher) as run:
            loop.finish(run)
    keep("growth", {f"step_{place}": watcher.around(place) for place in PLACES})


if __name__ == "__main__":
    main()
