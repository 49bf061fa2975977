"""Guards a model that is served elsewhere: a call that the world model expects to fail is sent back to it."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import openai
from starlette.exceptions import HTTPException

from comap_jax.data.conversations import log_of
from comap_jax.envs.shared.calls import Call

Json = dict[str, Any]
#: From an opening, actions and replies in turn, and last a call: what is expected of that call.
Foresee = Callable[[Sequence[str]], Awaitable[Json]]
_MOST_WARNINGS = 3
_WARNING = (
    "This call has not been made, because it is expected to fail. Its likely result: {prediction}\n"
    "Reconsider. If you are sure, make the same call again, and it will go through."
)
_HELD = "This call has not been made, because another beside it is expected to fail."


async def guarded(request: Json, ask: Callable[[Json], Awaitable[Json]], foresee: Foresee) -> Json:
    """The upstream's answer to `request`. It stands once no failure is foreseen, or once the model insists."""
    try:
        log = log_of({"messages": request["messages"]})
    except ValueError as error:
        raise HTTPException(400, f"The world model cannot read these messages: {error}.") from error
    past = [log.opening, *(text or "" for turn in log.turns for text in turn)]
    messages, warned, usages = list(request["messages"]), list[Json](), []
    while True:
        answer = await ask(request | {"messages": messages})
        usages.append(answer.get("usage") or {})
        made, texts, forecasts = (message := answer["choices"][0]["message"]).get("tool_calls") or (), list(past), []
        for written in ("{name}({arguments})".format_map(it["function"]) for it in made):
            texts.append(call.canonical() if (call := Call.read(written)) else written)
            forecasts.append({"call": texts[-1]} | await foresee(texts))
            texts.append(forecasts[-1]["prediction"])
        failing = [it for it in forecasts if it["fails"] and it["call"] not in (old["call"] for old in warned)]
        if not failing or len(usages) > _MOST_WARNINGS:
            counts = ("prompt_tokens", "completion_tokens", "total_tokens")
            spent = {name: sum(it.get(name) or 0 for it in usages) for name in counts}
            answer |= {"usage": usages[-1] | spent} if usages[-1] else {}
            return answer | {"comap": {"foreseen": forecasts, "warned": warned}}
        warned += failing
        replies = (_WARNING.format_map(it) if it in failing else _HELD for it in forecasts)
        messages += [{"role": "assistant", "content": message.get("content"), "tool_calls": made}]
        messages += (
            {"role": "tool", "tool_call_id": it["id"], "content": reply}
            for it, reply in zip(made, replies, strict=True)
        )


class Upstream:
    """A client's own key is passed on, unless it is this server's."""

    def __init__(self, url: str, passes_keys: bool) -> None:
        key = os.environ.get("COMAP_UPSTREAM_KEY", "").strip()
        self._client = openai.AsyncOpenAI(base_url=url, api_key=key or "none", max_retries=0)
        self._passes_keys = passes_keys and not key

    async def ask(self, request: Json, headers: Mapping[str, str]) -> Json:
        """A call is judged whole, so the upstream never streams."""
        if request.get("n") not in (None, 1) or request.get("functions"):
            raise HTTPException(400, "n, functions: the guard judges one choice, and its calls to tools.")
        body = {name: value for name, value in request.items() if name not in ("stream", "stream_options")}
        own = {"Authorization": headers["authorization"]} if self._passes_keys and "authorization" in headers else {}
        try:
            answer: Any = await self._client.post(
                "/chat/completions", body=body, cast_to=object, options={"headers": own}
            )
        except openai.APIStatusError as error:
            raise HTTPException(error.status_code, f"The upstream refused: {error.message}") from error
        except openai.APIError as error:
            raise HTTPException(502, f"{self._client.base_url} does not answer: {error.message}") from error
        if not (isinstance(answer, dict) and answer.get("choices")):
            raise HTTPException(502, f"{self._client.base_url} gave no chat completion. It usually ends in /v1.")
        return answer
