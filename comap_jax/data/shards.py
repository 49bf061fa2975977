"""A folder of TFRecord shards that TFDS can open: one split for each round, and for each of its evaluations."""

import itertools
import json
import os
import pathlib
import re
import tempfile
from collections.abc import Iterator, Sequence

import tensorflow_datasets as tfds
from etils import epath

from comap_jax.data import schema, tfrecord
from comap_jax.data.episode import Episode
from comap_jax.errors import UserError
from comap_jax.files import locate, write_atomically
from comap_jax.migrations import FORMAT_VERSION

_NAME, _VERSION = "comap_episodes", f"{FORMAT_VERSION}.0.0"
_INFO, _FEATURES = "dataset_info.json", "features.json"


class Trajectories:
    """A shard appears whole or not at all, and a split is listed in the metadata once all its shards are there."""

    def __init__(self, folder: os.PathLike[str] | str) -> None:
        self.folder = locate(folder)
        self._listed: tuple[bytes, dict[str, list[int]]] = b"", {}

    def path(self, split: str, index: int, count: int) -> epath.Path:
        return self.folder / f"{_NAME}-{split}.tfrecord-{index:05d}-of-{count:05d}"

    def write(self, path: epath.Path, episodes: Sequence[Episode]) -> None:
        write_atomically(path, tfrecord.frame(map(schema.encode, episodes)))

    def read(self, path: epath.Path) -> list[Episode]:
        """The episodes in a shard. Those of a finished split are counted against its metadata."""
        split, index = re.findall(rf"{_NAME}-(\w+)\.tfrecord-(\d+)", path.name)[0]
        records, lengths = list(_records(path)), self.splits().get(split)
        if lengths and len(records) != (expected := lengths[int(index)]):
            raise UserError(
                f"{path} should hold {expected} episodes, and holds {len(records)}. Restore it from a copy."
            )
        return [schema.decode(record, str(path)) for record in records]

    def count(self, path: epath.Path) -> int:
        return sum(1 for _ in _records(path))

    def splits(self) -> dict[str, list[int]]:
        """The finished splits, and the number of episodes in each of their shards."""
        if not (self.folder / _INFO).exists():
            return {}
        try:
            if (text := (self.folder / _INFO).read_bytes()) != self._listed[0] or not text:
                splits = json.loads(text)["splits"]
                self._listed = text, {split["name"]: list(map(int, split["shardLengths"])) for split in splits}
            return self._listed[1]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.folder / _INFO} is damaged ({error!r}). Restore it from a copy.") from error

    def shards(self, split: str) -> list[epath.Path]:
        if split not in (splits := self.splits()):
            raise UserError(f"{self.folder} lacks the episodes of {split}. Restore the folder from a copy.")
        count = len(splits[split])
        return [self.path(split, index, count) for index in range(count)]

    def episodes(self, split: str) -> Iterator[Episode]:
        for path in self.shards(split):
            yield from self.read(path)

    def keep(self, split: str, episodes: Sequence[Episode]) -> None:
        """Writes a whole split as one shard."""
        self.write(self.path(split, 0, 1), episodes)
        self.finish(split, 1)

    def copy(self, source: "Trajectories", split: str) -> None:
        shards = source.shards(split)
        for shard in shards:
            write_atomically(self.folder / shard.name, shard.read_bytes())
        self.finish(split, len(shards))

    def finish(self, split: str, count: int) -> None:
        """Checks a split's `count` shards and lists it in the metadata."""
        shards = [self.path(split, index, count) for index in range(count)]
        self._convert(shards)
        self._describe(self.splits() | {split: list(map(self.count, shards))})

    def convert(self) -> None:
        """Rewrites the shards of an earlier format, since TFDS wants every record to have every feature. The metadata
        goes last, and its old features are in the new records too."""
        if self.splits() and json.loads((self.folder / _INFO).read_bytes())["version"] != _VERSION:
            self._convert([path for split in self.splits() for path in self.shards(split)])
            self._describe(self.splits())

    def _describe(self, splits: dict[str, list[int]]) -> None:
        # TFDS writes in place, and wants to find shards there, so it gets a scratch folder with empty ones.
        with tempfile.TemporaryDirectory() as scratch:
            for name, sizes in splits.items():
                pathlib.Path(scratch, self.path(name, 0, len(sizes)).name).touch()
            tfds.folder_dataset.write_metadata(
                data_dir=scratch,
                features=schema.features(),
                split_infos=[tfds.core.SplitInfo(name, sizes, num_bytes=0) for name, sizes in splits.items()],
                version=_VERSION,
                check_data=False,
                description="Episodes of a COMAP agent and its world model.",
            )
            for name in (_FEATURES, _INFO):
                write_atomically(self.folder / name, pathlib.Path(scratch, name).read_bytes())

    def _convert(self, shards: Sequence[epath.Path]) -> None:
        for path in shards:
            if any(schema.version_of(it) != FORMAT_VERSION for it in itertools.islice(_records(path), 1)):
                self.write(path, [schema.decode(record, str(path)) for record in _records(path)])


def _records(path: epath.Path) -> Iterator[bytes]:
    if not path.exists():
        raise UserError(f"{path} is missing. Restore it from a copy.")
    return tfrecord.unframe(path.read_bytes(), str(path))
