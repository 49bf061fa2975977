"""Text environments. Nothing here imports JAX, so workers start fast and never claim an accelerator."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

from comap_jax.envs.contract import check
from comap_jax.envs.own_tools import AgentLoop, FunctionGame
from comap_jax.envs.protocol import Environment, Language, Observation
from comap_jax.errors import UserError

__all__ = ["AgentLoop", "Environment", "FunctionGame", "Language", "Observation", "check", "make"]

_NAMES = """
    alfworld browsergym gem gymnasium helpdesk household miniwob mix openenv plancraft scienceworld sokoban
    stabletoolbench tau2 textarena textworld_express webshop workshop
""".split()  # noqa: SIM905


def make(name: str, **options: Any) -> Environment:
    """Builds a packaged environment, or the class or function `"module:name"`, with these options."""
    return builder(name, **options)()


def builder(name: str, **options: Any) -> Callable[[], Environment]:
    """Checks the name and the options' names, which needs none of a benchmark's packages or data."""
    build = _find(name)
    signature = inspect.signature(build)
    try:
        signature.bind(**options)
    except TypeError as error:
        unknown = next((option for option in options if option not in signature.parameters), None)
        fault = f"has no option {unknown!r}" if unknown else f"is {error}"
        raise UserError(f"{name} {fault}. Its options are: {', '.join(signature.parameters) or 'none'}.") from error

    def checked() -> Environment:
        if not isinstance(env := build(**options), Environment):
            raise UserError(f"{name} gave a {type(env).__name__}. Subclass comap_jax.envs.Environment.")
        return env

    return checked


def _find(name: str) -> Callable[..., Any]:
    if name in _NAMES:
        return importlib.import_module(f"{__name__}.{name}.environment").build
    module, _, attribute = name.partition(":")
    if not (module and attribute):
        raise UserError(f"Unknown environment {name!r}. Choose from {', '.join(_NAMES)}, or write 'module:Class'.")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise UserError(f"Cannot load {name}: {error}. Run from its folder, or put that on PYTHONPATH.") from error
