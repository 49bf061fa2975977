"""The generated household games as an `Environment`."""

from collections.abc import Sequence

from comap_jax.envs.household.expert import Expert
from comap_jax.envs.household.generator import Generator
from comap_jax.envs.household.language import HouseholdLanguage
from comap_jax.envs.household.rules import KINDS
from comap_jax.envs.pddl.game import Game, State
from comap_jax.envs.protocol import Environment, Observation


def build(
    places: int = 6,
    items: int = 5,
    kinds: Sequence[str] = KINDS,
    train_tasks: int = 6000,
    test_tasks: int = 300,
) -> Environment:
    kinds = (kinds,) if isinstance(kinds, str) else tuple(kinds)
    return Household(Generator(places, items, kinds, train_tasks, test_tasks))


class Household(Environment):
    language = HouseholdLanguage()

    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._episode: tuple[State, Expert] | None = None

    def tasks(self, split: str) -> Sequence[str]:
        return self._generator.tasks(split)

    def reset(self, task: str) -> Observation:
        self._episode = None  # A reset that fails must not leave the previous game running.
        state, seen = Game(self._generator.game(task), task).start()
        self._episode = state, Expert.of_opening(seen.text)
        return seen

    def step(self, action: str) -> Observation:
        state, expert = self._running()
        state, seen = state.play(action)
        self._episode = state, expert.after(seen.text)
        return seen

    def snapshot(self) -> tuple[State, Expert]:
        return self._running()

    def restore(self, saved: tuple[State, Expert]) -> None:
        self._episode = saved

    def expert(self) -> str:
        return self._running()[1].command()

    def _running(self) -> tuple[State, Expert]:
        if self._episode is None:
            raise RuntimeError("No game is running: call reset first.")
        return self._episode
