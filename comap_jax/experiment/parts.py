"""The classes that a gin file can name."""

import dataclasses
import functools
import inspect
import typing
from typing import Any

import gin

from comap_jax.agents.comap import Comap
from comap_jax.agents.evoagent import EvoAgent
from comap_jax.agents.lookahead import Foresight, Lookahead, Verifier
from comap_jax.agents.mcts import Lats, Mcts
from comap_jax.agents.planner import Planner
from comap_jax.agents.proplay import ProPlay
from comap_jax.agents.react import React
from comap_jax.agents.screen import Screen
from comap_jax.agents.search import ModelScorer, ProgressScorer
from comap_jax.agents.thoughts import ChainOfThought, SelfConsistency, TreeOfThoughts
from comap_jax.envs.shared.chat import Endpoint
from comap_jax.errors import UserError
from comap_jax.experiment.sections import LOGS, Env
from comap_jax.experiment.settings import Experiment
from comap_jax.models.config import Lora
from comap_jax.models.embedding import Embedder
from comap_jax.objectives import paper, policy, world
from comap_jax.rollout.postprocessing.prediction_samples import PredictionSamples
from comap_jax.rollout.postprocessing.selection import Selection
from comap_jax.rollout.postprocessing.synthesis import Synthesis
from comap_jax.sampling.local import LocalModel
from comap_jax.settable import fault_of, fixing
from comap_jax.world_models.code import CodeWorldModel
from comap_jax.world_models.memory import MemoryWorldModel
from comap_jax.world_models.oracle import OracleWorldModel
from comap_jax.world_models.trained import TrainedWorldModel

_AGENTS = (Comap, Planner, React, ChainOfThought, SelfConsistency, TreeOfThoughts, ProPlay, EvoAgent)
_SEARCHES = (Screen, Lats, Lookahead, Mcts, Verifier, Foresight, ModelScorer, ProgressScorer)
_WORLD_MODELS = (TrainedWorldModel, MemoryWorldModel, CodeWorldModel, OracleWorldModel)
_POSTPROCESSORS = (Synthesis, PredictionSamples, Selection)
_MODELS = (Lora, Endpoint, LocalModel, Embedder)
#: Every loss term that these modules define.
_TERMS = tuple(
    kind
    for module in (policy, world, paper)
    for _, kind in inspect.getmembers(module, inspect.isclass)
    if kind.__module__ == module.__name__ and not inspect.isabstract(kind)
)
SECTIONS: dict[str, Any] = {
    field.name: field.type for field in dataclasses.fields(Experiment) if dataclasses.is_dataclass(field.type)
}
_PARTS = (*_AGENTS, *_SEARCHES, *_WORLD_MODELS, *_POSTPROCESSORS, *_MODELS, *_TERMS)
CLASSES: dict[str, Any] = {kind.__name__: kind for kind in (*SECTIONS.values(), *_PARTS, Experiment)}


@functools.cache
def builders() -> dict[Any, Any]:
    """Registers every class with gin."""
    return {kind: gin.external_configurable(_builder(kind), name, module="comap") for name, kind in CLASSES.items()}


def _builder(kind: Any) -> Any:
    """A function that checks a class's settings, and builds it. Other names are options or constants."""
    hints, parameters = typing.get_type_hints(kind, include_extras=True), inspect.signature(kind).parameters

    def build(**settings: Any) -> Any:
        others = {name: settings.pop(name) for name in list(settings) if name not in parameters}
        for name, value in settings.items():
            if fault := fault_of(value, hints[name]):
                raise UserError(f"{kind.__name__}.{name} {fault}, not {value!r}.")
        if kind is Env and settings.get("name") != LOGS:  # A run that learnt from logs may go on to a game.
            others.pop("logs_file", None)
        if kind is Env:
            settings["options"], others = {**settings.get("options", {}), **others}, {}
        return fixing(kind(**settings), **others)

    # Gin reads the defaults from the signature, and writes them into the operative config.
    listed = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters.values()]
    listed.append(inspect.Parameter("others", inspect.Parameter.VAR_KEYWORD))
    build.__signature__ = inspect.Signature(listed)  # type: ignore[attr-defined]
    return build
