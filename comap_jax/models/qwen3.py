"""The Qwen3 decoder in Flax Linen, with LoRA adapters and the refinement head.

Its variables come in three collections: "params" (the backbone), "lora" and "head".
"""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from comap_jax.models.attention import Attention, TreeAttention
from comap_jax.models.config import Architecture, Lora

Variables = dict[str, Any]
Hidden = Float[Array, "*batch width"]


def _linear(x: Float[Array, "*batch inputs"], weight: Float[Array, "outputs inputs"], dtype: DTypeLike) -> Array:
    rows, weight = x.reshape(-1, x.shape[-1]), weight.astype(x.dtype)
    if jax.default_backend() == "cpu" and len(rows) <= 32 and weight.size > 2**16:
        # XLA's CPU product repacks its right operand on every call. When decoding, that would be all the weights.
        keep = jax.lax.optimization_barrier
        y = keep(jnp.matmul(weight, keep(rows.T), preferred_element_type=dtype)).T
    else:
        y = jnp.matmul(rows, weight.T, preferred_element_type=dtype)
    return y.reshape(*x.shape[:-1], -1)


class Projection(nn.Module):
    """A linear map, plus its low-rank adapter if there is one."""

    features: int
    lora: Lora | None
    bias: bool = False
    initial_variance: float = 1.0

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch features"]:
        initial_kernel = nn.initializers.variance_scaling(self.initial_variance, "fan_in", "normal", -1, -2)
        kernel = self.param("kernel", initial_kernel, (self.features, x.shape[-1]))
        y = _linear(x, kernel, x.dtype)
        if self.bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        if self.lora is None:
            return y
        rank, bound = self.lora.rank, x.shape[-1] ** -0.5

        def initial_a() -> Array:
            return jax.random.uniform(self.make_rng("params"), (x.shape[-1], rank), minval=-bound, maxval=bound)

        a = self.variable("lora", "a", initial_a).value
        b = self.variable("lora", "b", jnp.zeros, (rank, self.features)).value
        x = nn.Dropout(self.lora.dropout, deterministic=not self.has_rng("dropout"))(x)
        low = x.reshape(-1, x.shape[-1]) @ a.astype(x.dtype) * (self.lora.alpha / rank)
        return y + (low @ b.astype(x.dtype)).reshape(y.shape)


def _rotation(positions: Int[Array, "batch length"], shape: Architecture) -> tuple[Array, Array]:
    """RoPE's factors for a head, and for that head with its halves swapped."""
    frequencies = shape.rope_theta ** (-jnp.arange(0, shape.head_dim, 2) / shape.head_dim)
    angles = positions[:, :, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    # Without the barrier XLA fuses the cosines into every layer's every head, and computes them there.
    return jax.lax.optimization_barrier((jnp.concatenate([cos, cos], -1), jnp.concatenate([-sin, sin], -1)))


def _rotate(x: Float[Array, "batch length heads head_dim"], rotation: tuple[Array, Array]) -> Array:
    swapped = jnp.flip(x.reshape(*x.shape[:-1], 2, -1), -2).reshape(x.shape)
    return (x * rotation[0] + swapped * rotation[1]).astype(x.dtype)


class Layer(nn.Module):
    shape: Architecture
    lora: Lora | None

    @nn.compact
    def __call__(
        self, x: Hidden, attention: Attention, rotation: tuple[Array, Array], cache: Any
    ) -> tuple[Hidden, Any]:
        shape, (batch, length, _) = self.shape, x.shape

        def norm(name: str, y: Array) -> Array:
            return nn.RMSNorm(shape.norm_epsilon, dtype=x.dtype, name=name)(y)

        def project(name: str, y: Array, features: int, bias: bool = False) -> Array:
            return Projection(features, self.lora, bias, name=name)(y)

        def write_back(name: str, y: Array) -> Array:
            # Small at first, so that a token stays legible to later layers. From scratch, that speeds learning.
            return Projection(shape.width, self.lora, initial_variance=0.1, name=name)(y)

        def heads(name: str, y: Array, count: int) -> Array:
            return project(name, y, count * shape.head_dim, shape.qkv_bias).reshape(batch, length, count, -1)

        def by_kv_head(y: Array) -> Array:
            y = y.reshape(batch, length, shape.kv_heads, -1).swapaxes(1, 2)
            return y.reshape(batch, shape.kv_heads, -1, shape.head_dim)

        y = norm("attention_norm", x)
        q, k, v = heads("q", y, shape.heads), heads("k", y, shape.kv_heads), heads("v", y, shape.kv_heads)
        if shape.qk_norm:
            q, k = norm("q_norm", q), norm("k_norm", k)
        q, k = _rotate(q, rotation) * shape.head_dim**-0.5, _rotate(k, rotation)
        y, cache = attention(by_kv_head(q), by_kv_head(k), by_kv_head(v), cache)
        y = y.reshape(batch, shape.kv_heads, length, -1).swapaxes(1, 2).reshape(batch, length, -1)
        x += write_back("o", y)

        y = norm("mlp_norm", x)
        y = nn.silu(project("gate", y, shape.mlp_width)) * project("up", y, shape.mlp_width)
        return x + write_back("down", y), cache


class Qwen3(nn.Module):
    """`token_count` is the tokenizer's size: embedding rows past it are padding, and get no probability."""

    shape: Architecture
    dtype: DTypeLike = jnp.float32
    lora: Lora | None = None
    rematerialise: bool = False
    token_count: int | None = None

    def setup(self) -> None:
        shape = self.shape
        table = (nn.initializers.normal(1.0), (shape.vocabulary, shape.width))
        self.embedding = self.param("embedding", *table)
        self.unembedding = self.embedding if shape.tied_embeddings else self.param("unembedding", *table)
        layer = nn.remat(Layer) if self.rematerialise else Layer
        self.layers = [layer(shape, self.lora) for _ in range(shape.layers)]
        initial_scale = nn.initializers.constant(shape.width**-0.5)
        self.final_norm = nn.RMSNorm(shape.norm_epsilon, dtype=self.dtype, scale_init=initial_scale)

    def __call__(
        self, tokens: Int[Array, "batch length"], attention: Attention, caches: Sequence[Any] | None = None
    ) -> tuple[Hidden, list[Any]]:
        """The final hidden states, and each layer's updated cache."""
        x, updated = jnp.take(self.embedding, tokens, axis=0).astype(self.dtype), []
        rotation = _rotation(attention.positions, self.shape)
        for layer, cache in zip(self.layers, caches or [None] * self.shape.layers, strict=True):
            x, cache = layer(x, attention, rotation, cache)
            updated.append(cache)
        return self.final_norm(x), updated

    def logits(self, tokens: Int[Array, "batch length"]) -> Float[Array, "batch length vocabulary"]:
        """Next-token logits of plain causal rows."""
        tokens = jnp.asarray(tokens)
        hidden, _ = self(tokens, TreeAttention.causal(*tokens.shape))
        return token_logits(hidden, self.unembedding, self.token_count)


def unembedding(variables: Variables) -> Float[Array, "vocabulary width"]:
    return variables["params"].get("unembedding", variables["params"]["embedding"])


def token_logits(
    hidden: Hidden, table: Float[Array, "vocabulary width"], token_count: int | None
) -> Float[Array, "*batch vocabulary"]:
    logits = _linear(hidden, table, jnp.float32)
    if token_count is None or token_count >= len(table):
        return logits
    return jnp.where(jnp.arange(len(table)) < token_count, logits, -1e30)


@functools.partial(jax.jit, static_argnums=2)
def merged_layers(params: Variables, adapters: Variables, lora: Lora) -> Variables:
    """The layers of `params` with their adapters added in. In less than float32, much of an adapter rounds away."""

    def merge(projection: Variables, adapter: Variables) -> Variables:
        return projection | {
            "kernel": projection["kernel"] + (adapter["a"] @ adapter["b"]).T * (lora.alpha / lora.rank)
        }

    return {
        layer: params[layer] | {name: merge(params[layer][name], adapter) for name, adapter in own.items()}
        for layer, own in adapters.items()
    }


def initial_head(shape: Architecture) -> Variables:
    """A refinement head that gives p = 0.5 everywhere."""
    return {"weight": jnp.zeros(shape.width), "bias": jnp.zeros(())}


def revise_logit(hidden: Hidden, head: Variables) -> Float[Array, "*batch"]:
    """The logit of p, the probability that the draft should be revised."""
    return hidden.astype(jnp.float32) @ head["weight"] + head["bias"]


def initial_variables(model: Qwen3, key: Array) -> Variables:
    """Fresh variables of every collection. Under `jax.jit`, those that the caller drops cost nothing."""
    variables = model.init(key, jnp.zeros((1, 1), jnp.int32), method="logits")
    return {**variables, "head": initial_head(model.shape)}
