"""Runs environments in worker processes, so that they step while the accelerator samples."""

import collections
import contextlib
import functools
import io
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple, Self

import cloudpickle
import psutil

from comap_jax.envs.protocol import Environment
from comap_jax.envs.worker import Call, Failure, Slots
from comap_jax.errors import UserError

__all__ = ["Call", "Failure", "Pool"]

# A new interpreter, unlike multiprocessing's start methods, neither inherits JAX nor runs `__main__` again.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from comap_jax.envs.worker import serve; serve(int(sys.argv[1]), int(sys.argv[2]))"
)
_SECONDS_TO_CLOSE = 2.0


class _Share(NamedTuple):
    """The calls that one worker was sent together."""

    calls: list[Call]
    reply: futures.Future[list[Any]]
    deadline: float


class Pool:
    """Slot `i` is one long-lived environment in worker `i % workers`. With no workers, it is in this process.

    A worker that dies, takes over `timeout` seconds for its part of a batch, or ends it holding over `memory_gb`
    (by default, half of the host's), is counted in `replaced`.
    """

    def __init__(
        self, make_env: Callable[[], Environment], workers: int, timeout: float = 120.0, memory_gb: float | None = None
    ) -> None:
        if workers < 0 or timeout <= 0:
            raise UserError(f"A pool needs workers >= 0 and timeout > 0, not {workers} and {timeout}.")
        self.replaced = 0
        self._timeout = timeout
        self._memory = memory_gb * 1e9 if memory_gb else psutil.virtual_memory().total / 2
        self._local = Slots(make_env)
        self._factory = _pickle_factory(make_env) if workers else b""
        self._workers = [_Worker(self._factory) for _ in range(workers)]
        self._batch: list[Call] | None = None
        #: By worker, the calls that it has yet to be sent, and those that it is running.
        self._queued: dict[int, list[Call]] = {}
        self._running: dict[int, _Share] = {}
        self._closed = False

    def submit(self, calls: Sequence[Call]) -> None:
        """Starts a batch and returns at once. Calls on one slot run in order."""
        if self._batch is not None:
            raise RuntimeError("Take the last batch's results first.")
        self.offer(calls)
        self._batch = list(calls)

    def results(self) -> list[Any]:
        """Waits for the batch. A call that failed gives a `Failure`, except that a `UserError` is raised."""
        if self._batch is None:
            raise RuntimeError("No batch has been submitted.")
        by_slot = collections.defaultdict[int, collections.deque[Any]](collections.deque)
        while self._queued or self._running:
            for call, result in self._arrived(wait=True):
                by_slot[call.slot].append(result)
        batch, self._batch = self._batch, None
        return [_unless_a_mistake(by_slot[call.slot].popleft()) for call in batch]

    def offer(self, calls: Sequence[Call]) -> None:
        """In place of `submit`: each call starts as soon as its own worker is free, whatever the others are doing."""
        if self._closed:
            raise RuntimeError("The pool is closed.")
        for call in calls:
            self._queued.setdefault(call.slot % max(len(self._workers), 1), []).append(call)
        idle = [index for index in self._queued if self._workers and index not in self._running]
        shares = {index: self._queued.pop(index) for index in idle}
        for index, message in [(index, _pickle(share)) for index, share in shares.items()]:
            reply = self._workers[index].ask(message)
            self._running[index] = _Share(shares[index], reply, time.monotonic() + self._timeout)

    def arrived(self, wait: bool) -> list[tuple[Call, Any]]:
        """The offered calls that have ended, each with its result. With `wait`, there is at least one."""
        return [(call, _unless_a_mistake(result)) for call, result in self._arrived(wait)]

    def _arrived(self, wait: bool) -> list[tuple[Call, Any]]:
        if not self._workers:
            return [(call, self._local.run(call)) for call in self._queued.pop(0, ())]
        if wait and self._running:
            patience = min(share.deadline for share in self._running.values()) - time.monotonic()
            replies = [share.reply for share in self._running.values()]
            futures.wait(replies, max(0.0, patience), futures.FIRST_COMPLETED)
        now, ended = time.monotonic(), list[tuple[Call, Any]]()
        for index, share in list(self._running.items()):
            if share.reply.done() or now >= share.deadline:
                ended += zip(share.calls, self._collect(index, self._running.pop(index).reply), strict=False)
        self.offer(())
        return ended

    def close(self) -> None:
        """Lets idle workers close their environments, and kills the rest."""
        self._closed = True
        idle = [worker for worker in self._workers if worker.hang_up()]
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        while self._workers:
            worker = self._workers.pop()
            worker.stop(max(0.0, deadline - time.monotonic()) if worker in idle else 0.0)
        self._batch, self._queued, self._running = None, {}, {}
        self._local.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _collect(self, index: int, reply: futures.Future[list[Any]]) -> Iterator[Any]:
        late, held = not reply.done(), self._workers[index].memory()
        if not late and held <= self._memory and not isinstance(reply.exception(), EOFError | OSError):
            # A job that could not be loaded is answered with one error for all its calls.
            return itertools.cycle([Failure.of(error)] if (error := reply.exception()) else reply.result())
        status = self._workers[index].stop()
        self._workers[index] = _Worker(self._factory)
        self.replaced += 1
        fate = f"timed out after {self._timeout:g} s" if late else f"died with status {status}"
        if held > self._memory:
            fate = f"held {held / 1e9:.1f} GB, which is over its limit of {self._memory / 1e9:.1f}"
        return itertools.repeat(Failure(f"The worker {fate}."))


class _Worker:
    """A process, and a thread that talks to it so that a full pipe never blocks the caller."""

    def __init__(self, factory: bytes) -> None:
        self._factory = factory
        self._connection, channel = multiprocessing.Pipe()
        lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        with channel, lifeline:
            descriptors = (channel.fileno(), lifeline.fileno())
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *map(str, descriptors), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                # In its own group, a worker misses the terminal's Ctrl-C and is killed with its children.
                process_group=0,
                # Importing a user's module may import JAX, which must leave the accelerator to the parent.
                env={**os.environ, "JAX_PLATFORMS": "cpu"},
            )
        self._reply: futures.Future[list[Any]] | None = None

    def ask(self, calls: bytes) -> futures.Future[list[Any]]:
        self._reply = futures.Future()
        threading.Thread(target=self._exchange, args=(calls, self._reply), daemon=True).start()
        return self._reply

    def memory(self) -> int:
        try:
            return psutil.Process(self._process.pid).memory_info().rss
        except psutil.Error:
            return 0

    def hang_up(self) -> bool:
        """Tells the worker to finish, if it is idle."""
        if idle := self._reply is None or self._reply.done():
            self._connection.close()
        return idle

    def stop(self, patience: float = 0.0) -> int:
        """Ends the process and returns its exit status."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        status = self._process.wait()
        futures.wait([self._reply] if self._reply else [], _SECONDS_TO_CLOSE)
        self._connection.close()
        self._lifeline.close()
        return status

    def _exchange(self, calls: bytes, reply: futures.Future[list[Any]]) -> None:
        try:
            self._connection.send((self._factory, calls))
            reply.set_result(self._connection.recv())
        except Exception as error:
            reply.set_exception(error)


def _unless_a_mistake(result: Any) -> Any:
    if isinstance(result, UserError):
        raise result
    return result


def _pickle_factory(make_env: Callable[[], Environment]) -> bytes:
    try:
        return _pickle(make_env)
    except Exception as error:
        raise UserError(f"The environment cannot be sent to a worker ({error}). Use workers=0.") from error


def _pickle(job: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(job)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    """Sends by value the code of modules that a worker could not import, such as those loaded from a path."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            _send_whole_unless_importable(value.__module__)
        return super().reducer_override(value)


@functools.cache
def _send_whole_unless_importable(name: str) -> None:
    module, package = sys.modules.get(name), str(name).partition(".")[0]
    if module is None or module.__name__ not in sys.modules or package == "__main__":
        return
    # Asked directly, the finders look at the disk and not at what happens to be loaded.
    if not any(finder.find_spec(package, None) for finder in sys.meta_path):
        cloudpickle.register_pickle_by_value(module)
