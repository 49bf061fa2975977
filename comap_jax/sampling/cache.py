"""The KV cache: a slot per sequence, read block by block and only as far as it is filled."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from comap_jax.models.execution import Execution
from comap_jax.models.kernels import Keys, Queries
from comap_jax.models.kernels.blocks import Mask, Transposed, attend_to_blocks
from comap_jax.models.qwen3 import Qwen3

Cache = tuple[
    Float[Array, "layers slots blocks kv_heads head_dim block"],
    Float[Array, "layers slots blocks kv_heads block head_dim"],
]


def empty_cache(model: Qwen3, slots: int, length: int) -> Cache:
    shape, block = model.shape, 64 if model.execution.platform == "cpu" else 128  # A TPU pads a last axis to 128.
    outer = (shape.layers, slots, -(-length // block), shape.kv_heads)
    keys, values = (*outer, shape.head_dim, block), (*outer, block, shape.head_dim)
    return jnp.zeros(keys, model.dtype), jnp.zeros(values, model.dtype)


@struct.dataclass
class CachedAttention:
    """Each lane writes its tokens into a slot, then attends to that slot up to each token's position.

    Writes come before reads, so several lanes may carry successive pieces of one prompt. Whatever lies past a
    position is ignored, so rewinding is only a matter of writing there again. Position -1 is padding.
    """

    slots: Int[Array, " lanes"]
    positions: Int[Array, "lanes length"]

    def __call__(
        self, queries: Queries, keys: Keys, values: Keys, cache: Cache, layer: Array, execution: Execution
    ) -> tuple[Queries, Cache]:
        count, size = cache[0].shape[2], cache[0].shape[-1]
        blocks = jnp.where(self.positions < 0, count, self.positions // size)
        slots, offsets = self.slots[:, None], self.positions % size
        all_keys = cache[0].at[layer, slots, blocks, :, :, offsets].set(keys.swapaxes(1, 2), mode="drop")
        all_values = cache[1].at[layer, slots, blocks, :, offsets].set(values.swapaxes(1, 2), mode="drop")
        all_keys, all_values = execution.constrain(all_keys, "cache"), execution.constrain(all_values, "cache")

        def block(index: Array) -> tuple[Transposed, Keys, Mask]:
            visible = index * size + jnp.arange(size) <= self.positions[:, :, None]
            return all_keys[layer, self.slots, index], all_values[layer, self.slots, index], visible

        output, _ = attend_to_blocks(queries, block, 0, self.positions.max() // size + 1)
        return output, (all_keys, all_values)
