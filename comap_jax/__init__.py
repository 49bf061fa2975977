"""Co-evolve an LLM agent and a textual world model (COMAP) in JAX."""

import importlib
from typing import Any

__version__ = "0.1.0"

# Each is imported on first use: environment workers load this package, and must not load JAX.
_EXPORTS = {
    "train": "api.runs",
    "summary": "api.runs",
    "episodes": "api.runs",
    "load_agent": "api.inference",
    "load_batched_agent": "api.inference",
    "load_world_model": "api.inference",
    "ImaginedEnvironment": "api.imagined",
    "Logs": "rollout.logs",
    "UserError": "errors",
    "Step": "data.episode",
    "Term": "objectives.term",
    "Example": "data.rows",
    "command": "data.history",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)
