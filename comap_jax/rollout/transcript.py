"""The growing record of an episode."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

from comap_jax.data.episode import ABSENT, Episode, Step, Text
from comap_jax.data.history import History
from comap_jax.data.prompts import Prompts
from comap_jax.envs.endings import Ending
from comap_jax.envs.protocol import Facts, Language
from comap_jax.grids import split_grid
from comap_jax.world_models.beliefs import Beliefs, as_target


class Transcript:
    """An episode being played: its steps, its history, and what the actor has come to believe."""

    def __init__(self, prompts: Prompts, language: Language, task: str, first: str, prepared: bool = False) -> None:
        """If `prepared`, the first observation is already as a model reads it."""
        self.language, self.task = language.for_opening(first), task
        self.opening = prompts.opening(first if prepared else language.opening(first))
        self.history = History.of(prompts, self.opening)
        self.beliefs = Beliefs.of(self.language, self.opening.text)
        self.steps: list[Step] = []
        self.scratch: dict[str, Any] = {}
        self._tried: set[tuple[Facts, str]] = set()

    def as_foreseen(self, reply: str, ending: Ending | None = None) -> Text:
        """A real reply, in the form that predictions take."""
        return self.history.prompts.observation(self._foreseen(reply, ending))

    def _foreseen(self, reply: str, ending: Ending | None) -> str:
        settings = self.history.prompts.settings
        if settings.target != "observation":
            return as_target(settings.target, self.beliefs.known, self.beliefs.after(reply).known)
        if not settings.grids or split_grid(reply)[1] or not (grid := split_grid(self.history.latest_drawing)[1]):
            return reply
        # Whether a move is blocked, or is fatal, is learnt far sooner cell by cell than as a reply's first word.
        return grid if self.language.refuses(reply) else f"{grid}\n{reply}" if ending and ending.done else reply

    def offer(self, actions: Sequence[str]) -> None:
        """Holds the next decision to the actions that the game lists, if the settings say so."""
        settings = self.history.prompts.settings
        if settings.listed_actions and self.language.lists_every_action and not settings.thought_tokens:
            self.history = self.history.listing(actions)

    def fork(self) -> "Transcript":
        """A copy to play on from, without what the agent has noted."""
        other = copy.copy(self)
        other.steps, other.scratch, other._tried = list(self.steps), {}, set(self._tried)
        return other

    def record(self, step: Step, text: str | None, ending: Ending | None = None) -> None:
        """An imported demonstration may lack its last reply, and says nothing of rewards."""
        attempt = (self.beliefs.known, self.language.canonical(step.action.text))
        observation = ABSENT if text is None else self.history.prompts.observation(text)
        foreseen = self._foreseen(observation.text, ending) if observation else ""
        state = ABSENT if foreseen == observation.text else self.history.prompts.observation(foreseen)
        step = dataclasses.replace(
            step,
            observation=observation,
            state=state,
            reward=ending.reward if ending else 0.0,
            ending=self.history.prompts.ending(ending) if ending else ABSENT,
            repeated=attempt in self._tried,
        )
        self.steps.append(step)
        self.history = self.history.after(step)
        self.beliefs = self.beliefs.after(observation.text)
        self._tried.add(attempt)

    def episode(self, success: bool, **details: int | float) -> Episode:
        return Episode(self.task, self.opening, tuple(self.steps), bool(success), **details)  # type: ignore[arg-type]
