"""What shoppers are asked to buy in each of the two official sets of files, numbered as in the original."""

import itertools
import random
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from comap_jax.envs.webshop.products import Product

_NO_BUDGET = 1e6
_BUDGETS = range(10, 1000, 10)
_STATED_BUDGET = re.compile(r", and price lower than ([\d.]+) dollars$")
_OFFICIAL_SHUFFLE = 233


class Goal(NamedTuple):
    #: Of the product that the instruction was written for. Others may do as well.
    asin: str
    instruction: str
    attributes: Sequence[str]
    #: A human goal lists values. A synthetic one has a value under each option's name.
    options: Sequence[str] | Mapping[str, str]
    budget: float


def _human(product: Product, requests: Sequence[Mapping[str, Any]], rng: random.Random) -> Iterator[Goal]:
    """A goal for each instruction that a crowd worker wrote for the product, if it names an attribute."""
    for request in requests:
        if attributes := request["instruction_attributes"]:
            budget, clause = _draw_budget(product.price, rng)
            instruction = request["instruction"].strip(".") + clause
            yield Goal(product.asin, instruction, attributes, request["instruction_options"], budget)


def _synthetic(product: Product, request: Mapping[str, Any], rng: random.Random) -> Iterator[Goal]:
    """A goal for each combination of the product's options."""
    if request.get("instruction") is None:
        return
    budget, clause = _draw_budget(product.price, rng)
    names = sorted(product.options)
    for values in itertools.product(*(product.options[name] for name in names)):
        options = dict(zip(names, values, strict=True))
        wishes = ", and ".join(f"{name}: {value}" for name, value in options.items())
        instruction = request["instruction"] + (wishes and f" with {wishes}") + clause
        yield Goal(product.asin, instruction, request["instruction_attributes"], options, budget)


def in_official_order(goals: Sequence[Goal]) -> list[Goal]:
    """Given the goals in the order of their products, a goal's place in the result is its official number."""
    random.Random(_OFFICIAL_SHUFFLE).shuffle(shuffled := list(goals))
    return shuffled


def _official_split(number: int, goal: Goal) -> str:
    return "test" if number < 500 else "eval" if number < 1500 else "train"


def _split_by_product(number: int, goal: Goal) -> str:
    """One product in five is kept for testing, with all its goals."""
    return "train" if zlib.crc32(goal.asin.encode()) % 5 else "test"


def read_budget(instruction: str) -> tuple[str, float]:
    """An instruction without its last clause, and the budget which that states."""
    stated = _STATED_BUDGET.search(instruction)
    return (instruction[: stated.start()], float(stated[1])) if stated else (instruction, _NO_BUDGET)


def _draw_budget(price: float, rng: random.Random) -> tuple[float, str]:
    above = [budget for budget in _BUDGETS if budget > price][:4]
    if len(above) < 2:
        return _NO_BUDGET, ""
    budget = max(rng.sample(above, 2))
    return budget, f", and price lower than {budget:.2f} dollars"


class Edition(NamedTuple):
    """An official set of files, and what is made of it."""

    products_file: str
    attributes_file: str
    requests_file: str
    #: From a product and its entry in `requests_file`.
    make_goals: Callable[[Product, Any, random.Random], Iterator[Goal]]
    splits: tuple[str, ...]
    split_of: Callable[[int, Goal], str]

    @property
    def files(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.products_file, self.attributes_file, self.requests_file)))


EDITIONS = {
    "small": Edition(
        products_file="items_shuffle_1000.json",
        attributes_file="items_ins_v2_1000.json",
        requests_file="items_ins_v2_1000.json",
        make_goals=_synthetic,
        splits=("train", "test"),
        split_of=_split_by_product,
    ),
    "full": Edition(
        products_file="items_shuffle.json",
        attributes_file="items_ins_v2.json",
        requests_file="items_human_ins.json",
        make_goals=_human,
        splits=("train", "eval", "test"),
        split_of=_official_split,
    ),
}
