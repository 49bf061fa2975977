"""How an episode so far becomes a prompt. Agents and the trainer share this, so they see the same tokens.

The policy's dialogue has the environment as the user; the world model's is its mirror image. A history is a
trunk, and every prompt is a branch: the trunk plus something that later prompts do not contain.
"""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from comap_jax.data.actions import parse_action
from comap_jax.data.episode import Episode, Step, Text
from comap_jax.data.prompts import Prompt, Prompts
from comap_jax.envs.protocol import Facts
from comap_jax.envs.shared.calls import canonical
from comap_jax.grids import split_grid
from comap_jax.models.tokenizer import Tokens


@dataclasses.dataclass(frozen=True)
class History:
    """The opening, and as many of the latest (action, observation) turns as the context holds."""

    prompts: Prompts
    opening: Tokens
    turns: tuple[tuple[Tokens, Tokens], ...] = ()
    #: The text of the opening, and of every turn since.
    task: str = ""
    past: tuple[tuple[str, str], ...] = ()
    #: The policy reads this after the latest observation.
    note: Tokens = ()
    #: Each turn's action with its thought, if those are kept.
    said: tuple[Tokens, ...] = ()
    #: The actions that the policy is held to now. With none, it writes freely.
    listed: tuple[str, ...] = ()
    #: What the player believes, if the world model is to be reminded of it.
    known: Facts = frozenset()

    @classmethod
    def of(cls, prompts: Prompts, opening: Text) -> "History":
        return cls(prompts, prompts.body(opening), task=opening.text, known=prompts.facts(frozenset(), opening.text))

    @classmethod
    def along(cls, prompts: Prompts, episode: Episode) -> Iterator[tuple["History", Step]]:
        """Each step of an episode, with the history that it was decided on."""
        history = cls.of(prompts, episode.opening)
        for step in episode.steps:
            own = dataclasses.replace(history, note=step.note_read) if step.note_read else history
            yield own.listing(json.loads(step.listed)) if step.listed else own, step
            history = history.after(step)

    @property
    def latest(self) -> str:
        return self.past[-1][1] if self.past else self.task

    @property
    def latest_drawing(self) -> str:
        """The latest text that holds a grid, or nothing."""
        return next((text for text in (*(seen for _, seen in self.past[::-1]), self.task) if split_grid(text)[1]), "")

    def listing(self, actions: Sequence[str]) -> "History":
        return dataclasses.replace(self, listed=tuple(dict.fromkeys(actions)))

    def allowed(self, start: Tokens) -> Tokens:
        """The tokens with which a listed action goes on from `start`."""
        spelt = (self.prompts.listed(action).ids for action in self.listed)
        return tuple(sorted({ids[len(start)] for ids in spelt if ids[: len(start)] == start != ids}))

    def noting(self, text: str) -> "History":
        return dataclasses.replace(self, note=self.prompts.tokenizer.encode("\n") + self.prompts.note(text))

    def after(self, step: Step) -> "History":
        prompts, past = self.prompts, (*self.past, (step.action.text, step.observation.text))
        known = prompts.facts(self.known, step.observation.text)
        if prompts.settings.grids and (redrawn := self._redrawn(step)):
            return History(prompts, redrawn, (), self.task, past, self.note, known=known)
        turns = (*self.turns, (prompts.body(step.action), prompts.body(step.observation)))
        said = (*self.said, prompts.said(step)) if prompts.settings.keep_thoughts else ()
        sizes = [len(own or action) + len(seen) + prompts.turn_overhead for (action, seen), own in _paired(turns, said)]
        room, first = prompts.room - len(self.opening), 0
        # Dropping a turn moves every later one and voids the cache, so half of them go at once.
        if sum(sizes) > room:
            first = next((i for i in range(len(turns)) if sum(sizes[i:]) <= room // 2), len(turns) - 1)
        return History(prompts, self.opening, turns[first:], self.task, past, self.note, said[first:], known=known)

    def drafting(self) -> Prompt:
        return (*self._policy_trunk(), self.prompts.thinking.before_draft)

    def answering(self) -> Prompt:
        """The same, with a template's thinking mode off."""
        return (*self._policy_trunk(), self.prompts.template.before_generation)

    def acting(self, action: Text, thought: str = "") -> tuple[Prompt, Tokens]:
        """The prompt that ends where an action follows this thought, and the action's ids there."""
        head, tail = self.prompts.thought_out(thought, action)
        return (*self.drafting(), head) if head else self.answering(), tail

    def thinking(self, action: Text, thought: str) -> tuple[Prompt, Tokens]:
        """The prompt for a draft, and the ids of one that has this thought and action."""
        head, tail = self.prompts.thought_out(thought, action)
        return self.drafting() if head else self.answering(), head + tail

    def reflecting(self, draft: Text, future: Text) -> Prompt:
        """Shows the policy its draft and what would follow. The refinement head reads the last token."""
        phrase = self.prompts.phrase
        question = phrase["ask_reflection"] if self.prompts.settings.reflection_tokens else phrase["ask_refined"]
        return (*self._showing(draft, future, question), self.prompts.template.before_generation)

    def refining(self, draft: Text, future: Text, reflection: Text) -> Prompt:
        """Asks for the refined action, after the reflection's text if there is one."""
        prompts, template = self.prompts, self.prompts.template
        if not reflection:
            return (*self._showing(draft, future, prompts.phrase["ask_refined"]), template.before_generation)
        return (
            *self._showing(draft, future, prompts.phrase["ask_reflection"]),
            template.before_assistant,
            prompts.body(reflection),
            template.before_user,
            prompts.phrase["after_reflection"],
            template.before_generation,
        )

    def predicting(
        self,
        action: Text,
        hint: Text | None = None,
        examples: Sequence[tuple[Tokens, Tokens]] = (),
        preface: Tokens = (),
        rules: Tokens = (),
    ) -> Prompt:
        """Asks the world model for an action's outcome. The teacher gets the real one as a `hint`.

        `examples` are turns from elsewhere. The `rules`, they and the action's `preface` come last, in that order, so
        that the trunk stays in the cache and the last example is next to the action.
        """
        prompts, template = self.prompts, self.prompts.template
        runs, before_action = [prompts.world_head, self.opening], template.before_first_user
        reminder = prompts.reminder(self.known, action) if self.known else ()
        turns = [*self.turns, *examples, (preface + prompts.body(action) + reminder, ())]
        if rules:
            turns[len(self.turns)] = rules + turns[len(self.turns)][0], turns[len(self.turns)][1]
        for past_action, observation in turns[:-1]:
            runs += before_action, past_action, template.before_assistant, observation
            before_action = template.before_user
        runs += before_action, turns[-1][0]
        if hint is not None:
            runs += prompts.phrase["before_hint"], self._future(hint), prompts.phrase["after_hint"]
        return (*runs, template.before_generation)

    def ending(self, action: Text, outcome: Text) -> Prompt:
        """Asks the world model for the reward of an action that had this outcome, and whether the episode is over."""
        template, asking = self.prompts.template, self.predicting(action)[:-1]
        answered = (template.before_assistant, self._future(outcome), template.before_user)
        return (*asking, *answered, self.prompts.phrase["ask_ending"], template.before_generation)

    def _redrawn(self, step: Step) -> Tokens:
        """The latest grid, if there is one, as an opening. It comes last, so that its cells are always as far from
        the action. Before it go the first opening's words, which may state the task, and a reply that drew none."""
        if step.state and self.prompts.settings.target == "observation":
            return self.opening  # The action was refused.
        reply = step.observation
        if not (drawn := reply.text if split_grid(reply.text)[1] else self.latest_drawing):
            return ()
        before, _, after = split_grid(self.task)
        words = [line for line in (before + after).splitlines() if line.strip() and line not in drawn]
        if drawn != reply.text:
            words += step.action.text, reply.text
        return self.prompts.body(self.prompts.opening("\n".join([*words, drawn])) if words else reply)

    def _policy_trunk(self) -> list[Tokens]:
        template, runs = self.prompts.template, [self.prompts.policy_head, self.opening]
        for back, ((action, observation), said) in enumerate(_paired(self.turns, self.said), -len(self.turns)):
            heard = self.prompts.heard(self.past[back][0], observation) if self.prompts.calls else observation
            runs += template.before_assistant, said or action, template.before_user, heard
        return [*runs, self.note] if self.note else runs

    def _showing(self, draft: Text, future: Text, question: Tokens) -> Prompt:
        prompts, template = self.prompts, self.prompts.template
        if prompts.thinking.budget and not prompts.settings.keep_thoughts:
            draft = command(self, draft)
        drafted = (template.before_assistant, prompts.body(draft), template.before_user)
        shown = (prompts.phrase["before_future"], self._future(future)) if prompts.settings.show_future else ()
        return (*self._policy_trunk(), *drafted, *shown, question)

    def _future(self, future: Text) -> Tokens:
        return self.prompts.body(future)[: self.prompts.settings.prediction_tokens]


def command(history: History, written: Text) -> Text:
    """The action in a sample. A bare action keeps the very ids that were sampled."""
    if written.text in history.listed:
        return Text(written.text, written.ids)
    prompts = history.prompts
    if prompts.calls:
        action = canonical(prompts.calls.read(written.text))
        is_bare = prompts.calls.spelt(action) == written.text.strip()
    else:
        is_bare = (action := parse_action(written.text, prompts.move)) == written.text.strip()
    return Text(action, written.ids) if is_bare else prompts.action(action)


def _paired(turns: Iterable[Any], said: Iterable[Tokens]) -> Iterator[tuple[Any, Tokens]]:
    return itertools.zip_longest(turns, said, fillvalue=())
