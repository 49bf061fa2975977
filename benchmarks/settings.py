"""Prints the list of settings in docs/configuration.md.

python -m benchmarks.settings
"""

import dataclasses
from typing import Any

import gin

from comap_jax.experiment import configuration
from comap_jax.experiment.parts import CLASSES, SECTIONS


def _values(*bindings: str) -> dict[str, Any]:
    """Of one recipe, by `Section.setting`."""
    configuration.load([], bindings, default="base/from_scratch")
    values = {}
    for name, kind in CLASSES.items():
        bound = gin.get_bindings(name, resolve_references=False)
        values |= {f"{name}.{it.name}": bound.get(it.name, it.default) for it in dataclasses.fields(kind)}
    return values


def _is_short(value: Any) -> bool:
    return isinstance(value, int | float | None) or (isinstance(value, str) and value.isidentifier())


def settings_table() -> str:
    pretrained, scratch = _values("Model.pretrained = 'NAME'"), _values()

    def cell(section: str, name: str) -> str:
        values = [recipe[f"{section}.{name}"] for recipe in (pretrained, scratch)]
        shown = (
            "/".join(dict.fromkeys(f"{it:g}" if type(it) is float else str(it) for it in values))
            if all(map(_is_short, values))
            else ""
        )
        return f"`{name}` {shown}".strip()

    lines = []
    for section, kind in CLASSES.items():
        if names := [it.name for it in dataclasses.fields(kind) if section != "Experiment" or it.name not in SECTIONS]:
            lines.append(f"- **{section}:** {', '.join(cell(section, name) for name in names)}")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(settings_table(), end="")
