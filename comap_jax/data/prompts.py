"""The words and token budgets of prompts, and text as the ids that one model reads."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import ClassVar, Literal

from comap_jax.data.actions import split_reply
from comap_jax.data.episode import Episode, Step, Text
from comap_jax.data.thinking import Thinking
from comap_jax.data.tool_format import ToolFormat
from comap_jax.envs.endings import ENDING_TOKENS, Ending
from comap_jax.envs.protocol import Facts, Language
from comap_jax.envs.shared.calls import canonical
from comap_jax.errors import UserError
from comap_jax.models.tokenizer import Tokenizer, Tokens
from comap_jax.settable import Amount, Count
from comap_jax.text import NUMBERED

#: Runs of tokens. The packer stores a run once for all the prompts that start alike.
Prompt = tuple[Tokens, ...]
_GAP = " [...]"
_PHRASES = (
    *("policy_system", "world_system", "before_future", "ask_refined", "ask_reflection", "after_reflection"),
    *("before_hint", "after_hint", "ask_ending"),
)
#: A listed action is chosen and not written, so it has room for this many tokens whatever the budget for writing.
_LISTED = 16
#: The most tokens of a reminder.
_REMINDER = 20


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
    #: Beside an action, the world model reads the player's facts that name nothing but what that action names.
    reminders: bool = False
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


def recited(facts: Iterable[str]) -> str:
    return "".join(f", {fact}" for fact in sorted(facts))


class Prompts:
    """`Prompting`, tokenised for one model and one environment."""

    def __init__(self, prompting: Prompting, tokenizer: Tokenizer, language: Language) -> None:
        self.settings, self.tokenizer, self.template = prompting, tokenizer, tokenizer.template
        self.facts = language.facts if prompting.reminders else lambda known, text: known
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
        longest_branch += _REMINDER * prompting.reminders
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

    def reminder(self, known: Facts, action: Text) -> Tokens:
        """A small model misjudges whether a thing is at hand when it has to find that in a long history."""
        named = set(NUMBERED.findall(self.tokenizer.decode(self.body(action))))
        facts = (fact for fact in known if set() < set(NUMBERED.findall(fact)) <= named)
        return self.tokenizer.encode(recited(facts))[:_REMINDER]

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
