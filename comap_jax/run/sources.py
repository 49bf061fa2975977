"""A step's episodes, from the expert or a file, from the agent in the real game, and from it in its world model."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from comap_jax.agents.warmup import WarmupAgent
from comap_jax.data.episode import Episode
from comap_jax.evaluation.collected import collection_metrics, sampling_speed
from comap_jax.experiment.plan import RunStep
from comap_jax.experiment.settings import Experiment
from comap_jax.models.roles import TEACHER, WORLD_MODEL, weights_of
from comap_jax.objectives.advantages import estimate
from comap_jax.objectives.policy import ImaginedAction, RefinedDraft
from comap_jax.objectives.world import SelfDistillation
from comap_jax.rollout.auxiliary import AuxiliaryLabeler
from comap_jax.rollout.episodes import Actor
from comap_jax.rollout.groups import Group, Groups, RunJobs
from comap_jax.rollout.labeler import Supervision
from comap_jax.rollout.postprocessing.protocol import Setting
from comap_jax.rollout.scheduler import Slot
from comap_jax.rollout.tasks import draw_tasks, episode_seed, task_stream
from comap_jax.run.resources import OpenRun
from comap_jax.training.step import TrainState
from comap_jax.world_models.protocol import Remembers
from comap_jax.world_models.trained import TrainedWorldModel

#: Of a step's real steps, about this many may go on checking imagined wins.
_CHECKED_SHARE = 2 / 3


def collect(run: OpenRun, step: RunStep, state: TrainState, meanwhile: Iterable[int] = ()) -> int:
    """Writes the step's shards that are missing, sampling from `state`. Returns how many shards it has.

    The updates in `meanwhile` are made while the sampler would wait for the game.
    """
    store, hosts = run.workdir.trajectories, run.hosts
    if step.split in store.splits():
        return len(store.splits()[step.split]) // step.of
    weights = {} if step.imitates else run.backbone.on_this_host(state.behaviour if step.lags else state.weights)
    if weights and _asks_the_teacher(step, run.experiment):
        weights[TEACHER] = run.teacher(step.objective, state) or weights_of(WORLD_MODEL, weights)
    shards = _Shards(run, step)

    def write_shard(index: int) -> dict[str, Any]:
        if (path := store.path(step.split, step.index * shards.count + index, step.of * shards.count)).exists():
            advance(shards.episodes // shards.count)
            return shards.describe(index, store.read(path))
        scheduler = run.context.scheduler(run.backbone, weights)
        episodes = shards.play(index, lambda jobs: scheduler.run(jobs, advance, hosts.lend))
        stamp = step.number - 1 - step.lags
        store.write(path, [dataclasses.replace(it, weights_step=stamp) for it in episodes] if weights else episodes)
        report = shards.describe(index, episodes)
        return report | sampling_speed(scheduler, report["decisions"])

    with run.console.progress(f"{step.split}: collect", shards.episodes // hosts.count, step.of == 1) as advance:
        reports = hosts.each(lambda: list(map(write_shard, hosts.share(range(shards.count)))), meanwhile)
    for index, report in enumerate(reports):
        run.log.record("collect", step.split, step.number, index, report)
    if step.ends_split:
        run.log.flush()
        hosts.lead(lambda: store.finish(step.split, step.of * shards.count))
        run.console.clipped(run.log.total("clipped_observations", [step.split]), run.prompts.observation_limit)
    return shards.count


class _Shards:
    """A shard is played by one host from empty caches, so it comes out the same on any number of hosts, and whether
    or not the run was interrupted before it."""

    def __init__(self, run: OpenRun, step: RunStep) -> None:
        experiment, context, demonstrations = run.experiment, run.context, run.demonstrations
        self._run, self._step, self._experiment = run, step, experiment
        self._seed, self._tasks = run.seed(step), context.training_tasks(warming_up=not step.round)
        self._actor = run.actor(max((step.round or 0) - 1, 0))
        self._warm_up = demonstrations.job(run.prompts) if step.imitates else None
        if step.round == 0 and not step.imitates:
            self._warm_up = functools.partial(_taught, _labelling(run, step, self._actor), demonstrations.auxiliary)
        practises = not self._warm_up and step.objective.has(ImaginedAction)
        self._openings = experiment.imagination.openings if practises else 0

        if step.real_steps:
            self._groups: list[Group] = []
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

    def play(self, index: int, run: RunJobs) -> list[Episode]:
        step, own = self._step, self._groups[index * self._per_shard : (index + 1) * self._per_shard]
        if job := self._warm_up:
            seeded = ((task, episode_seed(self._seed, at, it), at) for at, task in own for it in range(step.group_size))
            return run([functools.partial(job, task=task, seed=seed, group=group) for task, seed, group in seeded])

        seed, groups = f"{self._seed}/imagination", _groups(self._run, step, self._actor)
        openings = list(itertools.islice(self._stream(seed), index, self._openings, self.count))
        budget = (step.real_steps or math.inf) / self.count
        practice = self._experiment.imagination.episodes(self._actor, openings, seed, run, _CHECKED_SHARE * budget)
        spare = itertools.islice(self._stream(self._seed), len(self._groups) + index, None, self.count)
        if step.real_steps:
            left = budget - sum(episode.real_steps for episode in practice)
            return practice + groups.within(left, self._run.context.max_steps, spare, run)

        episodes = groups.play(own, run)
        for _ in range(self._experiment.rounds.refills):  # Further groups, for those that had no advantage.
            scored = zip(episodes, estimate(episodes, step.advantages), strict=True)
            missing = len(own) - len({episode.group for episode, advantages in scored if any(advantages)})
            episodes += groups.play(itertools.islice(spare, missing), run)
        return practice + episodes

    def _stream(self, seed: str) -> Iterator[Group]:
        return enumerate(task_stream(self._tasks, seed))


def _asks_the_teacher(step: RunStep, experiment: Experiment) -> bool:
    return experiment.labeling.gate_against == "teacher" and bool(step.round and step.objective.world_teacher)


def _labelling(run: OpenRun, step: RunStep, actor: Actor) -> Actor:
    """The actor, on the terms of collecting."""
    experiment, env, warming_up = run.experiment, run.context.env, step.round == 0
    supervision = Supervision(
        experiment.labeling,
        snapshots=env.has_snapshots,
        expert=(warming_up and env.has_expert) or experiment.labeling.dagger,
        rewards=step.advantages.use_rewards,
        max_steps=run.context.max_steps,
        teacher=_asks_the_teacher(step, experiment),
        thoughts=warming_up and bool(experiment.teachers),
    )
    return dataclasses.replace(actor, decoding=experiment.decoding, supervision=supervision)


async def _taught(actor: Actor, auxiliary: AuxiliaryLabeler, slot: Slot, task: str, seed: str, group: int) -> Episode:
    """An episode of the warm-up's second step."""
    actor = dataclasses.replace(actor, agent=WarmupAgent(), world_model=TrainedWorldModel())
    return await auxiliary.teach(slot, await actor.play(slot, task, seed, group), seed)


def _groups(run: OpenRun, step: RunStep, actor: Actor) -> Groups:
    experiment, rounds, distils = run.experiment, run.experiment.rounds, step.objective.world_teacher
    rewarded = step.advantages.use_rewards
    player = dataclasses.replace(
        _labelling(run, step, actor),
        agent=experiment.collector_of(step.round or 0),
        predict_actions=bool(distils or rounds.postprocessors) or isinstance(experiment.world_model, Remembers),
        sample_predictions=isinstance(distils, SelfDistillation) and distils.sampled,
        max_steps=rounds.max_steps or actor.max_steps,
    )
    foresees = rewarded and step.objective.has(RefinedDraft) and experiment.prompting.listed_actions
    terms = frozenset(term.name for term in step.objective.in_force)
    actor = dataclasses.replace(actor, decoding=experiment.decoding)
    setting = functools.partial(Setting, actor=actor, round=step.round or 0, terms=terms)
    size, seed = step.group_size, run.seed(step)
    return Groups(player, size, seed, rewarded, foresees, rounds.reflect_every, rounds.postprocessors, setting)
