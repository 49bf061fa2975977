"""`comap serve` and the batched agent play as evaluation did."""

import asyncio
import concurrent.futures
import dataclasses
import functools
import http.client
import json
import random
import socket
import threading
import urllib.parse

import openai
import pytest

import comap_jax
from benchmarks import serving
from comap_jax import envs
from comap_jax.api import endpoint, trained
from comap_jax.api.chat_format import Chat
from comap_jax.api.conversing import Conversations, Reply
from comap_jax.cli.main import main
from comap_jax.data.episode import Step
from comap_jax.envs.shared.messages import Asked
from comap_jax.envs.shared.tools import tool
from tests.api.test_guard import client_of
from tests.cli.running import start

on_one_server = pytest.mark.xdist_group("serving")
OPENING = {"role": "user", "content": "Places: sink.\nTask: put mug in sink."}


def actions(run):
    return {episode.task: [step.action.text for step in episode.steps] for episode in comap_jax.episodes(run)}


def test_a_batched_agent_takes_the_actions_that_evaluation_recorded(run):
    agent, episodes = comap_jax.load_batched_agent(run), list(comap_jax.episodes(run))
    games = [agent.begin(episode.opening.text, episode.task) for episode in episodes]
    for steps in zip(*(episode.steps for episode in episodes), strict=False):
        assert agent.act(games) == [step.action.text for step in steps]
        with pytest.raises(comap_jax.UserError, match=r"game\.observe"):
            agent.act(games)
        for game, step in zip(games, steps, strict=True):
            game.observe(step.observation.text)


class Recalls:
    """An agent whose action shows all that it has noted, and the opening that it read."""

    async def decide(self, turn):
        turn.scratch.setdefault("seen", []).append(turn.history.latest)
        return Step(turn.history.prompts.action("/".join(turn.scratch["seen"])))


def conversing(run, language=None, **actor):
    it = Conversations(trained.load(run, language=language))
    it._actor = dataclasses.replace(it._actor, **actor)

    def ask(job, *texts, system=""):
        given = {"asked": Asked(system, list(texts)), "task": ""} if job == it.act else {"texts": texts}
        return it._run(functools.partial(job, **given)).text

    return it, ask


@pytest.mark.parametrize("kept", [1, 3, 100])
def test_a_client_gets_the_same_actions_whatever_others_play_and_the_server_forgets(run, kept):
    (it, ask), rng = conversing(run, agent=Recalls()), random.Random(0)
    it._most_kept, games = kept, [[] for _ in range(8)]
    for texts in rng.choices(games, k=40):
        texts.append(rng.choice("ab"))
        texts.append(ask(it.act, *texts))
        assert texts[-1] == "/".join(texts[::2])
    assert ask(it.act, "a", "not its own", "b") == "b"
    assert ask(it.act, "a", system="Be kind.") == "Be kind.\n\na"


def test_an_opening_that_the_language_cannot_parse_is_answered_or_refused(run):
    it, ask = conversing(run, predicts_endings=False)
    assert isinstance(ask(it.predict, "Hello.", "go sink"), str)

    class Brittle(envs.Language):
        def solved(self, opening, known):
            return opening.split("Task: ")[1] in known

    it, ask = conversing(run, Brittle(), predicts_endings=False)
    with pytest.raises(comap_jax.UserError, match="cannot read this opening"):
        ask(it.predict, "Hello.", "go sink")


@pytest.fixture(scope="module")
def url(run):
    with serving.served(str(run)) as url:
        yield url


def post(url, body, headers=()):
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc, timeout=60)
    connection.request(
        "POST", "/v1/chat/completions", json.dumps(body) if isinstance(body, dict) else body, dict(headers)
    )
    response = connection.getresponse()
    return response.status, json.loads(response.read()).get("error", {}).get("message", "")


def misbehave(url):
    chat, address = {"model": "agent", "messages": [OPENING]}, urllib.parse.urlsplit(url)
    for body, headers, status, words in [
        (b"{", (), 400, "Invalid JSON"),
        (b"[" * 10**5, (), 400, "Invalid JSON"),
        (chat | {"messages": [{"role": "user", "content": "\ud800"}]}, (), 400, "Invalid JSON"),
        (chat | {"messages": [OPENING] * 2}, (), 400, "take turns"),
        (chat | {"messages": [{"role": "system", "content": ""}]}, (), 400, "take turns"),
        (chat | {"model": "gpt"}, (), 404, "Choose agent"),
        (chat | {"model": "world_model"}, (), 400, "system message"),
        (chat | {"temperature": -1}, (), 400, "temperature"),
        (chat | {"n": 2}, (), 400, "n: "),
        (chat | {"logit_bias": {"1": 5}}, (), 400, "logit_bias: "),
        (chat | {"top_k": 5}, (), 400, "top_k: "),
        (chat | {"response_format": {"type": "json_object"}}, (), 400, "response_format: "),
        (chat | {"n": 1, "presence_penalty": 0.0, "tools": [], "store": True}, (), 200, ""),
        (b"", {"Content-Length": str(2**30)}, 413, "at most"),
        (iter([b" " * (2**20 + 1)]), (), 413, "at most"),
        (chat, {"Host": "example.com"}, 403, "localhost"),
        (chat, {"Origin": "null"}, 403, "localhost"),
        (chat | {"messages": [{"role": "user", "content": "mug " * 10**5}]}, (), 200, ""),
        (chat | {"messages": [{"role": "user", "content": ""}]}, (), 200, ""),
    ]:
        found, message = post(url, body, headers)
        assert found == status and words in message, message
    body = json.dumps(chat).encode()
    whole = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    for sent in (whole, whole[:-10], b"\x00nonsense\r\n\r\n") * 4:
        with socket.create_connection((address.hostname, address.port)) as dropped:
            dropped.sendall(sent)


@on_one_server
@pytest.mark.slow
def test_games_go_as_they_did_in_evaluation_while_others_misbehave(run, url):
    expected = actions(run)
    with concurrent.futures.ThreadPoolExecutor() as others:
        bad = others.submit(misbehave, url)
        while True:
            played = asyncio.run(serving.play(url, [envs.make("household") for _ in expected], list(expected), 8))
            assert {task: own for task, (own, _) in played.items()} == expected
            if bad.done():
                break
    bad.result()


@on_one_server
@pytest.mark.slow
def test_a_conversation_that_it_never_saw_goes_on_and_the_world_model_answers(run, url):
    client, episode = openai.OpenAI(base_url=url, api_key="none"), next(comap_jax.episodes(run))
    first, second, *_ = episode.steps
    texts = (episode.opening.text + " ", first.action.text, first.observation.text, second.action.text)

    def ask(model, roles, **options):
        messages = [{"role": role, "content": text} for role, text in zip(roles.split(), texts, strict=False)]
        return client.chat.completions.create(model=model, messages=messages, **options)

    assert [model.id for model in client.models.list()] == ["agent", "world_model"]
    reply = ask("agent", "user assistant user", user=episode.task)
    assert reply.choices[0].message.content == second.action.text
    assert (reply.comap["draft"], reply.comap["prediction"]) == (second.draft.text, second.prediction.text)
    action = second.action.text
    (cut,) = ask("agent", "user assistant user", user=episode.task, max_tokens=1).choices
    assert (cut.message.content, cut.finish_reason) == (action.split()[0], "length" if " " in action else "stop")
    assert not ask("agent", "user assistant user", user=episode.task, stop=action[0]).choices[0].message.content
    *chunks, last = ask(
        "world_model", "system user assistant user", stream=True, stream_options={"include_usage": True}
    )
    pieces = [chunk.choices[0].delta.content for chunk in chunks]
    assert "".join(pieces) == second.action_prediction.text and last.usage.completion_tokens > 0


@pytest.mark.slow
def test_a_prediction_that_its_budget_cuts_says_so(run):
    episode = next(comap_jax.episodes(run))
    messages = [{"role": "system", "content": episode.opening.text}, {"role": "user", "content": "go sink"}]
    for budget, reason in ((1, "length"), (20, "stop")):
        conversations = Conversations(trained.load(run, bindings=[f"Prompting.prediction_tokens = {budget}"]))
        reply = conversations._run(functools.partial(conversations.predict, texts=[it["content"] for it in messages]))
        answer = Chat(model="world_model", messages=messages).completion(reply, conversations.tokenizer)
        assert answer["choices"][0]["finish_reason"] == reason


@pytest.mark.slow
def test_tools_are_offered_held_to_and_answered_and_a_prediction_streams(run):
    roomy = [
        "Prompting.context_length = 768",
        "Prompting.draft_tokens = 48",
        "Batching.burst = 1",
        "Experiment.agent = @React()",
    ]
    conversations = Conversations(trained.load(run, bindings=roomy))
    threading.Thread(target=conversations.dispatcher.run, daemon=True).start()
    place = {"type": "object", "properties": {"to": {"enum": ["sink", "desk"]}}, "required": ["to"]}
    tools, free = [tool("go", "", place), tool("look")], [tool("say", "", {"properties": {"text": {"type": "string"}}})]
    with client_of(endpoint.application(conversations, "")) as client:
        ask = functools.partial(client.chat.completions.create, model="agent", messages=[OPENING], tools=tools)
        named = {"type": "function", "function": {"name": "go"}}
        (choice,) = (reply := ask(tool_choice=named)).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name, choice.message.content) == ("tool_calls", "go", None)
        assert json.loads(call.function.arguments)["to"] in ("sink", "desk")
        later = [OPENING, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "You are there."}]
        assert ask(messages=later, tool_choice="required").usage.prompt_tokens > reply.usage.prompt_tokens > 0
        with client.chat.completions.stream(
            model="agent", messages=[OPENING], tools=tools, tool_choice=named
        ) as stream:
            assert (
                stream.get_final_completion().choices[0].message.tool_calls[0].function.arguments
                == call.function.arguments
            )
        assert ask(tool_choice="required", max_tokens=1).choices[0].finish_reason == "length"
        assert ask(tool_choice="none").choices[0].message.tool_calls is None
        for more, cause in [
            ({"messages": later[:2]}, "Each tool call needs"),
            ({"tools": free, "tool_choice": named}, "not among the tools"),
            ({"tools": free, "tool_choice": "required"}, "a tool must be called"),
            ({"tools": [tool("go", "", {"type": 3})]}, "no JSON schema"),
        ]:
            with pytest.raises(openai.APIStatusError, match=cause):
                ask(**more)

        messages = [{"role": "system", "content": OPENING["content"]}, {"role": "user", "content": "go sink"}]
        foresee = functools.partial(client.chat.completions.create, model="world_model", messages=messages)
        pieces = [chunk.choices[0].delta.content for chunk in foresee(stream=True)]
        assert len(list(filter(None, pieces))) > 1 and "".join(pieces) == foresee().choices[0].message.content
        assert 0 < foresee().comap["confidence"] <= 1


def test_a_stream_never_shows_what_a_stop_or_the_limit_takes_back(bench):
    text = "You go to the sink. You see a mug."
    for fields in ({"stop": ["sink. Y", "zz"]}, {"max_tokens": 3}, {"stop": "mug", "max_tokens": 5}, {}):
        chat, ids = Chat(model="agent", messages=[OPENING], **fields), bench.tokenizer.encode(text)
        whole = chat.completion(Reply(text, {}, False, 0), bench.tokenizer)["choices"][0]["message"]["content"]
        shown = [chat.settled(bench.tokenizer.decode(ids[:count]), bench.tokenizer) for count in range(len(ids))]
        assert all(map(whole.startswith, shown)) and len(set(shown)) > 2


@pytest.mark.slow
def test_a_key_is_needed_beyond_loopback_and_is_checked(run, capsys, monkeypatch):
    monkeypatch.delenv("COMAP_API_KEY", raising=False)
    assert main(["serve", "nothing", "--host", "0.0.0.0"]) == 2 and "COMAP_API_KEY" in capsys.readouterr().err
    with start("serve", run, "--port", 0, environment={"COMAP_API_KEY": "secret"}, fresh=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
            chat = {"model": "agent", "messages": [OPENING]}
            keys = ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer secret"})
            assert [post(url, chat, key)[0] for key in keys] == [401, 401, 200]
        finally:
            server.terminate()
