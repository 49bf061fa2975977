"""A step's episodes, from the expert or a file, from the agent in the real game, and from it in its world model."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from comap_jax.agents.react import React
from comap_jax.agents.warmup import WarmupAgent
from comap_jax.data.episode import Episode
from comap_jax.evaluation.collected import collection_metrics
from comap_jax.experiment.plan import RunStep
from comap_jax.experiment.tasks import draw_tasks, episode_seed, task_stream
from comap_jax.models.roles import TEACHER, WORLD_MODEL, weights_of
from comap_jax.objectives.advantages import estimate
from comap_jax.objectives.policy import ImaginedAction, RefinedDraft
from comap_jax.objectives.world import SelfDistillation
from comap_jax.rollout import labels
from comap_jax.rollout.episodes import Actor
from comap_jax.rollout.foresight import Outlooks
from comap_jax.rollout.labeler import Supervision
from comap_jax.rollout.postprocessing.protocol import Setting
from comap_jax.rollout.scheduler import Job, Slot
from comap_jax.run.context import RolloutContext
from comap_jax.run.resources import OpenRun
from comap_jax.run.speed import sampling_speed
from comap_jax.training.step import TrainState
from comap_jax.world_models.protocol import Remembers
from comap_jax.world_models.trained import TrainedWorldModel

#: A group's number, and its task.
_Group = tuple[int, str]


def collect(run: OpenRun, step: RunStep, state: TrainState) -> int:
    """Writes the step's shards that are missing, sampling from `state`. Returns how many shards it has."""
    store, hosts = run.workdir.trajectories, run.hosts
    if step.split in store.splits():
        return len(store.splits()[step.split]) // step.of
    weights = {} if step.imitates else run.backbone.on_this_host(state.weights)
    if weights and _asks_the_teacher(step, run.context):
        weights[TEACHER] = run.teacher(step.objective, state) or weights_of(WORLD_MODEL, weights)
    shards = _Shards(run, step)

    def write_shard(index: int) -> dict[str, Any]:
        if (path := store.path(step.split, step.index * shards.count + index, step.of * shards.count)).exists():
            advance(shards.episodes // shards.count)
            return shards.describe(index, store.read(path))
        scheduler = run.context.scheduler(run.backbone, weights)
        episodes, stamp = shards.play(index, lambda jobs: scheduler.run(jobs, advance)), step.number - 1
        store.write(path, [dataclasses.replace(it, weights_step=stamp) for it in episodes] if weights else episodes)
        report = shards.describe(index, episodes)
        return report | sampling_speed(scheduler, report["decisions"])

    with run.console.progress(f"{step.split}: collect", shards.episodes // hosts.count, step.of == 1) as advance:
        reports = hosts.each(lambda: list(map(write_shard, hosts.share(range(shards.count)))))
    for index, report in enumerate(reports):
        run.log.record("collect", step.split, step.number, index, report)
    if step.ends_split:
        run.log.flush()
        hosts.lead(lambda: store.finish(step.split, step.of * shards.count))
        run.warn_of_clipping(run.log.total("clipped_observations", [step.split]))
    return shards.count


class _Shards:
    """A shard is played by one host from empty caches, so it comes out the same on any number of hosts, and whether
    or not the run was interrupted before it."""

    def __init__(self, run: OpenRun, step: RunStep) -> None:
        experiment, context, demonstrations = run.experiment, run.context, run.demonstrations
        self._step, self._context, self._experiment = step, context, experiment
        self._seed, self._tasks = run.seed(step), context.training_tasks(warming_up=not step.round)
        self._actor = actor = run.actor(max((step.round or 0) - 1, 0))
        self._is_a_round = bool(step.round) and not step.imitates
        self._demonstrate = demonstrations.job(actor.prompts) if step.imitates else None
        self._learner = _learner(step, context, actor)
        self._auxiliary = demonstrations.auxiliary if step.round == 0 else None
        practises = self._is_a_round and step.objective.has(ImaginedAction)
        self._openings = experiment.imagination.openings if practises else 0

        if step.real_steps:
            self._groups: list[_Group] = []
            count = math.ceil(step.real_steps / context.max_steps / step.group_size)
        else:
            draw = demonstrations.tasks if step.imitates else functools.partial(draw_tasks, self._tasks)
            self._groups = list(enumerate(draw(step.tasks, self._seed)))
            count = len(self._groups)
        #: How many episodes it will play, or about that many.
        self.episodes = count * step.group_size + self._openings
        share = experiment.run.shard_episodes * count * step.group_size // self.episodes
        self._per_shard = max(1, share // step.group_size)
        self.count = math.ceil(count / self._per_shard)

    def describe(self, index: int, episodes: Sequence[Episode]) -> dict[str, Any]:
        imported = self._step.imitates and self._experiment.warmup.demonstrations_from
        return collection_metrics(episodes, self._actor.language, self._step.advantages, typed=not imported) | {
            "clipped_observations": self._actor.prompts.count_clipped(episodes),
            "openings": len(range(index, self._openings, self.count)),
        }

    def play(self, index: int, run: Callable[[Sequence[Job[Any]]], list[Any]]) -> list[Episode]:
        seed = f"{self._seed}/imagination"
        openings = list(itertools.islice(self._stream(seed), index, self._openings, self.count))
        episodes = self._experiment.imagination.episodes(self._actor, openings, seed, run)
        if not self._step.real_steps:
            return episodes + self._filled(index, run)

        # Groups are played in waves, each sized from what the earlier ones cost, so the budget is passed by little.
        left = self._step.real_steps / self.count - sum(episode.real_steps for episode in episodes)
        groups = itertools.islice(self._stream(self._seed), index, None, self.count)
        played, spent, cost = 0, 0, 1.5 * self._context.max_steps * self._step.group_size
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
            scored = zip(episodes, estimate(episodes, self._step.advantages), strict=True)
            missing = len(groups) - len({episode.group for episode, advantages in scored if any(advantages)})
            episodes += self._play(itertools.islice(spare, missing), run)
        return episodes

    def _stream(self, seed: str) -> Iterator[_Group]:
        return enumerate(task_stream(self._tasks, seed))

    def _play(self, groups: Iterable[_Group], run: Callable[[Sequence[Job[Any]]], list[Any]]) -> list[Episode]:
        step, language, tasks = self._step, self._actor.language, dict(groups)
        rewarded = self._is_a_round and step.advantages.use_rewards
        foresees = rewarded and step.objective.has(RefinedDraft) and self._experiment.prompting.listed_actions
        outlooks = {group: Outlooks(language, self._learner.max_steps) for group in tasks if foresees}
        jobs = [
            functools.partial(self._episode, task=task, group=group, member=member, outlooks=outlooks.get(group))
            for group, task in tasks.items()
            for member in range(step.group_size)
        ]
        episodes = list(itertools.chain.from_iterable(run(jobs)))
        if not rewarded:
            return episodes

        def label(group: int, own: list[Episode]) -> list[Episode]:
            own = outlooks[group].labelled(own, self._actor.prompts, f"{self._seed}/{group}") if foresees else own
            return labels.by_group(own, language)

        by_group = itertools.groupby((it for it in episodes if not it.imagined), lambda episode: episode.group)
        labelled = (episode for group, own in by_group for episode in label(group, list(own)))
        return [episode if episode.imagined else next(labelled) for episode in episodes]

    async def _episode(
        self, slot: Slot, task: str, group: int, member: int, outlooks: Outlooks | None
    ) -> list[Episode]:
        seed, actor = episode_seed(self._seed, group, member), self._learner
        if self._demonstrate:
            return [await self._demonstrate(slot, task=task, seed=seed, group=group)]
        if outlooks and actor.supervision:
            actor = dataclasses.replace(actor, supervision=dataclasses.replace(actor.supervision, outlooks=outlooks))
        if self._is_a_round and (group * self._step.group_size + member) % self._experiment.rounds.reflect_every:
            return [await _drafting(actor, slot, task, seed, group)]
        episodes = [await actor.play(slot, task, seed, group)]
        if self._auxiliary:
            return [await self._auxiliary.teach(slot, episodes[0], seed)]
        for postprocessor in self._experiment.rounds.postprocessors if self._is_a_round else ():
            terms = frozenset(term.name for term in self._step.objective.in_force)
            actor = dataclasses.replace(self._actor, decoding=self._experiment.decoding)
            setting = Setting(slot, actor, seed, self._step.round or 0, terms)
            episodes[:1] = await postprocessor.process(setting, episodes[0]) if episodes else []
        return episodes


async def _drafting(actor: Actor, slot: Slot, task: str, seed: str, group: int) -> Episode:
    """An episode that plays its drafts, and which the world model does not learn from."""
    actor = dataclasses.replace(actor, agent=React(), predict_actions=False, sample_predictions=False)
    episode = await actor.play(slot, task, seed, group)
    return dataclasses.replace(episode, steps=tuple(dataclasses.replace(it, priority=0.0) for it in episode.steps))


def _asks_the_teacher(step: RunStep, context: RolloutContext) -> bool:
    wanted = context.experiment.labeling.gate_against == "teacher"
    return wanted and bool(step.round) and step.objective.world_teacher is not None


def _learner(step: RunStep, context: RolloutContext, actor: Actor) -> Actor:
    experiment, warming_up = context.experiment, step.round == 0
    supervision = Supervision(
        experiment.labeling,
        snapshots=context.env.has_snapshots,
        expert=(warming_up and context.env.has_expert) or experiment.labeling.dagger,
        rewards=step.advantages.use_rewards,
        max_steps=context.max_steps,
        teacher=_asks_the_teacher(step, context),
        thoughts=warming_up and bool(experiment.teachers),
    )
    actor = dataclasses.replace(actor, decoding=experiment.decoding, supervision=supervision)
    if warming_up:
        return dataclasses.replace(actor, agent=WarmupAgent(), world_model=TrainedWorldModel())
    distils = step.objective.world_teacher
    samples = isinstance(distils, SelfDistillation) and distils.sampled
    agent = experiment.agent_of(step.round or 0)
    return dataclasses.replace(
        actor,
        agent=experiment.rounds.collector or getattr(agent, "collector", agent),
        predict_actions=bool(distils or experiment.rounds.postprocessors)
        or isinstance(experiment.world_model, Remembers),
        sample_predictions=samples,
        max_steps=experiment.rounds.max_steps or actor.max_steps,
    )
