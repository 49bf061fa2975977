"""Practice inside the world model: searching from real openings, and checking some of the wins for real."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import ClassVar

from comap_jax.agents.planner import Planner
from comap_jax.data.episode import Episode, Step
from comap_jax.envs.endings import Ending
from comap_jax.rollout import moves
from comap_jax.rollout.episodes import Actor
from comap_jax.rollout.groups import Group, RunJobs
from comap_jax.rollout.scheduler import Slot
from comap_jax.rollout.transcript import Transcript
from comap_jax.settable import Count


@dataclasses.dataclass(frozen=True)
class Imagination:
    """It runs in the rounds whose terms include `ImaginedAction`."""

    #: How many tasks a step searches. Each costs a reset, and no step.
    openings: Count = 1024
    planner: Planner = dataclasses.field(default_factory=Planner)
    #: They are searched in waves of this share. The first wave's wins are played again for real.
    checked: ClassVar[float] = 0.1
    #: So are the next wave's, for as long as a smaller share of the checked wins has held up.
    least_held_up: ClassVar[float] = 0.9

    @property
    def replay(self) -> int:
        """How many imagined wins of all the steps so far are mixed into each epoch, if half as many exist."""
        return 5 * self.openings

    def episodes(
        self, actor: Actor, tasks: Sequence[Group], seed: str, run: RunJobs, real_steps: float = math.inf
    ) -> list[Episode]:
        """Practice on these numbered tasks. Its groups are negative, which tells it from the agent's own episodes.

        A world model that is not trusted gets the real steps: checking ends the practice once it has taken that many.
        """

        def practised(part: Sequence[Group], check: bool) -> list[Episode]:
            job = functools.partial(self.practise, actor=actor, check=check)
            jobs = [functools.partial(job, task=task, seed=f"{seed}/{number}", group=~number) for number, task in part]
            return list(itertools.chain.from_iterable(run(jobs)))

        checked, wave = list[Episode](), max(1, math.ceil(self.checked * len(tasks)))
        for first in range(0, len(tasks), wave):
            checked += practised(tasks[first : first + wave], check=True)
            held = [episode.success for episode in checked if episode.imagined]
            if not self.checked or (held and sum(held) >= self.least_held_up * len(held)):
                return checked + practised(tasks[first + wave :], check=False)
            if not held or sum(episode.real_steps for episode in checked) >= real_steps:
                break
        return checked

    async def practise(self, slot: Slot, actor: Actor, task: str, seed: str, group: int, check: bool) -> list[Episode]:
        """Nothing if no win was found. Otherwise the imagined episode, and with `check` its real replay.

        A win that does not hold up is stored as no success, and so is not learnt.
        """
        imagined = Transcript(actor.prompts, actor.language, task, (await slot.call(moves.reset, task)).text)
        real, plan = imagined.fork(), await self.planner.search(actor.honest.turn(slot, imagined, seed))
        if not 0 < len(plan) <= actor.max_steps:
            return []
        for move in plan:
            # With no priority, the world model does not learn from its own words.
            imagined.record(Step(move.action, priority=0.0), move.outcome.text, move.ending)
        if not check:
            return [imagined.episode(True, group=group, imagined=True)]

        replies = await slot.call(moves.replay, task, [move.action.text for move in plan])
        for move, seen in zip(plan, replies, strict=False):
            real.record(Step(move.action), seen.text, Ending.of(seen))
        won = replies[-1].success
        return [
            imagined.episode(won, group=group, imagined=True),
            real.episode(won, group=group, real_steps=len(replies)),
        ]
