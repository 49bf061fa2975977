"""The episode loop, and the other jobs that the scheduler runs."""

import dataclasses
import functools
import json
import random
from collections.abc import Mapping, Sequence
from typing import Any

from comap_jax.agents.agent import Agent, Turn
from comap_jax.agents.policy import Decoding, Policy
from comap_jax.agents.react import React
from comap_jax.data.episode import Episode, Step, Text
from comap_jax.data.history import History, command
from comap_jax.data.prompts import Prompts
from comap_jax.envs.endings import Ending
from comap_jax.envs.protocol import Language, Observation
from comap_jax.models.roles import POLICY, TEACHER, WORLD_MODEL
from comap_jax.objectives.world import SAMPLED_PREDICTION
from comap_jax.rollout import moves
from comap_jax.rollout.labeler import Labeler, Supervision
from comap_jax.rollout.scheduler import Slot
from comap_jax.rollout.transcript import Transcript
from comap_jax.world_models.beliefs import Beliefs
from comap_jax.world_models.protocol import PredictionContext, Remembers, WorldModel, sees_the_future
from comap_jax.world_models.trained import TrainedWorldModel, write_ending, write_outcome

_STUDENT = TrainedWorldModel()
#: By whose they are: the "agent"'s and the "world_model"'s.
Memories = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Actor:
    """An agent, and the terms on which it plays. With no `supervision` it only ever resets and steps."""

    agent: Agent
    prompts: Prompts
    language: Language
    decoding: Decoding
    max_steps: int
    supervision: Supervision | None = None
    #: Record a prediction for every executed action, to score or distil the world model.
    predict_actions: bool = True
    world_model: WorldModel = _STUDENT
    memories: Memories = dataclasses.field(default_factory=dict)
    #: The world model has learnt to predict rewards and the episode's end.
    predicts_endings: bool = False
    #: Record a sampled prediction for every executed action too.
    sample_predictions: bool = False

    @property
    def honest(self) -> "Actor":
        """The same, with the trained world model standing in for an oracle."""
        return dataclasses.replace(self, world_model=_STUDENT) if sees_the_future(self.world_model) else self

    @property
    def foresees_success(self) -> bool:
        return self.predicts_endings or self.language.judges_success

    def policy(self, slot: Slot, seed: str) -> Policy:
        return Policy(functools.partial(slot.generate, POLICY), self.decoding, seed)

    def prediction_context(self, slot: Slot) -> PredictionContext:
        async def probe(action: str) -> str:
            return (await _probe(slot, [action])).text

        generate, cheats = functools.partial(slot.generate, WORLD_MODEL), sees_the_future(self.world_model)
        return PredictionContext(generate, probe if cheats else None, self.language, self.memories.get("world_model"))

    async def predict(self, slot: Slot, history: History, action: Text) -> Text:
        """A prediction that needs no environment."""
        return await self.honest.world_model.predict(self.prediction_context(slot), history, action)

    async def predict_ending(self, slot: Slot, history: History, action: Text, outcome: Text) -> Ending:
        """A world model that never learnt endings leaves them to the language, if that can tell."""
        if self.predicts_endings:
            return await write_ending(self.prediction_context(slot), history, action, outcome)
        language, turns = self.language, (*history.past, (action.text, outcome.text))
        won = language.judges_success and language.solved(history.task, Beliefs.of(language, history.task, turns).known)
        return Ending(float(won), won, won)

    async def outlook(self, slot: Slot, history: History, action: Text) -> Observation:
        """Both predictions, as the reply that the game is expected to give."""
        outcome = await self.predict(slot, history, action)
        ending = await self.predict_ending(slot, history, action, outcome)
        return Observation(outcome.text, reward=ending.reward, done=ending.done, success=ending.success)

    async def foresee(self, slot: Slot, history: History, step: Step) -> Text:
        """That prediction for the action chosen. One that was made for the draft is reused."""
        honest = step.prediction and not sees_the_future(self.world_model)
        made = honest and step.action.ids == command(history, step.draft).ids
        return step.prediction if made else await self.predict(slot, history, step.action)

    def turn(self, slot: Slot, transcript: Transcript, seed: str, **labeling: Any) -> Turn:
        return Turn(
            transcript.history,
            self.policy(slot, f"{seed}/{len(transcript.steps)}"),
            functools.partial(self.world_model.predict, self.prediction_context(slot)),
            self.language,
            predict_ending=functools.partial(self.predict_ending, slot),
            probe=functools.partial(_probe, slot) if sees_the_future(self.agent) else None,
            memory=self.memories.get("agent"),
            scratch=transcript.scratch,
            **labeling,
        )

    async def decide(self, slot: Slot, transcript: Transcript, seed: str, **labeling: Any) -> Step:
        slot.spent.clear()
        step = await self.agent.decide(turn := self.turn(slot, transcript, seed, **labeling))
        unrecorded, note = max(0, slot.spent["tokens"] - step.tokens_written), turn.policy.notes.get(step.draft, ())
        # Only what was sampled among the listed actions can be scored among them.
        listed, samples = turn.history.listed, (it.text for it in (step.draft, step.refined) if it)
        held = json.dumps(listed) if listed and step.draft and set(samples) <= set(listed) else ""
        return dataclasses.replace(
            step, note_read=note, listed=held, search_tokens=unrecorded, search_steps=slot.spent["steps"]
        )

    async def play(self, slot: Slot, task: str, seed: str, group: int = 0) -> Episode:
        seen = first = await slot.call(moves.reset, task)
        transcript = Transcript(self.prompts, self.language, task, seen.text)
        labeler = self._labeler(self.supervision, slot, transcript, seed) if self.supervision else None

        while not seen.done and len(transcript.steps) < self.max_steps:
            transcript.offer(seen.admissible)
            if labeler:
                gates_states = labeler.gates_before_acting
                labeling = {"explore": labeler.explores(), "state_gate": labeler.gate_state if gates_states else None}
                step, seen = await labeler.play(await self.decide(slot, transcript, seed, **labeling))
            else:
                step = await self.decide(slot, transcript, seed)
                seen = await slot.call(moves.step, step.action.text)
            transcript.record(await self._with_predictions(slot, transcript, step, seed), seen.text, Ending.of(seen))

        if labeler:
            await labeler.finish(first.text)
        return transcript.episode(
            seen.success,
            group=group,
            temperature=self.decoding.temperature,
            expert_queries=labeler.expert_queries if labeler else 0,
            real_steps=sum(1 + step.search_steps for step in transcript.steps)
            + (labeler.extra_steps if labeler else 0),
        )

    async def play_out(self, slot: Slot, transcript: Transcript, seed: str, action: Text) -> list[Ending]:
        """Plays `action` and then on to the episode's end, in the real game. `transcript` is left as it was."""
        transcript, step, endings = transcript.fork(), Step(action), []
        while True:
            seen = await slot.call(moves.step, step.action.text)
            endings.append(Ending.of(seen))
            transcript.record(step, seen.text, endings[-1])
            if seen.done or len(transcript.steps) >= self.max_steps:
                return endings
            transcript.offer(seen.admissible)
            step = await self.decide(slot, transcript, f"{seed}/branch")

    async def imagine(self, slot: Slot, task: str, opening: str, seed: str) -> tuple[Transcript, bool]:
        """Plays inside the world model until that foresees the end, and says whether it was a win."""
        actor, transcript, ending = self.honest, Transcript(self.prompts, self.language, task, opening), Ending()
        while not ending.done and len(transcript.steps) < self.max_steps:
            step = await actor.decide(slot, transcript, seed)
            outcome = await actor.foresee(slot, transcript.history, step)
            ending = await actor.predict_ending(slot, transcript.history, step.action, outcome)
            transcript.record(step, outcome.text, ending)
        return transcript, ending.success

    async def _with_predictions(self, slot: Slot, transcript: Transcript, step: Step, seed: str) -> Step:
        history = transcript.history
        if self.predict_actions:
            step = dataclasses.replace(step, action_prediction=await self.foresee(slot, history, step))
        if self.sample_predictions:
            sampling = {"temperature": 1.0, "seed": f"{seed}/{len(transcript.steps)}/prediction"}
            sample = await write_outcome(
                self.prediction_context(slot), self.prompts, history.predicting(step.action), **sampling
            )
            step = step.with_extra(SAMPLED_PREDICTION, sample.ids)
        return step

    def _labeler(self, supervision: Supervision, slot: Slot, transcript: Transcript, seed: str) -> Labeler:
        async def ask_teacher(action: Text, outcome: Text) -> Text:
            context = PredictionContext(functools.partial(slot.generate, TEACHER))
            return await write_outcome(context, self.prompts, transcript.history.predicting(action, hint=outcome))

        play_out = functools.partial(dataclasses.replace(self, agent=React()).play_out, slot, transcript, seed)
        predict, chance = functools.partial(self.outlook, slot), self.policy(slot, seed).chance
        return Labeler(supervision, slot, transcript, random.Random(seed), play_out, ask_teacher, predict, chance, seed)

    async def learn(self, slot: Slot, episodes: Sequence[Episode], seed: str) -> Memories:
        """The memories after these training episodes."""
        ask = functools.partial(self.policy(slot, seed).ask, self.prompts)
        return {
            name: await part.learn(self.memories.get(name), episodes, self.language, ask)
            for name, part in (("agent", self.agent), ("world_model", self.world_model))
            if isinstance(part, Remembers)
        }


async def _probe(slot: Slot, actions: Sequence[str]) -> Observation:
    slot.spent["steps"] += len(actions)
    return await slot.call(moves.probe_path, actions)
