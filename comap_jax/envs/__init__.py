"""Text environments. Nothing here imports JAX, so workers start fast and never claim an accelerator."""

import importlib
import inspect
from typing import Any

from comap_jax.envs.protocol import Environment, Language, Observation
from comap_jax.errors import UserError

__all__ = ["Environment", "Language", "Observation", "make"]

_NAMES = ("alfworld", "household")


def make(name: str, **options: Any) -> Environment:
    """Builds a packaged environment. docs/environments.md lists each one's options."""
    if name not in _NAMES:
        raise UserError(f"Unknown environment {name!r}. Choose from: {', '.join(_NAMES)}.")
    build = importlib.import_module(f"{__name__}.{name}.environment").build
    accepted = inspect.signature(build).parameters
    for option in options:
        if option not in accepted:
            raise UserError(f"{name} has no option {option!r}. Choose from: {', '.join(accepted)}.")
    return build(**options)
