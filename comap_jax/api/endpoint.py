"""OpenAI's chat completions, over `Conversations`."""

import asyncio
import functools
import ipaddress
import secrets
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from comap_jax.api.chat_format import AGENT, WORLD_MODEL, Chat, Forwarded, events, parsed
from comap_jax.api.conversing import Conversations, Reply
from comap_jax.api.guard import Json, Upstream, guarded
from comap_jax.errors import UserError
from comap_jax.rollout.scheduler import Job

_MOST_BYTES, _MOST_WAITING = 2**20, 1024


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def application(conversations: Conversations, key: str, upstream: Upstream | None = None) -> FastAPI:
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

    async def done(job: Job[Reply]) -> Reply:
        try:
            return await asyncio.wrap_future(dispatcher.submit(job))
        except UserError as error:
            raise HTTPException(400, str(error)) from error

    async def foresee(texts: Sequence[str]) -> Json:
        reply = await done(functools.partial(conversations.predict, texts=texts))
        return {"prediction": reply.text} | reply.details

    async def answer(chat: Chat, written: asyncio.Queue[Any]) -> Json:
        """A streamed prediction is put into `written` as it grows. An action is known only once the gate has chosen."""
        asked, loop, tokenizer = chat.asked(), asyncio.get_running_loop(), conversations.tokenizer

        def show(text: str) -> None:
            loop.call_soon_threadsafe(written.put_nowait, chat.settled(text, tokenizer))

        if chat.model == AGENT:
            task = "/".join(str(it) for it in (chat.user, chat.seed) if it is not None)
            decoding = chat.model_dump(include={"temperature", "top_p"}, exclude_none=True)
            job = functools.partial(conversations.act, asked=asked, task=task, **decoding)
        else:
            texts = [asked.system, *asked.texts]
            job = functools.partial(conversations.predict, texts=texts, watch=show if chat.stream else None)
        return chat.completion(await done(job), tokenizer)

    @app.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        admit(request)
        body, written = await _read(request), asyncio.Queue[Any]()
        if dispatcher.waiting >= _MOST_WAITING:
            raise HTTPException(429, "Too many requests are waiting.")
        if upstream:
            chat, ask = parsed(Forwarded, body), functools.partial(upstream.ask, headers=request.headers)
            answering = asyncio.ensure_future(guarded(chat.model_dump(exclude_unset=True), ask, foresee))
        else:
            answering = asyncio.ensure_future(answer(chat := parsed(Chat, body), written))
        if not chat.stream:
            return JSONResponse(await answering)
        answering.add_done_callback(written.put_nowait)
        if (first := await written.get()) is answering:
            first.result()  # A refusal comes before any text, and still has its status.

        async def pieces(piece: Any) -> AsyncIterator[str | Json]:
            while piece is not answering:
                yield piece
                piece = await written.get()
            yield piece.result()

        return StreamingResponse(events(chat, pieces(first)), media_type="text/event-stream")

    return app


async def _read(request: Request) -> bytearray:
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
    return body
