"""Compares a state's listed actions by where they lead, and labels the draft with the better ones."""

import collections
import dataclasses
import math
import random
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from comap_jax.data.episode import Episode, Step
from comap_jax.data.history import History
from comap_jax.data.prompts import Prompts
from comap_jax.envs.endings import Ending
from comap_jax.envs.protocol import Language
from comap_jax.objectives.policy import CHANCES, FAVOURED
from comap_jax.rollout.labels import labelled

#: An opening, and each action and reply since.
_State = tuple[str, tuple[tuple[str, str], ...]]
#: An action's worth lies between 0, for a loss, and 1. This is its worth when nothing is known of what follows.
#: It is low, so that the few wins that are found stand out.
_UNKNOWN = 0.1
#: Where some action loses, the best may be a lucky guess. So one that plays on keeps this share of the best's worth.
_CAUTION = 0.5
#: The worth of a loss that is only foreseen. At 0, a world model that expects every action to lose, as it does while
#: most do, would stop the policy from trying another.
_DOUBTED = 0.04
#: What each step between an action and a reward keeps of the worth above that.
_DISCOUNT = 0.8
#: The share of its worth that an action keeps if it is refused, or repeats an earlier action and reply.
_WASTED = 0.1
#: In a group that never wins, this much of an even choice is added to the policy's own, so that it explores.
_EXPLORATION = 0.3
#: The favoured actions are this many draws, which bounds the tokens that a state costs to learn.
_DRAWS = 6


class Option(NamedTuple):
    """The policy's chance of drafting an action, and its real or predicted outcome."""

    chance: float
    reply: str
    ending: Ending
    foreseen: bool = False


class Outlooks:
    """The options at each state that one group's episodes reach."""

    def __init__(self, language: Language, max_steps: int) -> None:
        self._language, self._max_steps = language, max_steps
        self._owners: dict[_State, str] = {}
        self._options: dict[_State, dict[str, Option]] = collections.defaultdict(dict)

    def claim(self, history: History, episode: str) -> bool:
        """Whether this episode is the one to look ahead from here. One that is played again keeps its claims."""
        return self._owners.setdefault(_state(history), episode) == episode

    def add(self, history: History, options: Mapping[str, Option]) -> None:
        self._options[_state(history)] |= options

    def labelled(self, episodes: Sequence[Episode], prompts: Prompts, seed: str) -> list[Episode]:
        """The group's episodes. The first to reach a state teaches the draft there, and all teach reflection."""
        decisions = [list(History.along(prompts, episode)) for episode in episodes]
        for history, step in (pair for own in decisions for pair in own if pair[0].listed):
            options, action = self._options[_state(history)], step.action.text
            if action in options or action == step.draft.text:
                chance = options[action].chance if action in options else math.exp(sum(step.draft.log_probs))
                options[action] = Option(chance, step.observation.text, Ending.read(step.ending.text))
        worths, rng, taught = self._worths(), random.Random(seed), set[_State]()
        exploration = max(_EXPLORATION * statistics.fmean(not episode.success for episode in episodes), 1e-6)

        def label(history: History, step: Step) -> Step:
            if not history.listed or not any((worth := worths.get(state := _state(history), {})).values()):
                return step
            options, best = self._options[state], max(worth.values())
            shares = _favoured(options, worth, even := exploration / len(options))
            if state not in taught:
                taught.add(state)
                # A state that may be lost already would teach never to finish, so it weighs only what is at stake.
                stake = max(best, statistics.fmean(it.ending.lost for it in options.values()))
                drawn = _drawn(shares, rng)
                step = step.with_extra(FAVOURED, [(action, stake * share) for action, share in drawn])
                step = step.with_extra(CHANCES, (even, {action: options[action].chance for action, _ in drawn}))
            if step.expert or step.draft.text not in worth:
                return step
            good = [action for action in worth if worth[action] >= min(_UNKNOWN, best / 2)]
            if step.draft.text in good:
                return labelled(step, False, prompts.listed(step.draft.text))
            if best <= _DOUBTED:  # Every other action is expected to lose too.
                return labelled(step, True)
            return labelled(step, True, prompts.listed(max(good, key=shares.__getitem__)))

        return [
            dataclasses.replace(episode, steps=tuple(label(*pair) for pair in own))
            for episode, own in zip(episodes, decisions, strict=True)
        ]

    def _worths(self) -> dict[_State, dict[str, float]]:
        """From the latest states back. An action after which the game goes on is worth the best that follows it."""
        rewards = [0.0, *(it.ending.reward for options in self._options.values() for it in options.values())]
        most, spread = max(rewards), max(rewards) - min(rewards)
        worths: dict[_State, dict[str, float]] = {}
        refusals = collections.defaultdict[str, list[bool]](list)
        for (_, past), options in self._options.items():
            done = {action for action, reply in past if not self._language.refuses(reply)}
            for action in options.keys() - done:  # Being refused a second time says nothing of the first.
                refusals[action].append(self._language.refuses(options[action].reply))

        def worth(state: _State, action: str, option: Option) -> float:
            (opening, past), ending = state, option.ending
            earned = ending.reward / most if ending.reward > 0 else float(ending.success)
            if ending.done or len(past) + 1 >= self._max_steps:
                return max(earned, _DOUBTED * (option.foreseen and ending.done))
            best = max(worths.get((opening, (*past, (action, option.reply))), {}).values(), default=_UNKNOWN)
            later = min(best, _UNKNOWN + _DISCOUNT * (best - _UNKNOWN))
            # What follows was seen only for the actions played. It must not make up for a reward that they missed.
            on_offer = max(it.ending.reward for it in self._options[state].values() if not it.ending.done)
            if missed := on_offer - ending.reward:
                later = max(later * (1 - missed / spread), min(later, _UNKNOWN) * (_WASTED if ending.reward < 0 else 1))
            if earned:
                return max(later, _UNKNOWN + earned * (1 - _UNKNOWN))
            if self._language.refuses(option.reply) or (action, option.reply) in past:
                return later * _WASTED
            # What most states refuse would be unlearnt in all of them. Where it is accepted, it is likely the way on.
            rarity = statistics.fmean(refusals[action] or [0])
            return max(later, _UNKNOWN + rarity * (1 - _UNKNOWN)) if rarity > 0.5 and later >= _UNKNOWN else later

        for state in sorted(self._options, key=lambda state: -len(state[1])):
            options = self._options[state]
            own = worths[state] = {action: worth(state, action, option) for action, option in options.items()}
            if any(option.ending.lost for option in options.values()):
                least, going_on = _CAUTION * max(own.values()), (it for it in own if not options[it].ending.done)
                own |= {action: max(own[action], least) for action in going_on if own[action] >= _UNKNOWN}
        return worths


def _state(history: History) -> _State:
    return history.task, history.past


def _favoured(options: Mapping[str, Option], worth: Mapping[str, float], even: float) -> dict[str, float]:
    """The policy's own choice, weighted by each action's worth. Learning it raises log E[worth].

    To learn the best action alone would teach guessing: where the facts are hidden, some guess always wins at once.
    """
    weights = {action: (option.chance + even) * worth[action] for action, option in options.items()}
    return {action: weight / sum(weights.values()) for action, weight in weights.items()}


def _drawn(shares: Mapping[str, float], rng: random.Random) -> list[tuple[str, float]]:
    """The same shares on average, in multiples of 1 / `_DRAWS`, by systematic sampling."""
    reached, drawn = rng.random(), []
    for action, share in shares.items():
        if count := math.floor(reached + share * _DRAWS) - math.floor(reached):
            drawn.append((action, count / _DRAWS))
        reached += share * _DRAWS
    return drawn
