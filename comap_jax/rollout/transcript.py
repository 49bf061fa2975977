"""The growing record of an episode."""

import dataclasses

from comap_jax.data.episode import Episode, Step
from comap_jax.data.prompts import History, Prompts
from comap_jax.envs.protocol import Facts, Language, Observation


class Transcript:
    """An episode being played: its steps, its history, and what the player has come to believe."""

    def __init__(self, prompts: Prompts, language: Language, task: str, first: str) -> None:
        self.language, self.task = language, task
        self.opening = prompts.opening(language.opening(first))
        self.history = History(prompts, prompts.body(self.opening))
        self.known: Facts = language.facts(frozenset(), self.opening.text)
        self.steps: list[Step] = []
        self._believed = {self.known}
        self._tried: set[tuple[Facts, str]] = set()

    def makes_progress(self, outcome: Observation) -> bool:
        """Whether an outcome leads to beliefs never held before. Failures and loops do not."""
        return self.language.facts(self.known, outcome.text) not in self._believed

    def record(self, step: Step, text: str, reward: float) -> None:
        attempt = (self.known, self.language.canonical(step.action.text))
        observation = self.history.prompts.observation(text)
        step = dataclasses.replace(step, observation=observation, reward=float(reward), repeated=attempt in self._tried)
        self.steps.append(step)
        self.history = self.history.after(step)
        self.known = self.language.facts(self.known, text)
        self._believed.add(self.known)
        self._tried.add(attempt)

    def episode(self, success: bool, **details: int | float) -> Episode:
        return Episode(self.task, self.opening, tuple(self.steps), bool(success), **details)  # type: ignore[arg-type]
