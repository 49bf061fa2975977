"""Rewrites the tool calls of a logged conversation as plain turns: each call is an action, and its result the reply."""

import json
from collections.abc import Iterator
from typing import Any

from comap_jax.envs.shared.calls import Call

#: The keys under which a message may have a thought.
THOUGHTS = ("reasoning_content", "reasoning", "thinking", "thought", "beside_a_call")
_RESULTS = ("tool", "function", "observation")


def as_turns(messages: list[Any], faulty: bool = False) -> Iterator[tuple[int, Any]]:
    """Each message, with its number in the log. What a model says beside its calls is its thought.

    With `faulty`, a call's arguments may be broken, and the log may stop before its last calls are answered.
    """
    lowered = ({key.strip().lower(): it[key] for key in it} if isinstance(it, dict) else {} for it in messages)
    waiting = list(enumerate(map(_as_text, lowered), 1))
    while waiting:
        number, message = waiting.pop(0)
        calls = message.pop("tool_calls", None) or message.pop("function_call", None)
        said = message.pop("content", None) or message.pop("value", None) if calls else None
        if _role(message) == "function_call":
            calls, message["role"] = message.pop("content", None) or message.pop("value", ""), "assistant"
        elif not calls:
            yield number, message
            continue
        calls = parsed if isinstance(parsed := _parsed(calls), list) and parsed else [parsed]
        results = [it for it in waiting[: len(calls)] if _role(it[1]) in _RESULTS]
        if len(results) < len(calls) and (waiting or (len(calls) > 1 and not faulty)):
            raise ValueError(f"message {number} has {len(calls)} call(s), and each needs a result of its own after it")
        del waiting[: len(results)]
        for call in calls:
            yield number, message | {"content": _spelt(call, number, faulty), "beside_a_call": said}
            message, said = {key: it for key, it in message.items() if key not in THOUGHTS}, None
            answers = [it for it in results if it[1].get("tool_call_id") in (None, call.get("id"))]
            if results and not answers:
                raise ValueError(f"no result after message {number} has the id of its call, {call.get('id')!r}")
            yield from (results.pop(results.index(it)) for it in answers[:1])


def _as_text(message: dict[str, Any]) -> dict[str, Any]:
    """A tool's result may be logged as the value that it returned."""
    result = message.get(key := "value" if "value" in message else "content")
    in_parts = isinstance(result, list) and result and all(isinstance(it, dict) and "type" in it for it in result)
    if _role(message) not in _RESULTS or isinstance(result, str) or in_parts:
        return message
    return message | {key: "" if result is None else json.dumps(result, ensure_ascii=False)}


def _role(message: dict[str, Any]) -> str:
    return str(message.get("role") or message.get("from")).strip().lower()


def _parsed(given: Any) -> Any:
    try:
        return json.loads(given.strip() or "{}") if isinstance(given, str) else given
    except ValueError:
        return given


def _spelt(given: Any, number: int, faulty: bool) -> str:
    function = given.get("function", given) if isinstance(given, dict) else None
    function = function if isinstance(function, dict) else {}
    name, arguments = function.get("name"), _parsed(function.get("arguments") or function.get("parameters") or {})
    if not (name and isinstance(name, str) and (faulty or isinstance(arguments, dict))):
        raise ValueError(f"a call in message {number} needs a name, and arguments that are a JSON object")
    return str(Call(name, arguments)) if isinstance(arguments, dict) else f"{name}({arguments})"
