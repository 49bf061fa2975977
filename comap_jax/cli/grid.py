"""The points of `comap ablate --grid`."""

import itertools
import tokenize
import urllib.parse
from collections.abc import Sequence

from gin import config_parser

from comap_jax.api.acting import Unresolved
from comap_jax.errors import UserError

#: Settings, each with one value as gin text.
Point = tuple[tuple[str, str], ...]
_LONGEST_NAME = 200


def points(grids: Sequence[str]) -> list[Point]:
    """Every combination of the values, or with no grid, one point that sets nothing."""
    axes = sorted(map(_axis, grids))
    if len(dict(axes)) < len(axes):
        raise UserError("Two --grid options name one setting. List all its values in one.")
    return list(itertools.product(*([(setting, value) for value in values] for setting, values in axes)))


def name_of(point: Point) -> str:
    """Fit to name a folder."""
    name = ",".join(f"{setting}={value.strip(chr(39))}" for setting, value in point)
    if len(name := urllib.parse.quote(name, safe="=,+@() ")) > _LONGEST_NAME:
        raise UserError(f"The point {name[:60]}... is too long to name a folder. Put its settings in --variants files.")
    return name


def _axis(grid: str) -> tuple[str, list[str]]:
    try:
        (binding,) = config_parser.ConfigParser(grid.strip(), Unresolved())
    except (SyntaxError, ValueError, tokenize.TokenError):
        binding = None
    if not (isinstance(binding, config_parser.BindingStatement) and isinstance(binding.value, list) and binding.value):
        raise UserError(
            f"--grid takes a setting and a list, as in 'Rounds.learning_rate = [1e-3, 3e-4]', not {grid!r}."
        )
    setting = "/".join(filter(None, (binding.scope, ".".join(filter(None, (binding.selector, binding.arg_name))))))
    if setting == "Run.seed":
        raise UserError("Give seeds with --seeds, so that they share a row.")
    return setting, list(dict.fromkeys(map(repr, binding.value)))
