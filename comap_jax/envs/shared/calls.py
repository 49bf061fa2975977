"""Tool calls as one-line actions, `name({"argument": "value"})`, and the language of their JSON replies."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from comap_jax.envs.protocol import Facts, TypeFirstLanguage, sentences

SYNTAX = 'name({"argument": "value"})'

_CALL = re.compile(r"([\w^][\w^.-]*)\s*\((.*)\)", re.DOTALL)
# JSON leaves these as they are, and `str.splitlines` breaks at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_STRING = r'"(?:[^"\\]|\\.)*"'
_LEAF = re.compile(rf"({_STRING})\s*:|({_STRING}|[\w.+-]+)")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]

    @classmethod
    def read(cls, text: str) -> "Call | None":
        """None unless all of `text` is a call, in our spelling or as {"name": ..., "arguments": ...}."""
        try:
            match = _CALL.fullmatch(text.strip())
            call = cls(match[1], json.loads(match[2].strip() or "{}")) if match else cls(**json.loads(text))
            str(call).encode()  # An escape can spell half a character, which no tokenizer takes.
        except (ValueError, TypeError, RecursionError):
            return None
        return call if isinstance(call.name, str) and isinstance(call.arguments, dict) else None

    def canonical(self) -> str:
        return str(Call(self.name, json.loads(json.dumps(self.arguments, sort_keys=True))))

    def __str__(self) -> str:
        arguments = "" if self.arguments == {} else json.dumps(self.arguments, ensure_ascii=False)
        return f"{self.name}({arguments.translate(_LINE_BREAKS)})"


def calls_in(action: str) -> list[Call]:
    """An action's calls, which have a line each. Any other action has none."""
    calls = [call] if (call := Call.read(action)) else list(map(Call.read, action.strip().split("\n")))
    return list(filter(None, calls)) if all(calls) else []


def canonical(action: str) -> str:
    return "\n".join(map(Call.canonical, calls_in(action))) or action.strip()


def joined(results: Sequence[str]) -> str:
    """The reply to an action's calls. Several results are a JSON list."""
    return results[0] if len(results) == 1 else json.dumps(results, ensure_ascii=False)


def results_in(reply: str, count: int) -> list[str]:
    with contextlib.suppress(ValueError, RecursionError):
        if count > 1 and isinstance(results := json.loads(reply), list) and len(results) == count:
            return results
    return [reply]


def describe(name: str, purpose: str, arguments: Any) -> str:
    """A tool on one line, for a model to read."""
    return " ".join(f"- {name}: {purpose} Arguments: {json.dumps(arguments, ensure_ascii=False)}".split())


@dataclasses.dataclass(frozen=True)
class CallLanguage(TypeFirstLanguage):
    """Beliefs grow by the fields of a JSON reply, and by the sentences of any other."""

    instructions: str = ""
    tools: Sequence[Mapping[str, Any]] = dataclasses.field(default=(), hash=False)

    def canonical(self, action: str) -> str:
        return canonical(action)

    def facts(self, known: Facts, text: str) -> Facts:
        if self.refuses(text):
            return known
        is_json = text.lstrip().startswith(("{", "["))
        return known | (self.fields(text) if is_json else sentences(text))

    def fields(self, text: str) -> Facts:
        """Each value under the last key before it. The JSON is scanned, since a prediction is seldom well formed."""
        key, found = "", set()
        for name, value in _LEAF.findall(text.lower()):
            if name:
                key = name[1:-1]
            elif value := value.strip('"'):
                found.add(f"{key}: {value}")
        return frozenset(found)
