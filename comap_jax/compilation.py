"""`jax.jit`, with the compiler options that suit this backend."""

import functools
from collections.abc import Callable
from typing import Any

import jax

# Left to itself, XLA also hands small reductions to its matrix library, whose calls cost more than they save.
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_DOT"}


def jit(function: Callable[..., Any], **settings: Any) -> Any:
    return jax.jit(function, compiler_options=_options(), **settings)


@functools.cache
def _options() -> dict[str, Any] | None:
    if jax.default_backend() != "cpu":
        return None
    try:
        jax.jit(lambda: 0, compiler_options=_CPU_OPTIONS).lower().compile()
    except jax.errors.JaxRuntimeError:  # The option is experimental, and another XLA may not know it.
        return None
    return _CPU_OPTIONS
