"""The episode loop, and the other jobs that the scheduler runs."""

import dataclasses
import functools

from comap_jax.agents.agent import Agent, Turn
from comap_jax.agents.policy import Decoding, Policy, command
from comap_jax.data.episode import Episode, Step, Text
from comap_jax.data.prompts import Prompts
from comap_jax.envs.protocol import Language
from comap_jax.models.roles import POLICY, WORLD_MODEL
from comap_jax.rollout import moves
from comap_jax.rollout.coach import Brief, Coach
from comap_jax.rollout.scheduler import Seat
from comap_jax.rollout.transcript import Transcript
from comap_jax.world_models.trained import TrainedWorldModel


@dataclasses.dataclass(frozen=True)
class Player:
    """An agent, and the terms on which it plays. With no `brief` it only ever resets and steps."""

    agent: Agent
    prompts: Prompts
    language: Language
    decoding: Decoding
    max_steps: int
    brief: Brief | None = None
    #: Record a prediction for every executed action, to score or distil the world model.
    predict_actions: bool = True

    async def play(self, seat: Seat, task: str, seed: str, group: int = 0) -> Episode:
        seen = await seat.call(moves.reset, task)
        transcript = Transcript(self.prompts, self.language, task, seen.text)
        coach = Coach(self.brief, seat, transcript, seed) if self.brief else None
        gates_states = coach and coach.brief.snapshots and coach.brief.settings.act_on_gated_states
        world_model = _world_model(seat)

        while not seen.done and len(transcript.steps) < self.max_steps:
            history = transcript.history
            policy = Policy(functools.partial(seat.generate, POLICY), self.decoding, f"{seed}/{len(transcript.steps)}")
            turn = Turn(history, policy, world_model, self.language)
            if coach:
                turn = dataclasses.replace(
                    turn, explore=coach.explores(), state_gate=coach.gate_state if gates_states else None
                )
                step, seen = await coach.play(await self.agent.decide(turn))
            else:
                step = await self.agent.decide(turn)
                seen = await seat.call(moves.step, step.action.text)
            if self.predict_actions:
                kept = step.prediction and step.action.ids == command(history, step.draft).ids
                prediction = step.prediction if kept else await world_model.predict(history, step.action)
                step = dataclasses.replace(step, action_prediction=prediction)
            transcript.record(step, seen.text, seen.reward)

        queries = coach.expert_queries if coach else 0
        return transcript.episode(
            seen.success, group=group, temperature=self.decoding.temperature, expert_queries=queries
        )


def transcribe(demonstration: moves.Demonstration, prompts: Prompts, language: Language) -> Episode:
    """A demonstration as an episode whose every step is labelled with the expert's action."""
    transcript = Transcript(prompts, language, demonstration.task, demonstration.opening)
    for expert, action, text, reward in demonstration.turns:
        transcript.record(Step(prompts.action(action), expert=prompts.action(expert)), text, reward)
    return transcript.episode(demonstration.success, expert_queries=demonstration.expert_queries)


async def predict_again(seat: Seat, episode: Episode, prompts: Prompts) -> Episode:
    """The episode, with the present world model's predictions for its actions. Repeated steps get none."""
    world_model, steps = _world_model(seat), list[Step]()
    for history, step in prompts.replay(episode):
        prediction = Text() if step.repeated else await world_model.predict(history, step.action)
        steps.append(dataclasses.replace(step, action_prediction=prediction))
    return dataclasses.replace(episode, steps=tuple(steps))


def _world_model(seat: Seat) -> TrainedWorldModel:
    return TrainedWorldModel(functools.partial(seat.generate, WORLD_MODEL))
