"""`jax.jit` with the compiler options that suit this backend, the persistent cache, and a count of compilations."""

import contextlib
import functools
import os
import pathlib
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

# Left to itself, XLA also hands small reductions to its matrix library, whose calls cost more than they save.
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_DOT"}


def jit(function: Callable[..., Any], platform: str, **settings: Any) -> Any:
    return jax.jit(function, compiler_options=_cpu_options() if platform == "cpu" else None, **settings)


def cache_folder() -> pathlib.Path:
    """It holds code that a run loads, so only its owner may enter it. Raises `OSError` if that cannot be had."""
    given = pathlib.Path(os.environ.get("XDG_CACHE_HOME", ""))
    folder = (given if given.is_absolute() else pathlib.Path.home() / ".cache") / "comap_jax"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.geteuid():
        raise PermissionError(f"{folder} is another user's. Set XDG_CACHE_HOME to a folder of your own.")
    folder.chmod(0o700)
    return folder


def use_persistent_cache() -> None:
    """Keeps compiled programs on disk, where that is safe. It starts JAX's backend.

    A TPU can halt on a program from the cache whose chips do not include chip 0 (github.com/jax-ml/jax/issues/38004).
    On several hosts, all samplers but one are such programs, and JAX cannot leave single programs out of its cache.
    """
    if jax.process_count() > 1 and jax.default_backend() == "tpu":
        jax.config.update("jax_enable_compilation_cache", False)
        return compilation_cache.reset_cache()  # JAX remembers whether it was on.
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with contextlib.suppress(OSError):  # Without a cache, a run only starts later.
            jax.config.update("jax_compilation_cache_dir", str(cache_folder()))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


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
