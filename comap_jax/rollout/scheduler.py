"""Runs many coroutines against the samplers and the environment pool, batching whatever is waiting.

By default, what runs next depends only on what is waiting, never on a clock, so a run repeats exactly.
"""

import collections
import dataclasses
import time
import types
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from comap_jax.envs.pool import Call, Failure, Pool
from comap_jax.errors import UserError
from comap_jax.models.tokenizer import Tokens
from comap_jax.sampling.requests import Completion, Request

T = TypeVar("T")
Job = Callable[["Slot"], Coroutine[Any, Any, T]]
_ATTEMPTS = 3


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

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        """Runs `function(environment, *args)` in a worker."""
        return await _wait_for(Call(self.index, function, args))


@dataclasses.dataclass
class _Running:
    index: int
    coroutine: Coroutine[Any, Any, Any]
    attempt: int


class _InOrder:
    """One batch of calls is in flight at a time, so its slowest environment holds up the rest."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._waiting, self._in_flight = pool, list[Call](), list[Call]()

    def exchange(self, calls: list[Call], load: float) -> list[tuple[Call, Any]]:
        """Environments step while the sampler works. Their replies are fetched once it runs short of work."""
        self._waiting += calls
        if just_sent := bool(self._waiting) and not self._in_flight:
            self._in_flight, self._waiting = self._waiting, []
            self._pool.submit(self._in_flight)
        if not self._in_flight or load >= 1 or (load > 0 and just_sent):
            return []
        answered, self._in_flight = self._in_flight, []
        return list(zip(answered, self._pool.results(), strict=True))


class _AsTheyCome:
    """Replies are taken when they arrive, so which requests share a batch depends on the clock."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def exchange(self, calls: list[Call], load: float) -> list[tuple[Call, Any]]:
        self._pool.offer(calls)
        return self._pool.arrived(wait=not load)


class Scheduler:
    """A finished job's slot goes to the next job. One whose environment fails starts again."""

    def __init__(self, samplers: Mapping[str, Server], pool: Pool, slots: int, in_order: bool = True) -> None:
        self.samplers, self._pool, self._slots = samplers, pool, slots
        self._environments = _InOrder if in_order else _AsTheyCome
        #: Seconds spent in all, sampling and waiting on environments, and counts of restarted jobs and lost workers.
        self.usage: collections.defaultdict[str, float] = collections.defaultdict(float)

    def run(self, jobs: Sequence[Job[T]], on_finish: Callable[[], None] = lambda: None) -> list[T]:
        """Every job's result, in the order of `jobs`."""
        started, replaced = time.perf_counter(), self._pool.replaced
        unstarted = iter(range(len(jobs)))
        running: dict[int, _Running] = {}
        results: dict[int, T] = {}
        calls: list[Call] = []
        environments = self._environments(self._pool)
        ready: collections.deque[tuple[int, Any]] = collections.deque()

        def start(slot: int, index: int | None, attempt: int = 1) -> None:
            running.pop(slot, None)
            if index is not None:
                running[slot] = _Running(index, jobs[index](Slot(slot)), attempt)
                ready.append((slot, None))

        def resume(slot: int, value: Any) -> None:
            job = running[slot]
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
            replies, calls = environments.exchange(calls, load), []
            ready += ((call.slot, reply) for call, reply in replies)
            exchanged = time.perf_counter()
            self.usage["environment_seconds"] += exchanged - began
            if sampler and load > 0 and not replies:
                ready += sampler.advance()
                self.usage["sampling_seconds"] += time.perf_counter() - exchanged
        if self._pool.replaced > replaced:
            self.usage["replaced_workers"] += self._pool.replaced - replaced
        self.usage["seconds"] += time.perf_counter() - started
        return [results[index] for index in range(len(jobs))]
