"""Attention through cuDNN's fused kernels, which are JAX's own on a GPU."""

from typing import Literal
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused

from comap_jax.models.kernels import Ends, Keys, PageTable, Pool, Queries, Reach


def tree_attention(
    queries: Queries, keys: Keys, values: Keys, ends: Ends, implementation: Literal["cudnn", "xla"] = "cudnn"
) -> Queries:
    """It skips the blocks above the diagonal, and no others."""
    (batch, kv_heads, length, head_dim), index = keys.shape, jnp.arange(ends.shape[1])
    # The mask becomes a bias. JAX 0.10 would compute its gradient too, which has length x length numbers.
    with mock.patch.object(fused, "should_export_dbias", lambda *_: False, create=True):
        output = jax.nn.dot_product_attention(
            queries.reshape(batch, kv_heads, length, -1).swapaxes(1, 2).reshape(batch, length, -1, head_dim),
            keys.swapaxes(1, 2),
            values.swapaxes(1, 2),
            mask=index[:, None] < ends[:, None, None],
            is_causal=True,
            scale=1.0,
            implementation=implementation,
        )
    return output.reshape(batch, length, kv_heads, -1).swapaxes(1, 2).reshape(queries.shape)


def paged_attention(queries: Queries, keys: Pool, values: Pool, pages: PageTable, reach: Reach) -> Queries:
    (lanes, kv_heads, folded, head_dim), size, table = queries.shape, keys.shape[1], pages[:, None, :, None]
    reach = jnp.maximum(reach, 0)
    mask = jnp.arange(pages.shape[1] * size) <= reach[:, None, :, None]
    # JAX's check wants the lanes to own the pool between them. cuDNN itself lets them share a larger one.
    with mock.patch.object(fused, "check_layout"):
        output = fused.paged_attention(
            queries.swapaxes(1, 2),
            keys.reshape(-1, size, kv_heads, head_dim),
            values.reshape(-1, size, kv_heads, head_dim),
            jnp.full(lanes, folded),
            reach.max(1) + 1,
            table,
            table,
            mask=mask if reach.shape[1] > 1 else None,
            mask_type=fused.MaskType.PADDING,
        )
    return output.swapaxes(1, 2)
