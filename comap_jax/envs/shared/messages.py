"""An OpenAI chat request as a game so far, and an action as the message that answers it."""

import json
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from comap_jax.envs.shared.calls import Call, calls_in, joined
from comap_jax.envs.shared.tools import Tools, every_call, fault_of
from comap_jax.errors import UserError


class Asked(NamedTuple):
    system: str
    #: An opening, and then actions and replies in turn.
    texts: list[str]
    #: Every tool of the request, and those that may be called now.
    tools: Tools = ()
    offered: Tools = ()
    must_call: bool = False
    parallel: bool = True

    @classmethod
    def of(cls, request: Mapping[str, Any]) -> Self:
        messages, tools, choice = list(request["messages"]), request.get("tools") or (), request.get("tool_choice")
        system = _text(messages.pop(0)) if messages and messages[0]["role"] in ("system", "developer") else ""
        named = choice["function"]["name"] if isinstance(choice, Mapping) else None
        offered = [it for it in tools if choice != "none" and named in (None, it["function"]["name"])]
        if (must_call := bool(named) or choice == "required") and not offered:
            raise UserError("tool_choice asks for a tool that is not among the tools.")
        return cls(system, _texts(messages), tools, offered, must_call, request.get("parallel_tool_calls") is not False)

    @property
    def listed(self) -> tuple[str, ...]:
        """The calls to hold sampling to, if any."""
        return every_call(self.offered) if self.must_call else ()

    def fault(self, action: str) -> str:
        """Why the action is no answer to this request, if it is not."""
        if not (calls := calls_in(action)):
            return "a tool must be called" * self.must_call
        return fault_of(calls, self.offered) if self.offered else ""

    def message(self, action: str) -> dict[str, Any]:
        """Calls that the request does not allow stay text."""
        if not (self.offered and (calls := calls_in(action))) or self.fault(action):
            return {"role": "assistant", "content": action}
        functions = (
            {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)} for name, arguments in calls
        )
        made = [{"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": it} for it in functions]
        return {"role": "assistant", "content": None, "tool_calls": made if self.parallel else made[:1]}


def completion(model: str, message: Mapping[str, Any], cut: bool = False) -> dict[str, Any]:
    reason = "tool_calls" if message.get("tool_calls") else "length" if cut else "stop"
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "object": "chat.completion", "created": int(time.time())}
    return head | {"model": model, "choices": [{"index": 0, "message": message, "finish_reason": reason}]}


def _texts(messages: Sequence[Mapping[str, Any]]) -> list[str]:
    """What a model says beside its calls is left out."""
    texts, waiting = list[str](), list(messages)
    while waiting:
        message = waiting.pop(0)
        if message["role"] != ("user", "assistant")[len(texts) % 2]:
            break
        if not (made := message.get("tool_calls")):
            texts.append(_text(message))
            continue
        results = {it.get("tool_call_id"): _text(it) for it in waiting[: len(made)] if it["role"] == "tool"}
        if results.keys() != {it["id"] for it in made} or len(results) < len(made):
            raise UserError("Each tool call needs a message after it, with the role tool and the call's id.")
        del waiting[: len(made)]
        texts += "\n".join(_call(it["function"]).canonical() for it in made), joined([results[it["id"]] for it in made])
        if waiting and waiting[0]["role"] == "user":
            texts[-1] += f"\n\n{_text(waiting.pop(0))}"
    else:
        if len(texts) % 2:
            return texts
    raise UserError("The user and the assistant must take turns, with the user first and the assistant not last.")


def _text(message: Mapping[str, Any]) -> str:
    parts = [{"text": content}] if isinstance(content := message.get("content") or "", str) else content
    if not all("text" in part for part in parts):
        raise UserError("A message holds something other than text.")
    return "".join(part["text"] for part in parts)


def _call(function: Mapping[str, Any]) -> Call:
    if not (call := Call.read(f"{function['name']}({function['arguments']})")):
        raise UserError(f"The arguments of the call to {function['name'][:64]} are not a JSON object.")
    return call
