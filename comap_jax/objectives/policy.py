"""The policy's terms."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import ClassVar

import jax.numpy as jnp
import optax

from comap_jax.data.actions import split_reply
from comap_jax.data.episode import ABSENT, UNKNOWN, Step, Text
from comap_jax.data.history import History, command
from comap_jax.data.lessons import lessons_of
from comap_jax.data.rows import Example, Targets
from comap_jax.models.roles import POLICY
from comap_jax.models.tokenizer import Tokens
from comap_jax.objectives import formulas
from comap_jax.objectives.term import ClippedGradient, Decision, Distillation, OwnTerm, Scores
from comap_jax.settable import Scale

#: The extra of a step that did nothing, and is not to be imitated.
NO_OP = "no_op"
#: The extra that holds the listed actions which foresight favours, each with its share.
FAVOURED = "favoured"
#: The extra that holds what those shares were weighted by: an even chance, and the sampler's chance of each action.
CHANCES = "chances"
#: The weight of writing the most favoured action with no list. Spelling it would drown the choice among the listed.
_UNAIDED = 0.1


def gated_future(step: Step) -> Text:
    return step.draft_outcome if step.state_gated else step.prediction


def _in_place_of_the_draft(decision: Decision, action: Text) -> Example:
    """A thought is learnt with the action that it led to. Another action is learnt after it, and it is not."""
    history, step = decision.history, decision.step
    thought, drafted, _ = split_reply(step.draft.text) if history.prompts.thinking.budget else ("", "", "")
    if thought and drafted == action.text:
        return Example(history.drafting(), step.draft.ids)
    return Example(*history.acting(action, thought or step.expert_thought))


@dataclasses.dataclass(frozen=True)
class ExpertAction(OwnTerm):
    """CE(expert's thought and action | history), and the policy's lessons."""

    role = POLICY
    weight: float = 0.5

    def examples(self, decision: Decision) -> Iterator[Example]:
        if (step := decision.step).expert:
            yield Example(*decision.history.thinking(step.expert, step.expert_thought))
        yield from (lesson.example(decision.history, step) for lesson in lessons_of(step) if lesson.kind != "predict")


@dataclasses.dataclass(frozen=True)
class RefinedAction(OwnTerm):
    """CE(better action | history, draft, the future that the world-state gate chose)."""

    role = POLICY
    #: Leave out the decisions whose better action is the draft itself, unless the agent reflected on them.
    revisions_only: ClassVar[bool] = True

    def examples(self, decision: Decision) -> Iterator[Example]:
        step, keep = decision.step, decision.step.revise_label == 0
        futures = [] if keep and self.revisions_only else [gated_future(step)]
        # A false alarm: the agent reflected on a good draft. It has to learn to keep one, whatever it was shown.
        if keep and step.refined and not step.saw_outcome and step.prediction not in futures:
            futures.append(step.prediction)
        for future in filter(None, futures if step.target and decision.trusted else ()):
            yield Example(decision.history.refining(step.draft, future, step.reflection), step.target.ids)


@dataclasses.dataclass(frozen=True)
class RefinedDraft(OwnTerm):
    """CE(better action | history), so that next time the draft is right. Among listed actions, foresight finds it."""

    role = POLICY
    weight: float = 0.25

    def examples(self, decision: Decision) -> Iterator[Example]:
        history, step = decision.history, decision.step
        favoured = sorted(step.extra(FAVOURED, ()) if decision.trusted else (), key=lambda pair: -pair[1])
        even, chances = step.extra(CHANCES, (0.0, {}))
        for rank, (action, share) in enumerate(favoured):
            allowed = _choices(history, ids := history.prompts.listed(action).ids)
            chance = (math.log(chances.get(action, 0) + 1e-30) / max(len(allowed), 1),) * len(allowed)
            choice = Example(history.drafting(), ids[: len(allowed)], even, chance, weight=share, allowed=allowed)
            yield dataclasses.replace(choice, tally=share / max(len(allowed), 1), temperature=decision.temperature or 1)
            if not rank:
                yield Example(history.drafting(), ids, weight=share * _UNAIDED, tally=0.0)
        if step.target and decision.trusted and not history.listed:
            yield _in_place_of_the_draft(decision, step.target)

    def corrected(self, targets: Targets, log_probs: Callable[[], formulas.Losses]) -> Targets:
        """Shares that were weighted by an older policy's chances would pull the policy back to that one. So each is
        weighted by the new chance in place of the old, and a state's shares keep their total."""
        even, example, favoured = targets.value, targets.example, targets.value > 0
        then, now = (jnp.exp(formulas.group_sums(it * favoured, example)) for it in (targets.log_prob, log_probs()))
        ratio = jnp.where(favoured, (now + even) / (then + even), 1)
        state = formulas.group_sums(targets.source * targets.first, example)
        mean = formulas.group_means(ratio, state, targets.tally * favoured)
        return targets._replace(weight=jnp.where(favoured, targets.weight * ratio / mean, targets.weight))

    def loss(self, scores: Scores) -> formulas.Losses:
        return formulas.cross_entropy(scores.tempered_logits, scores.targets.token)


@dataclasses.dataclass(frozen=True)
class HeadTerm(OwnTerm):
    """BCE between the refinement head's p and an example's value."""

    role = POLICY

    def loss(self, scores: Scores) -> formulas.Losses:
        return optax.sigmoid_binary_cross_entropy(scores.revise_logit, scores.targets.value)


@dataclasses.dataclass(frozen=True)
class Revise(HeadTerm):
    """BCE(p, revise label), on the gated future and also on the prediction, which is all that p sees in use."""

    weight: float = 0.01
    #: Leave out real outcomes. From them, p learns to trust whatever it is shown.
    predictions_only: bool = False

    def examples(self, decision: Decision) -> Iterator[Example]:
        step = decision.step
        if step.revise_label != UNKNOWN:
            real = step.draft_outcome if step.state_gated and not self.predictions_only else ABSENT
            for future in filter(None, (step.prediction, real)):
                yield Example(decision.history.reflecting(step.draft, future), (0,), value=step.revise_label)


@dataclasses.dataclass(frozen=True)
class PolicyGradient(ClippedGradient):
    """GRPO's clipped objective, on every sampled draft and refined action, executed or not.

    Every episode weighs the same. Failures are long: weighted by its tokens, a group would push down even the
    actions that all of it took.
    """

    role = POLICY
    is_a_sum = True
    weight: float = 0.5
    clip: Scale = 0.2
    #: How far above 1 a ratio may go, if not by `clip` (DAPO).
    clip_high: Scale | None = None
    #: Every token of an example has the geometric mean of their ratios (GSPO).
    sequence_ratio: bool = False

    def examples(self, decision: Decision) -> Iterator[Example]:
        history, step = decision.history, decision.step
        if decision.advantage == 0:
            return
        drafting, (ids, log_probs) = history.drafting(), (step.draft.ids, step.draft.log_probs)
        samples = [
            ((*drafting, ids[: part.start]) if part.start else drafting, Text("", ids[part], log_probs[part]))
            for part in history.prompts.thinking.chosen(ids)
        ]
        if step.refined:
            samples.append((history.refining(step.draft, step.prediction, step.reflection), step.refined))
        for prompt, sample in samples:
            allowed = _choices(history, sample.ids)
            own = slice(len(allowed) if history.listed else None)
            details = sample.log_probs[own], decision.temperature, decision.token_weight
            yield Example(prompt, sample.ids[own], decision.advantage, *details, allowed=allowed)


def _choices(history: History, ids: Tokens) -> tuple[Tokens, ...]:
    """What each token of a listed action was chosen among, up to the last that was a choice."""
    allowed = [history.allowed(ids[:at]) for at in range(len(ids))] if history.listed else []
    while allowed and len(allowed[-1]) < 2:
        allowed.pop()
    return tuple(allowed)


@dataclasses.dataclass(frozen=True)
class OwnAction(OwnTerm):
    """Self-training: CE(executed action | history), in the agent's successful episodes, real or imagined."""

    role = POLICY
    weight: ClassVar[float] = 1.0  # type: ignore[misc]

    def examples(self, decision: Decision) -> Iterator[Example]:
        step = decision.step
        if decision.won and step.draft and not (step.expert or step.repeated or step.extra(NO_OP)):
            yield _in_place_of_the_draft(decision, step.action)


@dataclasses.dataclass(frozen=True)
class ImaginedAction(OwnTerm):
    """CE(action | history), along the wins that a search found inside the world model."""

    role = POLICY
    weight: float = 0.0

    def examples(self, decision: Decision) -> Iterator[Example]:
        if decision.imagined and decision.won:
            yield _in_place_of_the_draft(decision, decision.step.action)


@dataclasses.dataclass(frozen=True)
class FeedbackDistillation(Distillation):
    """SDPO: along the sampled draft, match an average of the policy that was shown the draft's real outcome."""

    role = POLICY
    weight: float = 0.1
    divergence = "jensen_shannon"
    #: Leave out the drafts that needed no revision.
    revisions_only: bool = False

    def examples(self, decision: Decision) -> Iterator[Example]:
        history, step = decision.history, decision.step
        if step.draft_outcome and not step.repeated and not (self.revisions_only and step.revise_label == 0):
            feedback = history.refining(step.draft, step.draft_outcome, ABSENT)
            if history.prompts.thinking.budget and (thought := split_reply(step.draft.text).thought):
                # Only the action is distilled, and both read the thought before it.
                prompt, ids = history.acting(command(history, step.draft), thought)
                yield Example(prompt, ids, teacher_prompt=(*feedback[:-1], *prompt[-2:]))
            else:
                yield Example(history.drafting(), step.draft.ids, teacher_prompt=feedback)


@dataclasses.dataclass(frozen=True)
class ReferencePenalty(Distillation):
    """KL(policy || the policy after warm-up), along the sampled draft."""

    role = POLICY
    weight: float = 0.0
    decay = 1.0
    divergence = "reverse_kl"

    def examples(self, decision: Decision) -> Iterator[Example]:
        if decision.step.draft:
            prompt = decision.history.drafting()
            yield Example(prompt, decision.step.draft.ids, teacher_prompt=prompt)
