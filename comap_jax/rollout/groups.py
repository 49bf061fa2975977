"""Plays groups of episodes to learn from, and labels each group as a whole."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from comap_jax.agents.react import React
from comap_jax.data.episode import Episode
from comap_jax.rollout import labels
from comap_jax.rollout.episodes import Actor
from comap_jax.rollout.foresight import Outlooks
from comap_jax.rollout.postprocessing.protocol import Postprocessor, Setting
from comap_jax.rollout.scheduler import Job, Slot
from comap_jax.rollout.tasks import episode_seed
from comap_jax.world_models.protocol import sees_the_future

#: A group's number, and its task.
Group = tuple[int, str]
RunJobs = Callable[[Sequence[Job[Any]]], list[Any]]
#: Until it is known, an agent that tries actions for real is taken to need this many times the steps.
_PROBING_COST = 4


@dataclasses.dataclass(frozen=True)
class Groups:
    """The episodes of one step of a round."""

    actor: Actor
    size: int
    seed: str
    #: Labels may compare rewards, and foresight compares the listed actions.
    rewarded: bool
    foresees: bool
    #: One episode in this many is the whole agent's. The others play their drafts.
    reflect_every: int
    postprocessors: Sequence[Postprocessor]
    #: Makes a post-processor's `Setting`, from its slot and seed.
    setting: Callable[..., Setting]

    def play(self, groups: Iterable[Group], run: RunJobs) -> list[Episode]:
        language, tasks = self.actor.language, dict(groups)
        outlooks = {group: Outlooks(language, self.actor.max_steps) for group in tasks if self.foresees}
        jobs = [
            functools.partial(self._episode, task=task, group=group, member=member, outlooks=outlooks.get(group))
            for group, task in tasks.items()
            for member in range(self.size)
        ]
        episodes = list(itertools.chain.from_iterable(run(jobs)))
        if not self.rewarded:
            return episodes

        def label(group: int, own: list[Episode]) -> list[Episode]:
            own = outlooks[group].labelled(own, self.actor.prompts, f"{self.seed}/{group}") if outlooks else own
            return labels.by_group(own, language)

        by_group = itertools.groupby((it for it in episodes if not it.imagined), lambda episode: episode.group)
        labelled = (episode for group, own in by_group for episode in label(group, list(own)))
        return [episode if episode.imagined else next(labelled) for episode in episodes]

    def within(self, real_steps: float, most_each: int, groups: Iterable[Group], run: RunJobs) -> list[Episode]:
        """Groups are played in waves, each sized from what the earlier ones cost, so the budget is passed by little."""
        may = self.actor.supervision
        probes = may.probing_steps(most_each) if self.foresees and may else 0
        episodes, played, spent, cost = list[Episode](), 0, 0, self.size * (1.5 * most_each + probes / 2)
        cost *= _PROBING_COST if sees_the_future(self.actor.agent) else 1
        while not played or real_steps - spent > cost / 2:
            count = max(1, int(0.9 * (real_steps - spent) / cost))
            episodes += (wave := self.play(itertools.islice(groups, count), run))
            played, spent = played + count, spent + max(count, sum(episode.real_steps for episode in wave))
            cost = spent / played
        return episodes

    async def _episode(
        self, slot: Slot, task: str, group: int, member: int, outlooks: Outlooks | None
    ) -> list[Episode]:
        seed, actor = episode_seed(self.seed, group, member), self.actor
        if outlooks and actor.supervision:
            actor = dataclasses.replace(actor, supervision=dataclasses.replace(actor.supervision, outlooks=outlooks))
        if (group * self.size + member) % self.reflect_every:
            return [await _drafting(actor, slot, task, seed, group)]
        episodes = [await actor.play(slot, task, seed, group)]
        for postprocessor in self.postprocessors:
            episodes[:1] = (
                await postprocessor.process(self.setting(slot=slot, seed=seed), episodes[0]) if episodes else []
            )
        return episodes


async def _drafting(actor: Actor, slot: Slot, task: str, seed: str, group: int) -> Episode:
    """An episode that plays its drafts, and which the world model does not learn from."""
    actor = dataclasses.replace(actor, agent=React(), predict_actions=False, sample_predictions=False)
    episode = await actor.play(slot, task, seed, group)
    return dataclasses.replace(episode, steps=tuple(dataclasses.replace(it, priority=0.0) for it in episode.steps))
