"""Follow the signs at three crossroads to a place in town. A wrong turn is a dead end, and there is time for one."""

import random
from collections.abc import Sequence

from comap_jax import envs

PLACES = {
    "train": ["museum", "harbour", "station", "market", "school", "castle", "park", "bank", "church", "zoo"],
    "test": ["library", "stadium", "hospital", "beach", "theatre", "airport"],
}
WAYS, BACK, CROSSROADS = ("north", "east", "west"), "turn back", 3


class Rules(envs.Language):
    instructions = "You walk through a town, by its signs."


class Signs(envs.Environment):
    language = Rules()
    step_limit = 5

    def tasks(self, split: str) -> Sequence[str]:
        return [f"{split}/{index}" for index in range(5000 if split == "train" else 200)]

    def reset(self, task: str) -> envs.Observation:
        rng = random.Random(task)
        self.goal, *others = rng.sample(PLACES[task.partition("/")[0]], len(WAYS))
        self.signs = [rng.sample([self.goal, *others], len(WAYS)) for _ in range(CROSSROADS)]
        self.passed, self.is_lost = 0, False
        return self.seen(f"Find the {self.goal}. ")

    def step(self, action: str) -> envs.Observation:
        if action not in self.seen().admissible:
            return envs.Observation("Nothing happens.", self.seen().admissible)
        self.is_lost = action != BACK and self.signs[self.passed][WAYS.index(action.split()[1])] != self.goal
        self.passed += action != BACK and not self.is_lost
        if self.passed == CROSSROADS:
            return envs.Observation("You are there.", reward=1.0, done=True, success=True)
        return self.seen()

    def seen(self, before: str = "") -> envs.Observation:
        if self.is_lost:
            return envs.Observation("A dead end.", (BACK,))
        sign = ", ".join(f"{place} {way}" for place, way in zip(self.signs[self.passed], WAYS, strict=True))
        return envs.Observation(f"{before}A sign says: {sign}.", tuple(f"go {way}" for way in WAYS))

    def snapshot(self) -> tuple[int, bool]:
        return self.passed, self.is_lost

    def restore(self, saved: tuple[int, bool]) -> None:
        self.passed, self.is_lost = saved
