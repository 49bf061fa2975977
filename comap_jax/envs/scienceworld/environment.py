"""ScienceWorld as an `Environment`."""

from collections.abc import Sequence

from comap_jax.envs.protocol import Environment, Observation
from comap_jax.envs.scienceworld import published, simulator
from comap_jax.envs.scienceworld.expert import next_action
from comap_jax.envs.scienceworld.language import ScienceLanguage
from comap_jax.envs.shared import checks, jvm, needs
from comap_jax.errors import UserError

_SIMPLIFICATIONS = (
    "easy",
    "noElectricalAction",
    "openContainers",
    "openDoors",
    "selfWateringFlowerPots",
    "teleportAction",
)


def build(
    task_names: Sequence[str] | None = None, simplifications: Sequence[str] = (), published_limits: bool = False
) -> Environment:
    needs.packages("scienceworld", "scienceworld", "py4j")
    jvm.java()
    from scienceworld.constants import ID2TASK

    known = tuple(ID2TASK.values())
    names = known if task_names is None else _chosen("task_names", task_names, known)
    if not names:
        raise UserError("scienceworld's task_names is empty. Leave it out to play every task.")
    simplifications = _chosen("simplifications", simplifications, _SIMPLIFICATIONS)
    if "easy" in simplifications and len(simplifications) > 1:
        raise UserError("scienceworld's simplification 'easy' stands for several, and cannot be given with others.")
    electrical = [name for name in names if "power-component" in name or "conductivity" in name]
    if electrical and "noElectricalAction" in simplifications:
        raise UserError(f"noElectricalAction makes {', '.join(electrical)} unsolvable. Leave them out of task_names.")
    checks.flag("scienceworld's published_limits", published_limits)
    return ScienceWorld(names, simplifications, published_limits)


def _chosen(option: str, given: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    listed = given if isinstance(given, list | tuple) else [given]
    if unknown := [name for name in listed if name not in known]:
        raise UserError(f"scienceworld's {option} cannot hold {unknown[0]!r}. Choose from {', '.join(known)}.")
    return tuple(name for name in known if name in listed)


class ScienceWorld(Environment):
    """It has no snapshots: a world cannot be copied, and replaying one is too slow to do at every step."""

    step_limit = 100

    def __init__(self, names: Sequence[str], simplifications: Sequence[str], published_limits: bool = False) -> None:
        #: The tasks that end themselves after so many steps, since a caller has only one limit for all.
        self._limits = {name: published.LIMITS.get(name, self.step_limit) for name in names} if published_limits else {}
        self.step_limit = max(self._limits.values(), default=self.step_limit)
        self.language = ScienceLanguage(teleports=bool({"easy", "teleportAction"} & set(simplifications)))
        self._names, self._simplifications = names, ",".join(simplifications)
        self._world: simulator.World | None = None
        self._task = ("", 0)
        self._score = 0
        #: Each action so far and its reply, from the look that gave the opening.
        self._turns: list[tuple[str, str]] = []

    def tasks(self, split: str) -> Sequence[str]:
        checks.among("scienceworld", "split", split, (*simulator.SPLITS, *published.SPLITS))
        official, count = published.SPLITS.get(split, (split, None))
        names = [name for name in self._names if split == official or name in published.LIMITS]
        return [f"{name}/{number}" for name in names for number in simulator.variations()[name][official][:count]]

    def reset(self, task: str) -> Observation:
        self._turns = []
        name, _, variation = task.partition("/")
        if name not in self._names or not variation.isdecimal() or len(variation) > 9:
            raise UserError(f"scienceworld has no task {task!r}. Its ids look like '{self._names[0]}/0'.")
        running = simulator.shared(self._simplifications)
        if self._world is None or self._world.simulator is not running:
            self._world = simulator.World(running)
        self._task, self._score = (name, int(variation)), 0
        goal = self._world.load(*self._task)
        # Points that the first look earns are paid with the first step, so that rewards sum to the score.
        view, _, _ = self._world.play("look around")
        self._turns = [("look around", view)]
        return Observation(f"{goal}\n{view}")

    def step(self, action: str) -> Observation:
        text, score, done = self._running().play(action)
        reward, self._score = (score - self._score) / 100, score
        self._turns.append((action, text))
        out_of_steps = not done and len(self._turns) - 1 == self._limits.get(self._task[0])
        return Observation(text, (), reward, done or out_of_steps, done and score == 100, out_of_steps)

    def expert(self) -> str:
        return next_action(self._running().simulator.gold_path(*self._task), self._turns)

    def close(self) -> None:
        self._world, self._turns = None, []

    def _running(self) -> simulator.World:
        if self._world is None or not self._turns:
            raise RuntimeError("No game is running: call reset first.")
        return self._world
