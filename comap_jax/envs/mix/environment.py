"""A weighted mix of environments as one. A task's id starts with the label of its part."""

import dataclasses
import inspect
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
    return Mix({label: _part(label, dict(own)) for label, own in parts.items()})


def _part(label: str, given: dict[str, Any]) -> _Part:
    name, options = given.pop("name", label), dict(given.pop("options", {}))
    ours = {key: given.pop(key) for key in ("weight", "splits") if key in given}
    weight, splits = ours.get("weight", 1.0), ours.get("splits") or {}
    if not re.fullmatch(r"[\w.-]+", label):
        raise UserError(f'A part\'s label must be a plain word, not {label!r}. Give its environment as "name".')
    if not (isinstance(weight, int | float) and 0 <= weight < math.inf):
        raise UserError(f"The weight of {label} must be a number of at least 0, not {weight!r}.")
    if not isinstance(splits, Mapping):
        raise UserError(f'Write the splits of {label} as in {{"test": "valid_unseen"}}.')
    if both := ours.keys() & inspect.signature(envs._find(name)).parameters.keys() - options.keys():
        raise UserError(f'{min(both)!r} is a key of a mix and an option of {name}. Give the game\'s under "options".')
    return _Part(envs.make(name, **given | options), weight, splits)


class Mix(Environment):
    def __init__(self, parts: Mapping[str, _Part]) -> None:
        if not any(part.weight for part in parts.values()):
            raise UserError("Every part of the mix has a weight of 0.")
        self._parts, self._playing, self._steps = parts, next(iter(parts.values())).env, 0
        self.language = MixedLanguage({label: part.env.language for label, part in parts.items()})
        self.step_limit = max(part.env.step_limit for part in parts.values())
        self._keeps_limits = True
        self.revision = " ".join(filter(None, (part.env.revision for part in parts.values())))

    def tasks(self, split: str) -> Sequence[str]:
        listed = ((label, part.env.tasks(part.splits.get(split, split))) for label, part in self._parts.items())
        return [f"{label}/{task}" for label, own in listed for task in own]

    def weighted(self, tasks: Sequence[str]) -> Sequence[str]:
        """A part with too few tasks for its weight repeats them."""
        by_label = {
            label: [f"{label}/{task}" for task in self._parts[label].env.weighted(ids)]
            for label, ids in self._trained(tasks).items()
        }
        weights = {label: self._parts[label].weight for label in by_label}
        scale = max(len(by_label[label]) / weight for label, weight in weights.items())
        scale = min(scale, _MOST_LISTED / sum(weights.values()))
        each = (itertools.islice(itertools.cycle(by_label[it]), round(scale * weights[it])) for it in weights)
        return list(itertools.chain.from_iterable(each))

    def shares(self, tasks: Sequence[str]) -> list[tuple[float, Sequence[str]]]:
        trained = self._trained(tasks)
        total = sum(self._parts[label].weight for label in trained)
        return [
            (share * self._parts[label].weight / total, [f"{label}/{task}" for task in own])
            for label, ids in trained.items()
            for share, own in self._parts[label].env.shares(ids)
        ]

    def limit_steps(self, limit: int) -> None:
        self.step_limit, self._keeps_limits = limit, False
        for part in self._parts.values():
            part.env.limit_steps(limit)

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
        ran_out = self._keeps_limits and not seen.done and self._playing.step_limit <= self._steps < self.step_limit
        return dataclasses.replace(seen, done=True, out_of_steps=True) if ran_out else seen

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
        return all(part.env.has_expert for part in self._parts.values() if part.weight)

    def _trained(self, tasks: Sequence[str]) -> dict[str, list[str]]:
        """The own ids of each part that has a weight."""
        own_ids: dict[str, list[str]] = {label: [] for label in self._parts}
        for label, _, own in map(self._found, tasks):
            own_ids[label].append(own)
        trained = {label: ids for label, ids in own_ids.items() if self._parts[label].weight}
        if empty := [label for label, ids in trained.items() if not ids]:
            raise UserError(f'The mix\'s {empty[0]} has no training tasks. Give it a weight of 0, or its own "splits".')
        return trained

    def _found(self, task: str) -> tuple[str, Environment, str]:
        label, _, own = task.partition("/")
        if label not in self._parts:
            raise UserError(f"There is no task {task!r}. Its id starts with one of: {', '.join(self._parts)}.")
        return label, self._parts[label].env, own
