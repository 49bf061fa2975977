"""Fetch a thing from one room, and hand it over in another. Test errands have rooms and things of their own."""

import random
from collections.abc import Sequence

from comap_jax import envs

ROOMS = {
    "train": ["kitchen", "garden", "attic", "cellar", "garage", "office", "bedroom", "library", "shed", "gym"],
    "test": ["pantry", "studio", "barn", "lounge", "nursery", "workshop"],
}
THINGS = {
    "train": ["book", "key", "lamp", "cup", "hat", "pen", "ball", "map", "coat", "phone", "clock", "rope"],
    "test": ["scarf", "bottle", "ticket", "brush", "spoon", "candle"],
}


class Rules(envs.Language):
    instructions = "You run an errand in a house."


class Errands(envs.Environment):
    language = Rules()
    step_limit = 6

    def tasks(self, split: str) -> Sequence[str]:
        return [f"{split}/{index}" for index in range(5000 if split == "train" else 200)]

    def reset(self, task: str) -> envs.Observation:
        rng, split = random.Random(task), task.partition("/")[0]
        self.rooms, self.thing = rng.sample(ROOMS[split], 3), rng.choice(THINGS[split])
        self.source, self.goal = rng.sample(self.rooms, 2)
        self.at, self.holds = "hall", False
        return self.seen(f"The {self.thing} is in the {self.source}. Bring it to Sam in the {self.goal}.")

    def step(self, action: str) -> envs.Observation:
        if (room := action.removeprefix("go to the ")) in self.rooms and room != self.at:
            self.at = room
            return self.seen(f"You are in the {room}.")
        if action == f"take the {self.thing}" and self.at == self.source and not self.holds:
            self.holds = True
            return self.seen(f"You have the {self.thing}.")
        if action == "give it to Sam" and self.holds and self.at == self.goal:
            return envs.Observation("Sam thanks you.", reward=1.0, done=True, success=True)
        return self.seen("Nothing happens.")

    def seen(self, text: str) -> envs.Observation:
        actions = (*(f"go to the {room}" for room in self.rooms), f"take the {self.thing}", "give it to Sam")
        return envs.Observation(text, actions)

    def snapshot(self) -> tuple[str, bool]:
        return self.at, self.holds

    def restore(self, saved: tuple[str, bool]) -> None:
        self.at, self.holds = saved
