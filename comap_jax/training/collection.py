"""Collects a stage's episodes into shards."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from comap_jax.data.episode import Episode
from comap_jax.data.prompts import Prompts
from comap_jax.data.shards import Trajectories
from comap_jax.evaluation.metrics import agent_metrics
from comap_jax.rollout.coach import Brief
from comap_jax.rollout.episodes import transcribe
from comap_jax.rollout.scheduler import Job, Scheduler, Seat
from comap_jax.training.arena import Arena
from comap_jax.training.hosts import Hosts
from comap_jax.training.journal import Journal
from comap_jax.training.speed import sampling_speed
from comap_jax.training.stages import Stage, draw_tasks


def collect(
    stage: Stage,
    arena: Arena,
    prompts: Prompts,
    store: Trajectories,
    new_scheduler: Callable[[], Scheduler],
    advance: Callable[..., None],
    journal: Journal,
    hosts: Hosts,
) -> None:
    """Writes the shards that are missing, and reports on each. A shard is played by one host from empty caches, so
    it comes out the same on any number of hosts, and whether or not the run was interrupted before it."""
    experiment = arena.experiment
    seed = f"{experiment.run.seed}/{stage.name}"
    groups = list(enumerate(draw_tasks(arena.tasks(experiment.env.train_split), stage.tasks, seed)))
    per_shard = max(1, experiment.run.shard_episodes // stage.group_size)
    shards = [groups[first : first + per_shard] for first in range(0, len(groups), per_shard)]
    job = _demonstrator(arena, prompts) if stage.round is None else _learner(stage, arena, prompts)

    def write_shard(index: int) -> dict[str, Any]:
        path = store.path(stage.name, index, len(shards))
        if path.exists():
            advance(len(shards[index]) * stage.group_size)
            return _describe(store.read(path), prompts)
        jobs: list[Job[Episode]] = [
            functools.partial(job, task=task, seed=f"{seed}/{group}/{member}", group=group)
            for group, task in shards[index]
            for member in range(stage.group_size)
        ]
        scheduler = new_scheduler()
        episodes = scheduler.run(jobs, advance)
        report = _describe(episodes, prompts)
        report |= sampling_speed(scheduler, report["decisions"])
        store.write(path, episodes)
        return report

    reports = hosts.each(lambda: list(map(write_shard, hosts.share(range(len(shards))))))
    for index, report in enumerate(reports):
        journal.record("collect", stage.name, index, report)
    journal.flush()
    hosts.lead(lambda: store.finish(stage.name, len(shards)))


def _demonstrator(arena: Arena, prompts: Prompts) -> Callable[..., Any]:
    async def demonstrate(seat: Seat, task: str, seed: str, group: int) -> Episode:
        demonstration = await arena.demonstration(task, seed, arena.experiment.warmup.mistake_rate)(seat)
        return dataclasses.replace(transcribe(demonstration, prompts, arena.env.language), group=group)

    return demonstrate


def _learner(stage: Stage, arena: Arena, prompts: Prompts) -> Callable[..., Any]:
    experiment, warming_up = arena.experiment, stage.round == 0
    # Before the warm-up ends, the policy has not learnt to reflect.
    coaching = dataclasses.replace(experiment.coaching, exploration=0.0) if warming_up else experiment.coaching
    brief = Brief(
        coaching,
        snapshots=arena.env.has_snapshots,
        expert=warming_up or coaching.dagger,
        rewards=experiment.credit.use_rewards,
        max_steps=experiment.env.max_steps,
    )
    return dataclasses.replace(arena.player(prompts), decoding=experiment.decoding, brief=brief).play


def _describe(episodes: list[Episode], prompts: Prompts) -> dict[str, Any]:
    steps = [step for episode in episodes for step in episode.steps]
    return agent_metrics(episodes) | {
        "decisions": len(steps),
        "expert_queries": sum(episode.expert_queries for episode in episodes),
        "state_gated": sum(step.state_gated for step in steps),
        "clipped_observations": sum(step.observation.ids[-1] != prompts.tokenizer.end_of_turn for step in steps),
    }
