"""A run's world model as an environment."""

import functools
from collections.abc import Sequence

from comap_jax import envs
from comap_jax.api.inference import WorldModel
from comap_jax.api.trained import Trained, choose_round, load
from comap_jax.envs.protocol import Environment, Immutable, Observation
from comap_jax.storage.workdir import Workdir

_Moment = tuple[str, tuple[tuple[str, str], ...]]


@functools.lru_cache(maxsize=4)
def _loaded(source: str, round: int | None, written: float) -> tuple[Trained, WorldModel, Environment]:
    """One copy serves a process's environments, until the folder is `written` again. The real game is only reset."""
    trained = load(source, round)
    return trained, WorldModel(trained), envs.make(trained.experiment.env.name, **trained.experiment.env.options)


class ImaginedEnvironment(Immutable[_Moment]):
    """Tasks and openings are the real game's. Every reply, reward and end is foreseen by the run or export `source`."""

    def __init__(self, source: str, round: int | str | None = None) -> None:
        number = choose_round(run := Workdir(source), round)
        trained, self._model, self._real = _loaded(str(run.path), number, run.config.stat().mtime)
        self.language, self.step_limit = self._real.language, trained.experiment.env.max_steps or self._real.step_limit

    def tasks(self, split: str) -> Sequence[str]:
        return self._real.tasks(split)

    def scene(self, task: str) -> str:
        return self._real.scene(task)

    def weighted(self, tasks: Sequence[str]) -> Sequence[str]:
        return self._real.weighted(tasks)

    def shares(self, tasks: Sequence[str]) -> list[tuple[float, Sequence[str]]]:
        return self._real.shares(tasks)

    def reset(self, task: str) -> Observation:
        self._moment = (self._real.reset(task).text, ())
        return Observation(self._moment[0])

    def step(self, action: str) -> Observation:
        opening, turns = self._now
        seen = self._model.step(opening, action, turns)
        self._moment = (opening, (*turns, (action, seen.text)))
        return Observation(seen.text, (), seen.reward, seen.done, seen.success)
