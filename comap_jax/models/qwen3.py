"""The Qwen3 decoder in Flax Linen, with LoRA adapters and the refinement head.

Its variables come in three collections: "params" (the backbone), "lora" and "head". Those under "layers" are
stacked, with the layer as their first axis.
"""

import operator
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from comap_jax.models import rope
from comap_jax.models.attention import Attention, TreeAttention
from comap_jax.models.config import Architecture, Lora
from comap_jax.models.execution import REMATERIALISATION, Execution
from comap_jax.models.experts import Experts
from comap_jax.models.kernels import COSTLY, cpu

Variables = dict[str, Any]
Hidden = Float[Array, "*batch width"]
Mask = Bool[Array, "batch length"]


def _linear(x: Float[Array, "*batch inputs"], weight: Float[Array, "outputs inputs"], dtype: DTypeLike) -> Array:
    rows, weight = x.reshape(-1, x.shape[-1]), weight.astype(x.dtype)

    def plainly() -> Array:
        return jnp.matmul(rows, weight.T, preferred_element_type=dtype)

    def weight_first() -> Array:
        # XLA's CPU product repacks its right operand on every call. When decoding, that would be all the weights.
        keep = jax.lax.optimization_barrier
        return keep(jnp.matmul(weight, keep(rows.T), preferred_element_type=dtype)).T

    few_rows = len(rows) <= 32 and weight.size > 2**16
    y = jax.lax.platform_dependent(cpu=weight_first, default=plainly) if few_rows else plainly()
    return y.reshape(*x.shape[:-1], -1)


def _dropout(x: Array, rate: float, seed: Array) -> Array:
    """Hashes each element's index. `nn.Dropout`'s generator costs more than the adapter, to run and to compile."""
    first, second = seed
    bits = jnp.arange(x[..., 0].size, dtype=jnp.uint32).reshape(*x.shape[:-1], 1) ^ first
    for addend in (second, jnp.arange(x.shape[-1], dtype=jnp.uint32), first):
        bits = (bits + addend) * jnp.uint32(0x9E3779B1)
        bits ^= bits >> 15
    return jnp.where(bits < jnp.uint32(rate * 2**32), 0, x / (1 - rate))


class Projection(nn.Module):
    """A linear map, plus its low-rank adapter if there is one."""

    features: int
    lora: Lora | None
    bias: bool = False
    initial_variance: float = 1.0

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch length inputs"], ranks: Array | None, seed: Array | None
    ) -> Float[Array, "batch length features"]:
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
        if seed is not None:
            x = _dropout(x, self.lora.dropout, seed)
        low = checkpoint_name(_linear(x, a.T, x.dtype), COSTLY) * (self.lora.alpha / rank)
        if ranks is not None:
            low *= ranks[:, None].astype(x.dtype)
        return y + _linear(low, b.T, x.dtype)


def _rotation(positions: Int[Array, "batch length"], shape: Architecture) -> tuple[Array, Array]:
    """RoPE's cosines and sines, for half a head."""
    angles = positions[:, :, None, None] * rope.frequencies(shape.head_dim, shape.rope_theta, shape.rope_scaling)
    gain = shape.rope_scaling.gain if shape.rope_scaling else 1
    # Unless they are stacked behind a barrier, XLA fuses them into every layer's every head, and computes them there.
    cos, sin = jax.lax.optimization_barrier(gain * jnp.stack([jnp.cos(angles), jnp.sin(angles)]))
    return cos, sin


def _rotate(x: Float[Array, "batch length heads head_dim"], rotation: tuple[Array, Array]) -> Array:
    (first, second), (cos, sin) = jnp.split(x, 2, -1), rotation
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


# These two keep only their inputs for the backward pass. The rest costs less to compute again than to store.
_LeanNorm = nn.remat(nn.RMSNorm, prevent_cse=False)
_gated = jax.checkpoint(lambda gate, up: nn.silu(gate) * up, prevent_cse=False)


class Layer(nn.Module):
    """`kernels/cpu/layer.h` computes the same, and a change here is a change there."""

    shape: Architecture
    lora: Lora | None
    execution: Execution

    @nn.compact
    def __call__(
        self, x: Hidden, cache: Any, index: Array, seeds: Variables, attention: Attention, rotation: tuple[Array, Array]
    ) -> tuple[Hidden, Any]:
        shape, constrain, (batch, length, _) = self.shape, self.execution.constrain, x.shape

        def norm(name: str, y: Array) -> Array:
            return _LeanNorm(shape.norm_epsilon, dtype=x.dtype, name=name)(y)

        def project(name: str, y: Array, features: int, layout: str = "features", **options: Any) -> Array:
            y = Projection(features, self.lora, name=name, **options)(y, attention.ranks, seeds.get(name))
            return checkpoint_name(constrain(y, layout), COSTLY)

        def write_back(name: str, y: Array) -> Array:
            # Small at first, so that a token stays legible to later layers. From scratch, that speeds learning.
            return project(name, y, shape.width, "rows", initial_variance=0.1)

        def heads(name: str, y: Array, count: int) -> Array:
            return project(name, y, count * shape.head_dim, bias=shape.qkv_bias).reshape(batch, length, count, -1)

        def by_kv_head(y: Array) -> Array:
            y = y.reshape(batch, length, shape.kv_heads, -1).swapaxes(1, 2)
            return y.reshape(batch, shape.kv_heads, -1, shape.head_dim)

        y = norm("attention_norm", x)
        q, k, v = heads("q", y, shape.heads), heads("k", y, shape.kv_heads), heads("v", y, shape.kv_heads)
        if shape.qk_norm:
            q, k = norm("q_norm", q), norm("k_norm", k)
        q, k = _rotate(q, rotation) * shape.head_dim**-0.5, _rotate(k, rotation)
        y, cache = attention(by_kv_head(q), by_kv_head(k), by_kv_head(v), cache, index, self.execution)
        y = y.reshape(batch, shape.kv_heads, length, -1).swapaxes(1, 2).reshape(batch, length, -1)
        x += write_back("o", y)

        y = norm("mlp_norm", x)
        if shape.experts:
            return x + Experts(shape, self.execution, name="experts")(y), cache
        y = _gated(project("gate", y, shape.mlp_width), project("up", y, shape.mlp_width))
        return x + write_back("down", y), cache


def _is_tuple(node: Any) -> bool:
    return isinstance(node, tuple)


def unstacked(layers: Any) -> Any:
    """Each stacked array as a tuple of its layers. An unrolled model takes these too, and then copies no slices."""
    return jax.tree.map(lambda x: x if _is_tuple(x) else tuple(jnp.unstack(x)), layers, is_leaf=_is_tuple)


class Layers(nn.Module):
    """One `Layer`, traced once and applied to each slice of the stacked variables."""

    shape: Architecture
    lora: Lora | None
    execution: Execution

    @nn.compact
    def __call__(self, x: Hidden, live: Mask, wanted: Mask, attention: Attention, cache: Any) -> tuple[Hidden, Any]:
        count, execution = self.shape.layers, self.execution
        layer = Layer(self.shape, self.lora, execution, parent=None)
        rotation = _rotation(attention.positions, self.shape)
        if self.is_initializing():
            keys = jax.random.split(self.make_rng("params"), count)
            initial = jax.vmap(lambda key: layer.init(key, x, cache, 0, {}, attention, rotation))(keys)
            for collection, tree in initial.items():
                for name, variables in tree.items():
                    self.put_variable(collection, name, variables)

        seeds: Variables = {}
        if self.lora and self.lora.dropout and self.has_rng("dropout"):
            names = sorted(self.variables["lora"])
            bits = jax.random.bits(self.make_rng("dropout"), (len(names), count, 2), jnp.uint32)
            seeds = dict(zip(names, bits, strict=True))
        if execution.native:
            stack = cpu.Stack(self.shape, self.lora, self.variables, seeds, attention.ranks, live, wanted, rotation)
            return attention.through(stack, x, cache, execution)

        def apply(carried: tuple[Hidden, Any], own: tuple[Array, Variables, Any]) -> tuple[Any, None]:
            index, variables, seeds = own
            return layer.apply(variables, *carried, index, seeds, attention, rotation), None

        if policy := REMATERIALISATION[execution.rematerialise]:
            apply = jax.checkpoint(apply, policy=policy, prevent_cse=not execution.scan)
        stacked = (jnp.arange(count), dict(self.variables), seeds)
        if execution.scan:
            return jax.lax.scan(apply, (x, cache), stacked)[0]
        apply, apart = jax.jit(apply), list(map(unstacked, stacked))
        for index in range(count):
            own = tuple(jax.tree.map(operator.itemgetter(index), part, is_leaf=_is_tuple) for part in apart)
            (x, cache), _ = apply((x, cache), own)
        return x, cache


class Qwen3(nn.Module):
    """`token_count` is the tokenizer's size: embedding rows past it are padding, and get no probability."""

    shape: Architecture
    dtype: DTypeLike = jnp.float32
    lora: Lora | None = None
    token_count: int | None = None
    execution: Execution = Execution()

    def setup(self) -> None:
        shape = self.shape
        table = (nn.initializers.normal(1.0), (shape.vocabulary, shape.width))
        self.embedding = self.param("embedding", *table)
        self.unembedding = self.embedding if shape.tied_embeddings else self.param("unembedding", *table)
        self.layers = Layers(shape, self.lora, self.execution)
        initial_scale = nn.initializers.constant(shape.width**-0.5)
        self.final_norm = nn.RMSNorm(shape.norm_epsilon, dtype=self.dtype, scale_init=initial_scale)

    def __call__(
        self, tokens: Int[Array, "batch length"], attention: Attention, cache: Any = None, wanted: Mask | bool = True
    ) -> tuple[Hidden, Any]:
        """The final hidden states, and the updated cache. Padding is the token -1.

        The states of padding and of tokens that are not `wanted` mean nothing.
        """
        x = jnp.where(tokens[..., None] < 0, 0, jnp.take(self.embedding, tokens, axis=0))
        x = self.execution.constrain(x.astype(self.dtype), "rows")
        x, cache = self.layers(x, tokens >= 0, (tokens >= 0) & wanted, attention, cache)
        return self.final_norm(x), cache

    def logits(self, tokens: Int[Array, "batch length"]) -> Float[Array, "batch length vocabulary"]:
        """Next-token logits of plain causal rows."""
        tokens = jnp.asarray(tokens)
        hidden, _ = self(tokens, TreeAttention.causal(*tokens.shape))
        return token_logits(hidden, self.unembedding, self.token_count)


def unembedding(variables: Variables) -> Float[Array, "vocabulary width"]:
    return variables["params"].get("unembedding", variables["params"]["embedding"])


def token_logits(
    hidden: Hidden, table: Float[Array, "vocabulary width"], token_count: int | None, native: bool = False
) -> Float[Array, "*batch vocabulary"]:
    if native:
        rows = hidden.reshape(-1, hidden.shape[-1])
        logits = cpu.linear(rows, table.astype(rows.dtype)).reshape(*hidden.shape[:-1], -1)
    else:
        logits = _linear(hidden, table, jnp.float32)
    if token_count is None or token_count >= len(table):
        return logits
    return jnp.where(jnp.arange(len(table)) < token_count, logits, -1e30)


def merged(layers: Variables, adapters: Variables, lora: Lora) -> Variables:
    """Layers with their adapters added in. In less than float32, much of an adapter rounds away."""

    def added(kernel: Array, a: Array, b: Array) -> Array:
        return kernel + (b.mT * (lora.alpha / lora.rank)) @ a.mT

    return layers | {
        name: layers[name] | {"kernel": added(layers[name]["kernel"], adapter["a"], adapter["b"])}
        for name, adapter in adapters.items()
    }


def side_by_side(adapters: Sequence[Variables]) -> Variables:
    """Several sets of adapters as one of a higher rank. Masking all but one's ranks gives that one."""
    axes = {"a": -1, "b": -2}
    return jax.tree.map_with_path(lambda path, *own: jnp.concatenate(own, axes[path[-1].key]), *adapters)


def initial_head(shape: Architecture) -> Variables:
    """A refinement head that gives p = 0.5 everywhere."""
    return {"weight": jnp.zeros(shape.width), "bias": jnp.zeros(())}


def revise_logit(hidden: Hidden, head: Variables) -> Float[Array, "*batch"]:
    """The logit of p, the probability that the draft should be revised."""
    return hidden.astype(jnp.float32) @ head["weight"] + head["bias"]


def initial_variables(model: Qwen3, key: Array) -> Variables:
    """Fresh variables of every collection. Under `jax.jit`, those that the caller drops cost nothing."""
    variables = model.clone(execution=Execution(scan=True)).init(key, jnp.zeros((1, 1), jnp.int32), method="logits")
    return {**variables, "head": initial_head(model.shape)}
