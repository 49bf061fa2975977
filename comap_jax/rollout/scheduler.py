"""Runs many coroutines against the samplers and the environment pool, batching whatever is waiting.

By default, what runs next depends only on what is waiting, never on a clock, so a run repeats exactly.
"""

import collections
import dataclasses
import time
import types
from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping, Sequence
from concurrent import futures
from typing import Any, Protocol, TypeVar

from comap_jax.envs.pool import Call, Failure, Pool, Replies
from comap_jax.errors import UserError
from comap_jax.models.tokenizer import Tokens
from comap_jax.sampling.requests import Completion, Request

T = TypeVar("T")
Job = Callable[["Slot"], Coroutine[Any, Any, T]]
_ATTEMPTS = 3
#: While it has any work, a sampler runs this many batches before it waits for a step of the game.
_BATCHES_A_STEP = 8


class Server(Protocol):
    """A sampler, or an endpoint in its place."""

    @property
    def load(self) -> float: ...

    def submit(self, request: Request) -> None: ...

    def advance(self) -> list[tuple[int, Completion]]: ...


@types.coroutine
def _wait_for(work: Call | tuple[str, Request]) -> Generator[Any, Any, Any]:
    return (yield work)


@dataclasses.dataclass(frozen=True)
class Slot:
    """A job's place in every sampler's cache, and its environment in the pool."""

    index: int
    #: The "tokens" that its job has had written, and the "steps" that it has searched.
    spent: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    #: Is shown each of its job's requests as it is answered.
    watch: Callable[[Tokens], None] | None = None

    async def generate(self, role: str, **settings: Any) -> Completion:
        completion = await _wait_for((role, request := Request(self.index, role=role, watch=self.watch, **settings)))
        only_scores = request.forced or request.max_tokens == 1
        self.spent["tokens"] += 0 if only_scores else len(completion.tokens)
        return completion

    async def call(self, function: Callable[..., T], *args: Any, steps: int = 1) -> T:
        """Runs `function(environment, *args)` in a worker. It takes as long as that many `steps`."""
        return await _wait_for(Call(self.index, function, args, steps))


@dataclasses.dataclass
class _Running:
    index: int
    coroutine: Coroutine[Any, Any, Any]
    attempt: int


class _Playing:
    """The calls that the pool has yet to answer, by when they are due. Time is counted in the samplers' batches."""

    def __init__(self, pool: Pool, meanwhile: Callable[[], bool]) -> None:
        self._pool, self._meanwhile, self._due = pool, meanwhile, collections.defaultdict[int, list[Replies]](list)
        self.now, self.count, self.seconds_lent = 0, 0, 0.0

    @property
    def is_due(self) -> bool:
        return min(self._due) <= self.now

    def send(self, calls: list[Call]) -> None:
        for steps in sorted({call.steps for call in calls}):
            self._due[self.now + steps * _BATCHES_A_STEP] += self._pool.submit(
                [it for it in calls if it.steps == steps]
            )
        self.count += len(calls)

    def earliest(self) -> list[tuple[int, Any]]:
        due = min(self._due)
        self.now, sent = max(self.now, due), self._due.pop(due)
        self._wait(sent, futures.ALL_COMPLETED)
        return self._taken(sent)

    def arrived(self, wait: bool) -> list[tuple[int, Any]]:
        sent = [replies for due in list(self._due) for replies in self._due.pop(due)]
        if wait:
            self._wait(sent, futures.FIRST_COMPLETED)
        done, waiting = futures.wait(sent, timeout=0)
        self._due[self.now] += waiting
        return self._taken(done)

    def _wait(self, sent: list[Replies], until: str) -> None:
        began, enough = time.perf_counter(), all if until == futures.ALL_COMPLETED else any
        while self._pool.is_slow and not enough(replies.done() for replies in sent) and self._meanwhile():
            pass
        self.seconds_lent += time.perf_counter() - began
        futures.wait(sent, return_when=until)

    def _taken(self, done: Iterable[Replies]) -> list[tuple[int, Any]]:
        """By slot, so that it makes no difference which worker has which."""
        results = sorted((call.slot, result) for replies in done for call, result in replies.result())
        self.count -= len(results)
        return results


class Scheduler:
    """A finished job's slot goes to the next job. One whose environment fails starts again."""

    def __init__(self, samplers: Mapping[str, Server], pool: Pool, slots: int, in_order: bool = True) -> None:
        self.samplers, self._pool, self._slots, self._in_order = samplers, pool, slots, in_order
        #: Seconds spent in all, sampling and waiting on environments, and counts of restarted jobs and lost workers.
        self.usage: collections.defaultdict[str, float] = collections.defaultdict(float)

    def run(
        self,
        jobs: Sequence[Job[T]],
        on_finish: Callable[[], None] = lambda: None,
        meanwhile: Callable[[], bool] = lambda: False,
    ) -> list[T]:
        """Every job's result, in the order of `jobs`. In place of waiting for a slow game it calls `meanwhile`, which
        does a piece of other work if it has any, and says so."""
        self._pool.spread(self._slots)
        started, replaced = time.perf_counter(), self._pool.replaced
        unstarted = iter(range(len(jobs)))
        running: dict[int, _Running] = {}
        results: dict[int, T] = {}
        calls: list[Call] = []
        playing = _Playing(self._pool, meanwhile)
        ready: collections.deque[tuple[int, Any]] = collections.deque()

        def start(slot: int, index: int | None, attempt: int = 1) -> None:
            running.pop(slot, None)
            if index is not None:
                running[slot] = _Running(index, jobs[index](Slot(slot)), attempt)
                ready.append((slot, None))

        def resume(slot: int, value: Any) -> None:
            job = running[slot]
            if isinstance(value, UserError):
                raise value
            if isinstance(value, Failure):
                if job.attempt == _ATTEMPTS:
                    raise UserError(f"The environment failed {_ATTEMPTS} times in one episode: {value.cause}")
                self.usage["restarted_episodes"] += 1
                return start(slot, job.index, job.attempt + 1)
            try:
                work = job.coroutine.send(value)
            except StopIteration as finished:
                results[job.index] = finished.value
                on_finish()
                return start(slot, next(unstarted, None))
            return calls.append(work) if isinstance(work, Call) else self.samplers[work[0]].submit(work[1])

        for slot in range(self._slots):
            start(slot, next(unstarted, None))
        while running:
            while ready:
                resume(*ready.popleft())
            began = time.perf_counter()
            load, sampler = max(
                ((s.load, s) for s in self.samplers.values()), key=lambda pair: pair[0], default=(0, None)
            )
            playing.send(calls)
            # Waiting fills the sampler's lanes if the game is quick. If it is slow, it must be done seldom.
            starved = load < 1 and 2 * playing.count >= len(running)
            if playing.count and not self._in_order:
                ready += playing.arrived(wait=not load)
            elif playing.count and (not load or (starved and playing.is_due)):
                ready += playing.earliest()
            exchanged, calls = time.perf_counter(), []
            self.usage["environment_seconds"] += exchanged - began
            if sampler and load > 0 and not ready:
                ready += sampler.advance()
                playing.now += 1
                self.usage["sampling_seconds"] += time.perf_counter() - exchanged
        if self._pool.replaced > replaced:
            self.usage["replaced_workers"] += self._pool.replaced - replaced
        self.usage["environment_seconds"] -= playing.seconds_lent
        self.usage["seconds"] += time.perf_counter() - started - playing.seconds_lent
        return [results[index] for index in range(len(jobs))]
