"""Sums a loss over chunks of targets, so that only one chunk's logits ever exist."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

ChunkLoss = Callable[[Any, Any, Array], Float[Array, ""]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def sum_over_chunks(loss: ChunkLoss, inputs: Any, constants: Any, count: Array) -> Float[Array, ""]:
    """The sum of `loss(inputs, constants, i)` for i below `count`, differentiable in `inputs`.

    Each chunk's gradient is taken at once and added up. Nothing is stored or recomputed for a backward pass, and
    `count` may depend on the data, so padding costs nothing.
    """
    return jax.lax.fori_loop(0, count, lambda i, total: total + loss(inputs, constants, i), 0.0)


def _forward(loss: ChunkLoss, inputs: Any, constants: Any, count: Array) -> tuple[Array, Any]:
    def add_chunk(index: Array, sums: tuple[Array, Any]) -> tuple[Array, Any]:
        return jax.tree.map(jnp.add, sums, jax.value_and_grad(loss)(inputs, constants, index))

    return jax.lax.fori_loop(0, count, add_chunk, (0.0, jax.tree.map(jnp.zeros_like, inputs)))


def _backward(_: ChunkLoss, gradient: Any, scale: Array) -> tuple[Any, None, None]:
    return jax.tree.map(lambda leaf: (leaf * scale).astype(leaf.dtype), gradient), None, None


sum_over_chunks.defvjp(_forward, _backward)
