"""Continuous batching over a paged cache."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from comap_jax.errors import UserError
from comap_jax.models import qwen3
from comap_jax.models.flops import useful_flops
from comap_jax.sampling.cache import Cache, keys_read, page_size
from comap_jax.sampling.pages import Pages, spelt
from comap_jax.sampling.programs import COUNT, START, TOKENS, WANTS_ALTERNATIVES, Lanes, Written, programs
from comap_jax.sampling.requests import Completion, Progress, Request
from comap_jax.settable import Within

#: A smaller call than this saves too little to be worth compiling.
_FEWEST_LANES = 8
_COPIES_A_CALL = 256
_MOST_ANSWERS = 1024
#: A call this full is sent without waiting for the requests that will follow from the last one.
_FULL_ENOUGH = 0.75


@dataclasses.dataclass(frozen=True)
class Batching:
    """The sampler's shapes. `slots` episodes are in flight; one call serves up to `lanes` of them."""

    slots: Annotated[int, Within(1, 2**16)] = 64
    lanes: Annotated[int, Within(1)] = 32
    #: A prompt is read in pieces of this many tokens, `prefill_lanes` pieces a call.
    prefill_length: Annotated[int, Within(1, 2**16)] = 8
    prefill_lanes: Annotated[int, Within(1, 2**16)] = 16
    #: The tokens that the cache holds for each role. With None, a whole context for every slot.
    cache_tokens: Annotated[int, Within(1, 2**31)] | None = None
    #: The most steps that one call takes by itself. A small model's step costs less than the call does.
    burst: Annotated[int, Within(1, 256)] = 1

    def pages(self, length: int, size: int) -> int:
        """For each role, if a sequence has up to `length` tokens."""
        if self.cache_tokens is not None and self.cache_tokens < length:
            raise UserError(f"Batching.cache_tokens must hold at least one whole context, of {length} tokens.")
        return -(-self.cache_tokens // size) if self.cache_tokens else self.slots * -(-length // size)


class _Writing(NamedTuple):
    """A call that has been sent to the device."""

    jobs: list[Progress]
    lanes: Lanes
    written: Written


class Sampler:
    """Takes requests, and works on them a batch at a time. `variables` are fixed for its life.

    One that serves several `roles` has room in its cache for each. With LoRA, their adapters lie side by side in that
    order. Without, they share all their weights.
    """

    def __init__(
        self, model: qwen3.Qwen3, variables: qwen3.Variables, batching: Batching, length: int, roles: Sequence[str] = ()
    ) -> None:
        self.model, self._variables, self._batching, self._length = model, variables, batching, length
        size = page_size(model.execution)
        count = batching.pages(length, size) * max(len(roles), 1)
        self._adapters = {role: index for index, role in enumerate(roles)} if model.lora else {}
        self._programs, self._pages = programs(model, count, len(self._adapters)), Pages(count, size)
        self._cache: Cache | None = None
        self._lanes, self._most_pages = min(batching.lanes, batching.slots), -(-length // size)
        self._waiting, self._reading, self._writing = list[Progress](), collections.deque[Progress](), list[Progress]()
        self._pieces = 0
        self._under_way: _Writing | None = None
        #: A greedy request always has the same answer. These are the latest answers, and who else waits for one.
        self._answers, self._askers = collections.OrderedDict[Hashable, Completion](), dict[Hashable, list[int]]()
        self._answered: list[tuple[int, Completion]] = []
        self.tokens_read = self.tokens_written = self._keys_seen = 0
        #: Of the model's "passes" that wrote: their "lanes" and "busy_lanes", and the "keys" read and "live_keys".
        self.counts = collections.Counter[str]()

    @property
    def flops(self) -> float:
        """The useful arithmetic done so far."""
        return useful_flops(
            self.model.shape, self.tokens_read + self.tokens_written, self._keys_seen, self.tokens_written
        )

    def submit(self, request: Request) -> None:
        if not request.prompt or len(request.prompt) + request.max_tokens > self._length:
            raise ValueError(f"{len(request.prompt)} + {request.max_tokens} tokens do not fit in {self._length}")
        adapter = self._adapters.get(request.role, 0)
        if question := request.question(adapter):
            if answer := self._answers.get(question):
                return self._answered.append((request.slot, answer))
            if question in self._askers:
                return self._askers[question].append(request.slot)
            self._askers[question] = []
        return self._admit(Progress(request, adapter))

    @property
    def load(self) -> float:
        """How full the next call would be: 0 when idle, 1 or more when no lane would be wasted."""
        reading, writing = self._pieces / self._batching.prefill_lanes, len(self._writing) / self._lanes
        return max(reading, writing, bool(self._answered))

    def advance(self) -> list[tuple[int, Completion]]:
        """Runs one batch, and returns the slots that it finished."""
        if self._answered or not self.load:
            finished, self._answered = self._answered, []
            return finished
        wrote = self._under_way or self._launch()
        self._under_way, ended = None, self._accept(wrote) if wrote else []
        # The device goes on while the host deals with those that ended, unless the call would want them to fill it.
        while ended and not self._under_way and self.load >= _FULL_ENOUGH:
            self._under_way = self._launch()
        finished = [pair for job in ended for pair in self._complete(job)]
        if ended or not wrote:
            waiting, self._waiting = self._waiting, []
            for job in waiting:
                self._admit(job)
        return finished

    def calls(self) -> tuple[Cache, list[tuple[Any, tuple[Any, ...]]]]:
        """The shapes of the cache, and the largest programs with their arguments, to lower without running."""
        cache, batching = self._programs.allocate.eval_shape(), self._batching
        reading = Lanes.idle(batching.prefill_lanes, batching.prefill_length, self._most_pages)
        writing = Lanes.idle(self._lanes, 1, self._most_pages)
        pairs = [(self._programs.read, reading), (self._programs.write, writing)]
        if batching.burst > 1:
            pairs.append((self._programs.burst, Lanes.idle(self._lanes, batching.burst, self._most_pages)))
        return cache, [(program, (self._variables, cache, lanes)) for program, lanes in pairs]

    def _admit(self, job: Progress) -> None:
        length, piece = len(job.to_read) + job.request.max_tokens, self._batching.prefill_length
        if not (taken := self._pages.take(chr(job.adapter), job.to_read, length, patience=max(piece, 8))):
            return self._waiting.append(job)
        job.pages, job.cached = taken
        job.numbers = [page.number for page in job.pages] + [0] * (self._most_pages - len(job.pages))
        self._pieces += len(range(job.cached, len(job.to_read), piece))
        return (self._reading if job.cached < len(job.to_read) else self._writing).append(job)

    def _launch(self) -> _Writing | None:
        """Starts the fuller kind of call, and does not wait for it."""
        self._copy()
        if self._pieces / self._batching.prefill_lanes < min(1.0, len(self._writing) / self._lanes):
            return self._write()
        self._read()
        return None

    def _copy(self) -> None:
        if self._cache is None:
            self._cache = self._programs.allocate()
        copies, self._pages.copies = self._pages.copies, []
        for first in range(0, len(copies), _COPIES_A_CALL):
            pairs, own = np.zeros((_COPIES_A_CALL, 2), np.int32), copies[first : first + _COPIES_A_CALL]
            pairs[: len(own)] = own
            self._cache = self._programs.copy(self._cache, pairs, np.int32(len(own)))

    def _read(self) -> None:
        width, pieces = self._batching.prefill_length, list[tuple[int, int, Progress]]()
        while self._reading and len(pieces) < self._batching.prefill_lanes:
            job = self._reading[0]
            start, job.cached = job.cached, min(job.cached + width, len(job.to_read))
            pieces.append((start, job.cached, job))
            self._pages.wrote(job.pages, start, job.cached)
            if job.cached == len(job.to_read):
                self._writing.append(self._reading.popleft())
        lanes = Lanes.idle(self._batching.prefill_lanes, width, self._most_pages)
        for lane, (start, stop, job) in enumerate(sorted(pieces, key=lambda piece: -piece[0])):
            lanes.pages[lane] = job.numbers
            lanes.whole[lane, :WANTS_ALTERNATIVES] = start, stop - start, job.adapter
            lanes.whole[lane, TOKENS : TOKENS + stop - start] = job.request.prompt[start:stop]
            self._count(start, stop)
            self.tokens_read += stop - start
        self._pieces -= len(pieces)
        self._cache = self._programs.read(self._variables, self._cache, lanes)

    def _write(self) -> _Writing:
        jobs = sorted(self._writing[: self._lanes], key=lambda job: -job.cached)
        compares = any(job.request.alternatives or job.request.among for job in jobs)
        width = 1 if compares else self._batching.burst
        program = self._programs.burst if width > 1 else self._programs.write
        # The last few episodes of a run would otherwise pay for every lane.
        few = self._lanes // 4
        lanes = Lanes.idle(few if _FEWEST_LANES <= few >= len(jobs) else self._lanes, width, self._most_pages)
        lanes.pages[: len(jobs)] = [job.numbers for job in jobs]
        lanes.whole[: len(jobs)], lanes.real[: len(jobs)] = zip(*(job.row(width) for job in jobs), strict=True)
        self._cache, written = program(self._variables, self._cache, lanes)
        return _Writing(jobs, lanes, written)

    def _accept(self, call: _Writing) -> list[Progress]:
        """Waits for the call, and returns the jobs that it finished."""
        jobs, _, written = call
        if any(job.request.alternatives for job in jobs):
            for job, *own in zip(jobs, *(np.asarray(x).tolist() for x in written.alternatives), strict=False):
                job.alternatives += [dict(zip(*own, strict=True))] if job.request.alternatives else []
        if any(job.request.among for job in jobs):
            for job, logits in zip(jobs, np.asarray(written.logits), strict=False):
                job.alternatives += [{it: float(logits[it]) for it in job.request.among}] if job.request.among else []
        outputs = (np.asarray(x).tolist() for x in (written.tokens, written.log_probs, written.p))
        for job, tokens, log_probs, p in zip(jobs, *outputs, strict=False):
            job.p = job.p if job.tokens else p
            count = job.accept(tokens, log_probs)
            self._count(job.cached - count, job.cached)
            self.tokens_written += count
        self._count_lanes(call)

        finished = [job for job in jobs if job.is_finished]
        self._writing[: len(jobs)] = itertools.filterfalse(set(finished).__contains__, self._writing[: len(jobs)])
        return finished

    def _complete(self, job: Progress) -> list[tuple[int, Completion]]:
        held = job.to_read + spelt((job.request.prompt[-1], *job.tokens[:-1]))
        self._pages.release(job.pages, chr(job.adapter), held)
        answer = Completion(tuple(job.tokens), tuple(job.log_probs), job.p, tuple(job.alternatives))
        slots = [job.request.slot]
        if question := job.request.question(job.adapter):
            slots += self._askers.pop(question)
            self._answers[question] = answer
            if len(self._answers) > _MOST_ANSWERS:
                self._answers.popitem(last=False)
        return [(slot, answer) for slot in slots]

    def _count(self, start: int, stop: int) -> None:
        self._keys_seen += (stop - start) * (start + stop + 1) // 2

    def _count_lanes(self, call: _Writing) -> None:
        start, count = call.lanes.whole[:, START], call.lanes.whole[:, COUNT]
        lengths = (start + count)[None]
        if call.lanes.width > 1:
            wrote = np.asarray(call.written.tokens).T >= 0
            lengths = (wrote * (start + wrote.cumsum(0)))[wrote.any(1)]
        self.counts.update(passes=len(lengths), lanes=lengths.size, busy_lanes=int(np.count_nonzero(lengths)))
        self.counts.update(keys=keys_read(lengths - 1, self.model.execution), live_keys=int(lengths.sum()))
