"""Kernels in C++ for a CPU, in float32. XLA's loops and copies there cost as much as the arithmetic does."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from comap_jax.models.config import Architecture, Lora
from comap_jax.models.kernels import Ends, PageTable
from comap_jax.models.kernels.cpu import library

#: A lane's keys are scored in runs of this many.
KEYS_AT_ONCE = 32
#: As in product.h.
_FEWEST_TOKENS = 16
#: A layer's norms and projections, before attention and after, as layer.h takes them.
_HALVES = (("attention_norm", "q_norm", "k_norm"), ("q", "k", "v")), (("mlp_norm",), ("o", "gate", "up", "down"))
Hidden = Float[Array, "batch length width"]


def fault(shape: Architecture, dtype: DTypeLike) -> str:
    """Why they cannot serve this model here, if they cannot."""
    if jnp.dtype(dtype) != jnp.float32 or any(it % 8 for it in (shape.head_dim, shape.width, shape.mlp_width)):
        return "they need float32, and a model, heads and an MLP whose widths are multiples of 8"
    return library.fault()


@jax.custom_vjp
def linear(rows: Float[Array, "rows inputs"], weight: Float[Array, "outputs inputs"]) -> Float[Array, "rows outputs"]:
    return _product(rows, weight, transposed=False)


def _linear_backward(saved: tuple[Array, Array], d_output: Array) -> tuple[Array, Array]:
    rows, weight = saved
    return _product(d_output, weight, transposed=True), _product(d_output.T, rows, transposed=True)


linear.defvjp(lambda rows, weight: (linear(rows, weight), (rows, weight)), _linear_backward)


def _product(rows: Array, matrix: Array, transposed: bool) -> Array:
    return library.call("product", _floats(len(rows), matrix.shape[transposed]), rows, matrix, transposed=transposed)


def unwritten(keys: tuple[int, ...], values: tuple[int, ...]) -> tuple[Array, Array]:
    """A cache of these shapes, which takes memory only as it fills."""
    return library.call("unwritten", (_floats(*keys), _floats(*values)))


class Stack(NamedTuple):
    """All the layers, as one kernel. It skips tokens that are not `live`, and gives zeros for those not `wanted`."""

    shape: Architecture
    lora: Lora | None
    variables: Mapping[str, Any]
    #: Of each projection's dropout, if there is any.
    seeds: Mapping[str, UInt32[Array, "layers 2"]]
    ranks: Float[Array, "batch rank"] | None
    live: Bool[Array, "batch length"]
    wanted: Bool[Array, "batch length"]
    rotation: tuple[Array, Array]

    def over_trees(self, x: Hidden, ends: Ends, keeps: bool) -> Hidden:
        """Unless it `keeps` what each layer computed, the backward pass computes that again."""
        shape, rank = self.shape, self.lora.rank if self.lora else 0
        heads = (2 + shape.qk_norm) * (shape.heads + shape.kv_heads) * shape.head_dim + shape.heads
        record = keeps * (heads + 7 * rank + shape.width + 2 * shape.mlp_width)  # As stack.h lays it out.
        return _trees(self._settings, record, self._tokens(), x, self._weights(), jnp.asarray(ends, jnp.int32))

    def over_pages(self, x: Hidden, pages: PageTable, positions: Int[Array, "lanes length"], cache: Any) -> Any:
        """The hidden states, and the cache with the tokens' keys and values written into it."""
        arrays = *self._tokens(), x, *self._weights(), pages.astype(jnp.int32), positions.astype(jnp.int32), *cache
        results, aliases = [_floats(*it.shape) for it in (x, *cache)], {len(arrays) - 2: 1, len(arrays) - 1: 2}
        x, *written = library.call("paged_forward", results, *arrays, aliases=aliases, **dict(self._settings))
        return x, cache._make(written)

    @property
    def _settings(self) -> tuple[tuple[str, np.floating], ...]:
        dropout = self.lora.dropout if self.lora else 0
        return ("epsilon", np.float32(self.shape.norm_epsilon)), ("dropout", np.float64(dropout))

    def _tokens(self) -> tuple[Array, ...]:
        seeds = jnp.array([self.seeds[it] for _, names in _HALVES for it in names if self.seeds], jnp.uint32)
        rank, strength = (self.lora.rank, self.lora.alpha / self.lora.rank) if self.lora else (0, 0)
        strengths = jnp.full((*self.live.shape, rank), strength, jnp.float32)
        strengths *= 1 if self.ranks is None else self.ranks[:, None]
        rotation = (jnp.broadcast_to(it[:, :, 0], (*self.live.shape, it.shape[-1])) for it in self.rotation)
        return self.live, self.wanted, seeds.swapaxes(0, 1) if self.seeds else seeds, *rotation, strengths

    def _weights(self) -> tuple[Array, ...]:
        params, absent, weights = self.variables["params"], jnp.zeros((0, 0)), []
        for norms, projections in _HALVES:
            weights += [params[it]["scale"] if it in params else absent for it in norms]
            for it in projections:
                adapter = self.variables["lora"][it] if self.lora else {"a": absent, "b": absent}
                weights += params[it]["kernel"], params[it].get("bias", absent), adapter["a"], adapter["b"]
        return tuple(it.astype(jnp.float32) for it in weights)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _trees(settings: Any, record: int, tokens: Any, x: Hidden, weights: Any, ends: Ends) -> Hidden:
    results = _floats(*x.shape), _floats(0), _floats(0)
    return library.call("tree_forward", results, *tokens, x, *weights, ends, **dict(settings))[0]


def _forward(settings: Any, record: int, *arguments: Any) -> tuple[Hidden, Any]:
    tokens, x, weights, ends = jax.custom_derivatives.custom_vjp_primal_tree_values(arguments)
    layers, room = len(weights[0]), -(-x[..., 0].size // _FEWEST_TOKENS) * _FEWEST_TOKENS
    results = _floats(*x.shape), _floats(layers - 1, *x.shape), _floats(layers, room, record)
    y, *kept = library.call("tree_forward", results, *tokens, x, *weights, ends, **dict(settings))
    return y, ((*tokens, x, *weights, ends, *kept), [it.value if it.perturbed else None for it in arguments[2]])


def _backward(settings: Any, record: int, saved: Any, d_y: Hidden) -> tuple[Any, ...]:
    arrays, trained = saved
    results = _floats(*d_y.shape), *(_floats(0) if it is None else _floats(*it.shape) for it in trained)
    d_x, *d_weights = library.call("tree_backward", results, *arrays, d_y, **dict(settings))
    return None, d_x, tuple(None if it is None else own for it, own in zip(trained, d_weights, strict=True)), None


_trees.defvjp(_forward, _backward, symbolic_zeros=True)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
