"""The guard, between a real client and a scripted model on loopback. A table stands for the world model."""

import asyncio
import concurrent.futures
import contextlib
import json
import socket
import threading
import types

import openai
import pytest
import uvicorn

from benchmarks.guard import upstream
from comap_jax.api import endpoint
from comap_jax.api.conversing import Reply
from comap_jax.api.guard import Upstream
from comap_jax.envs.shared.messages import completion
from tests.data.test_tool_format import calling

CHAT = {"model": "theirs", "messages": [{"role": "system", "content": "Rules."}, {"role": "user", "content": "Go."}]}


@contextlib.contextmanager
def client_of(app, key="theirs"):
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1", api_key=key, max_retries=0)
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def guarding(*script, key=""):
    """The model gives `script`'s answers in turn, and any call to `burn` is foreseen to fail."""
    answers, seen = iter(script), types.SimpleNamespace(requests=[], texts=[])

    def answer(request):
        seen.requests.append(request)
        usage = {"usage": {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}}
        return own if "status" in (own := next(answers)) else completion("theirs", own) | usage

    def predict(texts):
        seen.texts.append(list(texts))
        return Reply(f"After {texts[-1]}", {"fails": texts[-1].startswith("burn")}, False, 0)

    def submit(job):
        (future := concurrent.futures.Future()).set_result(job())
        return future

    model = types.SimpleNamespace(predict=predict, dispatcher=types.SimpleNamespace(submit=submit, waiting=0))
    with (
        upstream(answer) as url,
        client_of(endpoint.application(model, key, Upstream(url, not key)), key or "theirs") as client,
    ):
        yield client.chat.completions, seen


def names(message):
    return [call.function.name for call in message.tool_calls or ()]


def test_a_call_that_would_fail_goes_back_to_the_model_and_all_else_passes_through():
    script = (
        calling(("look", {"b": 1, "a": 2}), ("burn", {})),
        calling(("keep", {})),
        {"role": "assistant", "content": "Bye."},
    )
    with guarding(*script) as (chat, seen):
        reply = chat.create(**CHAT, logit_bias={"1": 2}, extra_body={"own": [1]})
        assert names(reply.choices[0].message) == ["keep"] and reply.usage.total_tokens == 14
        assert [it["call"] for it in reply.comap["warned"]] == ["burn()"]
        assert chat.create(**CHAT).choices[0].message.content == "Bye."
    first, second, _ = seen.requests
    assert first.pop("headers")["Authorization"] == "Bearer theirs" and first == CHAT | {
        "logit_bias": {"1": 2},
        "own": [1],
    }
    *_, draft, held, warning = second["messages"]
    assert draft == script[0] and [it["tool_call_id"] for it in (held, warning)] == ["0", "1"]
    assert "After burn()" in warning["content"] and "After" not in held["content"]
    look = 'look({"a": 2, "b": 1})'
    assert seen.texts == [["Go.", look], ["Go.", look, f"After {look}", "burn()"], ["Go.", "keep()"]]


def test_a_model_that_insists_has_its_way_and_one_that_flounders_is_warned_three_times():
    with guarding(*[calling(("burn", {}))] * 2, *(calling(("burn", {"n": n})) for n in range(9))) as (chat, seen):
        assert names(chat.create(**CHAT).choices[0].message) == ["burn"] and len(seen.requests) == 2
        with chat.stream(**CHAT) as stream:
            (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"n": 3} and not any("stream" in it for it in seen.requests)


def test_the_servers_own_key_stays_here_and_faults_keep_their_status():
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    with guarding({"status": 429, "error": {"message": "Slow down."}}, {"status": 200}, key="secret") as (chat, seen):
        for more, status, words in [
            ({"stream": True}, 429, "Slow down"),
            ({}, 502, "no chat completion"),
            ({"n": 2}, 400, "one choice"),
            ({"messages": [image]}, 400, "other than text"),
        ]:
            with pytest.raises(openai.APIStatusError, match=words) as raised:
                chat.create(**CHAT | more)
            assert raised.value.status_code == status
    assert len(seen.requests) == 2 and not any("secret" in str(it["headers"]) for it in seen.requests)
    with socket.create_server(("127.0.0.1", 0)) as closed:
        gone = Upstream(f"http://127.0.0.1:{closed.getsockname()[1]}/v1", True)
    with pytest.raises(Exception, match=r"502.*does not answer"):
        asyncio.run(gone.ask(CHAT, {}))
