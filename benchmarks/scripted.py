"""An environment whose messages have the workload's lengths. Workers import it, so it imports no JAX."""

from collections.abc import Sequence

from benchmarks.workload import Workload, tokens
from comap_jax import envs


def words(count: int, seed: object) -> str:
    return " ".join(f"w{token}" for token in tokens(count, seed))


class Scripted(envs.Environment):
    """Each message leaves room for the separators and stop token that go round it."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._task, self._steps = workload, "", 0

    def tasks(self, split: str) -> Sequence[str]:
        return [str(index) for index in range(self._workload.episodes)]

    def reset(self, task: str) -> envs.Observation:
        self._task, self._steps = task, 0
        return envs.Observation(words(self._workload.opening - 2, task))

    def step(self, action: str) -> envs.Observation:
        self._steps += 1
        return envs.Observation(words(self._workload.observation - 2, (self._task, self._steps)))
