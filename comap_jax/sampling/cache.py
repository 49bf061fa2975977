"""The KV cache on the device: a pool of pages, each read only by the lanes that have tokens in it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from comap_jax.models.execution import Execution
from comap_jax.models.kernels import HIDDEN, Keys, Queries, cpu
from comap_jax.models.kernels.blocks import fold, product
from comap_jax.models.qwen3 import Qwen3

#: Keys as the right operand of a product wants them.
Transposed = Float[Array, "lanes kv_heads head_dim page"]
#: A layer, and each token's page and place in the page.
_Places = tuple[Array, Array, Array]
#: This many lanes read pages together, as far as the longest of them reaches.
_GROUP = 8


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

    def read(self, layer: Array, pages: Array, heads: int) -> tuple[Transposed, Keys]:
        keys, values = (x[layer, pages].reshape(len(pages), self.page_size, heads, -1) for x in self)
        return keys.transpose(0, 2, 3, 1), values.swapaxes(1, 2)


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

    def read(self, layer: Array, pages: Array, heads: int) -> tuple[Transposed, Keys]:
        return self.keys[layer, pages], self.values[layer, pages]


Cache = ByToken | ByHead


def _is_by_head(execution: Execution) -> bool:
    return execution.platform == "cpu" and (execution.mesh is None or execution.mesh.size == 1)


def page_size(execution: Execution) -> int:
    return 64 if _is_by_head(execution) else 128


def empty_cache(model: Qwen3, pages: int) -> Cache:
    shape, size = model.shape, page_size(model.execution)

    def zeros(*inner: int) -> Array:
        return jnp.zeros((shape.layers, pages, *inner), model.dtype)

    if _is_by_head(model.execution):
        return ByHead(zeros(shape.kv_heads, shape.head_dim, size), zeros(shape.kv_heads, size, shape.head_dim))
    return ByToken(*(zeros(size, shape.kv_heads * shape.head_dim) for _ in ByToken._fields))


def copy_pages(cache: Cache, pairs: Int[Array, "most source_copy"], count: Int[Array, ""]) -> Cache:
    """Makes the first `count` copies, one after another."""

    def copy(index: Array, cache: Cache) -> Cache:
        source, destination = pairs[index]
        return jax.tree.map(lambda x: jax.lax.dynamic_update_index_in_dim(x, x[:, source], destination, 1), cache)

    return jax.lax.fori_loop(0, count, copy, cache)


def keys_read(last_positions: Int[np.ndarray, "passes lanes"], execution: Execution) -> int:
    """How many places of the cache `CachedAttention` reads in a layer, live or not."""
    group = math.gcd(last_positions.shape[1], _GROUP)
    size, group = (cpu.KEYS_AT_ONCE, 1) if execution.native else (page_size(execution), group)
    return int((last_positions.reshape(-1, group).max(1) // size + 1).sum()) * group * size


@struct.dataclass
class CachedAttention:
    """Each lane writes its tokens into its pages, then attends to those pages up to each token's position.

    Writes come before reads, so several lanes may carry successive pieces of one prompt. Whatever lies past a
    position is ignored. Position -1 is padding. Lanes that are sorted by position read least in vain.
    """

    pages: Int[Array, "lanes most_pages"]
    positions: Int[Array, "lanes length"]
    #: With several roles' adapters side by side, the ranks that are each lane's own.
    ranks: Float[Array, "lanes rank"] | None = None

    def __call__(
        self, queries: Queries, keys: Keys, values: Keys, cache: Cache, layer: Array, execution: Execution
    ) -> tuple[Queries, Cache]:
        if execution.native:
            output, stored = cpu.paged_attention(queries, keys, values, cache, layer, self.pages, self.positions)
            return output, ByHead(*stored)
        size, group = cache.page_size, math.gcd(len(self.pages), _GROUP)
        own = jnp.take_along_axis(self.pages, self.positions // size, axis=1, mode="clip")
        places = (layer, jnp.where(self.positions < 0, cache.keys.shape[1], own), self.positions % size)
        cache = cache.write(places, keys, values, execution)

        groups = tuple(x.reshape(-1, group, *x.shape[1:]) for x in (queries, self.pages, self.positions))
        return jax.lax.map(lambda lanes: _attend(cache, layer, *lanes), groups).reshape(queries.shape), cache


def _attend(cache: Cache, layer: Array, queries: Queries, pages: Array, positions: Array) -> Queries:
    size, reach = cache.page_size, jnp.repeat(positions, queries.shape[2] // positions.shape[1], axis=1)

    def absorb(index: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        output, total, peak = running
        keys, values = cache.read(layer, pages[:, index], queries.shape[1])
        scores = jnp.where(index * size + jnp.arange(size) <= reach[:, None, :, None], product(queries, keys), HIDDEN)
        new_peak = jnp.maximum(peak, fold(jnp.maximum, scores, -1))
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        output = output * fade + product(weights.astype(values.dtype), values)
        return output, total * fade + fold(jnp.add, weights, -1), new_peak

    # The first page fades this total away. Lanes that are all padding read none, and then divide by it.
    one = jnp.ones((*queries.shape[:-1], 1))
    nothing = (jnp.zeros(queries.shape), one, one * HIDDEN)
    output, total, _ = jax.lax.fori_loop(0, positions.max() // size + 1, absorb, nothing)
    return (output / total).astype(queries.dtype)
