"""What a loss term is. The train step sums a list of them, and logs each."""

import abc
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable
from typing import ClassVar, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from comap_jax.data.episode import Step
from comap_jax.data.history import History
from comap_jax.data.rows import Example, Menus, Targets
from comap_jax.errors import UserError
from comap_jax.objectives import formulas

_REDUCTIONS = ("token_mean", "sequence_sum", "sequence_mean")
#: A token that the trainer finds likelier than the sampler did weighs more by their ratio, up to this (TIS).
_MOST_CORRECTION = 2.0


@dataclasses.dataclass(frozen=True)
class Decision:
    """A step to learn from, and what its episode says about it."""

    history: History
    step: Step
    #: The policy's temperature when the step was sampled.
    temperature: float = 1.0
    advantage: float = 0.0
    episode_length: int = 1
    #: The step passed the success filter.
    trusted: bool = True
    #: Uniform in [0, 1), for terms that score a share of the decisions.
    chance: float = 0.0
    #: The agent's episode succeeded, or was judged to. Never in the warm-up, or without rewards.
    won: bool = False
    #: A world model wrote the episode's observations.
    imagined: bool = False
    #: The weight in a batch of each token that the policy sampled. An episode's tokens share one fixed total.
    token_weight: float = 1.0


def as_sampled(logits: formulas.Logits, targets: Targets, menus: Menus) -> formulas.Logits:
    """At the sampler's temperature, and held to the tokens that it chose among."""

    def of_a_row(menu: Array, own: Menus) -> Array:
        free = jnp.broadcast_to(menu[:, None] == 0, logits.shape[1:])
        return free.at[:, own.token].max(menu[:, None] == own.number)

    allowed = jax.lax.cond(
        targets.menu.any(), lambda: jax.vmap(of_a_row)(targets.menu, menus), lambda: jnp.ones(logits.shape, bool)
    )
    return jnp.where(allowed, logits / targets.temperature[..., None], -1e30)


@dataclasses.dataclass(frozen=True)
class Scores:
    """The model's outputs at a chunk of targets. What a term does not read is never computed."""

    targets: Targets
    logits: formulas.Logits
    teacher_logits: formulas.Logits
    revise_logit: Float[Array, "*batch"]
    menus: Menus

    @functools.cached_property
    def tempered_logits(self) -> formulas.Logits:
        return as_sampled(self.logits, self.targets, self.menus)


@dataclasses.dataclass(frozen=True)
class Term(abc.ABC):
    """`weight` times the mean of `loss` over a batch's targets. With weight 0 it costs nothing."""

    weight: float = 1.0
    #: The mean is over tokens ("token_mean"), or over examples, of each one's "sequence_sum" or "sequence_mean".
    reduction: str = dataclasses.field(default="token_mean", kw_only=True)

    role: ClassVar[str]
    #: The loss compares with sampled log-probabilities, so its role is trained without dropout.
    needs_exact_probabilities: ClassVar[bool] = False
    #: The examples' weights are final: the loss is their weighted sum, whatever else the batch holds.
    is_a_sum: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.reduction not in _REDUCTIONS:
            raise UserError(f"{type(self).__name__}.reduction must be one of: {', '.join(_REDUCTIONS)}.")

    @property
    def name(self) -> str:
        return _snake_case(type(self).__name__)

    @abc.abstractmethod
    def examples(self, decision: Decision) -> Iterable[Example]:
        """What to score of one decision."""

    def loss(self, scores: Scores) -> formulas.Losses:
        return formulas.cross_entropy(scores.logits, scores.targets.token)

    def corrected(self, targets: Targets, log_probs: Callable[[], formulas.Losses]) -> Targets:
        """As if the weights that the step began with had sampled them. `log_probs` are theirs, and cost a pass."""
        return targets

    def prepared(self, targets: Targets, log_probs: Callable[[], formulas.Losses]) -> Targets:
        """Whole rows of targets, before `loss` sees them in chunks. `log_probs` costs a pass over the logits."""
        return targets

    def statistics(self, scores: Scores) -> dict[str, formulas.Losses]:
        """Figures for each target, whose means are logged."""
        return {}

    def weighted(self, example: Example) -> Example:
        """The example, with the weights that `reduction` asks for."""
        if self.reduction == "token_mean":
            return example
        each = example.weight / len(example.tokens)
        weight = each if self.reduction == "sequence_mean" else example.weight
        return dataclasses.replace(example, weight=weight, tally=each)


@functools.cache
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()


@dataclasses.dataclass(frozen=True)
class OwnTerm(Term):
    """One of this package's, whose reduction is part of its definition."""

    reduction: ClassVar[str] = "token_mean"  # type: ignore[misc]


@dataclasses.dataclass(frozen=True)
class ClippedGradient(OwnTerm):
    """GRPO's objective. An example's value is its advantage. `PolicyGradient` explains the options."""

    needs_exact_probabilities = True
    clip = 0.2
    clip_high = cast(float | None, None)
    sequence_ratio = False

    def corrected(self, targets: Targets, log_probs: Callable[[], formulas.Losses]) -> Targets:
        ratio = jnp.exp((old := log_probs()) - targets.log_prob)
        return targets._replace(log_prob=old, weight=targets.weight * jnp.minimum(ratio, _MOST_CORRECTION))

    def prepared(self, targets: Targets, log_probs: Callable[[], formulas.Losses]) -> Targets:
        """For GSPO, moves each sampled log-probability to where its token's ratio is the whole example's."""
        if not self.sequence_ratio:
            return targets
        now, real = log_probs(), (targets.weight > 0).astype(float)
        return targets._replace(log_prob=now - formulas.group_means(now - targets.log_prob, targets.example, real))

    def loss(self, scores: Scores) -> formulas.Losses:
        targets = scores.targets
        log_prob = -formulas.cross_entropy(scores.tempered_logits, targets.token)
        return formulas.clipped_policy_gradient(log_prob, targets.log_prob, targets.value, self.clip, self.clip_high)

    def statistics(self, scores: Scores) -> dict[str, formulas.Losses]:
        """`kl` is Schulman's k3 estimate of KL(the policy that sampled || the present one)."""
        targets = scores.targets
        log_ratio = -formulas.cross_entropy(scores.tempered_logits, targets.token) - targets.log_prob
        ratio, high = jnp.exp(log_ratio), self.clip if self.clip_high is None else self.clip_high
        return {
            "ratio": ratio,
            "clipped_share": jnp.sign(targets.value) * (ratio - 1) > jnp.where(targets.value > 0, high, self.clip),
            "entropy": formulas.entropy(scores.tempered_logits),
            "kl": ratio - 1 - log_ratio,
        }


@dataclasses.dataclass(frozen=True)
class Distillation(OwnTerm):
    """A divergence from a teacher: a moving average of the role's weights, which gets no gradient."""

    #: After each step, teacher = decay * teacher + (1 - decay) * weights.
    decay = 0.99
    divergence = "forward_kl"

    def loss(self, scores: Scores) -> formulas.Losses:
        return formulas.DIVERGENCES[self.divergence](scores.logits, scores.teacher_logits)
