"""The arithmetic that a model needs, and how much of it the hardware can do."""

import functools
import timeit

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from ml_collections import FrozenConfigDict

from comap_jax.models.config import Architecture

#: Published bfloat16 FLOP/s of one chip, by JAX's name for it.
TPU_FLOPS = FrozenConfigDict({"TPU v4": 275e12, "TPU v5 lite": 197e12, "TPU v5": 459e12, "TPU v6 lite": 918e12})


def useful_flops(shape: Architecture, tokens: float, keys: float, targets: float, trains: str | None = None) -> float:
    """For reading `tokens` that see `keys` keys between them, with logits at `targets` of them.

    `trains` is "lora" or "params" to add the backward pass. Padding, masked keys, recomputation, the gradients of
    frozen weights and the adapters' own small products do not count.
    """
    mlp = 3 * shape.mlp_width * shape.experts_per_token + shape.experts
    projections = shape.width * (2 * (shape.heads + shape.kv_heads) * shape.head_dim + mlp)
    dense = 2 * (tokens * shape.layers * projections + targets * shape.width * shape.vocabulary)
    attention = 4 * keys * shape.layers * shape.heads * shape.head_dim
    return dense * {None: 1, "lora": 2, "params": 3}[trains] + attention * (3 if trains else 1)


@functools.cache
def peak_flops(dtype: DTypeLike) -> float:
    """This host's FLOP/s: the published figure for a TPU, and otherwise the best of a few large products."""
    device = jax.local_devices()[0]
    if device.device_kind in TPU_FLOPS:
        return TPU_FLOPS[device.device_kind] * jax.local_device_count()
    size, devices = (1536, 1) if device.platform == "cpu" else (8192, jax.local_device_count())
    matrix = jnp.ones((size, size), dtype)
    return devices * 2 * size**3 / min(timeit.repeat(lambda: (matrix @ matrix).block_until_ready(), number=1, repeat=6))
