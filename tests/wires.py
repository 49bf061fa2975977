"""A game with fatal moves, whose every real step and expert query is counted."""

import collections
import os
import random
import time

from comap_jax import envs

COLOURS = ("red", "blue", "green")
CUTS = tuple(f"cut {colour}" for colour in COLOURS)


class Wires(envs.Environment):
    """Cut the wire that the note names, `cuts` times. Any other wire loses, and "wait" only passes time."""

    step_limit = 5

    def __init__(self, cuts=2, calls=None):
        self.cuts, self.calls = cuts, collections.Counter() if calls is None else calls

    def tasks(self, split):
        return [f"{split}/{index}" for index in range(400 if split == "train" else 60)]

    def reset(self, task):
        """A task may also name its wires, as in "red blue"."""
        self.task = task
        self.left = tuple(task.split() if "/" not in task else random.Random(task).choices(COLOURS, k=self.cuts))
        return self.note()

    def note(self):
        return envs.Observation(f"{len(self.left)} to go. The note says {self.left[0]}.", CUTS)

    def step(self, action):
        self.calls["step"] += 1
        time.sleep(float(os.environ.get("SECONDS_A_CUT", 0)))
        if action not in CUTS:
            return self.note() if action == "wait" else envs.Observation("Nothing happens.", CUTS)
        if action != f"cut {self.left[0]}":
            return envs.Observation("The alarm rings.", done=True)
        self.left = self.left[1:]
        return self.note() if self.left else envs.Observation("All quiet.", reward=1.0, done=True, success=True)

    def expert(self):
        self.calls["expert"] += 1
        return f"cut {self.left[0]}"

    def snapshot(self):
        return self.left

    def restore(self, saved):
        self.left = saved


class Misled(Wires):
    """Its expert does not read the note, so imitating it gets an agent no further than chance."""

    def note(self):
        return envs.Observation(self.left[0], CUTS)

    def expert(self):
        return random.Random(f"{self.task}/{self.left}/guess").choice(CUTS)


class Unaided(Misled):
    expert = envs.Environment.expert
