"""Refuses a bad split, task id or option, in the same words for every game."""

import math
import re
from collections.abc import Collection, Mapping

from comap_jax.errors import UserError


def among(game: str, kind: str, name: str, known: Collection[str]) -> None:
    """`kind` says what is named, such as a split or a domain."""
    if not isinstance(name, str) or name not in known:
        raise UserError(f"{game} has no {kind} {name!r}. Choose from {', '.join(known)}.")


def whole_number(option: str, value: object, least: int, most: float = math.inf) -> None:
    if not (type(value) is int and least <= value <= most):
        bounds = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
        raise UserError(f"{option} must be a whole number {bounds}, not {value!r}.")


def flag(option: str, value: object) -> None:
    if not isinstance(value, bool):
        raise UserError(f"{option} must be True or False, not {value!r}.")


def numbered_tasks(game: str, split: str, sizes: Mapping[str, int]) -> list[str]:
    """The ids SPLIT/0, SPLIT/1 and so on."""
    among(game, "split", split, sizes)
    return [f"{split}/{index}" for index in range(sizes[split])]


def split_and_number(game: str, task: str, sizes: Mapping[str, int]) -> tuple[str, int]:
    """Of an id that `numbered_tasks` gives."""
    if not (match := re.fullmatch(r"(\w+)/(0|[1-9][0-9]*)", task)) or int(match[2]) >= sizes.get(match[1], 0):
        raise UserError(f"{game} has no task {task!r}. Its ids are like 'train/0' and 'test/0'.")
    return match[1], int(match[2])
