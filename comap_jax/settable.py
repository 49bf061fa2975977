"""The types and ranges that a setting may have, and how to vary what is not a setting."""

import collections.abc
import dataclasses
import functools
import math
import types
import typing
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


def fault_of(value: Any, hint: Any) -> str:
    """What keeps a value from fitting its annotation, if anything does."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):  # Always with None.
        return "" if value is None else fault_of(value, arguments[0])
    if origin is typing.Literal:
        return "" if value in arguments else f"must be one of {', '.join(arguments)}"
    if origin is typing.Annotated:
        kind, (low, high) = arguments
        if fault := fault_of(value, kind):
            return fault
        return (
            "" if low <= value <= high else f"must be at most {high:,}" if value > high else f"must be at least {low}"
        )
    if origin is collections.abc.Sequence:
        fits = isinstance(value, list | tuple) and not any(fault_of(item, arguments[0]) for item in value)
    elif hint in (int, float):
        fits = isinstance(value, hint | int) and not isinstance(value, bool)
    else:
        fits = isinstance(value, origin or hint)
    return "" if fits else f"should be of type {getattr(hint, '__name__', hint)}"
