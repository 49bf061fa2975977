"""A whole game for a pretrained model: instructions, listed actions, a reward and snapshots. It has no expert."""

import random
from collections.abc import Sequence

from comap_jax import envs

#: For each action, what calls for it in training, and in the test.
HOMES = {
    "aviary": ("parrot sparrow owl finch pigeon crow robin eagle swallow hawk", "canary dove raven falcon"),
    "tank": ("goldfish trout salmon eel shark cod carp tuna herring bass", "catfish sardine octopus mackerel"),
    "stable": ("horse cow goat sheep pony donkey pig ox calf lamb", "mule llama bull camel"),
}
CARE = {
    "warm it": ("cold freezing icy shivering frozen frosty", "chilly frostbitten"),
    "feed it": ("hungry starving thin underfed skinny unfed", "famished malnourished"),
}


class Rules(envs.Language):
    instructions = "You run an animal shelter. Give each animal a home, and then the care that it needs."


class Shelter(envs.Environment):
    language = Rules()

    def tasks(self, split: str) -> Sequence[str]:
        return [f"{split}/{index}" for index in range(1000 if split == "train" else 100)]

    def reset(self, task: str) -> envs.Observation:
        rng, unseen = random.Random(task), task.startswith("test")
        self.right, self.done = (rng.choice(list(HOMES)), rng.choice(list(CARE))), ()
        self.state = rng.choice(CARE[self.right[1]][unseen].split())
        return envs.Observation(f"Today's animal: {rng.choice(HOMES[self.right[0]][unseen].split())}.", tuple(HOMES))

    def step(self, action: str) -> envs.Observation:
        if action not in (listed := tuple(CARE if self.done else HOMES)):
            return envs.Observation("Nothing happens.", listed)
        self.done += (action,)
        if len(self.done) == 1:
            return envs.Observation(f"It looks {self.state}.", tuple(CARE))
        won = self.done == self.right
        return envs.Observation("It thrives." if won else "It suffers.", reward=float(won), done=True, success=won)

    def snapshot(self) -> tuple[str, ...]:
        return self.done

    def restore(self, saved: tuple[str, ...]) -> None:
        self.done = saved


if __name__ == "__main__":
    envs.check(Shelter())
