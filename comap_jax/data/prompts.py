"""How an episode so far becomes a prompt. Agents and the trainer share this, so they see the same tokens.

The policy's dialogue has the environment as the user; the world model's is its mirror image. A history is a
trunk, and every prompt is a branch: the trunk plus something that later prompts do not contain.
"""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Literal

from comap_jax.data.actions import parse_action, split_reply
from comap_jax.data.episode import Episode, Step, Text
from comap_jax.data.thinking import Thinking
from comap_jax.data.tool_format import ToolFormat
from comap_jax.envs.endings import ENDING_TOKENS, Ending
from comap_jax.envs.protocol import Language
from comap_jax.envs.shared.calls import canonical
from comap_jax.errors import UserError
from comap_jax.grids import split_grid
from comap_jax.models.tokenizer import Tokenizer, Tokens
from comap_jax.settable import Amount, Count

#: Runs of tokens. The packer stores a run once for all the prompts that start alike.
Prompt = tuple[Tokens, ...]
_GAP = " [...]"
_PHRASES = (
    *("policy_system", "world_system", "before_future", "ask_refined", "ask_reflection", "after_reflection"),
    *("before_hint", "after_hint", "ask_ending"),
)
#: A listed action is chosen and not written, so it has room for this many tokens whatever the budget for writing.
_LISTED = 16


@dataclasses.dataclass(frozen=True)
class Prompting:
    """The words around an episode's text, and the token budgets. `{instructions}` is the environment's."""

    context_length: Count = 2048
    draft_tokens: Count = 64
    prediction_tokens: Count = 192
    #: With 0, reflection goes straight to the refined action.
    reflection_tokens: Amount = 0
    refined_tokens: Count = 16
    #: Room past the context for a method's notes and examples, and as much again for what it has the model write.
    note_tokens: Amount = 0
    #: What the world model writes: the "observation", the "delta" in the player's facts, or all those "facts".
    target: Literal["observation", "delta", "facts"] = "observation"
    #: A grid in a reply shows the whole state, so the models read the latest one in place of the history. A tokenizer
    #: that is trained for the run gives each cell a token.
    grids: bool = False
    #: With False, reflection is shown the draft alone.
    show_future: bool = True

    policy_system: str = "{instructions} Reply with the next command and nothing else."
    world_system: str = (
        "You are a text environment. Answer each command exactly as the environment would. "
        "The player was told: {instructions}\n\nThe episode began:\n"
    )
    before_future: str = "That command has not been played yet. Its likely outcome:\n"
    ask_refined: str = "\nReply with the command to play, the same or a better one."
    ask_reflection: ClassVar[str] = "\nIn a sentence or two, would that help with the task?"
    after_reflection: ClassVar[str] = "Now reply with the command to play, and nothing else."
    before_hint: str = "\n(The real outcome, for reference: "

    #: With more than 0, a draft is a thought of at most this many tokens, and then an action of `draft_tokens`.
    thought_tokens: Amount = 0
    #: The thought goes in the chat template's think block, and not after "Thought:".
    think_block: bool = False
    #: The policy reads its earlier thoughts. The world model never does.
    keep_thoughts: bool = False
    #: Where a game lists its actions, the policy chooses among those. A draft with a thought is written freely.
    listed_actions: bool = False

    def __post_init__(self) -> None:
        if not self.thought_tokens and (self.think_block or self.keep_thoughts):
            raise UserError("Give thoughts a budget, as in `Prompting.thought_tokens = 128`.")
        if self.think_block and self.keep_thoughts:
            raise UserError("A chat template drops earlier think blocks, so Prompting.keep_thoughts must be False.")

    @property
    def after_hint(self) -> str:
        return ")" if "(" in self.before_hint else ""

    @property
    def ask_ending(self) -> str:
        """A model that is given no instructions could not read a question either."""
        return "Won, lost or on?" if self.world_system else ""

    @property
    def sampling_length(self) -> int:
        return self.context_length + 2 * self.note_tokens

    def phrases(self, instructions: str) -> dict[str, str]:
        return {name: getattr(self, name).replace("{instructions}", instructions) for name in _PHRASES}


def flatten(prompt: Prompt) -> Tokens:
    return tuple(itertools.chain.from_iterable(prompt))


def _length(prompt: Prompt) -> int:
    return sum(map(len, prompt))


def _paired(turns: Iterable[Any], said: Iterable[Tokens]) -> Iterator[tuple[Any, Tokens]]:
    return itertools.zip_longest(turns, said, fillvalue=())


class Prompts:
    """`Prompting`, tokenised for one model and one environment."""

    def __init__(self, prompting: Prompting, tokenizer: Tokenizer, language: Language) -> None:
        self.settings, self.tokenizer, self.template = prompting, tokenizer, tokenizer.template
        self.move, phrases, self.calls = language.move, prompting.phrases(language.instructions), None
        if language.tools is not None:
            self.calls = ToolFormat(tokenizer, language.tools, prompting.listed_actions)
            phrases["policy_system"] = self.calls.system(phrases["policy_system"])
        self.phrase = phrase = {name: tokenizer.encode(text) for name, text in phrases.items()}
        template = self.template
        with_system = template.before_system + phrase["policy_system"] + template.before_first_user
        self.policy_head = with_system if phrase["policy_system"] else template.before_lone_user
        self.world_head = template.before_system + phrase["world_system"]

        self.listed = functools.lru_cache(maxsize=2**14)(self._listed)
        self.action_limit = max(prompting.draft_tokens, prompting.refined_tokens, _LISTED * prompting.listed_actions)
        self.thinking = Thinking(tokenizer, prompting.thought_tokens, prompting.think_block)
        thought = prompting.thought_tokens + len(self.thinking.closer)
        self.heard = functools.lru_cache(maxsize=2**12)(self._heard)
        self.turn_overhead = len(template.before_user + template.before_generation) + 2 * len(self.heard("a()", ()))
        asking = len(phrase["before_future"] + phrase["ask_refined"]) + 2 * self.turn_overhead
        if prompting.reflection_tokens:
            asking += len(phrase["ask_reflection"] + phrase["after_reflection"]) + self.turn_overhead
        reflecting = asking + prompting.reflection_tokens + self.action_limit
        hinting = len(phrase["before_hint"] + phrase["after_hint"]) + self.turn_overhead + prompting.prediction_tokens
        ending = len(phrase["ask_ending"] + template.before_assistant) + self.turn_overhead + ENDING_TOKENS
        longest_turn = self.action_limit + thought * prompting.keep_thoughts
        longest_branch = longest_turn + prompting.prediction_tokens + max(reflecting, hinting, ending)
        longest_branch = max(longest_branch, self.turn_overhead + thought + self.action_limit)
        #: Tokens left for the opening and the turns.
        self.room = prompting.context_length - longest_branch - max(len(self.policy_head), len(self.world_head))
        self.observation_limit = self.room // 2 - longest_turn - self.turn_overhead
        if self.observation_limit < 8:
            needed = prompting.context_length + 2 * (8 - self.observation_limit) + 1
            raise UserError(
                f"Prompting.context_length = {prompting.context_length} leaves no room for a history. "
                f"Raise it well above {needed}, or lower the token budgets."
            )

    def action(self, text: str) -> Text:
        text = canonical(text) if self.calls else text
        return Text(text, self._spelt(text)[: self.action_limit])

    def _spelt(self, action: str) -> Tokens:
        return self._ids(self.calls.spelt(canonical(action)) if self.calls else action)

    def _heard(self, action: str, reply: Tokens) -> Tokens:
        """The reply to an action, as the policy reads it."""
        if not (self.calls and self.calls.native):
            return reply
        return self.tokenizer.encode(self.calls.heard(action, self.tokenizer.decode(reply)))

    def _listed(self, action: str) -> Text:
        """A listed action, whole."""
        if len(ids := self._spelt(action)) > self.action_limit:
            raise UserError(
                f"The game lists the action {action[:60]!r}, which takes {len(ids)} tokens. "
                f"Raise Prompting.draft_tokens from {self.settings.draft_tokens} to that or more."
            )
        return Text(action, ids)

    def observation(self, text: str) -> Text:
        return self._fitted(text, self.observation_limit)

    def opening(self, text: str) -> Text:
        return self._fitted(text, self.room // 2)

    def ending(self, ending: Ending) -> Text:
        return Text(str(ending), self._ids(str(ending))[:ENDING_TOKENS])

    def note(self, text: str, share: float = 1.0) -> Tokens:
        """Fitted to that share of `note_tokens`."""
        return self.body(self._fitted(text, max(int(share * self.note_room), 12)))

    @property
    def note_room(self) -> int:
        if self.settings.note_tokens < 32:
            raise UserError("This method writes notes. Give them room, as in `Prompting.note_tokens = 256`.")
        return self.settings.note_tokens

    def asking(self, question: str) -> Prompt:
        """A question on its own, outside any episode."""
        before, after = self.template.before_lone_user, self.template.before_generation
        limit = self.settings.context_length + self.note_room - len(before + after)
        return before, self.body(self._fitted(question, limit)), after

    def count_clipped(self, episodes: Iterable[Episode]) -> int:
        """How many openings and observations were too long to be read whole."""
        texts = (text for e in episodes for text in (e.opening, *(step.observation for step in e.steps)))
        return sum(len(t.ids) >= self.observation_limit and t.ids != self._ids(t.text) for t in texts)

    def _ids(self, text: str) -> Tokens:
        return (*self.tokenizer.encode(text.strip()), self.tokenizer.end_of_turn)

    def _fitted(self, text: str, limit: int) -> Text:
        """The text is kept whole. Too many ids lose their middle: a task is stated first or last."""
        if len(ids := self._ids(text)) <= limit:
            return Text(text, ids)
        gap = self.tokenizer.encode(_GAP)
        tail = (limit - len(gap)) // 4 + 1
        return Text(text, ids[: limit - len(gap) - tail] + gap + ids[-tail:])

    def sampled(self, ids: Tokens, log_probs: tuple[float, ...]) -> Text:
        return Text(self.tokenizer.decode(self.body(Text(ids=ids))), ids, log_probs)

    def drafted(self, ids: Tokens, log_probs: tuple[float, ...]) -> Text:
        return Text(self.thinking.text(self.body(Text(ids=ids))), ids, log_probs)

    def thought_out(self, thought: str, action: Text) -> tuple[Tokens, Tokens]:
        """A draft up to its action, and the rest. The first is empty if there is no thought, or no room for one."""
        if not (thought and self.thinking.budget):
            return (), action.ids
        return self.thinking.head(thought), self.thinking.tail(action.text)[: self.action_limit]

    def said(self, step: Step) -> Tokens:
        """A step's action as the policy later reads it."""
        if not self.settings.keep_thoughts:
            return self.body(step.action)
        thought, action, _ = split_reply(step.draft.text)
        if thought and action == step.action.text:
            return self.body(step.draft)[: self.thinking.budget + len(self.thinking.closer) + self.action_limit]
        head, tail = self.thought_out(step.expert_thought if step.overruled or not thought else thought, step.action)
        return head + self.body(Text(ids=tail))

    def body(self, message: Text) -> Tokens:
        """A message's ids without the stop token, which the template supplies."""
        return message.ids[:-1] if message and message.ids[-1] in self.tokenizer.stops else message.ids

    def replay(self, episode: Episode) -> Iterator[tuple["History", Step]]:
        """Each step of an episode, with the history that it was decided on."""
        history = History.of(self, episode.opening)
        for step in episode.steps:
            own = dataclasses.replace(history, note=step.note_read) if step.note_read else history
            yield own.listing(json.loads(step.listed)) if step.listed else own, step
            history = history.after(step)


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

    @classmethod
    def of(cls, prompts: Prompts, opening: Text) -> "History":
        return cls(prompts, prompts.body(opening), task=opening.text)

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
        if prompts.settings.grids and (redrawn := self._redrawn(step)):
            return History(prompts, redrawn, (), self.task, past, self.note)
        turns = (*self.turns, (prompts.body(step.action), prompts.body(step.observation)))
        said = (*self.said, prompts.said(step)) if prompts.settings.keep_thoughts else ()
        sizes = [len(own or action) + len(seen) + prompts.turn_overhead for (action, seen), own in _paired(turns, said)]
        room, first = prompts.room - len(self.opening), 0
        # Dropping a turn moves every later one and voids the cache, so half of them go at once.
        if sum(sizes) > room:
            first = next((i for i in range(len(turns)) if sum(sizes[i:]) <= room // 2), len(turns) - 1)
        return History(prompts, self.opening, turns[first:], self.task, past, self.note, said[first:])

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
        turns = [*self.turns, *examples, (preface + prompts.body(action), ())]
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
