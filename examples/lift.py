"""Take a passenger up or down to their floor, and open the doors there. Test journeys are between other floors."""

import itertools
from collections.abc import Sequence

from comap_jax import envs

MOVES = {"go up": 1, "go down": -1}
OPEN = "open the doors"
FLOORS = range(1, 10)
NAMES = ("Ann", "Ben", "Cara", "Dev", "Eva", "Finn", "Gus", "Hana", "Ivo", "Jo", "Kim", "Leo")


class Rules(envs.Language):
    instructions = "You run a lift. Open the doors only on the passenger's floor."


class Lift(envs.Environment):
    language = Rules()
    step_limit = 5

    def tasks(self, split: str) -> Sequence[str]:
        journeys = [pair for pair in itertools.permutations(FLOORS, 2) if abs(pair[0] - pair[1]) <= 3]
        own = (pair for index, pair in enumerate(journeys) if (index % 4 == 0) == (split == "test"))
        return [f"{start}/{goal}/{name}" for start, goal in own for name in NAMES]

    def reset(self, task: str) -> envs.Observation:
        start, goal, name = task.split("/")
        self.floor, self.goal = int(start), int(goal)
        return self.seen(f"{name} wants floor {goal}. ")

    def step(self, action: str) -> envs.Observation:
        if action == OPEN:
            won = self.floor == self.goal
            return envs.Observation("Thank you." if won else "Wrong floor.", reward=float(won), done=True, success=won)
        if action not in MOVES or self.floor + MOVES[action] not in FLOORS:
            return envs.Observation("Nothing happens.", (*MOVES, OPEN))
        self.floor += MOVES[action]
        return self.seen()

    def seen(self, before: str = "") -> envs.Observation:
        return envs.Observation(f"{before}You are on floor {self.floor}.", (*MOVES, OPEN))

    def snapshot(self) -> int:
        return self.floor

    def restore(self, saved: int) -> None:
        self.floor = saved
