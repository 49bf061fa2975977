"""EvoAgent's reflector: chooses subtasks, and then transitions within them, for the world model to learn."""

import dataclasses
import itertools
import math
import statistics
from typing import ClassVar

from comap_jax.data.episode import Episode, Step
from comap_jax.data.history import History
from comap_jax.data.prompts import flatten
from comap_jax.envs.protocol import Observation
from comap_jax.models.embedding import Embedder
from comap_jax.rollout.postprocessing.protocol import Setting
from comap_jax.world_models.agreement import delta_f1, token_f1
from comap_jax.world_models.beliefs import Beliefs


@dataclasses.dataclass(frozen=True)
class Selection:
    """A transition's priority is its score if that and its subtask's pass `threshold` * exp(-`decay` * round)."""

    embedder: ClassVar[Embedder] = Embedder()
    threshold: ClassVar[float] = 0.4
    decay: ClassVar[float] = 0.2
    #: A subtask is complete if its last observation is this near to it, or the episode was won.
    reached_at: ClassVar[float] = 0.9

    async def process(self, setting: Setting, episode: Episode) -> list[Episode]:
        language, bar = setting.actor.language, self.threshold * math.exp(-self.decay * setting.round)
        beliefs, decisions, steps = Beliefs.of(language, episode.opening.text), [], []
        for history, step in History.along(setting.actor.prompts, episode):
            change = 1 - delta_f1(language, beliefs.known, step.action_prediction.text, step.observation.text)
            progress = beliefs.worth(Observation(step.observation.text, reward=step.reward)).progress
            decisions.append((history, step, change, progress))
            beliefs = beliefs.after(step.observation.text)

        goal = language.goal(episode.opening.text)
        for note, group in itertools.groupby(decisions, lambda decision: decision[1].note.text):
            histories, own, changes, progresses = zip(*group, strict=True)
            relevance = max(self.embedder.cosine(subtask := note or goal, goal), 0)
            complete = episode.success or self.embedder.cosine(own[-1].observation.text, subtask) >= self.reached_at
            efficiency, importance = statistics.fmean(progresses), statistics.fmean(changes)
            chosen = statistics.fmean((relevance, efficiency, importance, complete)) > bar
            for history, step, change in zip(histories, own, changes, strict=True):
                score = await _transition_score(setting, history, step, change) if chosen else 0.0
                steps.append(dataclasses.replace(step, priority=score if score > bar else 0.0))
        return [dataclasses.replace(episode, steps=tuple(steps))]


async def _transition_score(setting: Setting, history: History, step: Step, change: float) -> float:
    real = step.outcome.ids[: history.prompts.settings.prediction_tokens]
    scored = await setting.actor.prediction_context(setting.slot).generate(
        prompt=flatten(history.predicting(step.action)), max_tokens=len(real), forced=real
    )
    # Half the L1 norm of the loss's gradient at a token's logits is 1 - p.
    gradient = 1 - math.exp(min(scored.log_probs))
    return statistics.fmean((1 - token_f1(step.action_prediction.text, step.outcome.text), gradient, change))
