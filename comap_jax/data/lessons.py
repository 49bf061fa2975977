"""What a method asks a model to read or write besides actions and outcomes, worked out from a demonstration.

A model trained from scratch knows only what its warm-up showed it. Lessons are stored with the demonstrated steps.
"""

import heapq
import random
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from comap_jax.data.episode import ABSENT, Step
from comap_jax.data.history import History
from comap_jax.data.rows import Example
from comap_jax.text import verb_of

#: The extra of a step that holds its lessons.
LESSONS = "lessons"


class AuxiliaryExample(NamedTuple):
    #: What is learnt, and from what:
    #: "draft": the expert's draft, or else `answer`, with `text` as a note;
    #: "consider": `answer`, with `text` as a question about the episode so far;
    #: "ask": `answer`, with `text` as a question on its own;
    #: "reflect": the expert's action, with the action played as the draft and its real outcome as the future;
    #: "predict": the step's outcome, with `text` as rules and `turns` as remembered transitions.
    kind: Literal["draft", "consider", "ask", "reflect", "predict"]
    text: str = ""
    answer: str = ""
    #: Actions and replies that are read after the episode so far.
    turns: Sequence[tuple[str, str]] = ()

    def example(self, history: History, step: Step) -> Example:
        prompts = history.prompts
        turns = [Step(prompts.action(action), observation=prompts.observation(reply)) for action, reply in self.turns]
        if self.kind == "predict":
            most = prompts.settings.prediction_tokens
            examples = [(prompts.body(turn.action), prompts.body(turn.observation)[:most]) for turn in turns]
            rules = prompts.note(self.text, 0.4)
            while sum(len(a + b) + prompts.turn_overhead for a, b in examples) > 2 * prompts.note_room - len(rules):
                del examples[0]
            return Example(history.predicting(step.action, examples=examples, rules=rules), step.outcome.ids[:most])
        if self.kind == "reflect":
            return Example(history.refining(step.action, step.outcome, ABSENT), step.expert.ids)
        for turn in turns:
            history = history.after(turn)
        history = history.noting(self.text) if self.text else history
        if self.kind == "draft" and self.answer:
            return Example(*history.acting(prompts.action(self.answer)))
        if self.kind == "draft":
            return Example(*history.thinking(step.expert, step.expert_thought))
        answer = (*prompts.note(self.answer)[: prompts.note_room - 1], prompts.tokenizer.end_of_turn)
        return Example(prompts.asking(self.text) if self.kind == "ask" else history.answering(), answer)


def lessons_of(step: Step) -> Iterator[AuxiliaryExample]:
    return (AuxiliaryExample(*fields) for fields in step.extra(LESSONS, ()))


class Move(NamedTuple):
    """A demonstrated step. Its action is not the expert's if that slipped."""

    before: str
    thought: str
    expert: str
    action: str
    reply: str
    refused: bool = False

    @property
    def reason(self) -> str:
        """The thought, or for an expert that has none, the action that it has in mind."""
        return self.thought or self.expert


class Shown(NamedTuple):
    """A demonstration's task, and its steps up to the first that has no label or no reply."""

    goal: str
    moves: Sequence[Move]
    success: bool = True

    @property
    def milestones(self) -> dict[int, Move]:
        """The accepted steps that name something in the goal, by their index. Getting about does not count: that is
        the verb that the expert starts with, if it has several uses for it. Nor does a slip with one of its verbs."""
        named, wanted = set(re.findall(r"[^\W\d]{3,}", self.goal)), dict.fromkeys(move.expert for move in self.moves)
        verbs = [verb_of(action) for action in wanted]
        walking = verbs[0] if verbs.count(verbs[0]) > 1 else None
        return {
            at: move
            for at, move in enumerate(self.moves)
            if not move.refused and verb_of(move.action) != walking and named.intersection(move.action.split()[1:])
            if move.action == move.expert or verb_of(move.action) not in verbs
        }

    def likest(self, others: Sequence["Shown"], count: int) -> list["Shown"]:
        """Those whose goals share most words with this one's."""
        words = set(self.goal.split())
        return heapq.nlargest(count, others, lambda other: len(words.intersection(other.goal.split())))


@runtime_checkable
class Teaches(Protocol):
    def lessons(
        self, shown: Shown, others: Sequence[Shown], rng: random.Random
    ) -> Iterator[tuple[int, AuxiliaryExample]]:
        """Each lesson, after the index of the step that it is asked at. `others` stand in for a memory."""
        ...


def parts_within(part: object) -> Iterator[object]:
    """An agent or a world model, and every setting and constant of it, however deep."""
    yield part
    for name in getattr(part, "__dataclass_fields__", ()):
        yield from parts_within(getattr(part, name, None))
