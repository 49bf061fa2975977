"""Jobs that measure a world model and its agent more closely than playing does. They only ever reset and step."""

import dataclasses
import math
from typing import NamedTuple

from comap_jax.data.episode import ABSENT, Episode, Step
from comap_jax.data.history import History, command
from comap_jax.envs.endings import Ending
from comap_jax.rollout import moves
from comap_jax.rollout.episodes import Actor
from comap_jax.rollout.scheduler import Slot
from comap_jax.rollout.transcript import Transcript
from comap_jax.world_models.trained import write_outcome


class Verdict(NamedTuple):
    """Whether a decision was revised, and whether the draft's branch and the executed action's ended in success."""

    revised: bool
    draft_won: bool
    action_won: bool


async def predict_again(slot: Slot, episode: Episode, actor: Actor, hinted: bool = False) -> Episode:
    """The episode, with the present world model's predictions for its actions.

    When `hinted`, the prompt is the teacher's, which holds the real outcome.
    """
    steps, prompts = [], actor.prompts
    for history, step in History.along(prompts, episode):
        if hinted:
            prediction = await write_outcome(
                actor.prediction_context(slot), prompts, history.predicting(step.action, step.outcome)
            )
        else:
            prediction = await actor.predict(slot, history, step.action)
        steps.append(dataclasses.replace(step, action_prediction=prediction))
    return dataclasses.replace(episode, steps=tuple(steps))


async def predict_endings(slot: Slot, episode: Episode, actor: Actor) -> list[tuple[Ending, Ending]]:
    """The foreseen and the real ending of each step of an episode whose outcomes have been predicted."""
    return [
        (await actor.predict_ending(slot, history, step.action, step.action_prediction), Ending.read(step.ending.text))
        for history, step in History.along(actor.prompts, episode)
        if step.ending
    ]


async def try_drafts(slot: Slot, episode: Episode, actor: Actor) -> tuple[Episode, list[Verdict]]:
    """A finished episode with its drafts' real outcomes, and how each decision would have ended either way.

    A rejected draft is tried by playing up to it again, and the agent then plays on from it. It is left out if the
    game goes another way.
    """
    transcript = Transcript(actor.prompts, actor.language, episode.task, episode.opening.text, prepared=True)
    steps, verdicts = [], []
    for step in episode.steps:
        outcome, drafted = step.outcome, command(transcript.history, step.draft)
        if not step.revised:
            verdicts.append(Verdict(False, episode.success, episode.success))
        elif await _play_again(slot, transcript):
            seen, branch = await slot.call(moves.step, drafted.text), transcript.fork()
            outcome, won = transcript.as_foreseen(seen.text, Ending.of(seen)), seen.success
            branch.record(Step(drafted), seen.text)
            if not seen.done and len(branch.steps) < actor.max_steps:
                branch.offer(seen.admissible)
                following = await actor.decide(slot, branch, episode.task)
                won = (await actor.play_out(slot, branch, episode.task, following.action))[-1].success
            verdicts.append(Verdict(True, won, episode.success))
        else:
            outcome = ABSENT
        steps.append(dataclasses.replace(step, draft_outcome=outcome))
        transcript.record(step, step.observation.text)
    return dataclasses.replace(episode, steps=tuple(steps)), verdicts


async def _play_again(slot: Slot, transcript: Transcript) -> bool:
    replies = await slot.call(moves.replay, transcript.task, [step.action.text for step in transcript.steps])
    return [seen.text for seen in replies] == [step.observation.text for step in transcript.steps]


async def imagine(slot: Slot, actor: Actor, task: str, seed: str) -> tuple[bool, bool]:
    """Whether the agent solves a task inside its world model, and whether those actions solve it for real."""
    transcript, solved = await actor.imagine(slot, task, (await slot.call(moves.reset, task)).text, seed)
    replayed = await slot.call(moves.replay, task, [step.action.text for step in transcript.steps])
    return solved, replayed[-1].success


async def behaviour_consistency(slot: Slot, actor: Actor, episode: Episode) -> list[float]:
    """For each predicted step, exp(-|l(predicted) - l(real)|), where l scores the action that followed."""
    policy, scores = actor.policy(slot, seed=""), []
    for (history, step), following in zip(History.along(actor.prompts, episode), episode.steps[1:], strict=False):
        if not step.action_prediction:
            continue
        as_predicted = dataclasses.replace(step, observation=actor.prompts.observation(step.action_prediction.text))
        predicted, real = history.after(as_predicted), history.after(step)
        gap = 0.0
        if predicted.turns != real.turns:
            gap = await policy.likelihood(predicted, following.action) - await policy.likelihood(real, following.action)
        scores.append(math.exp(-abs(gap)))
    return scores
