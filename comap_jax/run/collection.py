"""Collects a stage's episodes into shards."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from comap_jax.agents.apprentice import Apprentice
from comap_jax.data.episode import Episode
from comap_jax.evaluation.collected import collection_metrics
from comap_jax.experiment.stages import Stage, draw_tasks, episode_seed, task_stream
from comap_jax.models.roles import TEACHER, WORLD_MODEL, weights_of
from comap_jax.objectives.advantages import estimate
from comap_jax.objectives.policy import ImaginedAction
from comap_jax.objectives.world import SelfDistillation
from comap_jax.rollout import labels
from comap_jax.rollout.episodes import Actor
from comap_jax.rollout.labeler import Evidence
from comap_jax.rollout.postprocessing.protocol import Setting
from comap_jax.rollout.scheduler import Job, Slot
from comap_jax.run.context import RolloutContext
from comap_jax.run.resources import OpenRun
from comap_jax.run.speed import sampling_speed
from comap_jax.world_models.protocol import Remembers
from comap_jax.world_models.trained import TrainedWorldModel

#: A group's number, and its task.
_Group = tuple[int, str]


def collect(run: OpenRun, stage: Stage) -> None:
    """Writes the shards that are missing, and reports on each."""
    store, hosts, weights = run.workdir.trajectories, run.hosts, None
    if stage.name in store.splits():
        return
    if stage.round is None and run.demonstrations.by_the_model:
        weights = run.backbone.initial_weights(run.experiment.run.seed, run.backbone.sampling_mesh)
    elif not stage.imitates or run.demonstrations.by_the_model:
        weights = run.sampling_weights(run.before(stage))
    if weights and _asks_the_teacher(stage, run.context):
        weights[TEACHER] = run.teacher(run.before(stage)) or weights_of(WORLD_MODEL, weights)
    shards = _Shards(run, stage)

    def write_shard(index: int) -> dict[str, Any]:
        if (path := store.path(stage.name, index, shards.count)).exists():
            advance(shards.episodes // shards.count)
            return shards.describe(index, store.read(path))
        scheduler = run.context.scheduler(run.backbone, weights)
        report = shards.describe(index, episodes := shards.play(index, lambda jobs: scheduler.run(jobs, advance)))
        store.write(path, episodes)
        return report | sampling_speed(scheduler, report["decisions"])

    with run.console.progress(f"{stage.name}: collect", shards.episodes // hosts.count) as advance:
        for index, report in enumerate(hosts.each(lambda: list(map(write_shard, hosts.share(range(shards.count)))))):
            run.log.record("collect", stage.name, index, report)
    run.log.flush()
    hosts.lead(lambda: store.finish(stage.name, shards.count))
    run.warn_of_clipping(run.log.total("clipped_observations", [stage.name]))


class _Shards:
    """A shard is played by one host from empty caches, so it comes out the same on any number of hosts, and whether
    or not the run was interrupted before it."""

    def __init__(self, run: OpenRun, stage: Stage) -> None:
        experiment, context, demonstrations = run.experiment, run.context, run.demonstrations
        self._stage, self._context, self._experiment = stage, context, experiment
        self._seed, self._tasks = run.seed(stage), context.training_tasks(warming_up=not stage.round)
        self._actor = actor = run.actor(run.before(stage))
        self._is_a_round = bool(stage.round) and not stage.imitates
        self._job = demonstrations.job(actor.prompts) if stage.imitates else _learner(stage, context, actor).play
        self._tutor = demonstrations.tutor if stage.round == 0 else None
        practises = self._is_a_round and stage.objective.has(ImaginedAction)
        self._openings = experiment.imagination.openings if practises else 0

        if stage.real_steps:
            self._groups: list[_Group] = []
            count = math.ceil(stage.real_steps / context.max_steps / stage.group_size)
        else:
            draw = demonstrations.tasks if stage.imitates else functools.partial(draw_tasks, self._tasks)
            self._groups = list(enumerate(draw(stage.tasks, self._seed)))
            count = len(self._groups)
        #: How many episodes it will play, or about that many.
        self.episodes = count * stage.group_size + self._openings
        share = experiment.run.shard_episodes * count * stage.group_size // self.episodes
        self._per_shard = max(1, share // stage.group_size)
        self.count = math.ceil(count / self._per_shard)

    def describe(self, index: int, episodes: Sequence[Episode]) -> dict[str, Any]:
        imported = self._stage.imitates and self._experiment.warmup.demonstrations_from
        return collection_metrics(episodes, self._actor.language, self._stage.advantages, typed=not imported) | {
            "clipped_observations": self._actor.prompts.count_clipped(episodes),
            "openings": len(range(index, self._openings, self.count)),
        }

    def play(self, index: int, run: Callable[[Sequence[Job[Any]]], list[Any]]) -> list[Episode]:
        seed = f"{self._seed}/imagination"
        openings = list(itertools.islice(self._stream(seed), index, self._openings, self.count))
        episodes = self._experiment.imagination.episodes(self._actor, openings, seed, run)
        if not self._stage.real_steps:
            return episodes + self._filled(index, run)

        # Groups are played in waves, each sized from what the earlier ones cost, so the budget is passed by little.
        left = self._stage.real_steps / self.count - sum(episode.real_steps for episode in episodes)
        groups = itertools.islice(self._stream(self._seed), index, None, self.count)
        played, spent, cost = 0, 0, 1.5 * self._context.max_steps * self._stage.group_size
        while not played or left - spent > cost / 2:
            count = max(1, int(0.9 * (left - spent) / cost))
            episodes += (wave := self._play(itertools.islice(groups, count), run))
            played, spent = played + count, spent + max(count, sum(episode.real_steps for episode in wave))
            cost = spent / played
        return episodes

    def _filled(self, index: int, run: Callable[[Sequence[Job[Any]]], list[Any]]) -> list[Episode]:
        """A shard's groups, and then further ones for those that had no advantage."""
        groups = self._groups[index * self._per_shard : (index + 1) * self._per_shard]
        spare = itertools.islice(self._stream(self._seed), len(self._groups) + index, None, self.count)
        episodes = self._play(groups, run)
        for _ in range(self._experiment.rounds.refills if self._is_a_round else 0):
            scored = zip(episodes, estimate(episodes, self._stage.advantages), strict=True)
            missing = len(groups) - len({episode.group for episode, advantages in scored if any(advantages)})
            episodes += self._play(itertools.islice(spare, missing), run)
        return episodes

    def _stream(self, seed: str) -> Iterator[_Group]:
        return enumerate(task_stream(self._tasks, seed))

    def _play(self, groups: Iterable[_Group], run: Callable[[Sequence[Job[Any]]], list[Any]]) -> list[Episode]:
        size, language = self._stage.group_size, self._actor.language
        jobs = [
            functools.partial(self._postprocessed, task=task, seed=episode_seed(self._seed, group, member), group=group)
            for group, task in groups
            for member in range(size)
        ]
        episodes = list(itertools.chain.from_iterable(run(jobs)))
        if not (self._is_a_round and self._stage.advantages.use_rewards):
            return episodes
        by_group = itertools.groupby((it for it in episodes if not it.imagined), lambda episode: episode.group)
        labelled = (episode for _, group in by_group for episode in labels.by_group(list(group), language))
        return [episode if episode.imagined else next(labelled) for episode in episodes]

    async def _postprocessed(self, slot: Slot, task: str, seed: str, group: int) -> list[Episode]:
        episodes = [await self._job(slot, task=task, seed=seed, group=group)]
        if self._tutor:
            return [await self._tutor.teach(slot, episodes[0], seed)]
        for postprocessor in self._experiment.rounds.postprocessors if self._is_a_round else ():
            terms = frozenset(term.name for term in self._stage.objective.in_force)
            actor = dataclasses.replace(self._actor, decoding=self._experiment.decoding)
            setting = Setting(slot, actor, seed, self._stage.round or 0, terms)
            episodes[:1] = await postprocessor.process(setting, episodes[0]) if episodes else []
        return episodes


def _asks_the_teacher(stage: Stage, context: RolloutContext) -> bool:
    wanted = context.experiment.labeling.gate_against == "teacher"
    return wanted and bool(stage.round) and stage.objective.world_teacher is not None


def _learner(stage: Stage, context: RolloutContext, actor: Actor) -> Actor:
    experiment, warming_up = context.experiment, stage.round == 0
    evidence = Evidence(
        experiment.labeling,
        snapshots=context.env.has_snapshots,
        expert=(warming_up and context.env.has_expert) or experiment.labeling.dagger,
        rewards=stage.advantages.use_rewards,
        max_steps=context.max_steps,
        teacher=_asks_the_teacher(stage, context),
        thoughts=warming_up and bool(experiment.teachers),
    )
    actor = dataclasses.replace(actor, decoding=experiment.decoding, evidence=evidence)
    if warming_up:
        return dataclasses.replace(actor, agent=Apprentice(), world_model=TrainedWorldModel())
    distils = stage.objective.world_teacher
    samples = isinstance(distils, SelfDistillation) and distils.sampled
    agent = experiment.agent_of(stage.round or 0)
    return dataclasses.replace(
        actor,
        agent=experiment.rounds.collector or getattr(agent, "collector", agent),
        predict_actions=bool(distils or experiment.rounds.postprocessors)
        or isinstance(experiment.world_model, Remembers),
        sample_predictions=samples,
        max_steps=experiment.rounds.max_steps or actor.max_steps,
    )
