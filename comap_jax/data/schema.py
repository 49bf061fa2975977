"""Episodes as `tf.train.Example`s, and the TFDS features that describe them. Both follow the dataclasses.

TFDS's own encoder visits every value of every step in Python, so the columns are filled in directly.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from google.protobuf import message
from tensorflow_datasets.proto import tf_example_pb2

from comap_jax import migrations
from comap_jax.data.episode import ABSENT, Episode, Step, Text
from comap_jax.errors import UserError
from comap_jax.migrations import FORMAT_VERSION
from comap_jax.models.tokenizer import Tokens

_STEPS = tuple[Step, ...]
_SCALARS: dict[Any, Any] = {int: np.int64, bool: np.bool_, float: np.float32}
_VECTORS: dict[Any, Any] = {Tokens: (int, np.int32), tuple[float, ...]: (float, np.float32)}
# Within the steps, TFDS stores a vector as two columns.
_VALUES, _LENGTHS = "{}/ragged_flat_values", "{}/ragged_row_lengths_0"


def features() -> Any:
    return tfds.features.FeaturesDict({"format_version": np.int64, **_feature(Episode)})


def version_of(record: bytes) -> int | None:
    return next(iter(_read(tf_example_pb2.Example.FromString(record).features.feature, "format_version", int)), None)


def _feature(kind: Any) -> Any:
    if dataclasses.is_dataclass(kind):
        return {field.name: _feature(field.type) for field in dataclasses.fields(kind)}
    if kind == _STEPS:
        return tfds.features.Sequence(_feature(Step))
    if kind in _VECTORS:
        return tfds.features.Sequence(_VECTORS[kind][1])
    return tfds.features.Text() if kind is str else _SCALARS[kind]


def encode(episode: Episode) -> bytes:
    example = tf_example_pb2.Example()
    columns = example.features.feature
    _write(columns, "format_version", int, [FORMAT_VERSION])
    _write(columns, "", Episode, [episode])
    return example.SerializeToString(deterministic=True)


def _write(columns: Any, name: str, kind: Any, values: Sequence[Any]) -> None:
    if dataclasses.is_dataclass(kind):
        for field in dataclasses.fields(kind):
            _write(columns, _join(name, field.name), field.type, [getattr(value, field.name) for value in values])
    elif kind == _STEPS:
        _write(columns, name, Step, values[0])
    elif kind in _VECTORS and name.startswith("steps/"):
        _write(columns, _VALUES.format(name), _VECTORS[kind][0], list(itertools.chain.from_iterable(values)))
        _write(columns, _LENGTHS.format(name), int, list(map(len, values)))
    elif kind in _VECTORS:
        _write(columns, name, _VECTORS[kind][0], values[0])
    elif kind is str:
        columns[name].bytes_list.value.extend([value.encode() for value in values])
    elif kind is float:
        columns[name].float_list.value.extend(values)
    else:
        columns[name].int64_list.value.extend(map(int, values))


def decode(record: bytes, source: str) -> Episode:
    """`source` names the file in errors."""
    try:
        columns = tf_example_pb2.Example.FromString(record).features.feature
        migrations.check(next(iter(_read(columns, "format_version", int)), None), source)
        return _read(columns, "", Episode)[0]
    except (message.DecodeError, ValueError, IndexError) as error:
        raise UserError(f"{source} holds a record that is no episode ({error}). Restore it from a copy.") from error


def _read(columns: Any, name: str, kind: Any) -> list[Any]:
    if dataclasses.is_dataclass(kind):
        fields = [_read(columns, _join(name, field.name), field.type) for field in dataclasses.fields(kind)]
        # A field that is newer than the record has no column.
        count = max(map(len, fields))
        defaults = ([] if it.default is dataclasses.MISSING else [it.default] for it in dataclasses.fields(kind))
        fields = [own or default * count for own, default in zip(fields, defaults, strict=True)]
        if kind is Text:
            return [Text(*row) if any(row) else ABSENT for row in zip(*fields, strict=True)]
        return [kind(*row) for row in zip(*fields, strict=True)]  # type: ignore[operator]
    if kind == _STEPS:
        return [tuple(_read(columns, name, Step))]
    if kind in _VECTORS and name.startswith("steps/"):
        flat = iter(_read(columns, _VALUES.format(name), _VECTORS[kind][0]))
        return [tuple(itertools.islice(flat, length)) for length in _read(columns, _LENGTHS.format(name), int)]
    if kind in _VECTORS:
        return [tuple(_read(columns, name, _VECTORS[kind][0]))]
    if kind is str:
        return [value.decode() for value in columns[name].bytes_list.value]
    numbers = columns[name].float_list.value if kind is float else columns[name].int64_list.value
    return list(map(bool, numbers)) if kind is bool else numbers[:]


def _join(parent: str, child: str) -> str:
    return f"{parent}/{child}" if parent else child
