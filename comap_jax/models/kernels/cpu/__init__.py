"""Kernels in C++ for a CPU, in float32. XLA's loops and copies there cost several times their arithmetic."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from comap_jax.models.config import Architecture
from comap_jax.models.kernels import COSTLY, Ends, Keys, Queries
from comap_jax.models.kernels.cpu import library

#: The tree's gradient is cut into at least this many tasks. It is fixed, so that the count of cores changes no sum.
_FEWEST_TASKS = 4
#: `paged_attention` scores a lane's keys in runs of this many.
KEYS_AT_ONCE = 32


def fault(shape: Architecture, dtype: DTypeLike) -> str:
    """Why they cannot serve this model here, if they cannot."""
    if jnp.dtype(dtype) != jnp.float32 or shape.head_dim % 8:
        return "they need float32, and heads whose width is a multiple of 8"
    return library.fault()


@jax.custom_vjp
def linear(x: Float[Array, "*batch inputs"], weight: Float[Array, "outputs inputs"]) -> Float[Array, "*batch outputs"]:
    return _product(_rows(x), weight, transpose_right=True).reshape(*x.shape[:-1], -1)


def _linear_backward(saved: tuple[Array, Array], d_output: Array) -> tuple[Array, Array]:
    (x, weight), d_rows = saved, _rows(d_output)
    return _product(d_rows, weight).reshape(x.shape), _product(d_rows, _rows(x), transpose_left=True)


# It keeps its input as it came, so that all the projections of one input keep one copy.
linear.defvjp(lambda x, weight: (linear(x, weight), (x, weight)), _linear_backward)


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _product(left: Array, right: Array, transpose_left: bool = False, transpose_right: bool = False) -> Array:
    result = _floats(left.shape[transpose_left], right.shape[not transpose_right])
    return library.call("product", result, left, right, transpose_left=transpose_left, transpose_right=transpose_right)


def tree_attention(queries: Queries, keys: Keys, values: Keys, ends: Ends) -> Queries:
    length = ends.shape[1]
    output = _tree(_by_token(queries, length), keys.swapaxes(1, 2), values.swapaxes(1, 2), ends.astype(jnp.int32))
    return output.swapaxes(1, 2).reshape(queries.shape)


def paged_attention(
    queries: Queries,
    keys: Keys,
    values: Keys,
    cache: tuple[Array, Array],
    layer: Array,
    pages: Int[Array, "lanes most_pages"],
    positions: Int[Array, "lanes length"],
) -> tuple[Queries, tuple[Array, Array]]:
    """Writes the keys and values into the cache, and attends to it."""
    call, where = library.call, [jnp.asarray(x, jnp.int32) for x in (layer, pages, positions)]
    new, by_token = (keys.swapaxes(1, 2), values.swapaxes(1, 2)), _by_token(queries, positions.shape[1])
    cache = call("paged_write", _like(*cache), *cache, *where, *new, aliases={0: 0, 1: 1})
    output = call("paged_attend", _floats(*by_token.shape), *cache, *where, by_token)
    return output.swapaxes(1, 2).reshape(queries.shape), cache


def _by_token(queries: Queries, length: int) -> Float[Array, "batch length kv_heads group head_dim"]:
    """This undoes the layer's own transposition, so XLA makes neither."""
    return queries.reshape(*queries.shape[:2], length, -1, queries.shape[-1]).swapaxes(1, 2)


@jax.custom_vjp
def _tree(queries: Array, keys: Array, values: Array, ends: Array) -> Array:
    return _forward(queries, keys, values, ends)[0]


def _forward(*inputs: Array) -> tuple[Array, tuple[Array, ...]]:
    shape = inputs[0].shape
    results = library.call("tree_forward", (_floats(*shape), _floats(*shape[:-1])), *inputs)
    output, log_totals = checkpoint_name(results, COSTLY)
    return output, (*inputs, output, log_totals)


def _backward(saved: tuple[Array, ...], d_output: Array) -> tuple[Array | None, ...]:
    queries, keys = saved[:2]
    in_parts = _floats(-(-_FEWEST_TASKS // (keys.shape[0] * keys.shape[2])), *keys.shape)
    d_queries, *d_memory = library.call("tree_backward", (*_like(queries), in_parts, in_parts), *saved, d_output)
    return d_queries, *(functools.reduce(jnp.add, parts) for parts in d_memory), None


_tree.defvjp(_forward, _backward)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _like(*arrays: Array) -> tuple[Any, ...]:
    return tuple(_floats(*array.shape) for array in arrays)
