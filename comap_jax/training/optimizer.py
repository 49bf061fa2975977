"""The optimiser and its schedule."""

import dataclasses
import math
from typing import Any, ClassVar, Literal

import jax
import optax

from comap_jax.settable import Scale


@dataclasses.dataclass(frozen=True)
class Optimizer:
    #: "adamw", or "muon", whose updates are scaled to the size of AdamW's.
    name: Literal["adamw", "muon"] = "adamw"
    weight_decay: Scale = 0.0
    #: The largest gradient norm, for each set of weights.
    clip: ClassVar[float] = 1.0
    #: The learning rate rises over this share of the rounds, and then falls along a cosine. It does the same within
    #: each step of the warm-up.
    warmup_share: ClassVar[float] = 0.03
    #: Every round begins with fresh moments, and its rate rises and falls. That suits a few large steps.
    restarts: bool = False

    def build(self) -> optax.GradientTransformation:
        """Updates for a learning rate of 1. The step scales them, so one compilation serves every schedule."""
        if self.name == "adamw":
            rule = optax.adamw(1.0, weight_decay=self.weight_decay, mask=_matrices)
        else:
            rule = optax.contrib.muon(
                1.0,
                weight_decay=self.weight_decay,
                adam_b2=0.99,
                consistent_rms=0.2,
                muon_weight_dimension_numbers=_hidden_matrices,
            )
        return optax.chain(optax.clip_by_global_norm(self.clip), rule)

    def schedule(self, progress: float) -> float:
        """The share of the peak learning rate, at this `progress` from 0 to 1."""
        if progress < self.warmup_share:
            return progress / self.warmup_share
        return (1 + math.cos(math.pi * (progress - self.warmup_share) / (1 - self.warmup_share))) / 2


def _matrices(weights: Any) -> Any:
    """A layer's vectors are stacked too, so two axes alone do not make a matrix."""
    return jax.tree.map_with_path(lambda path, leaf: leaf.ndim >= 3 or path[-1].key.endswith("embedding"), weights)


def _hidden_matrices(weights: Any) -> Any:
    axes = optax.contrib.MuonDimensionNumbers
    return jax.tree.map(lambda leaf: axes(leaf.ndim - 2, leaf.ndim - 1) if leaf.ndim >= 3 else None, weights)
