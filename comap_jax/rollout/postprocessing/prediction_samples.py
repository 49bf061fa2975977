"""RWML's samples: groups of guesses at each outcome, rewarded by how near they come to the real one."""

import dataclasses
import random
from typing import ClassVar

from comap_jax.data.episode import Episode, Step, Text
from comap_jax.data.history import History
from comap_jax.data.prompts import flatten
from comap_jax.envs.protocol import Language
from comap_jax.envs.shared.calls import Call, CallLanguage
from comap_jax.envs.tau2.language import SAY, Tau2Language
from comap_jax.models.embedding import Embedder
from comap_jax.objectives.world import PredictionGradient
from comap_jax.rollout.postprocessing.protocol import Setting
from comap_jax.world_models.agreement import rouge_l

_AFTER_REASONING = "Outcome:"


@dataclasses.dataclass(frozen=True)
class PredictionSamples:
    embedder: ClassVar[Embedder] = Embedder()
    group_size: ClassVar[int] = 8
    #: A guess earns 1 if its cosine with the real outcome is at least this.
    near: ClassVar[float] = 0.8
    #: The chance of keeping a transition whose greedy prediction already earns the full reward.
    keep_easy: ClassVar[float] = 0.1
    #: `near`, for what a customer says in τ²-bench.
    near_in_speech: ClassVar[float] = 0.6

    async def process(self, setting: Setting, episode: Episode) -> list[Episode]:
        if PredictionGradient().name not in setting.terms:
            return [episode]
        rng, actor, steps = random.Random(f"{setting.seed}/easy"), setting.actor, []
        for index, (history, step) in enumerate(History.along(actor.prompts, episode)):
            easy = self.reward(actor.language, step.action_prediction.text, step.outcome.text, step.action.text) == 1
            wanted = not step.repeated and (not easy or rng.random() < self.keep_easy)
            steps.append(await self._guess(setting, history, step, index) if wanted else step)
        return [dataclasses.replace(episode, steps=tuple(steps))]

    def reward(self, language: Language, guess: str, real: str, action: str = "") -> float:
        """Tools' replies differ in details that an embedding ignores, so they get ROUGE-L, to the nearest 0.2."""
        guess = guess.rpartition(_AFTER_REASONING)[2]
        if isinstance(language, Tau2Language) and (call := Call.read(action)) and call.name == SAY:
            return float(self.embedder.cosine(guess, real) >= self.near_in_speech)
        if isinstance(language, CallLanguage):
            return round(5 * rouge_l(guess, real)) / 5
        return float(self.embedder.cosine(guess, real) >= self.near)

    async def _guess(self, setting: Setting, history: History, step: Step, index: int) -> Step:
        prompts, generate, guesses = (
            history.prompts,
            setting.actor.prediction_context(setting.slot).generate,
            list[Text](),
        )
        for member in range(self.group_size):
            written = await generate(
                prompt=flatten(history.predicting(step.action)),
                max_tokens=prompts.settings.prediction_tokens,
                stops=prompts.tokenizer.stops,
                temperature=1.0,
                seed=f"{setting.seed}/{index}/guess/{member}",
            )
            guesses.append(prompts.sampled(written.tokens, written.log_probs))
        language, real = setting.actor.language, step.outcome.text
        return dataclasses.replace(
            step,
            guesses=Text(
                "\n".join(guess.text for guess in guesses),
                flatten(tuple(guess.ids for guess in guesses)),
                tuple(log_prob for guess in guesses for log_prob in guess.log_probs),
            ),
            guess_lengths=tuple(len(guess.ids) for guess in guesses),
            guess_rewards=tuple(self.reward(language, it.text, real, step.action.text) for it in guesses),
        )
