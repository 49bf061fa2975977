"""Attention in plain JAX, as loops that skip the blocks no query sees. It runs anywhere."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from comap_jax.models.kernels import HIDDEN, Ends, Keys, PageTable, Pool, Queries, Reach, pad

BLOCK = 64
#: This many lanes read pages together, as far as the longest of them reaches.
GROUP = 8


def tree_attention(queries: Queries, keys: Keys, values: Keys, ends: Ends) -> Queries:
    *padded, ends = pad(queries, keys, values, ends, BLOCK)
    ends = ends.reshape(len(ends), -1, BLOCK).swapaxes(0, 1)
    output = _tree_attention(
        *(jnp.moveaxis(x.reshape(*x.shape[:2], len(ends), -1, x.shape[-1]), 2, 0) for x in padded), ends
    )
    return jnp.moveaxis(output, 0, 2).reshape(padded[0].shape)[:, :, : queries.shape[2]]


def paged_attention(queries: Queries, keys: Pool, values: Pool, pages: PageTable, reach: Reach) -> Queries:
    def read(numbers: Array) -> tuple[Array, Keys]:
        own = [x[numbers].reshape(len(numbers), keys.shape[1], queries.shape[1], -1) for x in (keys, values)]
        return own[0].transpose(0, 2, 3, 1), own[1].swapaxes(1, 2)

    return over_pages(read, queries, pages, reach)


def over_pages(
    read: Callable[[Array], tuple[Array, Keys]], queries: Queries, pages: PageTable, reach: Reach
) -> Queries:
    """`read` gives a page of transposed keys and one of values for each lane. A GPU waits for its host at each."""

    def attend(queries: Queries, pages: PageTable, reach: Reach) -> Queries:
        size = jax.eval_shape(read, pages[:, 0])[0].shape[-1]

        def absorb(index: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            (output, total, peak), (keys, values) = running, read(pages[:, index])
            visible = index * size + jnp.arange(size) <= reach[:, None, :, None]
            scores = jnp.where(visible, product(queries, keys), HIDDEN)
            new_peak = jnp.maximum(peak, fold(jnp.maximum, scores, -1))
            weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            output = output * fade + product(weights.astype(values.dtype), values)
            return output, total * fade + fold(jnp.add, weights, -1), new_peak

        # The first page fades this total away. Lanes that are all padding read none, and then divide by it.
        one = jnp.ones((*queries.shape[:-1], 1))
        nothing = (jnp.zeros(queries.shape), one, one * HIDDEN)
        output, total, _ = jax.lax.fori_loop(0, reach.max() // size + 1, absorb, nothing)
        return (output / total).astype(queries.dtype)

    groups = [x.reshape(-1, math.gcd(len(pages), GROUP), *x.shape[1:]) for x in (queries, pages, reach)]
    return jax.lax.map(lambda lanes: attend(*lanes), groups).reshape(queries.shape)


def product(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


def fold(combine: Callable[[Array, Array], Array], x: Array, axis: int) -> Array:
    """A reduction that keeps its axis, as elementwise operations on slices. A CPU vectorises those, and not XLA's."""
    while x.shape[axis] % 8 == 0:
        x = functools.reduce(combine, jnp.split(x, 8, axis))
    return functools.reduce(combine, jnp.split(x, x.shape[axis], axis))


# Below, every array has a leading axis of blocks, and scores have a row for each key: the sums then run over rows. The
# loops have data-dependent bounds, which JAX cannot differentiate in reverse, so the gradient is written out.


def _first_visible(ends: Array) -> Array:
    """For each block of queries, the first block of keys that any of them sees."""
    return jnp.argmax(ends.max(axis=(1, 2)) > BLOCK * jnp.arange(len(ends))[:, None], axis=1)


def _scores(keys: Array, queries_t: Array, ends: Array, query_block: Array, key_block: Array) -> Array:
    folded = queries_t.shape[-1]
    query = query_block * BLOCK + np.arange(folded) * BLOCK // folded
    key = key_block * BLOCK + np.arange(BLOCK)[:, None]
    visible = (key <= query) & (query < ends[key_block][:, None, :, None])
    return jnp.where(visible, product(keys[key_block], queries_t), HIDDEN)


@jax.custom_vjp
def _tree_attention(queries: Array, keys: Array, values: Array, ends: Array) -> Array:
    return _forward(queries, keys, values, ends)[0]


def _forward(queries: Array, keys: Array, values: Array, ends: Array) -> tuple[Array, tuple[Array, ...]]:
    queries_t, values_t, first = queries.mT, values.mT, _first_visible(ends)

    def attend(i: Array) -> tuple[Array, Array]:
        query_t = queries_t[i]

        def absorb(j: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            output_t, total, peak = running
            scores = _scores(keys, query_t, ends, i, j)
            new_peak = jnp.maximum(peak, fold(jnp.maximum, scores, -2))
            weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            output_t = output_t * fade + product(values_t[j], weights.astype(values.dtype))
            return output_t, total * fade + fold(jnp.add, weights, -2), new_peak

        zeros = jnp.zeros(query_t.shape)
        nothing = (zeros, zeros[..., :1, :], zeros[..., :1, :] + HIDDEN)
        output_t, total, peak = jax.lax.fori_loop(first[i], i + 1, absorb, nothing)
        return (output_t / total).astype(queries.dtype), peak + jnp.log(total)

    output_t, log_total = jax.lax.map(attend, jnp.arange(len(ends)))
    return output_t.mT, (queries, keys, values, ends, output_t, log_total)


def _backward(saved: tuple[Array, ...], d_output: Array) -> tuple[Array, Array, Array, None]:
    queries, keys, values, ends, output_t, log_total = saved
    # Transposing outside the loops leaves only plain products inside.
    queries_t, keys_t, d_output_t, first = queries.mT, keys.mT, d_output.mT, _first_visible(ends)
    baseline = fold(jnp.add, d_output_t.astype(jnp.float32) * output_t, -2)

    def visit_queries(d_memory: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], Array]:
        query, query_t, d_out, d_out_t = queries[i], queries_t[i], d_output[i], d_output_t[i]
        normaliser, centre = log_total[i], baseline[i]

        def visit_keys(j: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_query_t, d_keys, d_values = sums
            weights = jnp.exp(_scores(keys, query_t, ends, i, j) - normaliser)
            d_scores = (weights * (product(values[j], d_out_t) - centre)).astype(keys.dtype)
            return (
                d_query_t + product(keys_t[j], d_scores),
                _add_block(d_keys, j, product(d_scores, query)),
                _add_block(d_values, j, product(weights.astype(values.dtype), d_out)),
            )

        sums = (jnp.zeros(query_t.shape), *d_memory)
        d_query_t, d_keys, d_values = jax.lax.fori_loop(first[i], i + 1, visit_keys, sums)
        return (d_keys, d_values), d_query_t

    zero = jnp.zeros(keys.shape)
    (d_keys, d_values), d_queries_t = jax.lax.scan(visit_queries, (zero, zero), jnp.arange(len(ends)))
    return d_queries_t.mT.astype(queries.dtype), d_keys.astype(keys.dtype), d_values.astype(values.dtype), None


def _add_block(blocks: Array, index: Array, addend: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, blocks[index] + addend, index, 0)


_tree_attention.defvjp(_forward, _backward)
