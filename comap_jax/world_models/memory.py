"""WorldEvolver's world model: it predicts with remembered transitions and with rules in view."""

import dataclasses
import functools
import heapq
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

from comap_jax.data.episode import Episode, Step, Text
from comap_jax.data.history import History
from comap_jax.data.lessons import AuxiliaryExample, Shown
from comap_jax.data.prompts import Prompts
from comap_jax.envs.protocol import Facts, Language
from comap_jax.models.tokenizer import Tokens
from comap_jax.settable import Amount
from comap_jax.world_models.beliefs import Beliefs, believe
from comap_jax.world_models.protocol import Ask, PredictionContext
from comap_jax.world_models.trained import write_outcome

#: `transitions` are [observation, action, outcome], and `rules` are [text, evidence].
Memory = dict[str, list[list[Any]]]
_EMPTY: Memory = {"transitions": [], "rules": []}
_RULE_LESSONS = 0.3


def rule_request(before: str, action: str, predicted: str, real: str) -> str:
    return (
        f"After: {before}\nThe command was: {action}\nYou predicted: {predicted}\n"
        f"It really gave: {real}\nState, in one sentence, a general rule that explains this."
    )


@dataclasses.dataclass(frozen=True)
class MemoryWorldModel:
    #: How many transitions are shown. With 0 there is no episodic memory.
    examples: Amount = 5
    #: Show those whose actions are most like this one. Otherwise the same few are always shown.
    retrieve: bool = True
    capacity: ClassVar[int] = 8192
    #: How many rules are shown, the strongest first. With 0 there is no semantic memory.
    rules: Amount = 16
    #: How many mismatches of a round get a rule written.
    new_rules: ClassVar[int] = 16

    @property
    def writes(self) -> str:
        return "rules" if self.rules else ""

    async def predict(self, context: PredictionContext, history: History, action: Text) -> Text:
        prompts, memory = history.prompts, context.memory or _EMPTY
        rules = _whole_rules(prompts, [text for text, _ in self._shown(memory["rules"])])
        recalled = self.recall(memory, history.latest, action.text)
        # A model that is given no instructions could not read a label either.
        there, here = ("Elsewhere: ", "Here: ") if recalled and prompts.settings.world_system else ("", "")
        preface = prompts.tokenizer.encode(here)
        examples = list(_fitting(prompts, recalled, there, 2 * prompts.note_room - len(rules + preface)))[::-1]
        prompt = history.predicting(action, examples=examples, preface=preface, rules=rules)
        return await write_outcome(context, prompts, prompt)

    def recall(self, memory: Memory, observation: str, action: str) -> list[list[str]]:
        """The likest first, by Jaccard overlap of actions, and then of the observations before them. An action that
        shares no word with this one is never recalled."""
        if not self.retrieve:
            return memory["transitions"][: self.examples]
        asked = _bare(action)
        likest = heapq.nlargest(
            self.examples,
            memory["transitions"],
            lambda it: (_jaccard(_bare(it[1]), asked), _jaccard(it[0], observation)),
        )
        return [it for it in likest if _jaccard(_bare(it[1]), asked)]

    async def learn(self, memory: Memory | None, episodes: Sequence[Episode], language: Language, ask: Ask) -> Memory:
        memory = memory or _EMPTY
        met = [
            (before, step)
            for episode in episodes
            for before, step in zip(_befores(episode), episode.steps, strict=True)
            if not step.repeated
        ]
        transitions = [*memory["transitions"], *([before, step.action.text, step.outcome.text] for before, step in met)]
        return {
            "transitions": _distinct(transitions)[-self.capacity :] if self.examples else [],
            "rules": await self._revised(memory["rules"], episodes, language, ask) if self.rules else [],
        }

    def lessons(
        self, shown: Shown, others: Sequence[Shown], rng: random.Random
    ) -> Iterator[tuple[int, AuxiliaryExample]]:
        """A rule only restates a transition."""
        if not (met := _distinct([it.before, it.action, it.reply] for other in others for it in other.moves)):
            return
        for index in rng.sample(range(len(shown.moves)), min(4, len(shown.moves))):
            move, rules = shown.moves[index], rng.choices(met, k=rng.randint(0, min(8, self.rules)))
            recalled = self.recall({"transitions": met}, move.before, move.action)[::-1]
            listed = "".join(_listed(f"{action} gave {reply}") for _, action, reply in rules)
            yield index, AuxiliaryExample("predict", listed, turns=[(action, reply) for _, action, reply in recalled])
        if self.rules and rng.random() < _RULE_LESSONS:
            request = rule_request(move.before, move.action, rng.choice(met)[2], move.reply)
            yield index, AuxiliaryExample("ask", request, f"{move.action} gave {move.reply}")

    def _shown(self, rules: list[list[Any]]) -> list[list[Any]]:
        return heapq.nlargest(self.rules, (rule for rule in rules if rule[1] > 0), lambda rule: rule[1])

    async def _revised(
        self, rules: list[list[Any]], episodes: Sequence[Episode], language: Language, ask: Ask
    ) -> list[list[Any]]:
        """The n rules that were shown each gain 1/n by a match, and lose it by a mismatch."""
        predicted = [
            (before, step, _matches(language, beliefs.known, step))
            for episode in episodes
            for before, (beliefs, step) in zip(_befores(episode), Beliefs.along(language, episode), strict=True)
            if step.action_prediction and not step.repeated
        ]
        wrong = [(before, step) for before, step, right in predicted if not right]
        evidence, shown = dict(map(tuple, rules)), self._shown(rules)
        for text, _ in shown:
            evidence[text] += (len(predicted) - 2 * len(wrong)) / len(shown)
        evidence = {text: weight for text, weight in evidence.items() if weight > 0}
        for before, step in wrong[:: len(wrong) // (self.new_rules or 1) or 1][: self.new_rules]:
            written = await ask(rule_request(before, step.action.text, step.action_prediction.text, step.outcome.text))
            if written:
                evidence.setdefault(written.splitlines()[0], 1.0)
        return list(map(list, evidence.items()))


def _distinct(transitions: Iterable[list[str]]) -> list[list[str]]:
    return list({(action, outcome): [before, action, outcome] for before, action, outcome in transitions}.values())


def _befores(episode: Episode) -> list[str]:
    """The observation before each step."""
    return [episode.opening.text, *(step.observation.text for step in episode.steps)][:-1]


def _matches(language: Language, known: Facts, step: Step) -> bool:
    """Whatever their wording, the prediction and the outcome state the same facts, and agree on a refusal."""
    texts = step.action_prediction.text, step.outcome.text
    return len({(believe(language, known, text), language.refuses(text)) for text in texts}) == 1


def _listed(rule: str) -> str:
    return f"Rule: {rule}\n"


def _whole_rules(prompts: Prompts, rules: Sequence[str]) -> Tokens:
    """Those that fit in their share of the notes. Half a rule may say the opposite of it."""
    shown: Tokens = ()
    for line in (prompts.tokenizer.encode(_listed(text)) for text in rules):
        if len(shown + line) <= 0.4 * prompts.note_room:
            shown += line
    return shown


def _fitting(prompts: Prompts, recalled: Sequence[list[str]], label: str, room: int) -> Iterator[tuple[Tokens, Tokens]]:
    for _, action, outcome in recalled:
        turn = (
            prompts.tokenizer.encode(label) + prompts.body(prompts.action(action)),
            prompts.body(prompts.observation(outcome))[: prompts.settings.prediction_tokens],
        )
        if (room := room - sum(map(len, turn)) - prompts.turn_overhead) < 0:
            return
        yield turn


@functools.lru_cache(maxsize=2**16)
def _bare(action: str) -> str:
    """Without punctuation, which would make one word of a whole tool call."""
    return re.sub(r"[\W_]+", " ", action)


@functools.lru_cache(maxsize=2**16)
def _words(text: str) -> frozenset[str]:
    return frozenset(text.lower().split())


def _jaccard(first: str, second: str) -> float:
    return len(_words(first) & _words(second)) / (len(_words(first) | _words(second)) or 1)
