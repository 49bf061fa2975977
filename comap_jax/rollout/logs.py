"""An agent's logged conversations, as tasks that were played already. A world model learns from them alone."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

from comap_jax.data import conversations
from comap_jax.envs.endings import Ending
from comap_jax.envs.protocol import Environment, Observation
from comap_jax.envs.shared.calls import calls_in
from comap_jax.envs.shared.tools import ToolLanguage
from comap_jax.errors import UserError
from comap_jax.files import locate
from comap_jax.rollout.moves import Demonstration
from comap_jax.rollout.tasks import HELD_OUT, spread

#: One task in this many is held out, unless the file names its own splits.
_TESTED = 5


class Logs(Environment):
    """The file is read only when it is needed, so a trained run goes on without it."""

    language = ToolLanguage()

    def __init__(self, logs_file: str) -> None:
        self.file = logs_file

    @functools.cached_property
    def revision(self) -> str:  # type: ignore[override]
        return hashlib.sha256(locate(self.file).read_bytes()).hexdigest()[:16]

    @functools.cached_property
    def played(self) -> dict[str, Demonstration]:
        """By their lines in the file. If none gives an outcome, no call is taken to end anything."""
        shown = [_logged(f"{number}:{place}", it) for number, (place, it) in enumerate(conversations.logs(self.file))]
        if not any(ending and ending.done for it in shown for *_, ending in it.turns):
            shown = [
                dataclasses.replace(it, turns=[(*turn[:3], turn[3] or Ending()) for turn in it.turns]) for it in shown
            ]
        return {it.task: it for it in shown}

    def tasks(self, split: str) -> Sequence[str]:
        scenes = {self.scene(task): it.origin[1] for task, it in self.played.items()}
        named = {self.scene(task) for task, it in self.played.items() if HELD_OUT.match(it.origin[1])}
        held = named or set(spread(list(scenes))[::_TESTED])
        if split not in ("train", "test") or len(held) == len(scenes):
            raise UserError(
                f"{self.file} needs tasks to train on, and others to test on. Its splits are train and test."
            )
        return [task for task in self.played if (self.scene(task) in held) == (split == "test")]

    def scene(self, task: str) -> str:
        """Conversations of one task resemble each other, and so are held out together."""
        return self.played[task].origin[0] or task

    def reset(self, task: str) -> Observation:
        return Observation(self.played[task].opening)

    def step(self, action: str) -> Observation:
        raise UserError("Logs cannot be played. Name a game in Env.name, or play in comap_jax:ImaginedEnvironment.")


def _logged(task: str, log: conversations.Log) -> Demonstration:
    """Without a reward for each turn, the outcome is that of the last call, or else of the last turn with a reply."""
    endings: list[Any] = [*log.endings, *[None] * len(log.turns)]
    if not log.endings:
        answered = [index for index, (_, reply) in enumerate(log.turns) if reply is not None]
        last = max((index for index in answered if calls_in(log.turns[index][0])), default=max(answered, default=0))
        endings[: last + 1] = *[Ending()] * last, log.outcome
    turns: list[Any] = [
        (None, action, reply, ending) for (action, reply), ending in zip(log.turns, endings, strict=False)
    ]
    won = bool(log.outcome and log.outcome.success)
    return Demonstration(task, log.opening, turns, won, origin=(log.task, log.split))
