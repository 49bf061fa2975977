"""Plays held-out tasks with a round's weights, and scores the agent and the world model."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from comap_jax.agents.react import React
from comap_jax.console import Console
from comap_jax.data.episode import Episode
from comap_jax.distributed.hosts import Hosts
from comap_jax.evaluation import metrics, replays, transitions
from comap_jax.experiment.settings import Experiment
from comap_jax.rollout.episodes import Actor
from comap_jax.rollout.scheduler import Job, Scheduler
from comap_jax.world_models.agreement import exact_match
from comap_jax.world_models.protocol import sees_the_future

T = TypeVar("T")


class Evaluator:
    """A task has the same random numbers in every round and every variant, so that they can be compared in pairs."""

    def __init__(self, title: str, experiment: Experiment, actor: Actor, hosts: Hosts, console: Console) -> None:
        self._title, self._hosts, self._console = title, hosts, console
        self._experiment, self._actor, self._language = experiment, actor, actor.language
        #: How many this host has made.
        self.decisions = 0

    def play(self, scheduler: Scheduler, tasks: Sequence[str]) -> list[Episode]:
        return self._episodes(scheduler, "play", self._actor.play, tasks)

    def play_without_reflection(self, scheduler: Scheduler, tasks: Sequence[str]) -> list[Episode]:
        """Nothing, if the agent never reflects anyway."""
        actor = dataclasses.replace(self._actor, agent=React(), predict_actions=False)
        return [] if actor.agent == self._actor.agent else self._episodes(scheduler, "draft only", actor.play, tasks)

    def predict_again(self, scheduler: Scheduler, episodes: Sequence[Episode], hinted: bool = False) -> list[Episode]:
        job = functools.partial(replays.predict_again, actor=self._actor, hinted=hinted)
        return self.run(scheduler, "predict", [functools.partial(job, episode=episode) for episode in episodes])

    def exact_match(self, predicted: Sequence[Episode]) -> float:
        """On executed actions alone."""
        steps = (step for episode in predicted for step in episode.steps if step.action_prediction)
        return metrics.mean(exact_match(step.action_prediction.text, step.outcome.text) for step in steps)

    def fixed_transitions(self, scheduler: Scheduler, tasks: Sequence[str]) -> list[Episode]:
        """Nothing, if the game cannot be played without a model."""
        play = functools.partial(transitions.play_without_a_model, actor=self._actor)
        episodes = self.run(scheduler, "transitions", [functools.partial(play, task=task) for task in tasks])
        return [episode for episode in episodes if episode] if all(episodes) else []

    def world_model_scores(self, scheduler: Scheduler, fixed: Sequence[Episode]) -> dict[str, Any]:
        predicted = self.predict_again(scheduler, fixed)
        scores = metrics.world_model_metrics(predicted, self._language) | {"set": transitions.digest(fixed)}
        if not self._actor.predicts_endings:
            return scores
        job = functools.partial(replays.predict_endings, actor=self._actor)
        pairs = self.run(scheduler, "endings", [functools.partial(job, episode=episode) for episode in predicted])
        return scores | metrics.ending_metrics([pair for own in pairs for pair in own])

    def scores(self, episodes: Sequence[Episode], world_model: str = "world_model") -> dict[str, Any]:
        agent = metrics.agent_metrics(episodes, self._language)
        return agent | {
            "clipped_observations": self._actor.prompts.count_clipped(episodes),
            world_model: metrics.world_model_metrics(episodes, self._language),
        }

    def audit(self, scheduler: Scheduler, episodes: Sequence[Episode]) -> tuple[dict[str, Any], list[Episode]]:
        """The costlier measures, on the first few episodes, and the episodes with those few's drafts tried."""
        count, actor, language = self._experiment.evaluation.audit_episodes, self._actor, self._language
        if not (few := episodes[:count]):
            return {}, list(episodes)
        try_drafts = functools.partial(replays.try_drafts, actor=actor)
        tried = self.run(scheduler, "try drafts", [functools.partial(try_drafts, episode=it) for it in few])
        few, verdicts = [episode for episode, _ in tried], [verdict for _, own in tried for verdict in own]
        audit = {
            "episodes": len(few),
            "reflection": metrics.reflection_metrics(few, language) | metrics.revision_metrics(verdicts),
            "student_exact_match": self.exact_match(few),
            "hinted_exact_match": self.exact_match(self.predict_again(scheduler, few, hinted=True)),
        }
        if actor.foresees_success and not sees_the_future(actor.agent):
            imagine = functools.partial(replays.imagine, actor=actor)
            imagined = self.run(scheduler, "imagine", self._jobs(imagine, [episode.task for episode in few]))
            audit["consistency"] = metrics.consistency(few, imagined)
        return {"audit": audit}, [*few, *episodes[count:]]

    def behaviour_consistency(self, frozen: Callable[[], Scheduler], predicted: Sequence[Episode]) -> dict[str, float]:
        """`frozen` samples from the agent that played these episodes, whichever world model then predicted them."""
        job = functools.partial(replays.behaviour_consistency, actor=self._actor)
        few = predicted[: self._experiment.evaluation.audit_episodes]
        if not few or self._experiment.model.endpoint:
            return {}
        scores = self.run(frozen(), "score", [functools.partial(job, episode=episode) for episode in few])
        return {"behaviour_consistency": metrics.mean(score for episode in scores for score in episode)}

    def _episodes(
        self, scheduler: Scheduler, part: str, play: Callable[..., Any], tasks: Sequence[str]
    ) -> list[Episode]:
        episodes = self.run(scheduler, part, self._jobs(play, tasks))
        self.decisions += sum(len(episode.steps) for episode in self._hosts.share(episodes))
        return episodes

    def _jobs(self, job: Callable[..., Any], tasks: Sequence[str]) -> list[Job[Any]]:
        seed = self._experiment.run.seed
        return [functools.partial(job, task=task, seed=f"{seed}/evaluation/{task}") for task in tasks]

    def run(self, scheduler: Scheduler, part: str, jobs: Sequence[Job[T]]) -> list[T]:
        own = self._hosts.share(jobs)
        with self._console.progress(f"{self._title}: {part}", len(own), announce=False) as advance:
            return self._hosts.each(lambda: scheduler.run(own, advance))
