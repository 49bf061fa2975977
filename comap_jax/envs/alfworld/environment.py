"""ALFWorld as an `Environment`, on our engine or on the official one."""

import abc
import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from comap_jax.envs.alfworld import thinning
from comap_jax.envs.alfworld.events import NAME
from comap_jax.envs.alfworld.expert import Expert
from comap_jax.envs.alfworld.folder import Folder
from comap_jax.envs.alfworld.language import AlfworldLanguage
from comap_jax.envs.alfworld.memory import Memory
from comap_jax.envs.alfworld.names import number_entities
from comap_jax.envs.alfworld.prior import training_prior
from comap_jax.envs.protocol import Environment, Observation
from comap_jax.envs.shared import checks, needs
from comap_jax.envs.shared.pddl.game import Game, State, read_game_file
from comap_jax.errors import UserError

#: What each game needs of its room, for all the environments of a process.
_NEEDED: dict[Path, frozenset[str]] = {}


def build(data_dir: str | os.PathLike[str] | None = None, engine: str = "native", thinned: int = 0) -> Environment:
    engines = {"native": NativeAlfworld, "official": OfficialAlfworld}
    if engine not in engines:
        raise UserError(f"Unknown engine {engine!r}. Choose from: {', '.join(engines)}.")
    checks.whole_number("alfworld's thinned", thinned, 0, 256)
    return engines[engine](Folder(data_dir), thinned)


class Alfworld(Environment):
    """The tasks, language and expert, which are the same on both engines."""

    language: AlfworldLanguage

    def __init__(self, folder: Folder, thinned: int = 0) -> None:
        self.language = AlfworldLanguage(folder.put_command())
        self._folder, self._thinned = folder, thinned
        self._memory: Memory | None = None
        self._gone = frozenset[str]()

    def tasks(self, split: str) -> Sequence[str]:
        return self._folder.tasks(split)

    def scene(self, task: str) -> str:
        """The number of its room, which ends the name of a task's folder."""
        return task.split("/")[1].rpartition("-")[2]

    def weighted(self, tasks: Sequence[str]) -> Sequence[str]:
        """Each game, and its thinned versions as GAME#1, GAME#2 and so on."""
        return [*tasks, *(f"{task}#{number}" for number in range(1, self._thinned + 1) for task in tasks)]

    def reset(self, task: str) -> Observation:
        game, _, version = task.partition("#")
        self._memory, self._gone = None, frozenset()  # A reset that fails must not leave the previous game running.
        needed = self._needed(game) if version else None
        seen = self._start(self._folder.path(game))
        if needed:
            self._gone = thinning.left_out(Memory.of_opening(seen.text).places, needed, task)
        self._memory = Memory.of_opening((seen := thinning.without(self._gone, seen)).text)
        return seen

    def step(self, action: str) -> Observation:
        memory = self._current_memory()
        is_there = self._gone.isdisjoint(NAME.findall(action))
        seen = thinning.without(self._gone, self._play(action if is_there else ""))
        self._memory = memory.after(action, seen.text, self.language.put_command)
        return seen

    def _needed(self, game: str) -> frozenset[str]:
        """Nothing, if the expert loses the game. That one is never thinned."""
        if (path := self._folder.path(game)) not in _NEEDED:
            seen, solution = self.reset(game), list[str]()
            while not seen.done and len(solution) < self.step_limit:
                solution.append(self.expert())
                seen = self.step(solution[-1])
            _NEEDED[path] = thinning.needed_by(solution) if seen.success else frozenset()
        return _NEEDED[path]

    def expert(self) -> str:
        return self._expert().command()

    def expert_thought(self) -> str:
        return self._expert().thought()

    def _expert(self) -> Expert:
        memory = self._current_memory()
        if memory.goal is None:
            raise UserError("The expert cannot read this goal. Use games with ALFWorld's templated goals.")
        prior = training_prior(self._folder.root)
        return Expert(memory, memory.goal, prior, self.language.put_command)

    def _current_memory(self) -> Memory:
        if self._memory is None:
            raise RuntimeError("No game is running: call reset first.")
        return self._memory

    @abc.abstractmethod
    def _start(self, game: Path) -> Observation: ...

    @abc.abstractmethod
    def _play(self, command: str) -> Observation: ...


class NativeAlfworld(Alfworld):
    _state: State

    def snapshot(self) -> tuple[Memory, State, frozenset[str]]:
        return self._current_memory(), self._state, self._gone

    def restore(self, saved: tuple[Memory, State, frozenset[str]]) -> None:
        self._memory, self._state, self._gone = saved

    def _start(self, game: Path) -> Observation:
        self._state, seen = _start_game(game, game.stat().st_mtime_ns)
        return seen

    def _play(self, command: str) -> Observation:
        self._state, seen = self._state.play(command)
        return seen


class OfficialAlfworld(Alfworld):
    """TextWorld's own engine, as ALFWorld sets it up: the reference for ours.

    It has no snapshots, because its state lives inside the planner's library. Reuse it: each instance loads a copy of
    the planner that is never freed.
    """

    def __init__(self, folder: Folder, thinned: int = 0) -> None:
        super().__init__(folder, thinned)
        try:
            import textworld
            from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
            from textworld.envs import PddlEnv

            self._engine = AlfredDemangler(PddlEnv(textworld.EnvInfos(admissible_commands=True, won=True)))
        except ImportError as error:
            raise needs.Missing(
                f'engine="official" needs an extra ({error}). Run: pip install ".[alfworld]"'
            ) from error

    def _start(self, game: Path) -> Observation:
        arguments = sys.argv  # The planner's translator overwrites it.
        try:
            self._engine.load(read_game_file(game))
            return _observe(self._engine.reset())
        finally:
            sys.argv = arguments

    def _play(self, command: str) -> Observation:
        return _observe(self._engine.step(command)[0])


def _observe(state: Any) -> Observation:
    won = bool(state["won"])
    return Observation(state.feedback, tuple(state["admissible_commands"]), float(won), won, won)


@functools.lru_cache(maxsize=128)
def _start_game(game: Path, modified: int) -> tuple[State, Observation]:
    """`modified` is only part of the key, so that an edited file is read again."""
    return Game.from_file(game, number_entities).start()
