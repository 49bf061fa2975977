"""Tend four plants in turn. Each right remedy earns a quarter, a wrong one costs a little, and the round goes on."""

import random
from collections.abc import Sequence

from comap_jax import envs

PLANTS = {
    "train": ["fern", "rose", "tomato", "basil", "orchid", "tulip", "mint", "ivy", "bean", "daisy"],
    "test": ["lily", "pepper", "sage", "violet", "poppy", "thyme"],
}
REMEDIES = {
    "water it": ["has dry soil", "is wilting"],
    "feed it": ["has pale leaves", "has stopped growing"],
    "spray it": ["has greenfly", "has mildew"],
    "repot it": ["has roots showing", "has a cracked pot"],
    "leave it": ["looks well", "is in flower"],
}
ROUND = 4


class Rules(envs.Language):
    instructions = "You look after the plants in a greenhouse."


class Greenhouse(envs.Environment):
    language = Rules()
    step_limit = ROUND

    def tasks(self, split: str) -> Sequence[str]:
        return [f"{split}/{index}" for index in range(5000 if split == "train" else 200)]

    def reset(self, task: str) -> envs.Observation:
        rng = random.Random(task)
        self.needs, self.mistakes = rng.choices(list(REMEDIES), k=ROUND), 0
        plants = rng.sample(PLANTS[task.partition("/")[0]], ROUND)
        self.signs = [f"The {it} {rng.choice(REMEDIES[need])}." for it, need in zip(plants, self.needs, strict=True)]
        return envs.Observation(self.signs.pop(0), tuple(REMEDIES))

    def step(self, action: str) -> envs.Observation:
        if action not in REMEDIES:
            return envs.Observation("Nothing happens.", tuple(REMEDIES))
        right = action == self.needs.pop(0)
        self.mistakes += not right
        reply, reward = ("Good.", 1 / ROUND) if right else ("It droops.", -0.1)
        if self.signs:
            return envs.Observation(f"{reply} {self.signs.pop(0)}", tuple(REMEDIES), reward)
        return envs.Observation(f"{reply} That was the last.", reward=reward, done=True, success=not self.mistakes)
