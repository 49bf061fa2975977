"""Scores computed from recorded episodes."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from comap_jax.data.episode import Episode
from comap_jax.envs.protocol import Language
from comap_jax.world_models.agreement import delta_f1, exact_match


def _mean(values: Iterable[float]) -> float:
    return statistics.fmean(list(values) or [0.0])


def agent_metrics(episodes: Sequence[Episode]) -> dict[str, Any]:
    steps = [step for episode in episodes for step in episode.steps]
    return {
        "success_rate": _mean(episode.success for episode in episodes),
        "episodes": len(episodes),
        "steps": _mean(len(episode.steps) for episode in episodes),
        "revisions": sum(step.revised for step in steps),
        "revision_rate": _mean(step.revised for step in steps),
    }


def world_model_metrics(episodes: Sequence[Episode], language: Language) -> dict[str, Any]:
    """Over executed actions. A transition that an episode repeats counts once, or loops would inflate the scores."""
    matches, overlaps = [], []
    for episode in episodes:
        known = language.facts(frozenset(), episode.opening.text)
        for step in episode.steps:
            predicted, real = step.action_prediction, step.observation
            if predicted and not step.repeated:
                matches.append(exact_match(predicted.text, real.text))
                overlaps.append(delta_f1(language, known, predicted.text, real.text))
            known = language.facts(known, real.text)
    return {"exact_match": _mean(matches), "delta_f1": _mean(overlaps), "transitions": len(matches)}
