"""The student world model: a language model that writes the next observation."""

import dataclasses
from collections.abc import Awaitable, Callable

from comap_jax.data.episode import Text
from comap_jax.data.prompts import History, flatten
from comap_jax.sampling.sampler import Completion


@dataclasses.dataclass(frozen=True)
class TrainedWorldModel:
    generate: Callable[..., Awaitable[Completion]]

    async def predict(self, history: History, action: Text) -> Text:
        """The likeliest outcome of `action`, decoded greedily."""
        prompts = history.prompts
        completion = await self.generate(
            prompt=flatten(history.predicting(action)),
            max_tokens=prompts.settings.prediction_tokens,
            stops=prompts.tokenizer.stops,
        )
        return prompts.sampled(completion.tokens, completion.log_probs)
