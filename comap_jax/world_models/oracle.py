"""A world model that cheats, to show the most that better predictions could give."""

import dataclasses
from typing import ClassVar

from comap_jax.data.episode import Text
from comap_jax.data.history import History
from comap_jax.world_models.protocol import PredictionContext


@dataclasses.dataclass(frozen=True)
class OracleWorldModel:
    sees_the_future: ClassVar[bool] = True

    async def predict(self, context: PredictionContext, history: History, action: Text) -> Text:
        assert context.probe
        return history.prompts.observation(await context.probe(action.text))
