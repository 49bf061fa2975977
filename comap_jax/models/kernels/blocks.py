"""Tree attention in plain JAX, as loops that skip the blocks no query sees. It runs anywhere."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from comap_jax.models.config import Architecture
from comap_jax.models.kernels import HIDDEN, Ends, Keys, Queries, pad

BLOCK = 64
HALF_PRECISION_TOLERANCE = 0.03

#: Keys as the right operand of a product wants them.
Transposed = Float[Array, "batch kv_heads head_dim keys"]
Mask = Bool[Array, "batch queries keys"]


def tree_attention(queries: Queries, keys: Keys, values: Keys, ends: Ends) -> Queries:
    *padded, ends = pad(queries, keys, values, ends, BLOCK)
    ends = ends.reshape(len(ends), -1, BLOCK).swapaxes(0, 1)
    output = _tree_attention(
        *(jnp.moveaxis(x.reshape(*x.shape[:2], len(ends), -1, x.shape[-1]), 2, 0) for x in padded), ends
    )
    return jnp.moveaxis(output, 0, 2).reshape(padded[0].shape)[:, :, : queries.shape[2]]


def disagreement(other: Callable[..., Queries], shape: Architecture, dtype: DTypeLike, length: int) -> float:
    """How far another kernel's output and gradients are from this one's, on two trunks with branches."""
    rng, index = np.random.default_rng(0), np.arange(length)
    ends = np.where(index % 32 < 16, (index // (length // 2) + 1) * (length // 2), index // 32 * 32 + 32)[None]
    sizes = (length * shape.heads // shape.kv_heads, length, length)
    inputs = [jnp.asarray(rng.normal(0, 0.4, (1, shape.kv_heads, size, shape.head_dim)), dtype) for size in sizes]

    def results(attend: Callable[..., Queries]) -> list[Array]:
        output, pull_back = jax.vjp(lambda *arrays: attend(*arrays, jnp.asarray(ends)), *inputs)
        return [x.astype(jnp.float32) for x in (output, *pull_back(inputs[0]))]

    theirs, ours = jax.jit(lambda: (results(other), results(tree_attention)))()
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(theirs, ours, strict=True)]))


def _product(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


def _scores(queries: Queries, keys: Transposed, mask: Mask) -> Array:
    bias = jnp.repeat(jnp.where(mask, 0.0, HIDDEN), queries.shape[2] // mask.shape[1], axis=1)
    return _product(queries, keys) + bias[:, None]


def attend_to_blocks(
    queries: Queries, block: Callable[[Array], tuple[Transposed, Keys, Mask]], first: Array | int, stop: Array
) -> tuple[Queries, Float[Array, "batch kv_heads queries*group 1"]]:
    """Softmax attention over `block(first)` ... `block(stop - 1)`, and the log of its normaliser."""

    def absorb(index: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        output, total, peak = running
        keys, values, mask = block(index)
        scores = _scores(queries, keys, mask)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        output = output * fade + _product(weights.astype(values.dtype), values)
        return output, total * fade + weights.sum(-1, keepdims=True), new_peak

    zero = jnp.zeros((*queries.shape[:-1], 1))
    output, total, peak = jax.lax.fori_loop(first, stop, absorb, (jnp.zeros(queries.shape), zero, zero + HIDDEN))
    return (output / total).astype(queries.dtype), peak + jnp.log(total)


# Below, every array has a leading axis of blocks. The loops have data-dependent bounds, which JAX cannot
# differentiate in reverse, so the gradient is written out.


def _first_visible(ends: Array) -> Array:
    """For each block of queries, the first block of keys that any of them sees."""
    return jnp.argmax(ends.max(axis=(1, 2)) > BLOCK * jnp.arange(len(ends))[:, None], axis=1)


def _mask(ends: Array, query_block: Array, key_block: Array) -> Mask:
    query = query_block * BLOCK + jnp.arange(BLOCK)[:, None]
    key = key_block * BLOCK + jnp.arange(BLOCK)
    return (key <= query) & (query < ends[key_block][:, None, :])


@jax.custom_vjp
def _tree_attention(queries: Array, keys: Array, values: Array, ends: Array) -> Array:
    return _forward(queries, keys, values, ends)[0]


def _forward(queries: Array, keys: Array, values: Array, ends: Array) -> tuple[Array, tuple[Array, ...]]:
    keys_t, first = keys.mT, _first_visible(ends)

    def attend(i: Array) -> tuple[Array, Array]:
        def block(j: Array) -> tuple[Transposed, Keys, Mask]:
            return keys_t[j], values[j], _mask(ends, i, j)

        return attend_to_blocks(queries[i], block, first[i], i + 1)

    output, log_total = jax.lax.map(attend, jnp.arange(len(ends)))
    return output, (queries, keys, values, ends, output, log_total)


def _backward(saved: tuple[Array, ...], d_output: Array) -> tuple[Array, Array, Array, None]:
    queries, keys, values, ends, output, log_total = saved
    baseline = jnp.sum(d_output.astype(jnp.float32) * output, axis=-1, keepdims=True)

    # Transposing outside the loops leaves only plain products inside. The keys' and values' sums are transposed too.
    keys_t, values_t, first = keys.mT, values.mT, _first_visible(ends)

    def visit_queries(d_memory: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], Array]:
        query, d_out, normaliser, centre = queries[i], d_output[i], log_total[i], baseline[i]
        query_t, d_out_t = query.mT, d_out.mT

        def visit_keys(j: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_query, d_keys_t, d_values_t = sums
            weights = jnp.exp(_scores(query, keys_t[j], _mask(ends, i, j)) - normaliser)
            d_scores = (weights * (_product(d_out, values_t[j]) - centre)).astype(keys.dtype)
            return (
                d_query + _product(d_scores, keys[j]),
                _add_block(d_keys_t, j, _product(query_t, d_scores)),
                _add_block(d_values_t, j, _product(d_out_t, weights.astype(values.dtype))),
            )

        sums = (jnp.zeros(query.shape), *d_memory)
        d_query, d_keys_t, d_values_t = jax.lax.fori_loop(first[i], i + 1, visit_keys, sums)
        return (d_keys_t, d_values_t), d_query

    zero = jnp.zeros(keys_t.shape)
    (d_keys_t, d_values_t), d_queries = jax.lax.scan(visit_queries, (zero, zero), jnp.arange(len(ends)))
    return d_queries.astype(queries.dtype), d_keys_t.mT.astype(keys.dtype), d_values_t.mT.astype(values.dtype), None


def _add_block(blocks: Array, index: Array, addend: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, blocks[index] + addend, index, 0)


_tree_attention.defvjp(_forward, _backward)
