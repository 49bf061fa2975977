"""The processes of a run. Every host runs the same program, and meets the others in the methods here."""

import contextlib
import itertools
import os
import pathlib
import pickle
import platform
import re
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from comap_jax.errors import Stopped, UserError, passing_fault

T = TypeVar("T")
_WEEK_MS = 7 * 24 * 3600 * 1000
#: Each barrier of a process needs a name of its own.
_MEETINGS = itertools.count()


def hardware() -> str:
    """The accelerators of every host, or else the processor cores that this process may use."""
    if jax.default_backend() != "cpu":
        return f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    info = pathlib.Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.+)", info.read_text()) if info.exists() else []
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{cores} core{'s' * (cores != 1)} of {names[0] if names else platform.processor()}"


class Hosts:
    """On one host, every method just does its work."""

    def __init__(self) -> None:
        self.count, self.index = jax.process_count(), jax.process_index()
        self.leads = self.index == 0
        self._signal, self._interruptible = 0, False
        self._meanwhile: Iterator[bool] = iter(())

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This host's part of some work."""
        return items[self.index :: self.count]

    def each(self, work: Callable[[], Sequence[T]], meanwhile: Iterable[int] = ()) -> list[T]:
        """Runs `work` on every host's `share`, and puts the results back in order. A signal abandons it.

        `meanwhile` is other work, in pieces that the hosts do together: at each `lend`, and what is left at the end.
        """

        def together() -> Iterator[bool]:
            _wait_for_all()
            for _ in meanwhile:
                yield True
                _wait_for_all()

        def interruptibly() -> Sequence[T]:
            self._meanwhile = together() if meanwhile else iter(())
            try:
                self._allow_stopping()
                return work()
            finally:
                self._interruptible = False
                for _ in self._meanwhile:
                    pass

        parts = self._everywhere(interruptibly)
        return [parts[index % self.count][index // self.count] for index in range(sum(map(len, parts)))]

    def lend(self) -> bool:
        """From within `each`'s work, does a piece of the other, if any is left."""
        self._interruptible = False
        did = next(self._meanwhile, False)
        self._allow_stopping()
        return did

    def _allow_stopping(self) -> None:
        self._interruptible = True
        if self._signal:
            raise Stopped(self._signal)

    def lead(self, work: Callable[[], T]) -> T:
        """Runs `work` on the first host while the others wait, so that none reads the workdir as it changes."""
        self._everywhere(lambda: None)
        result: Any = self._everywhere(work if self.leads else lambda: None)[0]
        return result

    def vote(self, save: bool) -> tuple[bool, Stopped | None]:
        """Whether any host wants a checkpoint now, and whether any was told to stop."""
        votes = np.array([save, self._signal], np.int32)
        wanted, number = multihost_utils.process_allgather(votes).max(0) if self.count > 1 else votes
        return bool(wanted or number), Stopped(int(number)) if number else None

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Holds back SIGTERM and Ctrl-C until every host can stop at the same point. A second Ctrl-C does not wait."""

        def note(number: int, _: object) -> None:
            impatient, self._signal = self._signal == number == signal.SIGINT, number
            if impatient:
                raise KeyboardInterrupt
            if self._interruptible:
                self._interruptible = False
                raise Stopped(number)

        with contextlib.ExitStack() as handlers:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGINT):
                    handlers.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
            yield

    def _everywhere(self, work: Callable[[], T]) -> list[T]:
        """Every host's result. A mistake or a stop on one is raised on all, or the rest would wait for ever."""
        if self.count == 1:
            return [work()]
        try:
            outcome: Any = work()
        except (UserError, Stopped) as error:
            outcome = passing_fault(error) or error  # Pickling drops an error's cause.
        _wait_for_all()
        message = pickle.dumps(outcome)
        # Sizes are rounded up, since each new one compiles a program. Unpickling ignores the padding.
        longest = int(multihost_utils.process_allgather(np.int32(len(message))).max())
        padded = np.frombuffer(message.ljust(4096 << (longest // 4096).bit_length()), np.int32)
        outcomes = [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]
        for outcome in outcomes:
            if isinstance(outcome, UserError | Stopped):
                raise outcome
        return outcomes


def _wait_for_all() -> None:
    """Hosts may come hours apart, and a collective has time limits that the coordination service has not."""
    if jax.process_count() > 1:
        import orbax.checkpoint as ocp  # It is slow to import.

        ocp.multihost.get_barrier_sync_fn()(key=f"comap_{next(_MEETINGS)}", timeout_ms=_WEEK_MS)
