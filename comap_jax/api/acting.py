"""A stored config for a machine that only acts, and so may lack the user's code that only training ran."""

import contextlib
import dataclasses
from typing import Any

import gin
from gin import config_parser

from comap_jax.experiment.configuration import is_known

_OF_TRAINING = ("terms", "prelude_terms", "postprocessors")


@dataclasses.dataclass(frozen=True)
class _Written:
    """A reference or a macro, as gin wrote it."""

    text: str

    def __repr__(self) -> str:
        return self.text


class Unresolved(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> _Written:
        return _Written(f"@{scoped_configurable_name}{'()' * evaluate}")

    def macro(self, macro_name: str) -> _Written:
        return _Written(f"%{macro_name}")


def without_absent_training_code(config: str) -> str:
    """Leaves out the modules that cannot be imported, their settings, and their loss terms and postprocessors."""
    statements = list(config_parser.ConfigParser(config, Unresolved()))
    imports, lines = [it.format() for it in statements if isinstance(it, config_parser.ImportStatement)], []
    for line in imports:
        with contextlib.suppress(ImportError):
            gin.parse_config(line)
            lines.append(line)
    if lines == imports:
        return config
    for binding in (it for it in statements if isinstance(it, config_parser.BindingStatement)):
        name, value = "/".join(filter(None, (binding.scope, binding.selector))), binding.value
        if not binding.arg_name:
            lines.append(f"{name} = {value!r}")
        elif is_known(binding.selector):
            value = list(filter(_is_present, value)) if binding.arg_name in _OF_TRAINING else value
            lines.append(f"{name}.{binding.arg_name} = {value!r}")
    return "\n".join(lines)


def _is_present(part: Any) -> bool:
    return is_known(repr(part).removeprefix("@").removesuffix("()").rpartition("/")[2])
