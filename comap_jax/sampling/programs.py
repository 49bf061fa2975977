"""What a sampler runs on the device: reading prompts, writing tokens, and copying pages."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from comap_jax import compilation
from comap_jax.distributed import sharding
from comap_jax.models import qwen3
from comap_jax.sampling.cache import Cache, CachedAttention, copy_pages, empty_cache
from comap_jax.sampling.choice import ALTERNATIVES, choose, likeliest

#: The columns of `Lanes.whole` and of `Lanes.real` that come before those for each token.
START, COUNT, ADAPTER, WANTS_ALTERNATIVES, STOP, TOKENS = range(6)
TEMPERATURE, TOP_P, UNIFORMS = range(3)
#: A burst ends once no more than this share of the lanes that began it are still writing.
_WORTH_GOING_ON = 0.6


class Lanes(NamedTuple):
    """One call's work. Each array that crosses to the device has a cost, so its columns share three."""

    pages: Int[np.ndarray, "lanes most_pages"]
    #: Ends with the tokens to read, and then those that are forced after each, or -1.
    whole: Int[np.ndarray, "lanes columns"]
    #: Ends with a random number for each token.
    real: Float[np.ndarray, "lanes columns"]

    @classmethod
    def idle(cls, count: int, width: int, most_pages: int) -> "Lanes":
        whole, real = np.zeros((count, TOKENS + 2 * width), np.int32), np.zeros((count, UNIFORMS + width), np.float32)
        whole[:, TOKENS + width :], real[:, TOP_P] = -1, 1
        return cls(np.zeros((count, most_pages), np.int32), whole, real)

    @property
    def width(self) -> int:
        return self.real.shape[1] - UNIFORMS


class Written(NamedTuple):
    tokens: Int[Array, "lanes width"]
    log_probs: Float[Array, "lanes width"]
    #: These are of a lane's first token alone. The alternatives are the likeliest, with their log-probabilities.
    p: Float[Array, " lanes"]
    alternatives: tuple[Array, ...] = ()
    #: They stay on the device, unless a request is held to some tokens.
    logits: Float[Array, "lanes vocabulary"] | None = None


class Programs(NamedTuple):
    allocate: Any
    read: Any
    write: Any
    burst: Any
    copy: Any


@functools.cache
def programs(model: qwen3.Qwen3, pages: int, adapters: int) -> Programs:
    """The same for every sampler of a model, whichever role or round its weights are of."""
    allocate, mesh = functools.partial(empty_cache, model, pages), model.execution.mesh
    where = mesh and sharding.named("cache", jax.eval_shape(allocate).keys.shape, mesh)
    read, write, burst = (
        compilation.jit(functools.partial(function, model, adapters), model.execution.platform, donate_argnums=1)
        for function in (_read, _write, _burst)
    )
    copy = jax.jit(copy_pages, donate_argnums=0, out_shardings=where)
    return Programs(jax.jit(allocate, out_shardings=where), read, write, burst, copy)


def _forward(
    model: qwen3.Qwen3, adapters: int, variables: qwen3.Variables, cache: Cache, lanes: Lanes, writes: bool
) -> Any:
    offsets, ranks = jnp.arange(lanes.width), None
    positions = jnp.where(offsets < lanes.whole[:, [COUNT]], lanes.whole[:, [START]] + offsets, -1)
    if model.lora and adapters > 1:
        ranks = jnp.arange(model.lora.rank) * adapters // model.lora.rank == lanes.whole[:, [ADAPTER]]
    tokens = jnp.where(positions < 0, -1, lanes.whole[:, TOKENS : TOKENS + lanes.width])
    return model.bind(variables)(tokens, CachedAttention(jnp.asarray(lanes.pages), positions, ranks), cache, writes)


def _read(model: qwen3.Qwen3, adapters: int, variables: qwen3.Variables, cache: Cache, lanes: Lanes) -> Cache:
    return _forward(model, adapters, variables, cache, lanes, writes=False)[1]


def _write(
    model: qwen3.Qwen3, adapters: int, variables: qwen3.Variables, cache: Cache, lanes: Lanes
) -> tuple[Cache, Written]:
    """Each lane reads one token, and chooses the next."""
    hidden, cache = _forward(model, adapters, variables, cache, lanes, writes=True)
    count, whole, real = len(hidden), jnp.asarray(lanes.whole), jnp.asarray(lanes.real)
    logits = qwen3.token_logits(hidden, qwen3.unembedding(variables), model.token_count, model.execution.native)[:, 0]
    tokens, log_probs = choose(logits, real[:, TEMPERATURE], real[:, TOP_P], real[:, UNIFORMS], whole[:, TOKENS + 1])
    p = jax.nn.sigmoid(qwen3.revise_logit(hidden[:, 0], variables["head"]))
    nothing = jnp.zeros((count, ALTERNATIVES), jnp.int32), jnp.zeros((count, ALTERNATIVES))
    alternatives = jax.lax.cond(whole[:, WANTS_ALTERNATIVES].any(), likeliest, lambda _: nothing, logits)
    return cache, Written(tokens[:, None], log_probs[:, None], p, alternatives, logits)


def _burst(
    model: qwen3.Qwen3, adapters: int, variables: qwen3.Variables, cache: Cache, lanes: Lanes
) -> tuple[Cache, Written]:
    """Each lane reads what it has just written, for `COUNT` tokens or up to its `STOP`. The tokens after are -1."""
    (pages, whole, real), width = jax.tree.map(jnp.asarray, lanes), lanes.width
    begun, count = whole[:, COUNT] > 0, len(whole)

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        index, writing, last, cache, so_far = state
        header = whole[:, :TOKENS].at[:, START].add(index).at[:, COUNT].set(writing)
        own = [header, last, whole[:, TOKENS + width + index]], [real[:, :UNIFORMS], real[:, UNIFORMS + index]]
        cache, new = _write(model, adapters, variables, cache, Lanes._make([pages, *map(jnp.column_stack, own)]))
        last = new.tokens[:, 0]
        so_far = Written(
            so_far.tokens.at[:, index].set(jnp.where(writing, last, -1)),
            so_far.log_probs.at[:, index].set(new.log_probs[:, 0]),
            jnp.where(index == 0, new.p, so_far.p),
        )
        return index + 1, writing & (index + 1 < whole[:, COUNT]) & (last != whole[:, STOP]), last, cache, so_far

    nothing = Written(jnp.full((count, width), -1), jnp.zeros((count, width)), jnp.zeros(count))
    start = 0, begun, whole[:, TOKENS], cache, nothing
    return jax.lax.while_loop(lambda state: state[1].sum() > _WORTH_GOING_ON * begun.sum(), step, start)[-2:]
