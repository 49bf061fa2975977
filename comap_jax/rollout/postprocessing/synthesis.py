"""WebEvolver's synthetic episodes."""

import dataclasses
from typing import ClassVar

from comap_jax.agents.react import React
from comap_jax.agents.search import Line, ModelScorer
from comap_jax.data.episode import Episode
from comap_jax.envs.protocol import Language
from comap_jax.objectives.policy import NO_OP
from comap_jax.rollout.postprocessing.protocol import Setting
from comap_jax.settable import Amount


@dataclasses.dataclass(frozen=True)
class Synthesis:
    """Plays a task that was failed again, inside the world model, and keeps the first attempt judged a success.
    In a success, real or imagined, it marks the steps that did nothing, so that they are not imitated."""

    attempts: Amount = 1
    steps: ClassVar[int] = 7
    #: Where nothing else can tell success, the least score that the policy must give the attempt.
    pass_mark: ClassVar[float] = 0.8

    async def process(self, setting: Setting, episode: Episode) -> list[Episode]:
        if episode.success:
            return [_marking_no_ops(setting.actor.language, episode)]
        slot, actor = setting.slot, dataclasses.replace(setting.actor, agent=React(), max_steps=self.steps)
        for attempt in range(self.attempts):
            seed = f"{setting.seed}/imagined/{attempt}"
            transcript, solved = await actor.imagine(slot, episode.task, episode.opening.text, seed)
            if not actor.foresees_success:
                turn = actor.turn(slot, transcript, seed)
                solved = await ModelScorer().score(turn, Line.at(turn)) >= self.pass_mark
            if solved:
                # No world model learns from its own words, and a temperature of 0 gives no policy gradient.
                transcript.steps = [dataclasses.replace(step, priority=0.0) for step in transcript.steps]
                imagined = transcript.episode(True, group=episode.group, imagined=True)
                return [episode, _marking_no_ops(actor.language, imagined)]
        return [episode]


def _marking_no_ops(language: Language, episode: Episode) -> Episode:
    """A step did nothing if it earned nothing, and was refused or left the observation as it was."""
    steps, before = [], episode.opening.text
    for step in episode.steps:
        seen = step.observation.text
        idle = step.reward <= 0 and (language.refuses(seen) or seen == before)
        steps.append(step.with_extra(NO_OP, True) if idle else step)
        before = seen
    return dataclasses.replace(episode, steps=tuple(steps))
