"""The student world model: a language model that writes the next observation."""

import dataclasses
from typing import Any

from comap_jax.data.episode import Text
from comap_jax.data.history import History
from comap_jax.data.prompts import Prompt, Prompts, flatten
from comap_jax.envs.endings import ENDING_TOKENS, Ending
from comap_jax.world_models.protocol import PredictionContext


@dataclasses.dataclass(frozen=True)
class TrainedWorldModel:
    async def predict(self, context: PredictionContext, history: History, action: Text) -> Text:
        return await write_outcome(context, history.prompts, history.predicting(action))


async def write_outcome(context: PredictionContext, prompts: Prompts, prompt: Prompt, **sampling: Any) -> Text:
    """The likeliest outcome, decoded greedily, unless `sampling` gives a temperature and a seed."""
    settings = {"max_tokens": prompts.settings.prediction_tokens, "stops": prompts.tokenizer.stops}
    completion = await context.generate(prompt=flatten(prompt), **settings | sampling)
    return prompts.sampled(completion.tokens, completion.log_probs)


async def write_ending(context: PredictionContext, history: History, action: Text, outcome: Text) -> Ending:
    """The likeliest reward and end, after an action that had this outcome."""
    prompts = history.prompts
    prompt = flatten(history.ending(action, outcome))
    completion = await context.generate(prompt=prompt, max_tokens=ENDING_TOKENS, stops=prompts.tokenizer.stops)
    return Ending.read(prompts.sampled(completion.tokens, completion.log_probs).text)
