"""The official simulator. One JVM holds the worlds of all the environments in a process."""

import contextlib
import functools
from typing import Any

from comap_jax.envs.shared.jvm import Jvm, assign
from comap_jax.errors import UserError

SPLITS = ("train", "dev", "test")
#: The simulator walks sets of objects in the order of their identity hashes. With those constant, a game repeats.
_FLAGS = ("-XX:+UnlockExperimentalVMOptions", "-XX:hashCode=2")


def _start() -> Jvm:
    from scienceworld.constants import JAR_PATH

    return Jvm(JAR_PATH, _FLAGS)


@functools.cache
def variations() -> dict[str, dict[str, tuple[int, ...]]]:
    """The official variations of each task, by split. A process that only lists them keeps no JVM."""
    with contextlib.closing(_start()) as jvm:
        interface, found = jvm.classes.scienceworld.runtime.pythonapi.PythonInterface(), {}
        for name in list(interface.getTaskNames()):
            assign(interface, "taskStr", name)
            lists = {split: getattr(interface, f"getVariations{split.title()}")() for split in SPLITS}
            # As text, a list crosses in one call.
            found[name] = {
                split: tuple(map(int, listed.toString()[1:-1].split(","))) for split, listed in lists.items()
            }
        return found


class Simulator:
    """It was written for one world at a time, and keeps a random generator and a count of objects in globals.

    So each world has its own values of the two, which are put in place when its turn comes.
    """

    def __init__(self, simplifications: str) -> None:
        self.jvm, self.simplifications = _start(), simplifications
        classes = self.jvm.classes
        self._identifiers = getattr(getattr(classes.util, "UniqueIdentifier$"), "MODULE$")
        self._random = getattr(getattr(classes.scala.util, "Random$"), "MODULE$")
        self._generator_field = self._random.getClass().getSuperclass().getDeclaredField("self")
        self._generator_field.setAccessible(True)
        self._playing: World | None = None
        self._rehearsal = World(self)
        self.gold_path = functools.cache(self._rehearsal.find_gold_path)

    def turn_to(self, world: "World") -> None:
        if world is self._playing:
            return
        if self._playing:
            self._playing.objects = self._identifiers.count()
        self._generator_field.set(self._random, world.generator)
        assign(self._identifiers, "count", world.objects)
        self._playing = world


class World:
    """One game at a time."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        self.generator, self.objects = simulator.jvm.classes.java.util.Random(), 0
        simulator.turn_to(self)
        self._interface: Any = simulator.jvm.classes.scienceworld.runtime.pythonapi.PythonInterface()

    def load(self, name: str, variation: int) -> str:
        """Starts a game, and gives its task."""
        self._load(name, variation)
        # It holds the objects of every variation of every task, and the next load makes it again.
        assign(self._interface, "taskMaker", None)
        return self._interface.getTaskDescription()

    def play(self, action: str) -> tuple[str, int, bool]:
        """The reply, the score out of 100, and whether the game is over."""
        self.simulator.turn_to(self)
        text, score = self._interface.step(action), round(100 * self._interface.getScore())
        return text, score, score < 0 or self._interface.getCompleted()

    def find_gold_path(self, name: str, variation: int) -> tuple[str, ...]:
        """The official gold agent plays the game through, which spends this world."""
        self._load(name, variation)
        return tuple(self._interface.taskMaker().createGoldActions(name, variation, self._interface)._1())

    def _load(self, name: str, variation: int) -> None:
        self.simulator.turn_to(self)
        if complaint := self._interface.load(name, variation, self.simulator.simplifications, False):
            raise UserError(f"scienceworld has no task '{name}/{variation}': {complaint}")


_running: dict[str, Simulator] = {}


def shared(simplifications: str) -> Simulator:
    """This process's simulator, started on first use and again if its JVM has died. Simplifications are global too."""
    if simplifications not in _running or not _running[simplifications].jvm.alive():
        _running[simplifications] = Simulator(simplifications)
    return _running[simplifications]
