"""Flash attention as Pallas TPU kernels. A block that no query sees is neither fetched nor computed.

A tree's mask is rebuilt from `ends` inside the kernel, so nothing of size length x length is ever stored.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from comap_jax.models.kernels import HIDDEN, Ends, Keys, PageTable, Pool, Queries, Reach, pad

BLOCK = 512
FORWARD, BACKWARD, PAGED = "tree_attention_forward", "tree_attention_backward", "paged_attention"
#: How many block x block x head_dim products each kernel does for a visible pair of blocks.
PRODUCTS = {FORWARD: 2, BACKWARD: 5}
#: The backward kernel holds the gradient of this many blocks of queries in VMEM, if heads are at most 128 wide.
_SPAN = 8


def tree_attention(queries: Queries, keys: Keys, values: Keys, ends: Ends, block: int = BLOCK) -> Queries:
    batch, kv_heads, folded, head_dim = queries.shape
    queries, keys, values, ends = pad(queries, keys, values, ends, block)
    length = ends.shape[1]
    by_head = queries.reshape(batch, kv_heads, length, -1, head_dim).swapaxes(2, 3).reshape(batch, -1, length, head_dim)
    output = _attend(block, by_head, keys, values, ends).reshape(batch, kv_heads, -1, length, head_dim)
    return output.swapaxes(2, 3).reshape(queries.shape)[:, :, :folded]


def paged_attention(queries: Queries, keys: Pool, values: Pool, pages: PageTable, reach: Reach) -> Queries:
    """The grid has a step for each page that a lane reaches, and no others."""
    counts = jnp.maximum(reach.max(1), 0) // keys.shape[1] + 1
    lane, index = jnp.nonzero(jnp.arange(pages.shape[1]) < counts[:, None], size=pages.size)
    of_queries = pl.BlockSpec((None, *queries.shape[1:]), lambda step, lane, *_: (lane[step], 0, 0, 0))
    of_keys = pl.BlockSpec((None, *keys.shape[1:]), lambda step, _lane, _index, page: (page[step], 0, 0))
    of_reach = pl.BlockSpec((None, queries.shape[2], 1), lambda step, lane, *_: (lane[step], 0, 0))
    return _call(
        _paged_kernel,
        PAGED,
        [jax.ShapeDtypeStruct(queries.shape, queries.dtype)],
        *(lane, index, pages[lane, index]),
        *(queries, keys, values, jnp.broadcast_to(reach, queries.shape[::2])[..., None]),
        num_scalar_prefetch=3,
        grid=(counts.sum(),),
        in_specs=[of_queries, of_keys, of_keys, of_reach],
        out_specs=[of_queries],
        scratch_shapes=[pltpu.VMEM((*queries.shape[1:3], width), jnp.float32) for width in (queries.shape[3], 1, 1)],
    )[0]


def last_readers(ends: Any, block: int = BLOCK) -> Int[Array, "batch blocks"]:
    """Block j of keys is seen by blocks j to `last_readers[j]` of queries, and by no other."""
    return (ends.reshape(len(ends), -1, block).max(-1) - 1) // block


def spans(length: int, head_dim: int, block: int = BLOCK) -> list[range]:
    """The blocks of queries that each call of the backward kernel takes, so that its VMEM does not grow with a row."""
    blocks, size = range(-(-length // block)), max(1, _SPAN // -(-head_dim // 128))
    return [blocks[first : first + size] for first in blocks[::size]]


def _product(left: Array, right: Array, left_axis: int, right_axis: int) -> Array:
    return jax.lax.dot_general(
        left.astype(right.dtype), right, (((left_axis,), (right_axis,)), ((), ())), preferred_element_type=jnp.float32
    )


def _scores(queries: Array, keys: Array, ends: Array, query_block: Array, key_block: Array) -> Array:
    block = len(queries)
    query = query_block * block + jax.lax.broadcasted_iota(jnp.int32, (block, block), 0)
    key = key_block * block + jax.lax.broadcasted_iota(jnp.int32, (block, block), 1)
    return jnp.where((key <= query) & (query < ends), _product(queries, keys, 1, 1), HIDDEN)


def _begin(summed: Any, total: Any, peak: Any) -> None:
    summed[...], total[...], peak[...] = jnp.zeros(summed.shape), jnp.zeros(total.shape), jnp.full(peak.shape, HIDDEN)


def _absorb(scores: Array, values: Array, summed: Any, total: Any, peak: Any) -> None:
    new_peak = jnp.maximum(peak[...], scores.max(-1, keepdims=True))
    weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak[...] - new_peak)
    summed[...] = summed[...] * fade + _product(weights, values, 1, 0)
    total[...], peak[...] = total[...] * fade + weights.sum(-1, keepdims=True), new_peak


def _paged_kernel(_lane: Any, index: Any, _page: Any, *refs: Any) -> None:
    queries, keys, values, reach, output, *running = refs
    (heads, folded, head_dim), size, own = queries.shape, keys.shape[0], index[pl.program_id(0)]
    pl.when(own == 0)(lambda: _begin(*running))
    visible = own * size + jax.lax.broadcasted_iota(jnp.int32, (folded, size), 1) <= reach[...]
    for head in range(heads):
        columns = slice(head * head_dim, (head + 1) * head_dim)
        scores = jnp.where(visible, _product(queries[head], keys[:, columns], 1, 1), HIDDEN)
        _absorb(scores, values[:, columns], *(it.at[head] for it in running))
    output[...] = (running[0][...] / running[1][...]).astype(output.dtype)


def _forward_kernel(last: Any, _fetched: Any, *refs: Any) -> None:
    queries, keys, values, ends, output, log_total, summed, total, peak = refs
    row, i, j = pl.program_id(0), pl.program_id(2), pl.program_id(3)
    pl.when(j == 0)(lambda: _begin(summed, total, peak))

    @pl.when((j <= i) & (i <= last[row, j]))
    def absorb() -> None:
        _absorb(_scores(queries[...], keys[...], ends[...], i, j), values[...], summed, total, peak)

    @pl.when(j == i)
    def finish() -> None:
        output[...] = (summed[...] / total[...]).astype(output.dtype)
        log_total[...] = peak[...] + jnp.log(total[...])


def _backward_kernel(first: int, last: Any, *refs: Any) -> None:
    queries, d_output, log_total, baseline, keys, values, ends, d_queries, d_keys, d_values = refs
    row, j, within, block = pl.program_id(0), pl.program_id(2), pl.program_id(3), queries.shape[0]
    # A span's whole gradient of the queries stays on the chip, so that one kernel gives all three gradients.
    i, own = first + within, pl.ds(pl.multiple_of(within * block, block), block)

    @pl.when(j == 0)
    def begin_queries() -> None:
        d_queries[own, :] = jnp.zeros(queries.shape)

    @pl.when(within == 0)
    def begin_keys() -> None:
        d_keys[...], d_values[...] = jnp.zeros(keys.shape), jnp.zeros(values.shape)

    @pl.when((j <= i) & (i <= last[row, j]))
    def add() -> None:
        weights = jnp.exp(_scores(queries[...], keys[...], ends[...], i, j) - log_total[...])
        d_scores = weights * (_product(d_output[...], values[...], 1, 1) - baseline[...])
        d_queries[own, :] += _product(d_scores, keys[...], 1, 0)
        d_keys[...] += _product(d_scores.T, queries[...], 1, 0)
        d_values[...] += _product(weights.T, d_output[...], 1, 0)


def _call(kernel: Any, name: str, outputs: list[jax.ShapeDtypeStruct], *arrays: Array, **grid: Any) -> list[Array]:
    """Runs a kernel on a TPU, and interprets it anywhere else."""
    semantics: Any = ("parallel", "parallel", "arbitrary", "arbitrary")[-len(grid["grid"]) :]
    call = functools.partial(
        pl.pallas_call,
        kernel,
        outputs,
        grid_spec=pltpu.PrefetchScalarGridSpec(**grid),
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
        name=name,
    )
    return jax.lax.platform_dependent(*arrays, tpu=call(), default=call(interpret=True))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(block: int, queries: Array, keys: Keys, values: Keys, ends: Ends) -> Array:
    return _forward(block, queries, keys, values, ends)[0]


def _forward(block: int, queries: Array, keys: Keys, values: Keys, ends: Ends) -> tuple[Array, tuple[Array, ...]]:
    batch, heads, length, head_dim = queries.shape
    blocks, group, last = length // block, heads // keys.shape[1], last_readers(ends, block)
    # Where block j is skipped, the index points at the next block that is not, so nothing is fetched in vain.
    i, j = jnp.arange(blocks)[:, None], jnp.arange(blocks)
    fetched = jax.lax.cummin(jnp.where((j <= i) & (i <= last[:, None]), j, i), axis=2, reverse=True).reshape(batch, -1)

    def of_queries(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, block, width), lambda row, head, i, *_: (row, head, i, 0))

    def key_block(row: Array, head: Array, i: Array, j: Array, _: Any, fetched: Any) -> tuple[Any, ...]:
        return row, jax.lax.div(head, group), fetched[row, i * blocks + j], 0

    of_keys = pl.BlockSpec((None, None, block, head_dim), key_block)
    of_ends = pl.BlockSpec((None, 1, block), lambda row, *rest: (row, 0, key_block(row, *rest)[2]))
    output, log_total = _call(
        _forward_kernel,
        FORWARD,
        [
            jax.ShapeDtypeStruct(queries.shape, queries.dtype),
            jax.ShapeDtypeStruct((batch, heads, length, 1), "float32"),
        ],
        last,
        fetched,
        queries,
        keys,
        values,
        ends[:, None],
        num_scalar_prefetch=2,
        grid=(batch, heads, blocks, blocks),
        in_specs=[of_queries(head_dim), of_keys, of_keys, of_ends],
        out_specs=[of_queries(head_dim), of_queries(1)],
        scratch_shapes=[pltpu.VMEM((block, width), jnp.float32) for width in (head_dim, 1, 1)],
    )
    return output, (queries, keys, values, ends, output, log_total[..., 0])


def _backward(block: int, saved: tuple[Array, ...], d_output: Array) -> tuple[Array, Array, Array, None]:
    queries, keys, values, ends, output, log_total = saved
    baseline = jnp.sum(d_output.astype(jnp.float32) * output, axis=-1, keepdims=True)
    d_queries, d_memory = [], [jnp.zeros(keys.shape)] * 2
    for span in spans(queries.shape[2], queries.shape[3], block):
        own, *seen = _backward_span(block, span, queries, d_output, log_total[..., None], baseline, keys, values, ends)
        d_queries.append(own.astype(queries.dtype))
        unseen = ((0, 0), (0, 0), (0, keys.shape[2] - span.stop * block), (0, 0))
        d_memory = [total + jnp.pad(part, unseen) for total, part in zip(d_memory, seen, strict=True)]
    return jnp.concatenate(d_queries, axis=2), d_memory[0].astype(keys.dtype), d_memory[1].astype(keys.dtype), None


def _backward_span(block: int, span: range, queries: Array, *others: Array) -> list[Array]:
    """The gradient of a span's queries, and what they add to those of the keys and values up to the span's end."""
    *per_query, keys, values, ends = others
    (batch, heads, _, head_dim), kv_heads = queries.shape, keys.shape[1]
    group, own_length, seen_length = heads // kv_heads, len(span) * block, span.stop * block

    def query_block(row: Array, head: Array, j: Array, within: Array, last: Any) -> tuple[Any, ...]:
        return row, head, jnp.clip(span.start + within, j, last[row, j]), 0

    def of_queries(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, block, width), query_block)

    def of_keys(sharing: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, None, block, head_dim), lambda row, head, j, *_: (row, jax.lax.div(head, sharing), j, 0)
        )

    of_ends = pl.BlockSpec((None, 1, block), lambda row, _head, j, *_: (row, 0, j))
    whole_span = pl.BlockSpec((None, None, own_length, head_dim), lambda row, head, *_: (row, head, 0, 0))
    lengths = (own_length, seen_length, seen_length)
    d_queries, *by_head = _call(
        functools.partial(_backward_kernel, span.start),
        BACKWARD,
        [jax.ShapeDtypeStruct((batch, heads, length, head_dim), "float32") for length in lengths],
        last_readers(ends, block),
        queries,
        *per_query,
        keys,
        values,
        ends[:, None],
        num_scalar_prefetch=1,
        grid=(batch, heads, span.stop, len(span)),
        in_specs=[*map(of_queries, (head_dim, head_dim, 1, 1)), of_keys(group), of_keys(group), of_ends],
        out_specs=[whole_span, of_keys(1), of_keys(1)],
    )
    return [d_queries, *(x.reshape(batch, kv_heads, group, -1, head_dim).sum(2) for x in by_head)]


_attend.defvjp(_forward, _backward)
