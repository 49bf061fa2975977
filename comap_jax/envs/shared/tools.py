"""Tools, as the JSON schemas of OpenAI's `tools`, and the calls that they allow."""

import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from comap_jax.envs.shared.calls import SYNTAX, Call, CallLanguage, describe

Tools = Sequence[Mapping[str, Any]]
_MOST_LISTED = 256
_ERROR = re.compile(r"""\s*(\w*(error|exception)\s*:|error\b|\{\s*["']error["']\s*:\s*(?!\s|null|false|""|''))""", re.I)


@dataclasses.dataclass(frozen=True)
class ToolLanguage(CallLanguage):
    """That of a user's own tools, whose errors begin with that word, or have it as their first key."""

    def refuses(self, text: str) -> bool:
        return bool(_ERROR.match(text))

    def task_type(self, task: str) -> str:
        return "all"


def tool(name: str, description: str = "", parameters: Mapping[str, Any] | None = None) -> dict[str, Any]:
    arguments = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": arguments}}


def every_call(tools: Tools) -> tuple[str, ...]:
    """All that they allow, or nothing if an argument is free or the calls are too many to choose among."""
    calls = list[str]()
    for function in (it["function"] for it in tools):
        schema, choices = function.get("parameters") or {}, []
        for name, own in schema.get("properties", {}).items():
            own = own if isinstance(own, Mapping) else {}
            values = (
                [own["const"]] if "const" in own else own.get("enum", [True, False] * (own.get("type") == "boolean"))
            )
            if not values:
                return ()
            choices.append([[(name, value)] for value in values] + [[]] * (name not in schema.get("required", ())))
        if len(calls) + math.prod(map(len, choices)) > _MOST_LISTED:
            return ()
        calls += (Call(function["name"], dict(itertools.chain(*it))).canonical() for it in itertools.product(*choices))
    return tuple(calls)


def fault_of(calls: Sequence[Call], tools: Tools) -> str:
    """Why they cannot all be made, if they cannot."""
    import jsonschema
    import referencing.exceptions

    schemas = {it["function"]["name"]: it["function"].get("parameters") or {} for it in tools}
    for name, arguments in calls:
        if name not in schemas:
            return f"there is no tool {name} now. The tools are {', '.join(schemas) or 'none'}"
        # With a registry of its own, a reference in a schema is never fetched.
        validator = jsonschema.Draft202012Validator(schemas[name], registry=referencing.Registry())
        try:
            if error := jsonschema.exceptions.best_match(validator.iter_errors(arguments)):
                return f"in the call to {name}, {error.message}"
        except referencing.exceptions.Unresolvable as absent:
            return f"the schema of {name} refers to {absent.ref}, which it does not hold"
    return ""


def manual(tools: Tools) -> str:
    """For a model whose chat template has no place for them."""
    functions = (it["function"] for it in tools)
    lines = [describe(it["name"], it.get("description") or "", it.get("parameters") or {}) for it in functions]
    return "\n".join([f"\n\nCall a tool as {SYNTAX}, one on each line. The tools are:", *lines]) if lines else ""
