"""Packs trees into rows, and rows into batches."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any

import jax
import numpy as np

from comap_jax.data.rows import CHUNK, Batch, Example, Menus, Rows, Targets, Trees
from comap_jax.data.trees import merge
from comap_jax.errors import UserError
from comap_jax.settable import Count, Within

#: A decision's examples, each with its term's name.
Examples = Sequence[tuple[str, Example]]
#: For each set of weights, its terms, and whether each has a teacher.
Layout = Mapping[str, Mapping[str, bool]]

_OPEN_ROWS = 6


@dataclasses.dataclass(frozen=True)
class Packing:
    row_length: Annotated[int, Within(1, 2**20)] = 4096
    #: Decisions in a step, on average: a row that is not yet full waits for a later step.
    batch_decisions: Count = 16
    #: The most rows that one set of weights gets in a step. Rows beyond it make further steps.
    max_rows: Annotated[int, Within(1, 2**16)] = 8
    #: Rows reach a step in multiples of this. Match the rows of one pass on all devices, and none idles.
    row_multiple: Count = 1
    #: Rows per device in one pass. It trades memory for speed, and does not change the gradient.
    micro_batch_rows: Annotated[int, Within(1, 2**16)] = 1
    #: A set of weights waits for `row_multiple` full rows, so that little is padding and its batches are alike.
    full_rows: bool = False

    def __post_init__(self) -> None:
        if self.row_length % CHUNK:
            raise UserError(f"Packing.row_length must be a multiple of {CHUNK}, not {self.row_length}.")


def _sizes(piece: Rows) -> dict[tuple[str, str], int]:
    return {
        ("trees", ""): np.size(piece.trees.tokens),
        ("menus", ""): np.size(piece.menus.token),
        **{("targets", term): np.size(targets.token) for term, targets in piece.targets.items()},
        **{("teachers", term): np.size(trees.tokens) for term, trees in piece.teachers.items()},
    }


@dataclasses.dataclass(eq=False)
class _Row:
    """Pieces, each with its offset into every array of the row."""

    pieces: list[tuple[Rows, dict[tuple[str, str], int]]] = dataclasses.field(default_factory=list)
    used: dict[tuple[str, str], int] = dataclasses.field(default_factory=dict)

    @property
    def fill(self) -> int:
        return max(self.used.values())

    def add(self, piece: Rows, length: int) -> bool:
        used = self.used | {key: self.used.get(key, 0) + size for key, size in _sizes(piece).items()}
        if fits := max(used.values()) <= length:
            self.pieces.append((piece, self.used))
            self.used = used
        return fits

    def write(self, rows: Rows, index: int) -> None:
        def copy(source: tuple[Any, ...], destination: tuple[Any, ...], offset: int) -> None:
            for values, array in zip(source, destination, strict=True):
                array[index, offset : offset + len(values)] = values

        for piece, offsets in self.pieces:
            start, menu_start = offsets.get(("trees", ""), 0), offsets.get(("menus", ""), 0)
            copy(piece.menus._replace(number=piece.menus.number + menu_start), rows.menus, menu_start)
            copy(piece.trees._replace(ends=piece.trees.ends + start), rows.trees, start)
            for term, targets in piece.targets.items():
                teacher_start = offsets.get(("teachers", term), 0)
                moved = targets._replace(
                    source=targets.source + start,
                    teacher_source=targets.teacher_source + teacher_start,
                    menu=targets.menu + menu_start * (targets.menu > 0),
                )
                copy(moved, rows.targets[term], offsets.get(("targets", term), 0))
                if trees := piece.teachers.get(term):
                    copy(trees._replace(ends=trees.ends + teacher_start), rows.teachers[term], teacher_start)


class _Shelf:
    """Best-fit packing over a few open rows."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.open: list[_Row] = []
        self.closed: list[_Row] = []

    def add(self, piece: Rows) -> None:
        if not any(row.add(piece, self.length) for row in self.open):
            self.open.append(row := _Row())
            row.add(piece, self.length)
        self.open.sort(key=lambda row: -row.fill)
        if len(self.open) > _OPEN_ROWS or self.open[0].fill >= 0.95 * self.length:
            self.closed.append(self.open.pop(0))

    def take(self, multiple: int, finish: bool, full: bool) -> list[_Row]:
        """The rows for a step. With batches smaller than a row, waiting for full ones would enlarge the batches."""
        if full and not finish and len(self.closed) < multiple:
            return []
        early = len(self.open) if finish else max(0, multiple - len(self.closed))
        rows, self.open = self.closed + self.open[:early], self.open[early:]
        count = len(rows) if finish or len(rows) < multiple else len(rows) - len(rows) % multiple
        self.closed = rows[count:]
        return rows[:count]


def pack(episodes: Iterable[Sequence[Examples]], layout: Layout, packing: Packing, devices: int = 1) -> Iterator[Batch]:
    """Batches that hold every example of every decision once. `devices` share each micro-batch's rows.

    Each of `episodes` is a run of decisions that may share the start of their prompts.
    """
    shelves = {learner: _Shelf(packing.row_length) for learner in layout}

    def batches(finish: bool) -> Iterator[Batch]:
        multiple, full = packing.row_multiple, packing.full_rows
        taken = {learner: shelf.take(multiple, finish, full) for learner, shelf in shelves.items()}
        for first in range(0, max(map(len, taken.values()), default=0), packing.max_rows):
            yield {
                learner: _stack(rows[first : first + packing.max_rows], layout[learner], packing, devices)
                for learner, rows in taken.items()
            }

    waiting = 0
    for decisions in episodes:
        for first in range(0, len(decisions), packing.batch_decisions):
            part = decisions[first : first + packing.batch_decisions]
            for learner, shelf in shelves.items():
                own = (pair for examples in part for pair in examples if pair[0] in layout[learner])
                for piece in merge(own, packing.row_length):
                    shelf.add(piece)
            waiting += len(part)
            if waiting >= packing.batch_decisions:
                waiting -= packing.batch_decisions
                yield from batches(finish=False)
    yield from batches(finish=True)


def _stack(rows: Sequence[_Row], terms: Mapping[str, bool], packing: Packing, devices: int) -> Rows:
    length, per_pass = packing.row_length, packing.micro_batch_rows * devices
    # Given room for one pass alone, XLA would lift it out of its loop, and run it even when it is empty.
    capacity = max(2, -(-packing.max_rows // per_pass)) * per_pass
    empty = Rows(
        Trees.padding(length),
        {term: Targets.padding(length) for term in terms},
        {term: Trees.padding(length) for term, has_teacher in terms.items() if has_teacher},
        Menus.padding(length),
    )
    stacked = jax.tree.map(lambda array: np.tile(array, (capacity, 1)), empty)
    for index, row in enumerate(rows):
        row.write(stacked, index)
    return jax.tree.map(lambda array: array.reshape(-1, per_pass, length), stacked)
