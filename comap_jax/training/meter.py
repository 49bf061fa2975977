"""What training logs: its losses, tokens and decisions a second, and model-FLOPs utilisation."""

import collections
import contextlib
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from comap_jax.data.rows import Batch, Trees
from comap_jax.models.flops import peak_flops, useful_flops
from comap_jax.models.qwen3 import Qwen3
from comap_jax.models.roles import of_role
from comap_jax.training.step import Models


def rates(
    model: Qwen3, seconds: float, tokens: float, decisions: float, flops: float, hosts: int = 1
) -> dict[str, float]:
    return {
        "tokens_per_second": tokens / seconds,
        "decisions_per_second": decisions / seconds,
        "flops_utilisation": flops / seconds / hosts / peak_flops(np.dtype(model.dtype)),
    }


def batch_work(models: Models, batch: Batch) -> dict[str, float]:
    """The tokens that a batch trains on, the padding that is run along with them, and the useful FLOPs."""
    work = collections.defaultdict[str, float](float)
    for learner, rows in batch.items():
        model = of_role(learner, models)
        targets = {term: int(np.count_nonzero(own.weight)) for term, own in rows.targets.items()}
        tokens, keys = _extent(rows.trees)
        positions = np.asarray(rows.trees.positions)
        work["tokens"] += tokens
        work["padding"] += int(positions.any(axis=(1, 2)).sum()) * positions[0].size - tokens
        work["flops"] += useful_flops(
            model.shape, tokens, keys, sum(targets.values()), "lora" if model.lora else "params"
        )
        work["flops"] += sum(
            useful_flops(model.shape, *_extent(trees), targets[term]) for term, trees in rows.teachers.items()
        )
    return work


def _extent(trees: Trees) -> tuple[int, int]:
    """The real tokens, and the keys that they see. Padding has position 0, as has a root, which position 1 follows."""
    positions = np.asarray(trees.positions)
    tokens = int(np.count_nonzero(positions) + np.count_nonzero((positions[..., :-1] == 0) & (positions[..., 1:] == 1)))
    return tokens, int(positions.sum()) + tokens


class Meter:
    """Holds updates' metrics on the device until they are read, so that packing runs ahead of training."""

    def __init__(self, model: Qwen3) -> None:
        self.updates: list[dict[str, Any]] = []
        self.skipped_in_a_row = 0
        self._model, self._since = model, time.monotonic()

    def restart(self) -> None:
        self._since = time.monotonic()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._since += time.monotonic() - began

    def add(self, metrics: dict[str, Any]) -> None:
        self.updates.append(metrics)

    def wait(self) -> None:
        jax.block_until_ready(self.updates)

    def read(self) -> dict[str, float]:
        """Means since the last reading. A term's is over its targets, so updates without any do not count."""
        updates, self.updates = jax.device_get(self.updates), []
        seconds = time.monotonic() - self._since
        columns = {name: np.array([own[name] for own in updates], np.float64) for name in updates[0]}
        for skipped in columns["skipped"]:
            self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        work = (columns["tokens"].sum(), columns["decisions"].sum(), columns.pop("flops").sum())
        metrics = rates(self._model, seconds, *work, jax.process_count()) | {"training_seconds": seconds}
        for name, values in columns.items():
            kind, _, term = name.partition("/")
            even = np.ones(len(updates))
            weights = even if kind == "targets" else columns.get(f"targets/{term}", even)
            if weights.any():
                metrics[name] = np.average(values, weights=weights)
        self.restart()
        return {name: float(value) for name, value in metrics.items()}
