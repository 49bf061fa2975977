"""Where the warm-up's demonstrations come from: a file, else the expert, else random play."""

import dataclasses
import functools
import random
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from comap_jax.data import conversations
from comap_jax.data.actions import split_reply
from comap_jax.data.episode import Episode, Step
from comap_jax.data.prompts import Prompting, Prompts
from comap_jax.data.thinking import labelled
from comap_jax.envs.endings import Ending
from comap_jax.envs.protocol import Language
from comap_jax.errors import UserError
from comap_jax.experiment.plan import IMITATION
from comap_jax.experiment.tasks import draw_tasks, episode_seed
from comap_jax.models.tokenizer import Tokenizer
from comap_jax.models.vocabulary import train_tokenizer
from comap_jax.rollout import moves
from comap_jax.rollout.episodes import transcribe
from comap_jax.rollout.scheduler import Slot
from comap_jax.run.context import RolloutContext
from comap_jax.run.tutor import OTHERS, Tutor, shown_in
from comap_jax.world_models.beliefs import Beliefs, as_target

_TOKENIZER_EPISODES = 1024


class Demonstrations:
    def __init__(self, context: RolloutContext) -> None:
        self._context, self._experiment = context, context.experiment
        self._file = context.experiment.warmup.demonstrations_from
        #: Those that a tokenizer was learnt from, by task and seed, so that none is played twice.
        self._kept: dict[tuple[str, str], moves.Demonstration] = {}

    @property
    def exist(self) -> bool:
        """A pretrained model needs none. One that starts from nothing could not even write an action."""
        experiment = self._experiment
        of_the_expert = self._context.env.has_expert and experiment.warmup.demonstrations
        wanted = bool(self._file or of_the_expert) and bool(experiment.warmup_objective.learners)
        return wanted or not experiment.model.pretrained

    @functools.cached_property
    def imported(self) -> list[moves.Demonstration]:
        return read_demonstrations(self._file, self._context.env.language) if self._file else []

    def tasks(self, count: int, seed: str | None = None) -> list[str]:
        """What to demonstrate. With no seed, the first few. An imported one is named by its index, and comes once."""
        if self._file:
            indices = list(map(str, range(len(self.imported))))
            return random.Random(seed or "").sample(indices, min(count, len(indices)))
        if seed is None:
            return self._context.tasks(self._experiment.warmup_split)[:count]
        return draw_tasks(self._context.training_tasks(warming_up=True), count, seed)

    async def text(self, slot: Slot, task: str, seed: str, slips: bool = True) -> moves.Demonstration:
        """One that no model of ours plays."""
        if self._file:
            return self.imported[int(task)]
        if (task, seed) in self._kept:
            return self._kept.pop((task, seed))
        if not self._context.env.has_expert:
            return await slot.call(moves.wander, task, self._context.max_steps, seed)
        warmup = self._experiment.warmup
        thinks = bool(self._experiment.prompting.thought_tokens or self._experiment.teachers)
        rate, *probes = (warmup.mistake_rate, warmup.near_misses, warmup.minimal_pairs) if slips else (0.0,)
        return await slot.call(moves.demonstrate, task, self._context.max_steps, rate, seed, thinks, *probes)

    def tokenizer(self) -> Tokenizer:
        """One for a from-scratch model, learnt from the first demonstrations that the run will store."""
        seed = f"{self._experiment.run.seed}/{IMITATION}"
        tasks = self.tasks(self._experiment.warmup.demonstrations, seed)[:_TOKENIZER_EPISODES]
        keys = [(task, episode_seed(seed, group, 0)) for group, task in enumerate(tasks)]
        played = self._context.scheduler().run([functools.partial(self.text, task=t, seed=s) for t, s in keys])
        self._kept = dict(zip(keys, played, strict=True))
        prompting, language = self._experiment.prompting, self._context.env.language
        texts = [text.replace("{instructions}", language.instructions) for text in prompting.phrases().values()]
        texts += (text for demonstration in played for text in _texts(demonstration, language, prompting))
        taught = [self.tutor.lessons(shown_in(one, language), seed) for (_, seed), one in self._kept.items()]
        # A line at a time, or each question would count as a text that is seen once.
        asked = (
            text
            for own in taught
            for _, lesson in own
            for text in (lesson.text, lesson.answer, *dict(lesson.turns).values())
        )
        texts += (line for text in asked for line in text.splitlines())
        texts += map(str, (Ending(done=True), Ending(done=True, success=True)))
        model = self._experiment.model
        return train_tokenizer(texts, model.vocabulary, prompting.grids, model.whole_names)

    def job(self, prompts: Prompts) -> Callable[..., Coroutine[Any, Any, Episode]]:
        tutor = self.tutor  # It plays its demonstrations now, since a job cannot wait for others.

        async def demonstrate(slot: Slot, task: str, seed: str, group: int) -> Episode:
            episode = transcribe(await self.text(slot, task, seed), prompts, self._context.env.language)
            rng, share = random.Random(f"{seed}/rehearsal"), self._experiment.warmup.rehearsal
            steps = [_rehearsed(step) if rng.random() < share else step for step in episode.steps]
            return await tutor.teach(slot, dataclasses.replace(episode, steps=tuple(steps), group=group), seed)

        return demonstrate

    @functools.cached_property
    def tutor(self) -> Tutor:
        others = self.tasks(OTHERS) if self._experiment.teachers else []
        return Tutor(self._context, self.text, others, by_scene=not self._file)


def _texts(demonstration: moves.Demonstration, language: Language, prompting: Prompting) -> Iterator[str]:
    """All that a model reads or writes of it."""
    yield (opening := demonstration.opening if demonstration.prepared else language.opening(demonstration.opening))
    yield from (text.strip() for _, action, reply, _ in demonstration.turns for text in (action, reply or ""))
    yield from (str(ending) for *_, ending in demonstration.turns if ending)
    for (expert, *_), thought in zip(demonstration.turns, demonstration.thoughts, strict=False):
        yield from labelled(thought, expert) if prompting.thought_tokens and thought and expert else ()
    yield from (text for probed in demonstration.near_misses for pair in probed for text in pair)
    beliefs, target = Beliefs.of(language, opening), prompting.target
    for _, _, reply, _ in demonstration.turns if target != "observation" else ():
        known, beliefs = beliefs.known, beliefs.after(reply or "")
        yield as_target(target, known, beliefs.known)


def read_demonstrations(file: str, language: Language) -> list[moves.Demonstration]:
    return [_imported(conversation, file, language) for conversation in conversations.read(file)]


def _imported(conversation: conversations.Conversation, file: str, language: Language) -> moves.Demonstration:
    turns, thoughts = list[moves.Turn](), []
    for number, ((written, reply), learnt) in enumerate(zip(conversation.turns, conversation.learnt, strict=True), 1):
        thought, action, rest = ("", written, "") if conversation.verbatim else split_reply(written)
        taught, fault = learnt and conversation.success, language.outdated(action)
        if taught and not conversation.verbatim and (not action or action.lower().startswith("thought:")):
            fault = f'the assistant\'s turn {number} holds no action. Write it after "Action:"'
        elif taught and rest:
            fault = f"the action in the assistant's turn {number} goes on for more than a line, with {rest[:40]!r}"
        if fault:
            raise UserError(f"{file}, line {conversation.place.rpartition(':')[2]}: {fault}.")
        turns.append((action if taught else None, action, reply, None))
        thoughts.append(f"{conversation.reasoning[number - 1]} {thought}".strip())
    known = moves.Demonstration(conversation.place, conversation.opening, turns, conversation.success)
    return dataclasses.replace(known, thoughts=tuple(thoughts), prepared=conversation.verbatim)


def _rehearsed(step: Step) -> Step:
    """As if the action had been drafted, and its real outcome foreseen. A slip is to be revised."""
    if not (step.expert and step.observation):
        return step
    foreseen = dataclasses.replace(step, draft=step.action, draft_outcome=step.outcome, state_gated=True)
    return dataclasses.replace(foreseen, target=step.expert, revise_label=float(step.action != step.expert))
