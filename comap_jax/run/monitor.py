"""Says after each step whether the run is learning, and stops one that has long had nothing to learn from."""

import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

from comap_jax.errors import UserError
from comap_jax.evaluation.collected import step_metrics
from comap_jax.experiment.plan import RunStep
from comap_jax.objectives.policy import PolicyGradient
from comap_jax.run.resources import OpenRun
from comap_jax.storage.metrics_log import seconds_of

#: What a step's episodes may hold for the policy to learn from.
_LESSONS = ("groups_with_advantage", "better_actions", "imagined_episodes", "expert_queries")


class Cadence:
    """A job that is due every so many seconds."""

    def __init__(self, seconds: float, at_once: bool = False) -> None:
        self._seconds, self._last = seconds, -math.inf if at_once else time.monotonic()

    def is_due(self) -> bool:
        if due := time.monotonic() - self._last >= self._seconds:
            self._last = time.monotonic()
        return due


def recorded(run: OpenRun, step: RunStep, learning: Iterator[int]) -> Iterator[int]:
    """The step's updates, which are followed by its line of the log."""
    yield from learning
    shards, updates = (run.log.of_step(event, step.number) for event in ("collect", "train"))
    idle = step.objective.has(PolicyGradient) and not any(it.get(name) for it in shards for name in _LESSONS)
    figures = step_metrics(shards, updates) | ({"entropy": None} if step.imitates else {})
    figures |= {"idle_steps": _before(run, step).get("idle_steps", 0) + 1 if idle else 0}
    figures["step_seconds"] = seconds_of(shards + updates)
    run.log.record("step", step.split, step.number, 0, figures)
    run.console.step(step.number, len(run.plan), figures)


def has_learnt_all(run: OpenRun, step: RunStep) -> bool:
    """A run that wins every episode ends with its round. One that is stuck short of that is refused."""
    last, patience = _before(run, step), run.experiment.run.patience
    if patience is None or (idle := last.get("idle_steps", 0)) < patience:
        return False
    nothing = f"For {idle} steps, each task's episodes have all earned the same, so there was nothing to learn from"
    if last["success_rate"] < 0.5:
        run.log.flush()
        raise UserError(
            f"{nothing}: the reward is {last['reward']:.3g}, and {last['invalid_rate']:.0%} of actions are invalid. "
            "List the game's actions, give it a partial reward or easier tasks, or raise Rounds.group_size. "
            "To go on as it is, set Run.patience = None."
        )
    if step.index == 0:
        run.console.say(f"{nothing}: the agent wins them. The run ends here, unless Run.patience is None.")
    return step.index == 0


def _before(run: OpenRun, step: RunStep) -> Mapping[str, Any]:
    return next(iter(run.log.of_step("step", step.number - 1)), {})
