"""Scores a world model on logged conversations that it has not seen, for each tool and beside two baselines."""

import collections
import dataclasses
import functools
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from comap_jax.data.episode import Episode
from comap_jax.data.history import History
from comap_jax.envs.endings import Ending
from comap_jax.envs.protocol import Language
from comap_jax.envs.shared.calls import calls_in
from comap_jax.evaluation.metrics import calibration, mean
from comap_jax.rollout.demonstrations import transcribe
from comap_jax.rollout.episodes import Actor
from comap_jax.rollout.moves import Demonstration
from comap_jax.rollout.scheduler import Slot
from comap_jax.world_models.agreement import exact_match, token_f1

#: The nearest call is sought among this many of a tool's.
_MOST_COMPARED = 4096


class Outcome(NamedTuple):
    reply: str
    #: It ends the conversation in a loss.
    lost: bool


class _Case(NamedTuple):
    tool: str
    #: The words of the call, and those that were read last before it.
    words: tuple[frozenset[str], ...]
    real: Outcome


def _scored(shown: Demonstration, calls_alone: bool) -> list[int]:
    turns = enumerate(shown.turns)
    return [at for at, (_, action, reply, _) in turns if reply is not None and (calls_in(action) or not calls_alone)]


def _cases(shown: Demonstration, calls_alone: bool) -> Iterator[_Case]:
    for at in _scored(shown, calls_alone):
        (_, action, reply, ending), latest = shown.turns[at], shown.turns[at - 1][2] if at else shown.opening
        words = tuple(frozenset(re.findall(r"\w+", str(text).lower())) for text in (action, latest))
        tool = next((it.name for it in calls_in(action)), "(text)")
        yield _Case(tool, words, Outcome(reply or "", (ending or Ending()).lost))


@dataclasses.dataclass(frozen=True)
class LoggedScores:
    """Where the logs have tool calls, those alone are scored."""

    trained_on: Sequence[Demonstration]
    language: Language

    @functools.cached_property
    def _calls_alone(self) -> bool:
        return any(_scored(it, calls_alone=True) for it in self.trained_on)

    async def predict(self, slot: Slot, actor: Actor, shown: Demonstration) -> Episode:
        """The episode of `shown`, with a prediction for each action that is scored, and the extra "lost"."""
        episode = transcribe(shown, actor.prompts, self.language)
        steps, scored = list(episode.steps), _scored(shown, self._calls_alone)
        for at, (history, step) in enumerate(History.along(actor.prompts, episode)):
            if at in scored:
                reply = await actor.predict(slot, history, step.action)
                lost = (await actor.predict_ending(slot, history, step.action, reply)).lost
                steps[at] = dataclasses.replace(step, action_prediction=reply).with_extra("lost", lost)
        return dataclasses.replace(episode, steps=tuple(steps))

    def of(self, tested: Sequence[Demonstration], predicted: Sequence[Episode]) -> dict[str, Any]:
        known = collections.defaultdict[str, list[_Case]](list)
        for case in self._all(self.trained_on):
            known[case.tool].append(case)
        cases, steps = self._all(tested), [step for it in predicted for step in it.steps if step.action_prediction]
        commonest = {tool: statistics.mode(it.real for it in own) for tool, own in known.items()}
        guesses = {
            "world_model": [Outcome(step.action_prediction.text, step.extra("lost")) for step in steps],
            "commonest": [commonest.get(case.tool, Outcome("", False)) for case in cases],
            "nearest": [_nearest(case, known[case.tool][:_MOST_COMPARED]) for case in cases],
        }

        def scores(tool: str | None) -> dict[str, Any]:
            pairs = {name: zip(own, cases, strict=True) for name, own in guesses.items()}
            return {
                name: self._scores([(it, of.real) for it, of in own if tool in (None, of.tool)])
                for name, own in pairs.items()
            }

        forecasts = [
            (it.action_prediction.confidence, exact_match(it.action_prediction.text, it.observation.text))
            for it in steps
        ]
        by_tool = {tool: scores(tool) for tool in sorted({case.tool for case in cases})}
        return scores(None) | {"by_tool": by_tool, "calibration": calibration(forecasts), "episodes": len(tested)}

    def _all(self, shown: Iterable[Demonstration]) -> list[_Case]:
        return [case for it in shown for case in _cases(it, self._calls_alone)]

    def _scores(self, pairs: Sequence[tuple[Outcome, Outcome]]) -> dict[str, Any]:
        """An alarm is a foreseen loss or error. It is false if neither came."""
        alarms: dict[str, list[bool]] = {"losses": [], "errors": [], "others": []}
        for guess, real in pairs:
            kind = "losses" if real.lost else "errors" if self.language.refuses(real.reply) else "others"
            alarms[kind].append(guess.lost or self.language.refuses(guess.reply))
        shares = (mean(own) if own else None for own in alarms.values())
        return {
            "exact_match": mean(exact_match(guess.reply, real.reply) for guess, real in pairs),
            "token_f1": mean(token_f1(guess.reply, real.reply) for guess, real in pairs),
            **dict(zip(("losses_foreseen", "errors_foreseen", "false_alarms"), shares, strict=True)),
            **{"calls": len(pairs), "losses": len(alarms["losses"]), "errors": len(alarms["errors"])},
        }


def _nearest(case: _Case, known: Sequence[_Case]) -> Outcome:
    """By the share of words that the calls have in common, plus that of the texts before them."""

    def likeness(other: _Case) -> float:
        return sum(
            len(ours & theirs) / (len(ours | theirs) or 1) for ours, theirs in zip(case.words, other.words, strict=True)
        )

    return max(known, key=likeness).real if known else Outcome("", False)
