import contextlib
import dataclasses
import http.server
import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request

import pytest

from comap_jax.envs.shared import chat
from comap_jax.envs.shared.chat import Endpoint
from comap_jax.errors import UserError
from tests.parts import made

pytest.importorskip("openai", reason="the endpoint extra is not installed")

HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a colour."}]
HANG, DROP = "hang", "drop"


def completion(text, finish="stop", usage=None, **more):
    message = {"role": "assistant", "content": text, **more}
    return 200, {"choices": [{"index": 0, "finish_reason": finish, "message": message}], "usage": usage}


def refusal(code, field, message):
    return 400, {"error": {"message": message, "type": "invalid_request_error", "param": field, "code": code}}


def served_qwen3(body):
    """As vLLM with a reasoning parser, when the thought is longer than the limit."""
    if body.get("chat_template_kwargs", {}).get("enable_thinking", True):
        return completion(None, "length", reasoning="Okay, the user wants")
    return completion("Red")


def newer_openai_model(body):
    """It names one fault at a time."""
    if "chat_template_kwargs" in body:
        return refusal("unknown_parameter", "chat_template_kwargs", "Unknown parameter: 'chat_template_kwargs'.")
    if "max_tokens" in body:
        return refusal("unsupported_parameter", "max_tokens", "Unsupported parameter: 'max_tokens'.")
    if body.get("temperature", 1) != 1:
        return refusal("unsupported_value", "temperature", "Unsupported value: 'temperature'.")
    return completion("Red")


@pytest.fixture
def mock(monkeypatch):
    """A server that gives the replies in its `script` in turn, and keeps its `requests`. A function makes its own."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    chat._refused.cache_clear()  # An earlier server may have had this port.
    finished = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append((self.path, self.headers["Authorization"], body))
            reply = server.script.pop(0)
            reply = reply(body) if callable(reply) else reply
            if reply == HANG:
                finished.wait()
            elif reply != DROP:
                self.send_response(reply[0])
                self.send_header("Content-Type", "application/json")
                self.send_header("Retry-After-Ms", "1")
                self.end_headers()
                self.wfile.write(json.dumps(reply[1]).encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.requests, server.url = [], [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        finished.set()
        server.shutdown()


def test_a_request_carries_the_settings_and_the_key(mock, monkeypatch):
    monkeypatch.setenv("MOCK_KEY", "sesame")
    mock.script = [completion("<think>Blue?\nNo.</think>\nRed"), completion(None)]
    endpoint = made(Endpoint, mock.url, "m", key_variable="MOCK_KEY", temperature=0.5, max_tokens=7)
    assert [endpoint.reply(HELLO, seed=3), endpoint.reply(HELLO)] == ["Red", ""]
    body = {"model": "m", "messages": HELLO, "temperature": 0.5, "max_tokens": 7, "seed": 3}
    body["chat_template_kwargs"] = {"enable_thinking": False}
    assert mock.requests[0] == ("/v1/chat/completions", "Bearer sesame", body)


def test_a_served_qwen3_is_told_not_to_think_unless_the_user_says_otherwise(mock):
    mock.script = [served_qwen3] * 2
    assert Endpoint(mock.url, "m").reply(HELLO) == "Red"
    with pytest.raises(UserError, match="spent its 256 tokens on thinking"):
        Endpoint(mock.url, "m", extra_body='{"chat_template_kwargs": {"enable_thinking": true}}').reply(HELLO)


def test_a_reply_that_is_all_thought_is_not_taken_for_an_empty_one(mock):
    endpoint, counted = Endpoint(mock.url, "m"), {"completion_tokens_details": {"reasoning_tokens": 256}}
    mock.script = [completion("<think>So", "length"), completion("", "length", counted)]
    mock.script += [completion("", "length", reasoning_content="So")]
    while mock.script:
        with pytest.raises(UserError, match=r"Endpoint\.extra_body"):
            endpoint.reply(HELLO)
    mock.script = [completion("\n", "length"), completion("Blue?\n</think>\nRed", "length")]
    assert [endpoint.reply(HELLO), endpoint.reply(HELLO)] == ["", "Red"]


def test_the_fields_that_a_newer_openai_model_refuses_are_replaced_once(mock):
    mock.script, endpoint = [newer_openai_model] * 5, Endpoint(mock.url, "m", max_tokens=7)
    with pytest.warns(UserWarning, match="refuses our temperature"):
        assert [endpoint.reply(HELLO), endpoint.reply(HELLO)] == ["Red", "Red"]
    accepted = {"model": "m", "messages": HELLO, "max_completion_tokens": 7, "seed": 0}
    assert [body for _, _, body in mock.requests[3:]] == [accepted] * 2


def test_a_refused_seed_is_left_out_though_only_the_errors_body_names_it(mock):
    mock.script = [refusal("unsupported_parameter", "seed", "This request is not valid."), completion("Red")]
    with pytest.warns(UserWarning, match="refuses our seed"):
        assert Endpoint(mock.url, "m").reply(HELLO) == "Red"
    assert "seed" not in mock.requests[1][2]


def test_a_wrong_value_and_a_field_that_the_user_gave_are_not_replaced(mock):
    mock.script = [refusal("invalid_value", "max_tokens", "max_tokens is too large."), newer_openai_model]
    with pytest.raises(UserError, match="too large"):
        Endpoint(mock.url, "m").reply(HELLO)
    with pytest.raises(UserError, match="Unknown parameter"):
        Endpoint(mock.url, "m", extra_body='{"chat_template_kwargs": {}}').reply(HELLO)


def test_faults_that_may_pass_are_retried(mock):
    mock.script = [DROP, (429, {}), (503, {}), completion("Red")]
    assert made(Endpoint, mock.url, "m", retries=3).reply(HELLO) == "Red"


@pytest.mark.parametrize("fault", [(500, {}), (429, {}), (408, {}), DROP, HANG], ids=str)
def test_they_end_in_a_connection_error(mock, fault):
    mock.script = [fault, fault, completion("Too late")]
    with pytest.raises(ConnectionError, match="failed 2 times"):
        made(Endpoint, mock.url, "m", retries=1, timeout=1.0 if fault == HANG else 30.0).reply(HELLO)
    assert len(mock.requests) == 2


@pytest.mark.parametrize(
    ("reply", "cause"), [((401, {}), "OPENAI_API_KEY"), ((404, {}), "Endpoint.model"), ((200, {}), "ends in /v1")]
)
def test_a_wrong_setting_is_named_and_not_retried(mock, reply, cause):
    mock.script = [reply, completion("Red")]
    with pytest.raises(UserError, match=cause):
        Endpoint(mock.url, "m").reply(HELLO)


def test_bad_settings_are_refused(mock, monkeypatch):
    for wrong in ({"url": ""}, {"model": ""}, {"timeout": 0}, {"max_tokens": 0}):
        with pytest.raises(UserError, match=next(iter(wrong))):
            made(Endpoint, **{"url": mock.url, "model": "m"} | wrong)
    for text in ("", "[]", "{'seed': 1}"):
        with pytest.raises(UserError, match="JSON object"):
            Endpoint(mock.url, "m", extra_body=text)
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(UserError, match=r'pip install ".\[endpoint\]"'):
        Endpoint(mock.url, "m")


def test_only_a_model_can_play_a_part():
    unhashable = dataclasses.make_dataclass("Unhashable", [], namespace={"reply": print})()
    for wrong in (None, "gpt", Endpoint, unhashable):
        with pytest.raises(UserError, match=r"Env.judge = @LocalModel\(\)"):
            chat.require(wrong, "judge")


def test_replies_are_remembered_and_faults_are_not(mock):
    mock.script = [(500, {}), completion("Red"), completion("Blue"), completion("Green")]
    endpoint = made(Endpoint, mock.url, "m", retries=0)
    with pytest.raises(ConnectionError):
        chat.ask(endpoint, ("user", "a"), seed=0)
    asked = [("a", 0), ("b", 0), ("a", 0), ("a", 1)]
    assert [chat.ask(endpoint, ("user", text), seed=seed) for text, seed in asked] == ["Red", "Blue", "Red", "Green"]


@pytest.mark.slow
def test_a_real_server_gives_the_models_greedy_reply(smollm2, tmp_path, monkeypatch):
    for module in ("torch", "accelerate", "fastapi", "uvicorn"):
        pytest.importorskip(module, reason=f"transformers serve needs {module}")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(smollm2), "--dtype", "float32"]
    command += ["--device", "cpu", "--host", "127.0.0.1", "--port", str(port)]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    with (log := tmp_path / "log").open("w") as file:
        server = subprocess.Popen(command, env=offline, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 300
        while True:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
                break
            time.sleep(0.3)
        endpoint = Endpoint(f"http://127.0.0.1:{port}/v1", str(smollm2), max_tokens=12, timeout=200)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        assert endpoint.reply(question).startswith("The capital of France is Paris")
        assert dataclasses.replace(endpoint, max_tokens=3).reply(question) == "The capital of"
    finally:
        server.kill()
        server.wait()
