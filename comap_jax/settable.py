"""The ranges that a setting may have, and how to vary what is not a setting."""

import dataclasses
import functools
import math
from typing import Annotated, Any, NamedTuple, TypeVar

T = TypeVar("T")


class Within(NamedTuple):
    """Annotates a setting. A ceiling lies far above any real use, and stops a slip from filling the memory."""

    low: float
    high: float = math.inf


Count = Annotated[int, Within(1, 10_000_000)]
Amount = Annotated[int, Within(0, 10_000_000)]
Scale = Annotated[float, Within(0)]
Share = Annotated[float, Within(0, 1)]


def fixing(part: T, **constants: Any) -> T:
    """A copy of a section or a part, with other values for some of its class's constants."""
    changed = tuple(sorted(pair for pair in constants.items() if getattr(part, pair[0]) != pair[1]))
    settings = {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}  # type: ignore[arg-type]
    return _subclass(type(part), changed)(**settings) if changed else part  # type: ignore[arg-type]


@functools.cache
def _subclass(kind: type, constants: tuple[tuple[str, Any], ...]) -> type:
    return type(kind.__name__, (kind,), dict(constants))
