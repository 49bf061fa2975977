"""A run's metrics, as metrics.jsonl and as TensorBoard events."""

import collections
import itertools
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from etils import epath
from tensorboard.compat.proto import event_pb2, summary_pb2

from comap_jax import migrations
from comap_jax.data import tfrecord
from comap_jax.errors import UserError
from comap_jax.files import write_atomically

_FLUSH_SECONDS = 15.0
#: The keys of a line that say what it is about.
PLACE = ("event", "stage", "step", "part", "time")
Record = dict[str, Any]


class MetricsLog:
    """Holds one record for each event, step and part, so work done again after a resume adds no line.

    New lines are appended. Both files are written whole once after a resume, and always in a bucket, which cannot
    append. Only the leading host `writes`.
    """

    def __init__(self, workdir: epath.Path, writes: bool = True) -> None:
        self._lines, self._events = (workdir / "metrics.jsonl", workdir / "tensorboard" / "events.out.tfevents.comap")
        self._records: dict[tuple[str, int, int], Record] = {}
        self._by_step: dict[tuple[str, int], dict[int, Record]] = collections.defaultdict(dict)
        #: The records that the files lack, or None if the files are to be written whole.
        self._unwritten: list[Record] | None = None
        #: The updates of each step that has been written, and of them all.
        self._updates, self._all_updates = dict[int, int](), 0
        if self._lines.exists():
            try:
                # A last line with no end was being appended when the run was killed.
                *lines, _ = self._lines.read_text().split("\n")
                self.adopt(migrations.metrics_line(json.loads(line)) for line in lines)
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(f"{self._lines} is damaged ({error!r}). Restore it, or delete the bad line.") from error
        self._flushed, self._writes = time.monotonic(), writes
        #: Also given each new record.
        self.mirror: Callable[[Record], None] = lambda record: None

    def record(self, event: str, stage: str, step: int, part: int, values: Mapping[str, Any]) -> None:
        """`stage` is the step's split, and `part` counts its shards or its updates."""
        flat = {name: value if math.isfinite(value) else None for name, value in _flatten(values)}
        self.adopt([record := dict(zip(PLACE, (event, stage, step, part, time.time()), strict=True)) | flat])
        self.mirror(record)
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def adopt(self, records: Iterable[Record]) -> None:
        """Takes records as they are."""
        for record in records:
            event, step, part = key = record["event"], record["step"], record["part"]
            if key in self._records or self._unwritten is None:
                self._unwritten = None
            else:
                self._unwritten.append(record)
            self._records[key] = self._by_step[event, step][part] = record

    def records(self, event: str | None = None, stage: str | None = None) -> list[Record]:
        return [it for it in self._records.values() if event in (None, it["event"]) and stage in (None, it["stage"])]

    def of_step(self, event: str, step: int) -> list[Record]:
        return list(self._by_step[event, step].values())

    def total(self, name: str, stages: Sequence[str] | None = None) -> float:
        return sum(record.get(name) or 0 for record in self.records() if stages is None or record["stage"] in stages)

    def spent(self, stages: Sequence[str]) -> tuple[int, int]:
        """The tokens that these splits' steps trained on, and their expert queries."""
        steps = dict.fromkeys(record["step"] for record in self.records("train") if record["stage"] in stages)
        # A line holds the mean of the updates since the one before.
        pairs = (pair for step in steps for pair in itertools.pairwise([{"part": 0}, *self.of_step("train", step)]))
        tokens = sum(line["tokens"] * (line["part"] - last["part"]) for last, line in pairs)
        return round(tokens), round(self.total("expert_queries", stages))

    def flush(self) -> None:
        if not self._writes:
            return
        records, self._unwritten = self._unwritten, None  # A write that fails may leave half a line.
        if records is None or (records and "://" in str(self._lines)):
            self._updates, self._all_updates = {}, 0
            lines, events = self._encoded(list(self._records.values()))
            header = tfrecord.frame([event_pb2.Event(file_version="brain.Event:2").SerializeToString()])
            write_atomically(self._lines, lines)
            write_atomically(self._events, header + events)
        elif records:
            for path, content in zip((self._lines, self._events), self._encoded(records), strict=True):
                with path.open("ab") as file:
                    file.write(content)
        self._unwritten, self._flushed = [], time.monotonic()

    def _encoded(self, records: Sequence[Record]) -> tuple[bytes, bytes]:
        lines = "".join(json.dumps(record) + "\n" for record in records)
        return lines.encode(), tfrecord.frame(self._event(record).SerializeToString() for record in records)

    def _event(self, record: Record) -> Any:
        """Training's figures are plotted against the updates so far, and all others against the step."""
        event, step = record["event"], record["step"]
        if event == "train":
            self._all_updates += record["part"] - self._updates.get(step, 0)
            self._updates[step], step = record["part"], self._all_updates
        values = [
            summary_pb2.Summary.Value(tag=f"{event}/{name}", simple_value=value)
            for name, value in record.items()
            if name not in PLACE and value is not None
        ]
        return event_pb2.Event(wall_time=record["time"], step=step, summary=summary_pb2.Summary(value=values))


def seconds_of(records: Iterable[Mapping[str, Any]]) -> float:
    """Spent on the collecting and learning that these lines tell of."""
    return sum((record.get("seconds") or 0) + (record.get("training_seconds") or 0) for record in records)


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            yield prefix + name, value
