"""An experiment's settings as flat text, without those that may change when it resumes."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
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


def not_default(experiment: Any) -> set[str]:
    """The names in its identity whose values differ from their classes' defaults."""
    return set(_differing("", experiment)) & identity_of(experiment).keys()


def _differing(name: str, section: Any) -> Iterator[str]:
    for field in dataclasses.fields(section) if dataclasses.is_dataclass(section) else ():
        value, inner = getattr(section, field.name), f"{name}.{field.name}" if name else field.name.capitalize()
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if isinstance(value, Mapping):
            yield from (f"{inner}.{key}" for key in value)
        elif isinstance(value, list | tuple):
            yield from [inner] if tuple(value) != default else []
            yield from (it for part in value for it in _differing(f"{inner}.{type(part).__name__}", part))
        elif dataclasses.is_dataclass(value) and isinstance(value, type(default)):
            yield from _differing(inner, value)
        elif value != default:
            yield inner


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
