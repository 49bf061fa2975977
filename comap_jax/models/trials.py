"""Chooses attention kernels, by trying each against plain JAX on the chips that will run it."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from comap_jax.errors import UserError
from comap_jax.models.attention import TreeAttention, kernel
from comap_jax.models.config import Architecture
from comap_jax.models.execution import Execution
from comap_jax.models.kernels import Queries, blocks, cpu
from comap_jax.models.qwen3 import Layers

#: The relative error that bfloat16 may leave.
TOLERANCE = 0.03
_PAGE = 128


def _trees(length: int) -> jax.Array:
    index = np.arange(length)
    return jnp.where(index % 32 < 16, (index // (length // 2) + 1) * (length // 2), index // 32 * 32 + 32)[None]


def tree_error(attend: Callable[..., Queries], shape: Architecture, dtype: DTypeLike, length: int) -> float:
    """Of the output and its gradients, on two trunks with branches."""
    sizes = length * shape.heads // shape.kv_heads, length, length

    def results(attend: Callable[..., Queries], *inputs: jax.Array) -> list[jax.Array]:
        output, pull_back = jax.vjp(lambda *arrays: attend(*arrays, _trees(length)), *inputs)
        return [output, *pull_back(inputs[0])]

    shapes = [(1, shape.kv_heads, size, shape.head_dim) for size in sizes]
    return _error(results, attend, blocks.tree_attention, shapes, dtype)


def layer_error(shape: Architecture, dtype: DTypeLike, length: int) -> float:
    """Likewise, but of what a whole layer adds on a CPU, which has no smaller kernel."""
    one, attention = dataclasses.replace(shape, layers=1), TreeAttention(jnp.arange(length)[None], _trees(length))
    ours, plain = (Layers(one, None, Execution(attention=it)) for it in ("cpu", "blocks"))
    rest = *jnp.ones((2, 1, length), bool), attention, None

    def results(layers: Layers, x: jax.Array) -> list[jax.Array]:
        variables = plain.init(jax.random.key(0), x, *rest)
        added, pull_back = jax.vjp(lambda x: layers.apply(variables, x, *rest)[0] - x, x)
        return [added, *pull_back(x)]

    return _error(results, ours, plain, [(1, length, shape.width)], dtype)


def paged_error(attend: Callable[..., Queries], shape: Architecture, dtype: DTypeLike, length: int) -> float:
    """Of decoding and of reading prompts, on lanes that share some of a pool's pages."""
    rng, most, group = np.random.default_rng(0), -(-length // _PAGE), shape.heads // shape.kv_heads
    pages, last = rng.integers(0, 3 * most, (4, most)), np.array([[length - 1], [_PAGE], [_PAGE - 1], [3]])

    def results(attend: Callable[..., Queries], queries: Queries, *pools: jax.Array) -> list[jax.Array]:
        calls = (queries[:, :, :group], last), (queries, last - np.arange(4).repeat(group)[::-1])
        return [attend(own, *pools, jnp.asarray(pages), jnp.asarray(reach)) for own, reach in calls]

    pool = 3 * most, _PAGE, shape.kv_heads * shape.head_dim
    shapes = [(4, shape.kv_heads, 4 * group, shape.head_dim), pool, pool]
    return _error(results, attend, blocks.paged_attention, shapes, dtype)


def _error(results: Any, attend: Any, reference: Any, shapes: list[Any], dtype: DTypeLike) -> float:
    inputs = [np.random.default_rng(seed).normal(0, 0.4, it).astype(dtype) for seed, it in enumerate(shapes)]
    both = jax.jit(lambda *arrays: (results(attend, *arrays), results(reference, *arrays)))(*inputs)
    pairs = zip(*jax.tree.map(lambda x: np.asarray(x, np.float32), both), strict=True)
    return float(np.max([np.linalg.norm(theirs - ours) / np.linalg.norm(ours) for theirs, ours in pairs]))


USES = {"tree_attention": tree_error, "paged_attention": paged_error}


def chosen(wanted: str, use: str, platform: str, shape: Architecture, dtype: DTypeLike) -> str:
    """The module of `kernels` for one of the `USES`. Chips that are only planned for are taken on trust."""
    if wanted == "cpu" and (fault := cpu.fault(shape, dtype) if platform == "cpu" else f"this is a {platform.upper()}"):
        raise UserError(f'The kernels of Model.attention = "cpu" cannot be used: {fault}. Set it to "auto".')
    if platform == "cpu" and wanted in ("auto", "cpu"):
        return "blocks" if shape.experts or cpu.fault(shape, dtype) else "cpu"
    name = wanted if wanted != "auto" else "pallas" if platform == "tpu" else "cudnn"
    if name == "blocks" or platform == "cpu" or platform != jax.default_backend():
        return name
    return _tried(name, use, shape, np.dtype(dtype))


@functools.cache
def _tried(name: str, use: str, shape: Architecture, dtype: np.dtype) -> str:
    try:
        error = USES[use](getattr(kernel(name), use), shape, dtype, 2 * _PAGE)
        fault = "" if error < TOLERANCE else f"it is off by {error:.0%}"
    except Exception as failure:  # Compilers and drivers raise every kind.
        fault = f"{type(failure).__name__}: {failure}".splitlines()[0][:200]
    if fault:
        logging.getLogger(__name__).warning(f"Plain XLA takes the place of {name}'s {use}, and is slower. {fault}")
    return "blocks" if fault else name
