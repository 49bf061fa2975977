"""Demonstrations as episodes, as text for a tokenizer, and from a file of conversations."""

import dataclasses
import random
from collections.abc import Collection, Iterable, Iterator, Mapping

from comap_jax.data import conversations
from comap_jax.data.actions import split_reply
from comap_jax.data.episode import ABSENT, Episode, Step
from comap_jax.data.lessons import AuxiliaryExample
from comap_jax.data.prompts import Prompting, Prompts, recited
from comap_jax.data.thinking import labelled
from comap_jax.envs.endings import Ending
from comap_jax.envs.protocol import Language
from comap_jax.errors import UserError
from comap_jax.models.tokenizer import Tokenizer
from comap_jax.models.vocabulary import train_tokenizer
from comap_jax.objectives.world import NEAR_MISSES
from comap_jax.rollout import moves
from comap_jax.rollout.tasks import HELD_OUT
from comap_jax.rollout.transcript import Transcript
from comap_jax.world_models.beliefs import Beliefs, as_target

_MOST_TOKENS = 4096


def transcribe(demonstration: moves.Demonstration, prompts: Prompts, language: Language) -> Episode:
    """A demonstration as an episode."""
    transcript = Transcript(prompts, language, demonstration.task, demonstration.opening, demonstration.prepared)
    thoughts, near_misses = iter(demonstration.thoughts), iter(demonstration.near_misses)
    for expert, action, text, ending in demonstration.turns:
        played = prompts.action(action)
        label = ABSENT if expert is None else played if expert == action else prompts.action(expert)
        step = Step(played, expert=label, expert_thought=next(thoughts, ""))
        if probed := next(near_misses, ()):
            verdicts = [(prompts.action(miss).ids, transcript.as_foreseen(reply).ids[0]) for miss, reply in probed]
            step = step.with_extra(NEAR_MISSES, verdicts)
        transcript.record(step, text, ending)
    costs = {"expert_queries": demonstration.expert_queries, "real_steps": demonstration.real_steps}
    return transcript.episode(demonstration.success, **costs)


def rehearsing(episode: Episode, share: float, seed: str) -> Episode:
    """That share of its steps trains reflection too."""
    rng = random.Random(f"{seed}/rehearsal")
    return dataclasses.replace(
        episode, steps=tuple(_rehearsed(it) if rng.random() < share else it for it in episode.steps)
    )


def _rehearsed(step: Step) -> Step:
    """As if the action had been drafted, and its real outcome foreseen. A slip is to be revised."""
    if not (step.expert and step.observation):
        return step
    foreseen = dataclasses.replace(step, draft=step.action, draft_outcome=step.outcome, state_gated=True)
    return dataclasses.replace(foreseen, target=step.expert, revise_label=float(step.action != step.expert))


def check_fits(shown: Iterable[moves.Demonstration], prompts: Prompts, replies: bool, file: str | None) -> None:
    """Refuses an action, and with `replies` a reply, that a token budget would cut."""
    budgets, shown = {"draft_tokens": (0, "an action", prompts.action_limit)}, list(shown)
    if replies and prompts.settings.target == "observation":
        budgets["prediction_tokens"] = 2, "a reply", prompts.settings.prediction_tokens
    for name, (field, what, limit) in budgets.items():
        texts = {str(turn[field]).strip(): it for it in shown for turn in it.turns if turn[field]}
        size, text = max(((len(prompts.tokenizer.encode(text)) + 1, text) for text in texts), default=(0, ""))
        if size > limit:
            raise UserError(
                f"{place_of(texts[text].task, file)} has {what} of {size} tokens, {text[:40]!r}, which would be cut. "
                f"Raise Prompting.{name} from {getattr(prompts.settings, name)} to that or more."
            )


def place_of(task: str, file: str | None) -> str:
    return f"{file}, line {task.rpartition(':')[2]}" if file else f"The task {task}"


def tokenizer_for(
    played: Iterable[moves.Demonstration],
    lessons: Iterable[AuxiliaryExample],
    language: Language,
    prompting: Prompting,
    whole_names: bool,
) -> Tokenizer:
    texts = [*prompting.phrases(language.instructions).values()]
    texts += (text for demonstration in played for text in _texts(demonstration, language, prompting))
    asked = (text for it in lessons for text in (it.text, it.answer, *dict(it.turns).values()))
    # A line at a time, or each question would count as a text that is seen once.
    texts += (line for text in asked for line in text.splitlines())
    texts += map(str, (Ending(done=True), Ending(done=True, success=True)))
    return train_tokenizer(texts, _MOST_TOKENS, prompting.grids, whole_names)


def _texts(demonstration: moves.Demonstration, language: Language, prompting: Prompting) -> Iterator[str]:
    """All that a model reads or writes of it."""
    yield (opening := demonstration.opening_as_read(language))
    yield from (text.strip() for _, action, reply, _ in demonstration.turns for text in (action, reply or ""))
    yield from (str(ending) for *_, ending in demonstration.turns if ending)
    for (expert, *_), thought in zip(demonstration.turns, demonstration.thoughts, strict=False):
        yield from labelled(thought, expert) if prompting.thought_tokens and thought and expert else ()
    yield from (text for probed in demonstration.near_misses for pair in probed for text in pair)
    beliefs, target = Beliefs.of(language, opening), prompting.target
    for _, _, reply, _ in demonstration.turns if target != "observation" or prompting.reminders else ():
        known, beliefs = beliefs.known, beliefs.after(reply or "")
        yield recited(beliefs.known - known) if target == "observation" else as_target(target, known, beliefs.known)


def read_demonstrations(file: str, language: Language) -> list[moves.Demonstration]:
    shown = [_imported(conversation, file, language) for conversation in conversations.read(file)]
    actions = [action for it in shown for _, action, *_ in it.turns]
    if len(foreign := list(filter(language.is_foreign, actions))) > len(actions) / 2:
        raise UserError(
            f"Most actions in {file}, such as {foreign[0][:40]!r}, are not of the game that the run would play and "
            "be scored on. Name the file's own game in Env.name, or learn a world model alone with --logs."
        )
    return shown


def to_train_on(
    file: str, language: Language, told: str, trained: Collection[str], scored: Mapping[str, str]
) -> Iterator[moves.Demonstration]:
    """For a run whose policy is `told` a system message, with these `trained` splits and `scored` tasks."""
    for it in read_demonstrations(file, language):
        task, split = it.origin
        if task in scored or (split not in trained and HELD_OUT.match(split)):
            raise UserError(
                f"{place_of(it.task, file)}: this is a test or development episode, of "
                f"{scored.get(task, split)!r}. Leave it out of the demonstrations."
            )
        if it.briefing and it.briefing not in told:
            opening = conversations.briefed(it.briefing, it.opening_as_read(language))
            it = dataclasses.replace(it, opening=opening, prepared=True)
        yield it


def _imported(conversation: conversations.Conversation, file: str, language: Language) -> moves.Demonstration:
    turns, thoughts, endings = list[moves.Turn](), [], iter(conversation.endings)
    language = language.for_opening(conversation.opening)
    for number, ((written, reply), learnt) in enumerate(zip(conversation.turns, conversation.learnt, strict=True), 1):
        thought, action, rest = ("", written, "") if conversation.verbatim else split_reply(written)
        taught, fault = learnt and conversation.success, language.outdated(action)
        if taught and not conversation.verbatim and (not action or action.lower().startswith("thought:")):
            fault = f'the assistant\'s turn {number} holds no action. Write it after "Action:"'
        elif taught and rest:
            fault = f"the action in the assistant's turn {number} goes on for more than a line, with {rest[:40]!r}"
        if fault:
            raise UserError(f"{place_of(conversation.place, file)}: {fault}.")
        turns.append((action if taught else None, action, reply, next(endings, None)))
        thoughts.append(f"{conversation.reasoning[number - 1]} {thought}".strip())
    known = moves.Demonstration(conversation.place, conversation.opening, turns, conversation.success)
    known = dataclasses.replace(known, briefing=conversation.briefing, origin=(conversation.task, conversation.split))
    return dataclasses.replace(known, thoughts=tuple(thoughts), prepared=conversation.verbatim)
