"""What the chips are, and whether the attention kernels are right on them."""

import functools
import importlib.metadata
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.accelerator.sizes import Size
from comap_jax.distributed.hosts import hardware
from comap_jax.models import attention, flops, trials
from comap_jax.models.config import preset
from comap_jax.models.kernels import cudnn

Figures = Iterator[dict[str, Any]]


def peak_memory() -> dict[str, int]:
    """That of the fullest chip. A CPU reports none."""
    peaks = [stats["peak_bytes_in_use"] for chip in jax.local_devices() if (stats := chip.memory_stats())]
    return {"peak_device_memory_mb": max(peaks) >> 20} if peaks else {}


def device(size: Size) -> Figures:
    yield {"platform": jax.default_backend(), "hardware": hardware()}
    yield {name: importlib.metadata.version(name) for name in ("jax", "flax", "transformers")}
    yield {"peak_flops": flops.peak_flops(jnp.dtype("bfloat16"))}


def kernels(size: Size) -> Figures:
    """Each kernel's relative error against the plain JAX one, in bfloat16, over its values and any gradients.

    XLA's dense attention checks the plain one in turn. On a CPU, the TPU's kernel is interpreted.
    """
    own, shape = "cudnn" if jax.default_backend() == "gpu" else "pallas", preset(size.workload.model)
    kernel, dense = attention.kernel(own), min(size.row_lengths[0], 1024)
    plan = {
        f"dense_at_{dense}": (trials.tree_error, functools.partial(cudnn.tree_attention, implementation="xla"), dense)
    }
    for length in size.row_lengths:
        plan[f"{own}_at_{length}"] = trials.tree_error, kernel.tree_attention, length
        plan[f"{own}_paged_at_{length}"] = trials.paged_error, kernel.paged_attention, length
    for name, (error_of, attend, length) in plan.items():
        try:
            error = error_of(attend, shape, jnp.bfloat16, length)
        except Exception as failure:  # The other trials are still worth having.
            yield {name: f"{type(failure).__name__}: {failure}"[:1000], "status": "failed"}
        else:
            yield {name: error} | ({} if error < trials.TOLERANCE else {"status": "wrong"})
    yield peak_memory()
