"""Where the warm-up's demonstrations come from: a file, else the expert, else random play."""

import dataclasses
import functools
import hashlib
import math
import random
from collections.abc import Callable, Collection, Coroutine, Iterable
from typing import Any

from comap_jax.data.episode import Episode
from comap_jax.data.prompts import Prompts
from comap_jax.errors import UserError
from comap_jax.experiment.plan import IMITATION
from comap_jax.files import locate
from comap_jax.models.roles import POLICY, WORLD_MODEL
from comap_jax.models.tokenizer import Tokenizer
from comap_jax.rollout import moves
from comap_jax.rollout.auxiliary import OTHERS, AuxiliaryLabeler, shown_in
from comap_jax.rollout.demonstrations import check_fits, rehearsing, to_train_on, tokenizer_for, transcribe
from comap_jax.rollout.logs import Logs
from comap_jax.rollout.scheduler import Slot
from comap_jax.rollout.tasks import draw_tasks, episode_seed
from comap_jax.run.context import RolloutContext

_TOKENIZER_EPISODES = 1024


class Demonstrations:
    def __init__(self, context: RolloutContext) -> None:
        self._context, self._experiment = context, context.experiment
        self.logs = context.env if isinstance(context.env, Logs) else None
        self._file = self.logs.file if self.logs else context.experiment.warmup.demonstrations_from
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
        if self.logs:
            return [self.logs.played[task] for task in self._context.splits.tasks("train")]
        if not self._file:
            return []
        language, scored = self._context.env.language, self._context.splits.scored()
        told = self._experiment.prompting.phrases(language.instructions)["policy_system"]
        trained = self._experiment.env.train_split, self._experiment.warmup_split
        return list(to_train_on(self._file, language, told, trained, scored))

    def digest(self) -> str | None:
        """Of the file. A run that has stored its episodes goes on without it."""
        if not (self._file and (path := locate(self._file)).exists()):
            return None
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16]

    def check(self, prompts: Prompts) -> None:
        """Refuses those at hand, if a budget would cut them or a model from scratch would learn no action."""
        if self.logs:  # Real replies have every length, and their start says most.
            return
        needs_actions = self._file and not self._experiment.model.pretrained and POLICY in self._learners
        if needs_actions and not any(taught for it in self.imported for taught, *_ in it.turns):
            raise UserError(f"{self._file} has no won episode with a turn to learn, so no policy would be trained.")
        self._check_budgets(prompts, self.imported or self._kept.values())

    @property
    def _learners(self) -> Collection[str]:
        return {term.role for term in self._experiment.warmup_objective.in_force}

    def _check_budgets(self, prompts: Prompts, shown: Iterable[moves.Demonstration]) -> None:
        """A packaged benchmark's own text is left to the budgets that its config chose."""
        own_game = ":" in self._experiment.env.name
        foreign = (it for it in shown if own_game or (self._file and (it.briefing or not it.prepared)))
        check_fits(foreign, prompts, WORLD_MODEL in self._learners, self._file)

    def tasks(self, count: int, seed: str | None = None) -> list[str]:
        """What to demonstrate. With no seed, the first few. An imported one is named by its index, and comes once.
        A count of 0 is the whole file."""
        if self._file:
            indices = list(map(str, range(len(self.imported))))
            return random.Random(seed or "").sample(indices, min(count or len(indices), len(indices)))
        if seed is None:
            return self._context.splits.tasks(self._experiment.warmup_split)[:count]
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

    @functools.cached_property
    def _first(self) -> list[moves.Demonstration]:
        """The first demonstrations that the run will store."""
        seed = f"{self._experiment.run.seed}/{IMITATION}"
        tasks = self.tasks(self._experiment.warmup.demonstrations, seed)[:_TOKENIZER_EPISODES]
        keys = [(task, episode_seed(seed, group, 0)) for group, task in enumerate(tasks)]
        played = self._context.scheduler().run([functools.partial(self.text, task=t, seed=s) for t, s in keys])
        self._kept = dict(zip(keys, played, strict=True))
        return played

    def tokenizer(self) -> Tokenizer:
        """One for a from-scratch model."""
        played, experiment, language = self._first, self._experiment, self._context.env.language
        taught = (self.auxiliary.lessons(shown_in(one, language), seed) for (_, seed), one in self._kept.items())
        lessons = [lesson for own in taught for _, lesson in own]
        return tokenizer_for(played, lessons, language, experiment.prompting, experiment.model.whole_names)

    def job(self, prompts: Prompts) -> Callable[..., Coroutine[Any, Any, Episode]]:
        auxiliary = self.auxiliary  # It plays its demonstrations now, since a job cannot wait for others.
        # If random play never wins, its best quarter is imitated, or the policy could not even write an action.
        wanders, bar = not (self._file or self._context.env.has_expert), math.inf
        if wanders and not any(it.success for it in self._first):
            bar = sorted(it.earned for it in self._first)[3 * len(self._first) // 4]

        async def demonstrate(slot: Slot, task: str, seed: str, group: int) -> Episode:
            if (shown := await self.text(slot, task, seed)).earned >= bar:
                shown = dataclasses.replace(shown, turns=[(turn[1], *turn[1:]) for turn in shown.turns])
            self._check_budgets(prompts, [] if self._file else [shown])
            episode = dataclasses.replace(transcribe(shown, prompts, self._context.env.language), group=group)
            return await auxiliary.teach(slot, rehearsing(episode, self._experiment.warmup.rehearsal, seed), seed)

        return demonstrate

    @functools.cached_property
    def auxiliary(self) -> AuxiliaryLabeler:
        experiment, context = self._experiment, self._context
        labeler = AuxiliaryLabeler(context.env, experiment.teachers, experiment.warmup.lessons, self.text)
        if experiment.teachers:
            by_scene = experiment.remembers and not self._file
            near = context.splits.tasks(experiment.warmup_split) if by_scene else []
            labeler.remember(context.scheduler(), self.tasks(OTHERS), near)
        return labeler
