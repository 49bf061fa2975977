"""An experiment's settings as flat text, without those that may change when it resumes."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

_OPERATIONAL = re.compile(
    r"Mesh|Batching|Rounds\.count|Run\.(log_steps|profile|wandb|checkpoint_seconds|keep_rounds|patience)"
    r"|Model\.(rematerialise|attention)|Packing\.micro_batch_rows"
    r"|Env\.(workers|in_order|timeout|options\.data_dir|options\.url$)"
)
_OPERATIONAL_OF_AN_ENDPOINT = (".url", ".key_variable", ".timeout")


def identity_of(experiment: Any) -> dict[str, str]:
    settings: dict[str, str] = {}
    for field in dataclasses.fields(experiment):
        _describe(field.name.capitalize(), getattr(experiment, field.name), settings)
    return {name: value for name, value in settings.items() if not _is_operational(name)}


def _is_operational(name: str) -> bool:
    of_an_endpoint = name.count(".") > 2 or name.startswith("Model.endpoint")
    return bool(_OPERATIONAL.match(name)) or (of_an_endpoint and name.endswith(_OPERATIONAL_OF_AN_ENDPOINT))


def _describe(name: str, value: Any, settings: dict[str, str]) -> None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        settings[name] = type(value).__name__
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif name.endswith(("terms", ".postprocessors")) and isinstance(value, list | tuple):
        settings[name] = ", ".join(type(term).__name__ for term in value)
        value = {type(term).__name__: term for term in value}
    if isinstance(value, Mapping):
        for key, item in value.items():
            _describe(f"{name}.{key}", item, settings)
    else:
        whole = isinstance(value, float) and value.is_integer()
        settings[name] = repr(int(value) if whole else value)
