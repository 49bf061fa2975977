"""Starts JAX for a command. It sets only what the user has not: JAX's own environment variables win."""

import ctypes
import gc
import platform
import re

import jax

from comap_jax import compilation
from comap_jax.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From malloc.h.


def start(distributed: str | None = None) -> None:
    if distributed is not None:
        _join(distributed)
    compilation.use_persistent_cache()
    if platform.libc_ver()[0] == "glibc" and jax.default_backend() == "cpu":
        _reuse_freed_memory()
    # Sampling makes many short-lived tuples, and each full collection would walk all of JAX's modules.
    gc.set_threshold(50_000)


def _reuse_freed_memory() -> None:
    """XLA allocates a step's scratch space on every call. Mapped afresh, its page faults take a quarter of the time."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)


def _join(cluster: str) -> None:
    # The run handles SIGTERM itself. JAX's handler would swallow one that came while collecting.
    jax.config.update("jax_enable_preemption_service", False)
    if cluster == "auto":
        try:
            return jax.distributed.initialize()
        except ValueError as error:
            raise UserError("No pod or cluster was found. Give --distributed HOST:PORT,COUNT,RANK.") from error
    match = re.fullmatch(r"(.+:\d+),(\d+),(\d+)", cluster)
    if not match or int(match[3]) >= int(match[2]):
        raise UserError(f"--distributed takes HOST:PORT,COUNT,RANK, with RANK below COUNT, not {cluster!r}.")
    jax.distributed.initialize(
        match[1],
        int(match[2]),
        int(match[3]),
        cluster_detection_method="deactivate",
        coordinator_bind_address=match[1],
        heartbeat_timeout_seconds=30,
    )
