"""Scores computed from recorded episodes. docs/evaluation.md defines them."""

import collections
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from comap_jax.data.episode import ABSENT, UNKNOWN, Episode, Step
from comap_jax.envs.endings import Ending
from comap_jax.envs.protocol import Facts, Language, Observation
from comap_jax.evaluation.intervals import wilson
from comap_jax.evaluation.replays import Verdict
from comap_jax.world_models.agreement import delta_f1, exact_match, token_f1
from comap_jax.world_models.beliefs import Beliefs

_BINS = 10


def mean(values: Iterable[float]) -> float:
    return statistics.fmean(list(values) or [0.0])


def agent_metrics(episodes: Sequence[Episode], language: Language, typed: bool = True) -> dict[str, Any]:
    """Imported episodes are not `typed`: they have no task of the benchmark's."""
    steps, by_type = [step for episode in episodes for step in episode.steps], collections.defaultdict(list)
    for episode in episodes if typed else ():
        by_type[language.task_type(episode.task)].append(episode)
    return _success(episodes) | {
        "score": mean(language.episode_score([step.reward for step in episode.steps]) for episode in episodes),
        "steps": mean(len(episode.steps) for episode in episodes),
        "invalid_rate": mean(language.refuses(step.observation.text) for step in steps),
        "revisions": sum(step.revised for step in steps),
        "revision_rate": mean(step.revised for step in steps),
        "tokens_per_decision": mean(step.tokens_written + step.search_tokens for step in steps),
        "environment_steps": mean(sum(1 + step.search_steps for step in episode.steps) for episode in episodes),
        "by_type": {name: _success(by_type[name]) for name in sorted(by_type)},
    }


def _success(episodes: Sequence[Episode]) -> dict[str, Any]:
    return {
        "success_rate": mean(episode.success for episode in episodes),
        "success_interval": wilson(sum(episode.success for episode in episodes), len(episodes)),
        "episodes": len(episodes),
    }


def world_model_metrics(episodes: Sequence[Episode], language: Language) -> dict[str, Any]:
    """Over executed actions, and the rejected drafts whose real outcomes are known."""
    transitions = [
        (beliefs.known, prediction, real.text)
        for beliefs, step in _believing(episodes, language)
        for prediction, real in (
            (step.action_prediction, step.outcome),
            (step.prediction, step.draft_outcome if step.draft_was_probed else ABSENT),
        )
        if prediction and real
    ]
    commonest = statistics.mode([real for _, _, real in transitions] or [""])
    confidences = [(it.confidence, exact_match(it.text, real)) for _, it, real in transitions if it.log_probs]
    return _agreement([(known, guess.text, real) for known, guess, real in transitions], language) | {
        "transitions": len(transitions),
        "baseline": _agreement([(known, commonest, real) for known, _, real in transitions], language),
        "calibration": calibration(confidences),
    }


def _agreement(transitions: Sequence[tuple[Facts, str, str]], language: Language) -> dict[str, Any]:
    return {
        "exact_match": mean(exact_match(guess, real) for _, guess, real in transitions),
        "token_f1": mean(token_f1(guess, real) for _, guess, real in transitions),
        "delta_f1": mean(delta_f1(language, *transition) for transition in transitions),
    }


def reflection_metrics(episodes: Sequence[Episode], language: Language) -> dict[str, Any]:
    """What revisions were worth, and whether p knew a useless draft. It reads the steps that have a `draft_outcome`."""
    verdicts, forecasts = dict.fromkeys(("helped", "harmed", "neutral"), 0), []
    for beliefs, step in _believing(episodes, language):
        if not step.draft_outcome:
            continue
        draft, executed = (beliefs.worth(Observation(t.text)).progress for t in (step.draft_outcome, step.observation))
        if step.revised:
            verdicts["neutral" if draft == executed else "helped" if executed else "harmed"] += 1
        if step.p != UNKNOWN:
            forecasts.append((step.p, not draft))
    return verdicts | {"calibration": calibration(forecasts)}


def revision_metrics(verdicts: Sequence[Verdict]) -> dict[str, float | None]:
    """The paper's unnecessary and harmful revision rates, and its beneficial-revision precision."""
    good, revised = [it for it in verdicts if it.draft_won], [it for it in verdicts if it.revised]
    return {
        "urr": mean(it.revised for it in good) if good else None,
        "hrr": mean(it.revised and not it.action_won for it in good) if good else None,
        "brp": mean(it.action_won and not it.draft_won for it in revised) if revised else None,
    }


def ending_metrics(pairs: Sequence[tuple[Ending, Ending]]) -> dict[str, float]:
    """From each step's foreseen and real ending. Most steps end nothing, so ends are scored by F1."""
    ends = sum(foreseen.done + real.done for foreseen, real in pairs)
    right = sum(real.done and (foreseen.done, foreseen.success) == (True, real.success) for foreseen, real in pairs)
    return {
        "end_f1": 2 * right / ends if ends else 1.0,
        "reward_error": mean(abs(foreseen.reward - real.reward) for foreseen, real in pairs),
    }


def calibration(forecasts: Sequence[tuple[float, bool]]) -> dict[str, Any]:
    """The expected calibration error of probabilities, and each bin's mean forecast, frequency and size."""
    binned = collections.defaultdict(list)
    for probability, happened in forecasts:
        binned[min(int(probability * _BINS), _BINS - 1)].append((probability, happened))
    bins = [[*map(mean, zip(*binned[index], strict=True)), len(binned[index])] for index in sorted(binned)]
    error = sum(abs(forecast - frequency) * size for forecast, frequency, size in bins) / (len(forecasts) or 1)
    return {"error": error, "bins": bins}


def consistency(real: Sequence[Episode], imagined: Sequence[tuple[bool, bool]]) -> dict[str, Any]:
    """`imagined` says of each task whether it was solved inside the world model, and by those actions for real."""
    solved, replayed = mean(episode.success for episode in real), mean(truly for _, truly in imagined)
    ratio = replayed / solved if solved else None
    return {"real": solved, "wm": mean(inside for inside, _ in imagined), "w2r": replayed, "ratio": ratio}


def _believing(episodes: Iterable[Episode], language: Language) -> Iterator[tuple[Beliefs, Step]]:
    """Each step, with what its actor believed before it."""
    return (pair for episode in episodes for pair in Beliefs.along(language, episode))
