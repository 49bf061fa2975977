"""The paper's Eq. 4 to 8: its reflection terms, and how it takes those that it shares with our recipe."""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

from comap_jax.data.episode import UNKNOWN, Step
from comap_jax.data.rows import Example
from comap_jax.models.roles import POLICY
from comap_jax.objectives.policy import ExpertAction, HeadTerm, gated_future
from comap_jax.objectives.term import Decision, OwnTerm, Term
from comap_jax.objectives.world import NextState, SelfDistillation
from comap_jax.settable import fixing


def as_in_paper(term: Term, warming_up: bool = False) -> Term:
    """The equations take a sequence's log-probability, and Eq. 6 a mean along a sample of the student's."""
    if isinstance(term, SelfDistillation):
        return fixing(term, reduction="sequence_mean", sampled=True)
    if isinstance(term, NextState):
        return fixing(term, reduction="sequence_sum", probes=warming_up)
    return fixing(term, reduction="sequence_sum") if isinstance(term, ExpertAction) else term


def _has_two_branch_label(step: Step) -> bool:
    return bool(step.expert and step.prediction and step.target)


def _met_the_gate(step: Step) -> bool:
    return step.p != UNKNOWN and not step.expert


@dataclasses.dataclass(frozen=True)
class BranchAction(OwnTerm):
    """CE(the better branch's action | history, draft, prediction), on the warm-up's two-branch labels."""

    role, reduction = POLICY, "sequence_sum"  # type: ignore[misc]
    weight: ClassVar[float] = 1.0  # type: ignore[misc]

    def examples(self, decision: Decision) -> Iterator[Example]:
        if _has_two_branch_label(step := decision.step):
            yield Example(decision.history.refining(step.draft, step.prediction, step.reflection), step.target.ids)


@dataclasses.dataclass(frozen=True)
class BranchRevise(HeadTerm):
    """BCE(p, whether the expert's branch ended better), on the same steps."""

    weight: ClassVar[float] = 1.0  # type: ignore[misc]

    def examples(self, decision: Decision) -> Iterator[Example]:
        if _has_two_branch_label(step := decision.step):
            yield Example(decision.history.reflecting(step.draft, step.prediction), (0,), value=step.revise_label)


@dataclasses.dataclass(frozen=True)
class GateAction(OwnTerm):
    """CE(the refined action if the gate accepted it, and otherwise the draft | history, draft, gated future)."""

    role, reduction = POLICY, "sequence_sum"  # type: ignore[misc]
    weight: ClassVar[float] = 1.0  # type: ignore[misc]

    def examples(self, decision: Decision) -> Iterator[Example]:
        if _met_the_gate(step := decision.step):
            target = step.refined if step.revised else step.draft
            yield Example(decision.history.refining(step.draft, gated_future(step), step.reflection), target.ids)


@dataclasses.dataclass(frozen=True)
class GateRevise(HeadTerm):
    """BCE(p, whether the gate accepted the revision)."""

    weight: float = 0.01

    def examples(self, decision: Decision) -> Iterator[Example]:
        if _met_the_gate(step := decision.step):
            yield Example(decision.history.reflecting(step.draft, gated_future(step)), (0,), value=float(step.revised))
