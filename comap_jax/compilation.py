"""`jax.jit` with the compiler options that suit this backend, and a count of compilations."""

import functools
from collections.abc import Callable
from typing import Any

import jax

# Left to itself, XLA also hands small reductions to its matrix library, whose calls cost more than they save.
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_DOT"}


def jit(function: Callable[..., Any], platform: str, **settings: Any) -> Any:
    return jax.jit(function, compiler_options=_cpu_options() if platform == "cpu" else None, **settings)


def count() -> int:
    """How many programs this process has compiled or loaded from the cache since this was first called."""
    return len(_compiled())


@functools.cache
def _compiled() -> list[float]:
    durations: list[float] = []

    def listen(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration"):
            durations.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    return durations


@functools.cache
def _cpu_options() -> dict[str, Any] | None:
    try:
        jax.jit(lambda: 0, compiler_options=_CPU_OPTIONS).lower().compile()
    except jax.errors.JaxRuntimeError:  # The option is experimental, and another XLA may not know it.
        return None
    return _CPU_OPTIONS
