"""The folder that `comap eval --save` writes: the episodes, and the scores that were printed."""

import json
import os
from collections.abc import Sequence
from typing import Any

from comap_jax.data.episode import Episode
from comap_jax.data.shards import Trajectories
from comap_jax.files import write_atomically
from comap_jax.migrations import FORMAT_VERSION
from comap_jax.storage.workdir import read_versioned

_SPLIT = "evaluation"


class SavedEvaluation:
    def __init__(self, folder: os.PathLike[str] | str) -> None:
        self._store = Trajectories(folder)
        self.folder = self._store.folder
        self._record = self.folder / "evaluation.json"

    @property
    def exists(self) -> bool:
        return _SPLIT in self._store.splits()

    def write(self, episodes: Sequence[Episode], scores: dict[str, Any], seed: int) -> None:
        self._store.keep(_SPLIT, episodes)
        record = {"format_version": FORMAT_VERSION, "seed": seed, "scores": scores}
        write_atomically(self._record, json.dumps(record, indent=2) + "\n")

    def episodes(self) -> list[Episode]:
        return list(self._store.episodes(_SPLIT))

    def record(self) -> dict[str, Any]:
        """Its "seed" and "scores". The first release stored neither."""
        return read_versioned(self._record) if self._record.exists() else {}
