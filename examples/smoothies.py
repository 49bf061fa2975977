"""Blend the two fruits that a customer wants. A mistake shows only at the end, and a regular's order is on a card."""

import random
from collections.abc import Sequence

from comap_jax import envs

FRUITS = {
    "train": ["apple", "banana", "cherry", "grape", "lemon", "mango", "melon", "orange", "peach", "pear"],
    "test": ["apricot", "coconut", "fig", "kiwi", "lime", "plum"],
}
READ, SERVE = "read the card", "serve it"


class Rules(envs.Language):
    instructions = "You make smoothies to order. A regular's usual order is on a card."


class Smoothies(envs.Environment):
    language = Rules()
    step_limit = 5

    def tasks(self, split: str) -> Sequence[str]:
        return [f"{split}/{index}" for index in range(5000 if split == "train" else 200)]

    def reset(self, task: str) -> envs.Observation:
        rng = random.Random(task)
        self.shelf = rng.sample(FRUITS[task.partition("/")[0]], 4)
        self.wanted, self.added = rng.sample(self.shelf, 2), frozenset[str]()
        self.order, self.is_regular = " and ".join(self.wanted), rng.random() < 0.5
        return self.seen("A regular wants the usual." if self.is_regular else f"A customer wants {self.order}.")

    def step(self, action: str) -> envs.Observation:
        if action == SERVE:
            won = self.added == set(self.wanted)
            return envs.Observation("Lovely." if won else "That is wrong.", reward=float(won), done=True, success=won)
        if action == READ:
            return self.seen(f"It says {self.order}." if self.is_regular else "It is blank.")
        if (fruit := action.removeprefix("add ")) in self.shelf and fruit not in self.added:
            self.added |= {fruit}
            return self.seen(f"The {fruit} is in.")
        return self.seen("Nothing happens.")

    def seen(self, text: str) -> envs.Observation:
        return envs.Observation(text, (READ, *(f"add {fruit}" for fruit in self.shelf), SERVE))

    def snapshot(self) -> frozenset[str]:
        return self.added

    def restore(self, saved: frozenset[str]) -> None:
        self.added = saved
