"""The process behind a `Pool`: it keeps some slots' environments, and runs calls on them."""

import contextlib
import dataclasses
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle

from comap_jax.envs.protocol import Environment, Observation, fault_of
from comap_jax.errors import UserError, passing_fault


class Call(NamedTuple):
    """`function(env, *args)`, on the environment in `slot`."""

    slot: int
    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    #: How many steps of the game it takes.
    steps: int = 1


@dataclasses.dataclass(frozen=True)
class Failure:
    """Stands in for the result of a call that raised, or whose worker was lost."""

    cause: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        return cls(f"{type(error).__name__}: {error}")


class Slots:
    """Environments, each made when its slot is first called."""

    def __init__(self, make_env: Callable[[], Environment]) -> None:
        self._make_env = make_env
        self._envs: dict[int, Environment] = {}
        #: The time that calls have taken, and how much of that this process was computing.
        self.seconds = self.worked = 0.0

    def run(self, call: Call) -> Any:
        """The call's result, a `Failure`, or a `UserError` for the pool to raise."""
        try:
            if call.slot not in self._envs:
                self._envs[call.slot] = _guard(self._make_env())
            began, worked = time.monotonic(), time.process_time()
            result = call.function(self._envs[call.slot], *call.args)
            self.seconds += time.monotonic() - began
            self.worked += time.process_time() - worked
            return result
        except UserError as error:
            return passing_fault(error) or UserError(str(error))
        except Exception as error:
            # It may be in any state, so its slot gets a new one.
            with contextlib.suppress(Exception):
                self._envs.pop(call.slot).close()
            return Failure.of(error)

    def close(self) -> None:
        while self._envs:
            self._envs.popitem()[1].close()


def _guard(env: Environment) -> Environment:
    """Makes a reply that is rubbish raise. So does `step` until a game has begun, so that no episode carries on in a
    replaced worker."""
    reset, step, restore, expert, begun = env.reset, env.step, env.restore, env.expert, False

    def checked(seen: Observation, call: str) -> Observation:
        if fault := fault_of(seen):
            raise ValueError(f"in the reply to {call}, {fault}")
        return seen

    def guarded_reset(task: str) -> Observation:
        nonlocal begun
        begun = True
        return checked(reset(task), "reset")

    def guarded_restore(saved: Any) -> None:
        nonlocal begun
        begun = True
        restore(saved)

    def guarded_step(action: str) -> Observation:
        if not begun:
            raise RuntimeError("No game is running in this slot: it was never reset, or its worker was lost.")
        return checked(step(action), "step")

    def guarded_expert() -> str:
        if not isinstance(action := expert(), str):
            raise UserError(f"{type(env).__name__}.expert must return a string, not {repr(action)[:80]}.")
        return action

    vars(env).update(reset=guarded_reset, step=guarded_step, restore=guarded_restore, expert=guarded_expert)
    return env


def serve(channel: int, lifeline: int) -> None:
    """Answers batches of calls until the pool closes `channel`. Both arguments are file descriptors."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for descriptor in (channel, lifeline):
        os.set_inheritable(descriptor, False)
    threading.Thread(target=_die_with_parent, args=(lifeline,), daemon=True).start()
    connection = Connection(channel)
    slots = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            factory, calls = connection.recv()
            try:
                slots = slots or Slots(pickle.loads(factory))
                results = [slots.run(call) for call in pickle.loads(calls)]
            except Exception as error:
                results = [UserError(f"A worker cannot load its job ({Failure.of(error).cause}). Use workers=0.")]
            connection.send_bytes(_pickle(results, *((slots.seconds, slots.worked) if slots else (0, 0))))
    if slots:
        slots.close()


def _die_with_parent(lifeline: int) -> None:
    """Nothing is ever written to the lifeline, so reading returns only once the parent is gone."""
    os.read(lifeline, 1)
    os.killpg(os.getpid(), signal.SIGKILL)  # The pool makes each worker the leader of its own group.


def _pickle(results: Sequence[Any], *times: float) -> bytes:
    try:
        return cloudpickle.dumps((results, *times))
    except Exception:
        return cloudpickle.dumps(([_sendable(result) for result in results], *times))


def _sendable(result: Any) -> Any:
    try:
        cloudpickle.dumps(result)
    except Exception as error:
        return Failure.of(error)
    return result
