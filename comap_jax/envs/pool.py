"""Runs environments in worker processes, so that they step while the accelerator samples."""

import contextlib
import functools
import io
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import types
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, Self

import cloudpickle
import psutil

from comap_jax.envs.protocol import Environment
from comap_jax.envs.worker import Call, Failure, Slots
from comap_jax.errors import UserError

__all__ = ["Call", "Failure", "Pool", "Replies"]

# A new interpreter, unlike multiprocessing's start methods, neither inherits JAX nor runs `__main__` again.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from comap_jax.envs.worker import serve; serve(int(sys.argv[1]), int(sys.argv[2]))"
)
_SECONDS_TO_CLOSE = 2.0
#: Calls that take longer than this on average are worth doing something else during.
_SLOW_SECONDS = 0.02
#: Each call that a worker was sent, with its result. One that failed has a `Failure`, or else a `UserError`.
Replies = futures.Future[list[tuple[Call, Any]]]


class Pool:
    """Slot `i` is one long-lived environment in worker `i % workers`. With no workers, it is in this process. With
    None there is one, until `spread` finds that it mostly waits.

    A worker that dies, takes over `timeout` seconds for its part of a batch, or ends it holding over `memory_gb`
    (by default, half of the host's), is counted in `replaced`.
    """

    def __init__(
        self,
        make_env: Callable[[], Environment],
        workers: int | None,
        timeout: float = 120.0,
        memory_gb: float | None = None,
    ) -> None:
        if (workers or 0) < 0 or timeout <= 0:
            raise UserError(f"A pool needs workers >= 0 and timeout > 0, not {workers} and {timeout}.")
        memory = memory_gb * 1e9 if memory_gb else psutil.virtual_memory().total / 2
        self._local, self._spreads = Slots(make_env), workers is None
        self._hire = functools.partial(_Worker, _pickle_factory(make_env) if workers != 0 else b"", timeout, memory)
        self._workers = [self._hire() for _ in range(1 if workers is None else workers)]

    @property
    def replaced(self) -> int:
        return sum(worker.replaced for worker in self._workers)

    @property
    def is_slow(self) -> bool:
        return sum(it.seconds - _SLOW_SECONDS * it.calls for it in self._workers) > 0

    def spread(self, slots: int) -> None:
        """Gives each slot of a game that waits, as on a server, a worker of its own, as far as half of the free memory
        goes. No episode may be running. Where a slot is makes no difference to what is played in it."""
        if self._spreads and self.is_slow:
            (first,) = self._workers
            worked, held = first.family()
            if first.seconds > 4 * worked:
                count = min(slots, psutil.virtual_memory().available // (2 * held))
                self._workers, self._spreads = [first, *(self._hire() for _ in range(count - 1))], False

    def submit(self, calls: Sequence[Call]) -> list[Replies]:
        """Returns at once. Each worker runs its part of these after whatever it was sent before."""
        if not self._workers:
            (replies := Replies()).set_result([(call, self._local.run(call)) for call in calls])
            return [replies]
        shares: dict[_Worker, list[Call]] = {}
        for call in calls:
            shares.setdefault(self._workers[call.slot % len(self._workers)], []).append(call)
        return [worker.ask(share) for worker, share in shares.items()]

    def close(self) -> None:
        """Lets idle workers close their environments, and kills the rest."""
        idle = [worker for worker in self._workers if worker.hang_up()]
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for worker in self._workers:
            worker.close(max(0.0, deadline - time.monotonic()) if worker in idle else 0.0)
        self._local.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Worker:
    """A process, and a thread that talks to it and starts another if it is lost."""

    def __init__(self, factory: bytes, timeout: float, memory: float) -> None:
        self._factory, self._timeout, self._memory = factory, timeout, memory
        self._thread = futures.ThreadPoolExecutor(1)
        self._latest: Replies | None = None
        self._closing, self.replaced = False, 0
        self._start()

    def ask(self, calls: list[Call]) -> Replies:
        self._latest = self._thread.submit(self._exchange, calls, _pickle(calls))
        return self._latest

    def family(self) -> tuple[float, int]:
        """The seconds of computing and the memory that its calls have cost, with any browser or JVM that it started."""
        worked, held = self._worked, self._held()
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                worked, held = worked + sum(child.cpu_times()[:2]), held + child.memory_info().rss
        return worked, max(held, 1)

    def hang_up(self) -> bool:
        """Tells the worker to finish, if it is idle."""
        self._closing = True
        if idle := self._latest is None or self._latest.done():
            self._connection.close()
        return idle

    def close(self, patience: float) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._stop(patience)
        self._thread.shutdown()
        self._connection.close()
        self._lifeline.close()

    def _start(self) -> None:
        #: How many calls the process has run, the time that they took, and how much of that it was computing.
        self.calls, self.seconds, self._worked = 0, 0.0, 0.0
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

    def _stop(self, patience: float = 0.0) -> int:
        """Ends the process and returns its exit status."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()

    def _held(self) -> int:
        try:
            return psutil.Process(self._process.pid).memory_info().rss
        except psutil.Error:
            return 0

    def _exchange(self, calls: list[Call], message: bytes) -> list[tuple[Call, Any]]:
        try:
            self._connection.send((self._factory, message))
            if not self._connection.poll(self._timeout):
                return self._lost(calls, f"timed out after {self._timeout:g} s")
            results, self.seconds, self._worked = self._connection.recv()
        except (EOFError, OSError):
            return self._lost(calls)
        except Exception as error:  # A result could not be loaded here.
            return [(call, Failure.of(error)) for call in calls]
        if (held := self._held()) > self._memory:
            return self._lost(calls, f"held {held / 1e9:.1f} GB, over its limit of {self._memory / 1e9:.1f}")
        self.calls += len(calls)
        # A job that could not be loaded is answered with one error for all its calls.
        return list(zip(calls, itertools.cycle(results)))

    def _lost(self, calls: list[Call], fate: str = "") -> list[tuple[Call, Any]]:
        status = self._stop()
        if not self._closing:
            self.replaced += 1
            self._start()
        return [(call, Failure(f"The worker {fate or f'died with status {status}'}.")) for call in calls]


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
