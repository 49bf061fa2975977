"""Lays out line charts. The template draws them as SVG."""

import dataclasses
import math
from collections.abc import Sequence

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 360, 200, 44, 12, 8, 34
_Point = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Line:
    label: str
    points: Sequence[_Point]
    dashed: bool = False
    #: For each point, the low and the high end of its interval.
    band: Sequence[Sequence[float]] = ()


class Chart:
    """Lines with no points are left out, and a chart with none is false."""

    width, height = _WIDTH, _HEIGHT

    def __init__(self, title: str, x_label: str, lines: Sequence[Line], percent: bool = False) -> None:
        self.title, self.x_label, self._percent = title, x_label, percent
        self.lines = [line for line in lines if line.points]
        xs = [x for line in self.lines for x, _ in line.points] or [0]
        ys = [y for line in self.lines for _, y in line.points] or [0]
        self._xs = _ticks(xs, whole=all(isinstance(x, int) for x in xs))
        self._ys = _ticks(ys + [end for line in self.lines for ends in line.band for end in ends])

    def __bool__(self) -> bool:
        return bool(self.lines)

    def place(self, x: float, y: float) -> _Point:
        across, up = ((value - ticks[0]) / (ticks[-1] - ticks[0]) for value, ticks in ((x, self._xs), (y, self._ys)))
        from_left = _LEFT + across * (_WIDTH - _LEFT - _RIGHT)
        from_top = _HEIGHT - _BOTTOM - up * (_HEIGHT - _TOP - _BOTTOM)
        return round(from_left, 1), round(from_top, 1)

    def path(self, points: Sequence[_Point]) -> str:
        return " ".join("{},{}".format(*self.place(*point)) for point in points)

    def outline(self, line: Line) -> str:
        edges = [((x, low), (x, high)) for (x, _), (low, high) in zip(line.points, line.band, strict=True)]
        return self.path([low for low, _ in edges] + [high for _, high in reversed(edges)])

    def x_axis(self) -> list[tuple[_Point, str]]:
        return [(self.place(x, self._ys[0]), f"{x:g}") for x in self._xs]

    def y_axis(self) -> list[tuple[_Point, str]]:
        return [(self.place(self._xs[0], y), f"{y * 100:g}%" if self._percent else f"{y:g}") for y in self._ys]


def _ticks(values: Sequence[float], whole: bool = False) -> list[float]:
    """A few round numbers that span the values."""
    low, high = min(values), max(values)
    rough = max((high - low) / 5, 1 if whole else 0.01)
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step + 1e-9)
    return [index * step for index in range(first, max(math.ceil(high / step - 1e-9), first + 1) + 1)]
