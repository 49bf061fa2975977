"""Turns episodes into decisions to learn from. No other part of training reads a reward or a success flag."""

import collections
import dataclasses
import functools
import itertools
import random
import statistics
from collections.abc import Hashable, Iterable, Iterator, Sequence

from comap_jax.data.episode import Episode
from comap_jax.data.history import History
from comap_jax.data.prompts import Prompts
from comap_jax.objectives.term import Decision
from comap_jax.settable import Share


@dataclasses.dataclass(frozen=True)
class Advantages:
    #: With False, nothing after the warm-up reads rewards or success.
    use_rewards: bool = True
    #: Learn better actions only from episodes that succeeded, although a label is proven in any.
    success_filter: bool = False
    #: Discounts rewards by their delay. Below 1, a quicker success is a better one.
    discount: Share = 0.95
    #: The weight of GiGPO's advantage among a group's steps that follow the same observation.
    step_weight: float = 0.0
    #: With False, an advantage is not divided by its group's standard deviation (Dr. GRPO).
    divide_by_spread: bool = True
    #: With False, every sampled token weighs the same, and not every episode (Dr. GRPO, DAPO).
    divide_by_length: bool = True
    #: Groups with no advantage do not dilute the policy gradient (DAPO). Other terms still learn from them.
    drop_flat_groups: bool = False


def estimate(episodes: Sequence[Episode], settings: Advantages) -> list[list[float]]:
    """Each step's advantage within its group. Greedy episodes, and those that saw the future or that an expert
    steered, take no part."""
    result = [[0.0] * len(episode.steps) for episode in episodes]
    if not settings.use_rewards:
        return result
    whole: dict[Hashable, list[tuple[float, int]]] = collections.defaultdict(list)
    by_state: dict[Hashable, list[tuple[float, int, int]]] = collections.defaultdict(list)
    for i, episode in enumerate(episodes):
        if episode.temperature == 0 or any(step.saw_outcome or step.overruled for step in episode.steps):
            continue
        backwards = (step.reward for step in reversed(episode.steps))
        returns = list(itertools.accumulate(backwards, lambda later, reward: reward + settings.discount * later))[::-1]
        whole[episode.task, episode.group].append((returns[0] if returns else 0.0, i))
        states = (episode.opening, *(step.observation for step in episode.steps))
        for t, (state, value) in enumerate(zip(states, returns, strict=False)):
            by_state[episode.task, episode.group, state.text].append((value, i, t))

    compared = functools.partial(standardise, divide=settings.divide_by_spread)
    for members in whole.values():
        for advantage, (_, i) in zip(compared([member[0] for member in members]), members, strict=True):
            result[i] = [advantage] * len(result[i])
    for visits in by_state.values() if settings.step_weight else ():
        for advantage, (_, i, t) in zip(compared([visit[0] for visit in visits]), visits, strict=True):
            result[i][t] += settings.step_weight * advantage
    return result


def standardise(values: Sequence[float], divide: bool = True) -> list[float]:
    if len(set(values)) < 2:
        return [0.0] * len(values)
    mean, spread = statistics.fmean(values), statistics.pstdev(values)
    return [(value - mean) / (spread + 1e-6 if divide else 1) for value in values]


def sampled_tokens(episode: Episode) -> int:
    """A listed action is one choice, however it is spelt."""
    samples = ((step, text) for step in episode.steps for text in (step.draft, step.refined) if text)
    return sum(1 if step.listed else len(text.ids) for step, text in samples)


def weight_of_each(scored: Iterable[tuple[Episode, Sequence[float]]], settings: Advantages, batch: int) -> float:
    """One weight for all a step's episodes in a policy gradient, with which `batch` decisions weigh about 1."""
    groups = [
        [(len(advantages), sampled_tokens(episode), any(advantages)) for episode, advantages in members]
        for _, members in itertools.groupby(scored, lambda pair: pair[0].group)
    ]
    kept = [own for group in groups if any(moved for *_, moved in group) for own in group]
    weight = statistics.fmean([steps for steps, _, moved in kept if moved] or [1]) / batch
    if kept and settings.drop_flat_groups:
        weight *= sum(steps for group in groups for steps, *_ in group) / sum(steps for steps, *_ in kept)
    if kept and not settings.divide_by_length:
        weight /= max(1, statistics.fmean(tokens for _, tokens, _ in kept))
    return weight


def decisions(
    episode: Episode,
    step_advantages: Sequence[float],
    prompts: Prompts,
    settings: Advantages,
    rng: random.Random,
    episode_weight: float = 1.0,
) -> Iterator[Decision]:
    """`episode_weight` is the whole episode's in a policy gradient or, without `divide_by_length`, each token's."""
    won = settings.use_rewards and episode.success
    passes = not (settings.use_rewards and settings.success_filter) or episode.success
    sampled = sampled_tokens(episode) if settings.divide_by_length else 1
    for (history, step), advantage in zip(History.along(prompts, episode), step_advantages, strict=True):
        yield Decision(
            history,
            step,
            episode.temperature,
            advantage,
            episode_length=len(episode.steps),
            trusted=passes or bool(step.expert),
            chance=rng.random(),
            won=won,
            imagined=episode.imagined,
            token_weight=episode_weight / max(sampled, 1),
        )
