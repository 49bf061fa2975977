"""Loss terms that read a role's weights, and no tokens."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar, Protocol

import jax
import optax
from jaxtyping import Array, Float

from comap_jax.models.qwen3 import Variables
from comap_jax.models.roles import WORLD_MODEL
from comap_jax.objectives.term import Term
from comap_jax.objectives.world import NextState

#: A term's gradient on each batch of the step before, at the weights that this round starts from.
PastGradients = Callable[[Term], Iterator[Variables]]
_BATCHES = 8


class Penalty(Protocol):
    name: ClassVar[str]
    role: ClassVar[str]
    #: The names of the arrays, shaped as the weights, that it keeps beside the teachers.
    companions: ClassVar[tuple[str, ...]]

    @property
    def weight(self) -> float: ...

    def start(self, weights: Variables, past: PastGradients) -> dict[str, Variables]:
        """Its companions for a round."""

    def loss(self, weights: Variables, companions: Mapping[str, Variables]) -> Float[Array, ""]: ...


@dataclasses.dataclass(frozen=True)
class FisherPenalty:
    """sum(F * (weights - anchor) ** 2) / 2, where F is the mean squared gradient on what was learnt before."""

    weight: float
    name: ClassVar[str] = "fisher_penalty"
    role: ClassVar[str] = WORLD_MODEL
    companions: ClassVar[tuple[str, ...]] = ("anchor", "fisher")

    def start(self, weights: Variables, past: PastGradients) -> dict[str, Variables]:
        """F's mean over all weights is 1, so that the penalty's weight does not depend on the size of a batch."""
        total = optax.tree.zeros_like(weights)
        for gradient in itertools.islice(past(NextState()), _BATCHES):
            total = optax.tree.add(total, jax.tree.map(lambda x: x * x, gradient))
        size, mass = optax.tree.size(total), optax.tree.sum(total)
        return {"anchor": weights, "fisher": optax.tree.scale(size / (mass + 1e-30), total)}

    def loss(self, weights: Variables, companions: Mapping[str, Variables]) -> Float[Array, ""]:
        moved = optax.tree.sub(weights, companions["anchor"])
        return optax.tree.sum(jax.tree.map(lambda fisher, x: fisher * x * x, companions["fisher"], moved)) / 2
