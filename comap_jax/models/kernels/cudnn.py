"""Tree attention through cuDNN's fused kernel, the one in JAX that takes any mask. It skips no blocks."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from comap_jax.models.config import Architecture
from comap_jax.models.kernels import Ends, Keys, Queries, blocks


def tree_attention(
    queries: Queries, keys: Keys, values: Keys, ends: Ends, implementation: Literal["cudnn", "xla"] = "cudnn"
) -> Queries:
    (batch, kv_heads, length, head_dim), index = keys.shape, jnp.arange(ends.shape[1])
    output = jax.nn.dot_product_attention(
        queries.reshape(batch, kv_heads, length, -1).swapaxes(1, 2).reshape(batch, length, -1, head_dim),
        keys.swapaxes(1, 2),
        values.swapaxes(1, 2),
        mask=(index <= index[:, None]) & (index[:, None] < ends[:, None, None]),
        scale=1.0,
        implementation=implementation,
    )
    return output.reshape(batch, length, kv_heads, -1).swapaxes(1, 2).reshape(queries.shape)


@functools.cache
def works(shape: Architecture, dtype: DTypeLike) -> bool:
    """Whether the kernel runs on this GPU, for these heads, and is right. Older GPUs and float32 do not have it."""
    try:
        return blocks.disagreement(tree_attention, shape, dtype, length=256) < blocks.HALF_PRECISION_TOLERANCE
    except (NotImplementedError, RuntimeError, ValueError):
        return False
