"""The benchmarks' own games. Workers import this, so it imports no JAX."""

import functools
import random
import time
from collections.abc import Iterable, Sequence

from benchmarks.workload import Workload, tokens
from comap_jax import envs
from comap_jax.envs.helpdesk.environment import Helpdesk


def words(ids: Iterable[int]) -> str:
    return " ".join(f"w{token}" for token in ids)


@functools.cache
def _transcripts(model: str) -> list[int]:
    """Some of the expert's episodes of `household`, in the model's own tokens."""
    import transformers

    env, lines = envs.make("household"), []
    for task in env.tasks("train")[:50]:
        lines.append((observation := env.reset(task)).text)
        while not observation.done:
            lines += [action := env.expert(), (observation := env.step(action)).text]
    return transformers.AutoTokenizer.from_pretrained(model).encode("\n".join(lines), verbose=False)


class Scripted(envs.Environment):
    """Its messages have the workload's lengths. Each leaves room for the separators and stop token that go round it."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._task, self._steps = workload, "", 0

    def tasks(self, split: str) -> Sequence[str]:
        return [str(index) for index in range(self._workload.episodes)]

    def reset(self, task: str) -> envs.Observation:
        self._task, self._steps = task, 0
        return self._message(self._workload.opening, int(task) // self._workload.group)

    def step(self, action: str) -> envs.Observation:
        self._steps += 1
        return self._message(self._workload.observation, (self._task, self._steps))

    def _message(self, length: int, seed: object) -> envs.Observation:
        if not self._workload.real_text:
            return envs.Observation(words(tokens(length - 2, seed)))
        text = _transcripts(self._workload.model)
        start = random.Random(str(seed)).randrange(len(text) - length)
        return envs.Observation(words(text[start : start + length - 2]))


class SlowHelpdesk(Helpdesk):
    def step(self, action: str) -> envs.Observation:
        time.sleep(random.uniform(0.05, 2))
        return super().step(action)
