"""Draws the next token, with temperature and top-p."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Lanes = Float[Array, " lanes"]
ALTERNATIVES = 6
_RUN = 128


def choose(
    logits: Float[Array, "lanes vocabulary"],
    temperature: Lanes,
    top_p: Lanes,
    uniform: Lanes,
    forced: Int[Array, " lanes"] | int = -1,
) -> tuple[Int[Array, " lanes"], Lanes]:
    """Tokens, and their temperature-scaled, untruncated log-probabilities. Temperature 0 is greedy, scored at 1.

    `uniform` in [0, 1) is all the randomness, so a lane's draw does not depend on its neighbours. A lane whose
    `forced` token is not -1 gets that one.
    """
    log_probs = jax.nn.log_softmax(logits / jnp.where(temperature > 0, temperature, 1.0)[:, None])
    best = _argmax(logits)

    def draw() -> Array:
        probs = jax.lax.cond((top_p < 1).any(), _nucleus, lambda all_probs, _: all_probs, jnp.exp(log_probs), top_p)
        # A running sum over a whole vocabulary is slow, so a run of tokens is drawn first.
        runs = jnp.pad(probs, ((0, 0), (0, -probs.shape[1] % _RUN))).reshape(len(probs), -1, _RUN)
        totals = runs.sum(-1)
        run, rest = _holding(totals, uniform * totals.sum(-1))
        within, _ = _holding(runs[jnp.arange(len(runs)), run], rest)
        return jnp.where(temperature > 0, run * _RUN + within, best)

    tokens = jnp.where(forced < 0, jax.lax.cond((temperature > 0).any(), draw, lambda: best), forced)
    return tokens, jnp.take_along_axis(log_probs, tokens[:, None], axis=-1)[:, 0]


def likeliest(logits: Float[Array, "lanes vocabulary"]) -> tuple[Int[Array, "lanes few"], Float[Array, "lanes few"]]:
    """The `ALTERNATIVES` likeliest tokens, and their log-probabilities at temperature 1. It sorts nothing."""
    log_probs, found = jax.nn.log_softmax(logits), []
    for _ in range(ALTERNATIVES):
        found.append((best := _argmax(log_probs), log_probs.max(-1)))
        log_probs = jnp.where(jnp.arange(logits.shape[-1]) == best[:, None], -jnp.inf, log_probs)
    tokens, values = zip(*found, strict=True)
    return jnp.stack(tokens, -1), jnp.stack(values, -1)


def _argmax(x: Float[Array, "lanes count"]) -> Int[Array, " lanes"]:
    """Two plain reductions. On a CPU they take a quarter of the time of XLA's one over pairs."""
    return jnp.where(x < x.max(-1, keepdims=True), x.shape[1], jnp.arange(x.shape[1])).min(-1)


def _holding(masses: Float[Array, "lanes count"], level: Lanes) -> tuple[Int[Array, " lanes"], Lanes]:
    """With the masses end to end, the one that holds `level`, and how far into it that lies. It is never empty."""
    starts = jnp.pad(masses.cumsum(-1)[:, :-1], ((0, 0), (1, 0)))
    index = jnp.where((starts <= level[:, None]) & (masses > 0), jnp.arange(masses.shape[1]), 0).max(-1)
    return index, level - starts[jnp.arange(len(index)), index]


def _nucleus(probs: Float[Array, "lanes vocabulary"], top_p: Lanes) -> Float[Array, "lanes vocabulary"]:
    """Zeroes all but the likeliest tokens that together reach `top_p`.

    Sorting a vocabulary is slow on every backend. Positive floats order as their bits do, so the highest
    cut-off that keeps enough mass is found one bit at a time.
    """

    def kept(bits: Array) -> Array:
        return jnp.where(probs >= jax.lax.bitcast_convert_type(bits, jnp.float32)[:, None], probs, 0.0)

    def try_bit(index: Array, bits: Array) -> Array:
        higher = bits | (1 << (29 - index))
        return jnp.where((kept(higher).sum(-1) >= top_p) & (top_p < 1), higher, bits)

    return kept(jax.lax.fori_loop(0, 30, try_bit, jnp.zeros(len(probs), jnp.int32)))
