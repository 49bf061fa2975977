"""What a request for a chat completion may hold, and how its answer is written, whole or as a stream."""

import json
from collections.abc import AsyncIterator
from typing import Any, Literal, TypeVar

import jsonschema
import pydantic
from starlette.exceptions import HTTPException

from comap_jax.api.conversing import Reply
from comap_jax.envs.shared.messages import Asked, completion
from comap_jax.errors import UserError
from comap_jax.models.tokenizer import Tokenizer

AGENT, WORLD_MODEL = "agent", "world_model"
_MOST_MESSAGES = 1024
_WITHOUT_EFFECT = {"metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
#: The values with which these fields ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("logprobs", "top_logprobs", "frequency_penalty", "presence_penalty"), (0,)),
    **dict.fromkeys(("n", "repetition_penalty"), (1,)),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}


class _Part(pydantic.BaseModel):
    type: Literal["text"]
    text: str


class _Function(pydantic.BaseModel, extra="allow"):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    arguments: str = ""


class _Tool(pydantic.BaseModel):
    """A tool, a call to one, or the choice of one."""

    type: Literal["function"] = "function"
    function: _Function
    id: str = ""


class _Message(pydantic.BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[_Tool] | None = None
    tool_call_id: str | None = None
    function_call: None = None


class Forwarded(pydantic.BaseModel, extra="allow"):
    """As much as is read of a request that another server answers."""

    model: str
    messages: list[Any] = pydantic.Field(min_length=1, max_length=_MOST_MESSAGES)
    stream: bool | None = False
    stream_options: dict[str, Any] | None = None


class Chat(Forwarded):
    messages: list[_Message] = pydantic.Field(min_length=1, max_length=_MOST_MESSAGES)
    tools: list[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Tool | None = None
    parallel_tool_calls: bool | None = None
    temperature: float | None = pydantic.Field(None, ge=0, le=2)
    top_p: float | None = pydantic.Field(None, gt=0, le=1)
    user: str | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    max_tokens: int | None = pydantic.Field(None, ge=1)
    max_completion_tokens: int | None = pydantic.Field(None, ge=1)

    def asked(self) -> Asked:
        """Refuses a field that would change the answer, and that nothing here honours."""
        if self.model not in (AGENT, WORLD_MODEL):
            raise HTTPException(404, f"There is no model {self.model[:80]!r}. Choose {AGENT} or {WORLD_MODEL}.")
        given = dict(self.model_extra or {})
        given |= {"temperature": self.temperature or None, "tools": self.tools} if self.model == WORLD_MODEL else {}
        for name, value in given.items():
            if name not in _WITHOUT_EFFECT and value not in (None, [], {}, *_NEUTRAL.get(name, ())):
                raise HTTPException(400, f"{name[:80]}: {self.model} does not support it. Leave it out.")
        try:
            for tool in self.tools or ():
                jsonschema.Draft202012Validator.check_schema(tool.function.parameters or {})
            asked = Asked.of(self.model_dump() | self.model_dump(include={"tools"}, exclude_unset=True))
        except jsonschema.SchemaError as error:
            raise HTTPException(400, f"tools: a function's parameters are no JSON schema: {error.message}") from error
        except UserError as error:
            raise HTTPException(400, str(error)) from error
        if self.model == WORLD_MODEL and self.messages[0].role == "user":
            raise HTTPException(400, "The world model needs the first observation as a system message.")
        return asked

    def completion(self, reply: Reply, tokenizer: Tokenizer) -> dict[str, Any]:
        asked, (text, stopped, cut) = self.asked(), self._shortened(reply.text, tokenizer)
        cut |= reply.cut and not stopped
        if asked.must_call and not (cut or stopped) and (fault := asked.fault(text)):
            raise HTTPException(422, f"tool_choice: the model wrote {text[:200]!r}, but {fault}.")
        message = asked.message(text) | ({"reasoning_content": reply.thought} if reply.thought else {})
        read, written = reply.prompt_tokens, len(tokenizer.encode(text))
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return completion(self.model, message, cut) | {"usage": usage, "comap": reply.details}

    def settled(self, so_far: str, tokenizer: Tokenizer) -> str:
        """The start of an unfinished text that no later token can take back: not half a character, or of a stop."""
        text, stopped, _ = self._shortened(so_far.rstrip("\ufffd"), tokenizer)
        return text if stopped else text[: max(0, len(text) + 1 - max(map(len, self._stops), default=1))]

    @property
    def _stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))

    def _shortened(self, text: str, tokenizer: Tokenizer) -> tuple[str, bool, bool]:
        """The text, and whether a stop or the count of tokens ended it."""
        end = min((text.index(stop) for stop in self._stops if stop in text), default=None)
        ids, most = tokenizer.encode(text[:end]), self.max_completion_tokens or self.max_tokens
        return (
            (tokenizer.decode(ids[:most]), False, True)
            if len(ids) > (most or len(ids))
            else (text[:end], end is not None, False)
        )


Kind = TypeVar("Kind", bound=Forwarded)


def parsed(kind: type[Kind], body: bytearray) -> Kind:
    try:
        return kind.model_validate_json(body)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise HTTPException(400, f"{'.'.join(map(str, first['loc'])) or 'The request'}: {first['msg']}.") from error


async def events(chat: Forwarded, pieces: AsyncIterator[str | dict[str, Any]]) -> AsyncIterator[str]:
    """`pieces` are the text so far, any number of times, and then the whole completion."""
    head, sent, role = completion(chat.model, {}) | {"object": "chat.completion.chunk"}, "", {"role": "assistant"}

    def event(delta: dict[str, Any] | None, reason: str | None = None, **more: Any) -> str:
        choices = [] if delta is None else [{"index": 0, "delta": role | delta, "finish_reason": reason}]
        role.clear()
        return f"data: {json.dumps(head | {'choices': choices} | more)}\n\n"

    async for piece in pieces:
        if isinstance(piece, dict):
            rest = dict((choice := piece["choices"][0])["message"])
            rest["content"] = rest.get("content") and rest["content"][len(sent) :]
            rest["tool_calls"] = [
                it | {"index": index} for index, it in enumerate(rest.get("tool_calls") or ())
            ] or None
            rest = {name: value for name, value in rest.items() if name != "role" and value is not None}
            yield event(rest, choice.get("finish_reason"), comap=piece["comap"])
            if (chat.stream_options or {}).get("include_usage"):
                yield event(None, usage=piece.get("usage"))
        elif len(piece) > len(sent):
            yield event({"content": piece[len(sent) :]})
            sent = piece
    yield "data: [DONE]\n\n"
