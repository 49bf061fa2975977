"""Plancraft as an `Environment`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from comap_jax.envs.plancraft import expert
from comap_jax.envs.plancraft.language import CraftLanguage
from comap_jax.envs.plancraft.table import Table, examples, play
from comap_jax.envs.protocol import Environment, Immutable, Observation
from comap_jax.envs.shared import checks, needs
from comap_jax.errors import UserError

_SPLITS = ("train", "val", "test")
_DIFFICULTIES = ("easy", "medium", "hard", "impossible")


def build(difficulties: Sequence[str] = _DIFFICULTIES, search: bool = False) -> Environment:
    needs.packages("plancraft", "plancraft")
    chosen: Sequence[Any] = difficulties if isinstance(difficulties, list | tuple) else [difficulties]
    if not chosen or any(difficulty not in _DIFFICULTIES for difficulty in chosen):
        raise UserError(f"plancraft's difficulties are some of {', '.join(_DIFFICULTIES)}, not {difficulties!r}.")
    checks.flag("plancraft's search", search)
    return Plancraft(chosen, search)


class _Moment(NamedTuple):
    example: Any
    table: Table


class Plancraft(Immutable[_Moment]):
    step_limit = 30

    def __init__(self, difficulties: Sequence[str], search: bool) -> None:
        self.language = CraftLanguage(search)
        self._difficulties, self._search = difficulties, search

    def tasks(self, split: str) -> Sequence[str]:
        checks.among("plancraft", "split", split, _SPLITS)
        chosen = (example for example in examples(split).values() if example.complexity_split in self._difficulties)
        return [f"{split}/{example.complexity_split}/{example.id}" for example in chosen]

    def reset(self, task: str) -> Observation:
        self._moment = None
        split = task.partition("/")[0]
        example = examples(split).get(task.rpartition("/")[2]) if split in _SPLITS else None
        if example is None or task != f"{split}/{example.complexity_split}/{example.id}":
            raise UserError(f"plancraft has no task {task!r}. Its ids look like {self.tasks('test')[0]!r}.")
        table, first = play(example, Table.of(example.slotted_inventory), "", self._search)
        self._moment = _Moment(example, table)
        return first

    def step(self, action: str) -> Observation:
        example, table = self._now
        table, seen = play(example, table, action, self._search)
        self._moment = _Moment(example, table)
        return seen

    def expert(self) -> str:
        example, table = self._now
        return expert.next_action(table.slots, tuple(example.optimal_path or ()))
