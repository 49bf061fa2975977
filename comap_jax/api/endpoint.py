"""OpenAI's chat completions, over `Conversations`."""

import asyncio
import functools
import ipaddress
import json
import secrets
import time
from typing import Any, Literal

import pydantic
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from comap_jax.api.conversing import Conversations, Reply
from comap_jax.errors import UserError
from comap_jax.models.tokenizer import Tokenizer

AGENT, WORLD_MODEL = "agent", "world_model"
_MOST_BYTES, _MOST_MESSAGES, _MOST_WAITING = 2**20, 1024, 1024
_WITHOUT_EFFECT = {"metadata", "store", "stream_options", "service_tier", "parallel_tool_calls"}
_WITHOUT_EFFECT |= {"prompt_cache_key", "safety_identifier"}
#: The values with which these fields ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("logprobs", "top_logprobs", "frequency_penalty", "presence_penalty"), (0,)),
    **dict.fromkeys(("n", "repetition_penalty"), (1,)),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}


class _Part(pydantic.BaseModel):
    type: Literal["text"]
    text: str


class _Message(pydantic.BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]
    tool_calls: list[Any] | None = pydantic.Field(None, max_length=0)
    function_call: None = None

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class _Chat(pydantic.BaseModel, extra="allow"):
    model: str
    messages: list[_Message] = pydantic.Field(min_length=1, max_length=_MOST_MESSAGES)
    temperature: float | None = pydantic.Field(None, ge=0, le=2)
    top_p: float | None = pydantic.Field(None, gt=0, le=1)
    user: str | None = None
    seed: int | None = None
    stream: bool | None = False
    stop: str | list[str] | None = None
    max_tokens: int | None = pydantic.Field(None, ge=1)
    max_completion_tokens: int | None = pydantic.Field(None, ge=1)

    def check(self) -> None:
        """Refuses a field that would change the answer, and that nothing here honours."""
        given = dict(self.model_extra or {})
        if self.model == WORLD_MODEL and self.temperature:
            given["temperature"] = self.temperature
        for name, value in given.items():
            if name not in _WITHOUT_EFFECT and value not in (None, [], {}, *_NEUTRAL.get(name, ())):
                raise HTTPException(400, f"{name[:80]}: {self.model} does not support it. Leave it out.")

    def system(self) -> str:
        return self.messages[0].text if self.messages[0].role in ("system", "developer") else ""

    def texts(self) -> list[str]:
        """The world model's system message is the opening."""
        has_system = self.messages[0].role in ("system", "developer")
        roles = [message.role for message in self.messages[has_system:]]
        if roles != ["user", "assistant"] * (len(roles) // 2) + ["user"]:
            raise HTTPException(400, "The user and the assistant must take turns, with the user first and last.")
        if self.model == WORLD_MODEL and not has_system:
            raise HTTPException(400, "The world model needs the first observation as a system message.")
        return [message.text for message in self.messages[has_system and self.model == AGENT :]]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def application(conversations: Conversations, key: str) -> FastAPI:
    app, dispatcher = FastAPI(openapi_url=None), conversations.dispatcher

    def admit(request: Request) -> None:
        if key and not secrets.compare_digest(
            request.headers.get("authorization", "").encode(), f"Bearer {key}".encode()
        ):
            raise HTTPException(401, "The API key is missing or wrong.")
        # Otherwise any web page that its user opens could reach it.
        if not key and ("origin" in request.headers or not is_loopback(request.url.hostname or "")):
            raise HTTPException(403, "With no COMAP_API_KEY, only programs that call it as localhost are answered.")

    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: HTTPException) -> Response:
        return JSONResponse({"error": {"message": error.detail, "type": "invalid_request_error"}}, error.status_code)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        admit(request)
        listed = [{"id": name, "object": "model", "created": 0, "owned_by": "comap"} for name in (AGENT, WORLD_MODEL)]
        return JSONResponse({"object": "list", "data": listed})

    @app.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        admit(request)
        chat = await _read(request)
        if dispatcher.waiting >= _MOST_WAITING:
            raise HTTPException(429, "Too many requests are waiting.")
        if chat.model == AGENT:
            task = "/".join(str(it) for it in (chat.user, chat.seed) if it is not None)
            decoding = chat.model_dump(include={"temperature", "top_p"}, exclude_none=True)
            job = functools.partial(conversations.act, texts=chat.texts(), task=task, system=chat.system(), **decoding)
        else:
            job = functools.partial(conversations.predict, texts=chat.texts())
        try:
            return _response(chat, await asyncio.wrap_future(dispatcher.submit(job)), conversations.tokenizer)
        except UserError as error:
            raise HTTPException(400, str(error)) from error

    return app


async def _read(request: Request) -> _Chat:
    body, too_large = bytearray(), HTTPException(413, f"A request may have at most {_MOST_BYTES} bytes.")
    if int(request.headers.get("content-length", 0)) > _MOST_BYTES:
        raise too_large
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > _MOST_BYTES:
                raise too_large
    except ClientDisconnect as error:
        raise HTTPException(400, "The request was cut short.") from error
    try:
        chat = _Chat.model_validate_json(body)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise HTTPException(400, f"{'.'.join(map(str, first['loc'])) or 'The request'}: {first['msg']}.") from error
    if chat.model not in (AGENT, WORLD_MODEL):
        raise HTTPException(404, f"There is no model {chat.model[:80]!r}. Choose {AGENT} or {WORLD_MODEL}.")
    chat.check()
    return chat


def _response(chat: _Chat, reply: Reply, tokenizer: Tokenizer) -> Response:
    """An action is known only once the gate has chosen, so a stream has one chunk."""
    text, most = reply.text, chat.max_completion_tokens or chat.max_tokens
    stops = filter(None, [chat.stop] if isinstance(chat.stop, str) else chat.stop or ())
    end = min((text.index(stop) for stop in stops if stop in text), default=None)
    text, cut = text[:end], reply.cut and end is None
    if len(ids := tokenizer.encode(text)) > (most or len(ids)):
        text, cut = tokenizer.decode(ids[:most]), True
    reason = "length" if cut else "stop"
    message = {"role": "assistant", "content": text} | ({"reasoning_content": reply.thought} if reply.thought else {})
    completion = {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion.chunk" if chat.stream else "chat.completion",
        "created": int(time.time()),
        "model": chat.model,
        "choices": [{"index": 0, "delta" if chat.stream else "message": message, "finish_reason": reason}],
        "comap": reply.details,
    }
    if chat.stream:
        return Response(f"data: {json.dumps(completion)}\n\ndata: [DONE]\n\n", media_type="text/event-stream")
    return JSONResponse(completion)
