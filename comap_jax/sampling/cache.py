"""The KV cache: a slot per sequence, read block by block and only as far as it is filled."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from comap_jax.models.execution import Execution
from comap_jax.models.kernels import Keys, Queries
from comap_jax.models.kernels.blocks import Mask, Transposed, attend_to_blocks
from comap_jax.models.qwen3 import Qwen3

#: A layer, and each token's slot, block and place in the block.
_Places = tuple[Array, Array, Array, Array]


class ByToken(NamedTuple):
    """A token is one row. Given any other layout, a TPU copies the whole cache into this one to write to it."""

    keys: Float[Array, "layers slots blocks block kv_heads*head_dim"]
    values: Float[Array, "layers slots blocks block kv_heads*head_dim"]

    @property
    def block_size(self) -> int:
        return self.keys.shape[3]

    def write(self, places: _Places, keys: Keys, values: Keys, execution: Execution) -> "ByToken":
        def put(stored: Array, new: Keys) -> Array:
            rows = new.swapaxes(1, 2).reshape(*places[2].shape, -1)
            return execution.constrain(stored.at[places].set(rows, mode="drop"), "cache")

        return ByToken(put(self.keys, keys), put(self.values, values))

    def read(self, layer: Array, slots: Array, block: Array, heads: int) -> tuple[Transposed, Keys]:
        keys, values = (x[layer, slots, block].reshape(len(slots), self.block_size, heads, -1) for x in self)
        return keys.transpose(0, 2, 3, 1), values.swapaxes(1, 2)


class ByHead(NamedTuple):
    """Blocks lie as the products want them, which is faster on a CPU."""

    keys: Float[Array, "layers slots blocks kv_heads head_dim block"]
    values: Float[Array, "layers slots blocks kv_heads block head_dim"]

    @property
    def block_size(self) -> int:
        return self.keys.shape[5]

    def write(self, places: _Places, keys: Keys, values: Keys, execution: Execution) -> "ByHead":
        layer, slots, blocks, offsets = places
        return ByHead(
            self.keys.at[layer, slots, blocks, :, :, offsets].set(keys.swapaxes(1, 2), mode="drop"),
            self.values.at[layer, slots, blocks, :, offsets].set(values.swapaxes(1, 2), mode="drop"),
        )

    def read(self, layer: Array, slots: Array, block: Array, heads: int) -> tuple[Transposed, Keys]:
        return self.keys[layer, slots, block], self.values[layer, slots, block]


Cache = ByToken | ByHead


def empty_cache(model: Qwen3, slots: int, length: int) -> Cache:
    shape, mesh = model.shape, model.execution.mesh

    def zeros(block: int, *inner: int) -> Array:
        return jnp.zeros((shape.layers, slots, -(-length // block), *inner), model.dtype)

    if model.execution.platform == "cpu" and (mesh is None or mesh.size == 1):
        return ByHead(zeros(64, shape.kv_heads, shape.head_dim, 64), zeros(64, shape.kv_heads, 64, shape.head_dim))
    return ByToken(*(zeros(128, 128, shape.kv_heads * shape.head_dim) for _ in ByToken._fields))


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
        size = cache.block_size
        blocks = jnp.where(self.positions < 0, cache.keys.shape[2], self.positions // size)
        cache = cache.write((layer, self.slots[:, None], blocks, self.positions % size), keys, values, execution)

        def block(index: Array) -> tuple[Transposed, Keys, Mask]:
            visible = index * size + jnp.arange(size) <= self.positions[:, :, None]
            return *cache.read(layer, self.slots, index, keys.shape[1]), visible

        output, _ = attend_to_blocks(queries, block, 0, self.positions.max() // size + 1)
        return output, cache
