"""Games from other libraries, in which a task is a seed."""

import contextlib
import random
import re
from collections.abc import Iterator, Sequence

import numpy as np

from comap_jax.envs.protocol import Environment, Language, Observation
from comap_jax.envs.shared import checks
from comap_jax.errors import UserError

_FIRST_TEST_SEED = 10**9


class Seeded(Environment):
    """`actions` are offered as admissible at every step, for a model from scratch to try."""

    def __init__(
        self, language: Language, instructions: str, train_tasks: int, test_tasks: int, actions: Sequence[str] = ()
    ) -> None:
        if isinstance(actions, str) or not all(isinstance(action, str) for action in actions):
            raise UserError(f'Env.actions must be a list of texts, such as ["1", "2"], not {actions!r}.')
        self._seeds = {"train": range(train_tasks), "test": range(_FIRST_TEST_SEED, _FIRST_TEST_SEED + test_tasks)}
        self.language, self._actions, self._return = language, tuple(actions), 0.0
        language.instructions = instructions

    def tasks(self, split: str) -> Sequence[str]:
        checks.among(f"A {type(self).__name__} environment", "split", split, self._seeds)
        return [f"seed/{seed}" for seed in self._seeds[split]]

    def _begin(self, task: str) -> int:
        """The task's seed."""
        if not (match := re.fullmatch(r"seed/(\d+)", task)):
            raise UserError(f"There is no task {task!r}. Take an id from env.tasks(split).")
        self._return = 0.0
        return int(match[1])

    def _reply(self, text: str, reward: float, done: bool, winning_return: float) -> Observation:
        """For a game that does not say whether it was won."""
        self._return += reward
        return Observation(text, self._actions, reward, done, done and self._return >= winning_return - 1e-6)


class OwnRandomness:
    """Gives a game its own state of Python's and NumPy's global generators, since one process plays many in turn."""

    def __init__(self, seed: int) -> None:
        self._states = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        (python, numpy), self._states = self._states, (random.getstate(), np.random.get_state())
        random.setstate(python)
        np.random.set_state(numpy)
