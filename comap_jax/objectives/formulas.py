"""Per-token losses."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

Logits = Float[Array, "*batch vocabulary"]
Losses = Float[Array, "*batch"]


def cross_entropy(logits: Logits, tokens: Int[Array, "*batch"]) -> Losses:
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens)


def entropy(logits: Logits) -> Losses:
    log_p = jax.nn.log_softmax(logits)
    return -jnp.sum(jnp.exp(log_p) * log_p, axis=-1)


def _kl(log_p: Logits, log_q: Logits) -> Losses:
    return jnp.sum(jnp.exp(log_p) * (log_p - log_q), axis=-1)


def forward_kl(student: Logits, teacher: Logits) -> Losses:
    """KL(teacher || student)."""
    return _kl(jax.nn.log_softmax(teacher), jax.nn.log_softmax(student))


def reverse_kl(student: Logits, teacher: Logits) -> Losses:
    """KL(student || teacher)."""
    return forward_kl(teacher, student)


def jensen_shannon(student: Logits, teacher: Logits) -> Losses:
    log_p, log_q = jax.nn.log_softmax(student), jax.nn.log_softmax(teacher)
    log_mean = jnp.logaddexp(log_p, log_q) - jnp.log(2.0)
    return (_kl(log_p, log_mean) + _kl(log_q, log_mean)) / 2


DIVERGENCES = {divergence.__name__: divergence for divergence in (forward_kl, reverse_kl, jensen_shannon)}


def clipped_policy_gradient(
    log_prob: Losses, old_log_prob: Losses, advantage: Losses, clip: float, clip_high: float | None = None
) -> Losses:
    ratio, most = jnp.exp(log_prob - old_log_prob), 1 + (clip if clip_high is None else clip_high)
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, most) * advantage)


def group_sums(values: Losses, groups: Int[Array, "*batch"]) -> Losses:
    """In place of each of a row's values, the sum of its group's. Groups are numbered up to the row's length."""
    return jax.vmap(lambda own, group: jnp.bincount(group, own, length=len(own) + 1)[group])(values, groups)


def group_means(values: Losses, groups: Int[Array, "*batch"], weights: Losses) -> Losses:
    total = group_sums(weights, groups)
    return group_sums(values * weights, groups) / jnp.where(total > 0, total, 1)
