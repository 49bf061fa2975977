"""A weighted mix of environments as one. A task's id starts with the label of its part."""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from comap_jax import envs
from comap_jax.envs.mix.language import HEADING, MixedLanguage
from comap_jax.envs.protocol import Environment, Observation
from comap_jax.errors import UserError

_MOST_LISTED = 2_000_000


class _Part(NamedTuple):
    env: Environment
    weight: float
    #: Its own names for the mix's splits, where they differ.
    splits: Mapping[str, str]


def build(parts: Mapping[str, Mapping[str, Any]]) -> Environment:
    if not (parts and isinstance(parts, Mapping) and all(isinstance(own, Mapping) for own in parts.values())):
        raise UserError('Write Env.parts as in {"household": {"weight": 2}, "sokoban": {}}.')
    return Mix({label: _part(label, **own) for label, own in parts.items()})


def _part(
    label: str, /, name: str = "", weight: float = 1.0, splits: Mapping[str, str] | None = None, **options: Any
) -> _Part:
    if not re.fullmatch(r"[\w.-]+", label):
        raise UserError(f'A part\'s label must be a plain word, not {label!r}. Give its environment as "name".')
    if not (isinstance(weight, int | float) and 0 <= weight < math.inf):
        raise UserError(f"The weight of {label} must be a number of at least 0, not {weight!r}.")
    return _Part(envs.make(name or label, **options), weight, splits or {})


class Mix(Environment):
    def __init__(self, parts: Mapping[str, _Part]) -> None:
        if not any(part.weight for part in parts.values()):
            raise UserError("Every part of the mix has a weight of 0.")
        self._parts, self._playing, self._steps = parts, next(iter(parts.values())).env, 0
        self.language = MixedLanguage({label: part.env.language for label, part in parts.items()})
        self.step_limit = max(part.env.step_limit for part in parts.values())
        self.revision = " ".join(filter(None, (part.env.revision for part in parts.values())))

    def tasks(self, split: str) -> Sequence[str]:
        listed = ((label, part.env.tasks(part.splits.get(split, split))) for label, part in self._parts.items())
        return [f"{label}/{task}" for label, own in listed for task in own]

    def weighted(self, tasks: Sequence[str]) -> Sequence[str]:
        """A part with too few tasks for its weight repeats them."""
        own_ids = collections.defaultdict(list)
        for task in tasks:
            label, _, own = task.partition("/")
            own_ids[label].append(own)
        by_label = {
            label: [f"{label}/{task}" for task in self._parts[label].env.weighted(ids)]
            for label, ids in own_ids.items()
        }
        weights = {label: self._parts[label].weight for label in by_label if self._parts[label].weight}
        scale = max(len(by_label[label]) / weight for label, weight in weights.items())
        scale = min(scale, _MOST_LISTED / sum(weights.values()))
        each = (itertools.islice(itertools.cycle(by_label[it]), round(scale * weights[it])) for it in weights)
        return list(itertools.chain.from_iterable(each))

    def scene(self, task: str) -> str:
        label, env, own = self._found(task)
        return f"{label}/{env.scene(own)}"

    def reset(self, task: str) -> Observation:
        (label, self._playing, own), self._steps = self._found(task), 0
        first = self._playing.reset(own)
        return dataclasses.replace(first, text=f"{HEADING}{label}\n{first.text}")

    def step(self, action: str) -> Observation:
        """A run applies the longest of the parts' limits, so a shorter one ends its game here."""
        seen, self._steps = self._playing.step(action), self._steps + 1
        ran_out = self._playing.step_limit <= self._steps < self.step_limit
        return dataclasses.replace(seen, done=True) if ran_out else seen

    def snapshot(self) -> tuple[Environment, int, Any]:
        return self._playing, self._steps, self._playing.snapshot()

    def restore(self, saved: tuple[Environment, int, Any]) -> None:
        self._playing, self._steps, own = saved
        self._playing.restore(own)

    def expert(self) -> str:
        return self._playing.expert()

    def expert_thought(self) -> str:
        return self._playing.expert_thought()

    def close(self) -> None:
        for part in self._parts.values():
            part.env.close()

    @property
    def has_snapshots(self) -> bool:
        return all(part.env.has_snapshots for part in self._parts.values())

    @property
    def has_expert(self) -> bool:
        return all(part.env.has_expert for part in self._parts.values())

    def _found(self, task: str) -> tuple[str, Environment, str]:
        label, _, own = task.partition("/")
        if label not in self._parts:
            raise UserError(f"There is no task {task!r}. Its id starts with one of: {', '.join(self._parts)}.")
        return label, self._parts[label].env, own
