"""The KV cache: a slot per sequence, read block by block and only as far as it is filled."""

import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from comap_jax.models.attention import Keys, Mask, Queries, Transposed, attend_to_blocks
from comap_jax.models.config import Architecture

BLOCK = 64
LayerCache = tuple[
    Float[Array, "slots blocks kv_heads head_dim BLOCK"], Float[Array, "slots blocks kv_heads BLOCK head_dim"]
]


def empty_cache(shape: Architecture, slots: int, length: int, dtype: DTypeLike) -> list[LayerCache]:
    outer = (slots, -(-length // BLOCK), shape.kv_heads)
    keys, values = (*outer, shape.head_dim, BLOCK), (*outer, BLOCK, shape.head_dim)
    return [(jnp.zeros(keys, dtype), jnp.zeros(values, dtype)) for _ in range(shape.layers)]


@struct.dataclass
class CachedAttention:
    """Each lane writes its tokens into a slot, then attends to that slot up to each token's position.

    Writes come before reads, so several lanes may carry successive pieces of one prompt. Whatever lies past a
    position is ignored, so rewinding is only a matter of writing there again. Position -1 is padding.
    """

    slots: Int[Array, " lanes"]
    positions: Int[Array, "lanes length"]

    def __call__(self, queries: Queries, keys: Keys, values: Keys, cache: LayerCache) -> tuple[Queries, LayerCache]:
        blocks = jnp.where(self.positions < 0, cache[0].shape[1], self.positions // BLOCK)
        slots, offsets = self.slots[:, None], self.positions % BLOCK
        all_keys = cache[0].at[slots, blocks, :, :, offsets].set(keys.swapaxes(1, 2), mode="drop")
        all_values = cache[1].at[slots, blocks, :, offsets].set(values.swapaxes(1, 2), mode="drop")

        def block(index: Array) -> tuple[Transposed, Keys, Mask]:
            visible = index * BLOCK + jnp.arange(BLOCK) <= self.positions[:, :, None]
            return all_keys[self.slots, index], all_values[self.slots, index], visible

        output, _ = attend_to_blocks(queries, block, 0, self.positions.max() // BLOCK + 1)
        return output, (all_keys, all_values)
