"""The world model's terms. They read real transitions only."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import ClassVar

from comap_jax.data.episode import ABSENT, Step, Text
from comap_jax.data.history import command
from comap_jax.data.lessons import lessons_of
from comap_jax.data.rows import Example
from comap_jax.models.roles import WORLD_MODEL
from comap_jax.models.tokenizer import Tokens
from comap_jax.objectives.advantages import standardise
from comap_jax.objectives.term import ClippedGradient, Decision, Distillation, OwnTerm
from comap_jax.settable import Share

#: The extra of a step that holds the ids of a prediction for its action, sampled at temperature 1.
SAMPLED_PREDICTION = "sampled_prediction"
#: The extra that holds the ids of each action probed beside a demonstrated one, and the first id of its reply.
NEAR_MISSES = "near_misses"
#: The extra that holds the ids of other listed actions that were tried, of their outcomes and of their endings.
TRIED = "tried"


def _is_learnt(step: Step) -> bool:
    return bool(step.observation) and step.priority > 0


def _as_written(decision: Decision, outcome: Text) -> Tokens:
    return outcome.ids[: decision.history.prompts.settings.prediction_tokens]


def _probed_draft(decision: Decision) -> Text:
    """The command in a draft that was not executed, if its real outcome is known."""
    return command(decision.history, decision.step.draft) if decision.step.draft_was_probed else ABSENT


def _tried(step: Step) -> list[list[Text]]:
    return [[Text(ids=tuple(ids)) for ids in own] for own in step.extra(TRIED, ())]


@dataclasses.dataclass(frozen=True)
class NextState(OwnTerm):
    """CE(real next state | history, action), weighted by the step's priority."""

    role = WORLD_MODEL
    #: Learn the outcomes of drafts that were probed and not executed, too.
    probes: ClassVar[bool] = True
    #: The extra weight of an outcome's first token, which often decides what kind of reply it is.
    first_token: float = 0.0
    #: The weight of that token in the reply to each of the warm-up's near misses. The rest of it is not learnt.
    verdict: ClassVar[float] = 4.0

    def examples(self, decision: Decision) -> Iterator[Example]:
        step = decision.step
        probed = _probed_draft(decision) if self.probes else ABSENT
        whole = [lesson.example(decision.history, step) for lesson in lessons_of(step) if lesson.kind == "predict"]
        tried = _tried(step) if self.probes else []
        for action, outcome, *_ in ([step.action, step.outcome], [probed, step.draft_outcome], *tried):
            if action and _is_learnt(step):
                whole.append(
                    Example(decision.history.predicting(action), _as_written(decision, outcome), weight=step.priority)
                )
        for example in whole:
            yield example
            if self.first_token:
                yield Example(example.prompt, example.tokens[:1], weight=example.weight * self.first_token)
        for ids, verdict in step.extra(NEAR_MISSES, ()) if self.verdict else ():
            yield Example(decision.history.predicting(Text(ids=tuple(ids))), (verdict,), weight=self.verdict)


@dataclasses.dataclass(frozen=True)
class RewardAndEnd(OwnTerm):
    """CE(the reward, and whether the episode is won, lost or still on | history, action, real next state)."""

    role = WORLD_MODEL
    weight: float = 0.2

    def examples(self, decision: Decision) -> Iterator[Example]:
        history, step = decision.history, decision.step
        if _is_learnt(step) and step.ending:
            yield Example(history.ending(step.action, step.outcome), step.ending.ids)
            if step.draft_ending and (drafted := _probed_draft(decision)):
                yield Example(history.ending(drafted, step.draft_outcome), step.draft_ending.ids)
            for action, outcome, ending in _tried(step):
                yield Example(history.ending(action, outcome), ending.ids)


@dataclasses.dataclass(frozen=True)
class HintedNextState(OwnTerm):
    """`NextState` from the teacher's prompt. A model trained from scratch cannot use a hint that it never met."""

    role = WORLD_MODEL
    weight: float = 0.0
    share: ClassVar[float] = 0.1

    def examples(self, decision: Decision) -> Iterator[Example]:
        step = decision.step
        if _is_learnt(step) and decision.chance < self.share:
            prompt = decision.history.predicting(step.action, hint=step.outcome)
            yield Example(prompt, _as_written(decision, step.outcome))


@dataclasses.dataclass(frozen=True)
class SelfDistillation(Distillation):
    """KL(teacher || student) along the student's own prediction, the teacher having seen the real next state."""

    role = WORLD_MODEL
    weight: float = 0.5
    decay: Share = 0.99
    privileged: bool = True
    #: Along a prediction sampled at temperature 1, and not the greedy one.
    sampled: ClassVar[bool] = False

    def examples(self, decision: Decision) -> Iterator[Example]:
        history, step = decision.history, decision.step
        own = tuple(step.extra(SAMPLED_PREDICTION, ())) if self.sampled else step.action_prediction.ids
        if own and _is_learnt(step):
            teacher_prompt = history.predicting(step.action, hint=step.outcome if self.privileged else None)
            yield Example(history.predicting(step.action), own, teacher_prompt=teacher_prompt)


@dataclasses.dataclass(frozen=True)
class PredictionGradient(ClippedGradient):
    """RWML: GRPO's clipped objective, over the group of guesses at one outcome."""

    role = WORLD_MODEL
    weight: ClassVar[float] = 1.0  # type: ignore[misc]

    def examples(self, decision: Decision) -> Iterator[Example]:
        step = decision.step
        bounds = itertools.pairwise(itertools.accumulate(step.guess_lengths, initial=0))
        for (start, stop), advantage in zip(bounds, standardise(step.guess_rewards), strict=True):
            if advantage:
                ids, log_probs = step.guesses.ids[start:stop], step.guesses.log_probs[start:stop]
                yield Example(decision.history.predicting(step.action), ids, advantage, log_probs)
