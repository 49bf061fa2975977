"""The KV cache on the device: a pool of pages, each read only by the lanes that have tokens in it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from comap_jax.models.attention import kernel
from comap_jax.models.execution import Execution
from comap_jax.models.kernels import Keys, PageTable, Queries, Reach, blocks, cpu
from comap_jax.models.qwen3 import Qwen3

#: A layer, and each token's page and place in the page.
_Places = tuple[Array, Array, Array]


class ByToken(NamedTuple):
    """A token is one row. Given any other layout, a TPU copies the whole cache into this one to write to it."""

    keys: Float[Array, "layers pages page kv_heads*head_dim"]
    values: Float[Array, "layers pages page kv_heads*head_dim"]

    @property
    def page_size(self) -> int:
        return self.keys.shape[2]

    def write(self, places: _Places, keys: Keys, values: Keys, execution: Execution) -> "ByToken":
        def put(stored: Array, new: Keys) -> Array:
            rows = new.swapaxes(1, 2).reshape(*places[1].shape, -1)
            return execution.constrain(stored.at[places].set(rows, mode="drop"), "cache")

        return ByToken(put(self.keys, keys), put(self.values, values))

    def attend(self, layer: Array, queries: Queries, pages: PageTable, reach: Reach, execution: Execution) -> Queries:
        attend, mesh = kernel(execution.attention).paged_attention, execution.mesh
        if mesh and mesh.size > 1:  # Each device attends within its own heads.
            heads, pool, whole = P(None, "tensor"), P(None, None, "tensor"), P()
            specs = (heads, pool, pool, whole, whole)
            attend = jax.shard_map(attend, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False)
        pools = (x.reshape(-1, *x.shape[2:]) for x in self)
        return attend(queries, *pools, layer * self.keys.shape[1] + pages, reach)


class ByHead(NamedTuple):
    """Pages lie as the products want them, which is faster on a CPU."""

    keys: Float[Array, "layers pages kv_heads head_dim page"]
    values: Float[Array, "layers pages kv_heads page head_dim"]

    @property
    def page_size(self) -> int:
        return self.keys.shape[4]

    def write(self, places: _Places, keys: Keys, values: Keys, execution: Execution) -> "ByHead":
        layer, pages, offsets = places
        return ByHead(
            self.keys.at[layer, pages, :, :, offsets].set(keys.swapaxes(1, 2), mode="drop"),
            self.values.at[layer, pages, :, offsets].set(values.swapaxes(1, 2), mode="drop"),
        )

    def attend(self, layer: Array, queries: Queries, pages: PageTable, reach: Reach, execution: Execution) -> Queries:
        return blocks.over_pages(lambda own: (self.keys[layer, own], self.values[layer, own]), queries, pages, reach)


Cache = ByToken | ByHead


def _is_by_head(execution: Execution) -> bool:
    alone = execution.mesh is None or execution.mesh.size == 1
    return alone and execution.platform == "cpu" and execution.attention in ("cpu", "blocks")


def page_size(execution: Execution) -> int:
    return 64 if _is_by_head(execution) else 128


def empty_cache(model: Qwen3, pages: int) -> Cache:
    shape, size = model.shape, page_size(model.execution)
    if not _is_by_head(model.execution):
        rows = shape.layers, pages, size, shape.kv_heads * shape.head_dim
        return ByToken(jnp.zeros(rows, model.dtype), jnp.zeros(rows, model.dtype))
    heads = shape.layers, pages, shape.kv_heads
    keys, values = (*heads, shape.head_dim, size), (*heads, size, shape.head_dim)
    if model.execution.native:
        return ByHead(*cpu.unwritten(keys, values))
    return ByHead(jnp.zeros(keys, model.dtype), jnp.zeros(values, model.dtype))


def copy_pages(cache: Cache, pairs: Int[Array, "most source_copy"], count: Int[Array, ""]) -> Cache:
    """Makes the first `count` copies, one after another."""

    def copy(index: Array, cache: Cache) -> Cache:
        source, destination = pairs[index]
        return jax.tree.map(lambda x: jax.lax.dynamic_update_index_in_dim(x, x[:, source], destination, 1), cache)

    return jax.lax.fori_loop(0, count, copy, cache)


def keys_read(last_positions: Int[np.ndarray, "passes lanes"], execution: Execution) -> int:
    """How many places of the cache `CachedAttention` reads in a layer, live or not."""
    group = math.gcd(last_positions.shape[1], blocks.GROUP) if execution.attention == "blocks" else 1
    size = cpu.KEYS_AT_ONCE if execution.native else page_size(execution)
    return int((last_positions.reshape(-1, group).max(1) // size + 1).sum()) * group * size


@struct.dataclass
class CachedAttention:
    """Each lane writes its tokens into its pages, then attends to those pages up to each token's position.

    Writes come before reads, so several lanes may carry successive pieces of one prompt. Whatever lies past a
    position is ignored. Position -1 is padding. Lanes that are sorted by position read least in vain.
    """

    pages: PageTable
    positions: Int[Array, "lanes length"]
    #: With several roles' adapters side by side, the ranks that are each lane's own.
    ranks: Float[Array, "lanes rank"] | None = None

    def __call__(
        self, queries: Queries, keys: Keys, values: Keys, cache: Cache, layer: Array, execution: Execution
    ) -> tuple[Queries, Cache]:
        size, length = cache.page_size, self.positions.shape[1]
        own = jnp.take_along_axis(self.pages, self.positions // size, axis=1, mode="clip")
        places = (layer, jnp.where(self.positions < 0, cache.keys.shape[1], own), self.positions % size)
        cache = cache.write(places, keys, values, execution)
        reach = jnp.repeat(self.positions, queries.shape[2] // length if length > 1 else 1, axis=1)
        return cache.attend(layer, queries, self.pages, reach, execution), cache

    def through(self, stack: cpu.Stack, x: Array, cache: Cache, execution: Execution) -> tuple[Array, Cache]:
        return stack.over_pages(x, self.pages, self.positions, cache)
