"""Turns a task id into a game."""

import dataclasses
import functools
import itertools
import math
import random
import re

from comap_jax.envs.household import rules
from comap_jax.envs.shared import checks
from comap_jax.errors import UserError

_TASK = re.compile(r"(\w+)/(\w+)/(0|[1-9][0-9]*)")
#: How much likelier an item is to be in one place than in the next of its search order.
_FALLOFF = 3.0
#: One setting in this many is kept for testing.
_TEST_EVERY = 8
#: What the opening tells the player: the storage, the item and its destination. No setting occurs in both splits.
_Setting = tuple[tuple[str, ...], str, str]


@dataclasses.dataclass(frozen=True)
class Generator:
    """Every method is a pure function of these options."""

    places: int
    items: int
    kinds: tuple[str, ...]
    train_tasks: int
    test_tasks: int

    def __post_init__(self) -> None:
        appliances = len(rules.APPLIANCES)
        checks.whole_number("household's places", self.places, appliances + 2, appliances + len(rules.STORAGE))
        checks.whole_number("household's items", self.items, 1, len(rules.HAUNTS))
        checks.whole_number("household's train_tasks", self.train_tasks, 1, 10**7)
        checks.whole_number("household's test_tasks", self.test_tasks, 1, 10**7)
        if not self.kinds or not set(self.kinds) <= set(rules.KINDS):
            raise UserError(f"household's kinds must be some of {rules.KINDS}, not {self.kinds}.")

    def tasks(self, split: str) -> list[str]:
        """The kinds take turns, so any prefix is balanced."""
        checks.among("household", "split", split, self._sizes)
        return [f"{split}/{kind}/{n}" for n, kind in zip(range(self._sizes[split]), itertools.cycle(self.kinds))]

    def game(self, task: str) -> dict[str, str]:
        """The content of a game file."""
        split, kind = self._parse(task)
        rng = random.Random(task)
        settings = _settings(self.places - len(rules.APPLIANCES))[split]
        storage, wanted, destination = rng.choice(settings)
        others = rng.sample([item for item in rules.HAUNTS if item != wanted], self.items - 1)
        homes = {item: _draw_place(rng, item, storage) for item in others}
        # Starting at its destination, an item would win a delivery before the first step.
        homes[wanted] = _draw_place(rng, wanted, tuple(place for place in storage if place != destination))
        places = storage + rules.APPLIANCES
        facts = [
            "(at doorway)",
            *(f"({verb} {place})" for verb, place in zip(("washes", "warms"), rules.APPLIANCES, strict=True)),
            *(f"(listed {place})" for place in places),
            *(f"(shut {place})" for place in places if place in rules.DOORS),
            *(f"(in {item} {place})" for item, place in homes.items()),
        ]
        treated = f"({rules.TREATMENTS[kind].result} {wanted})" if kind in rules.TREATMENTS else ""
        return {
            "pddl_domain": rules.DOMAIN,
            "pddl_problem": (
                "(define (problem chore) (:domain household)\n"
                f"  (:objects doorway {' '.join(places)} - place {' '.join(homes)} - item)\n"
                f"  (:init {' '.join(facts)})\n"
                f"  (:goal (and (in {wanted} {destination}) {treated})))"
            ),
            "grammar": rules.GRAMMAR + rules.grammar_block({"task": [{"rhs": _ask(kind, wanted, destination)}]}),
        }

    @property
    def _sizes(self) -> dict[str, int]:
        return {"train": self.train_tasks, "test": self.test_tasks}

    def _parse(self, task: str) -> tuple[str, str]:
        if match := _TASK.fullmatch(task):
            split, kind, n = match[1], match[2], int(match[3])
            if n < self._sizes.get(split, 0) and kind == self.kinds[n % len(self.kinds)]:
                return split, kind
        raise UserError(f"household has no task {task!r}. Take an id from env.tasks(split).")


def _ask(kind: str, item: str, destination: str) -> str:
    first = f"{kind} {item}, then " if kind in rules.TREATMENTS else ""
    return f"{first}put {item} in {destination}."


def _draw_place(rng: random.Random, item: str, storage: tuple[str, ...]) -> str:
    order = rules.search_order(item, storage)
    return rng.choices(order, [_FALLOFF**-rank for rank in range(len(order))])[0]


@functools.cache
def _settings(size: int) -> dict[str, list[_Setting]]:
    """Every setting with `size` places of storage, dealt out to the two splits."""
    settings = [
        (storage, item, destination)
        for storage in itertools.combinations(rules.STORAGE, size)
        for item in rules.HAUNTS
        for destination in storage
    ]
    random.Random(size).shuffle(settings)
    cut = math.ceil(len(settings) / _TEST_EVERY)
    return {"test": settings[:cut], "train": settings[cut:]}
