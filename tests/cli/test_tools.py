"""The commands of docs/tools.md, with a model from scratch that is small enough to learn here."""

import asyncio
import contextlib
import json
import shutil

import openai
import pytest

import comap_jax
from benchmarks import guard
from comap_jax.envs.shared.messages import completion
from examples import own_agent
from tests.cli.running import comap, finish, free_port, start, untimed, wait_until
from tests.manual import ROOT, command

pytestmark = pytest.mark.slow

SMALL = ["Model.pretrained = None", "Model.lora = None", "Model.preset = 'micro'", "Optimizer.name = 'adamw'"]
SMALL += [
    "Prompting.context_length = 256",
    "Packing.row_length = 256",
    "Packing.max_rows = 1",
    "Prompting.prediction_tokens = 12",
]
SMALL += ["Prompting.draft_tokens = 24"]
UPSTREAM = "http://127.0.0.1:8001/v1"
KNOWN_TICKETS = """
from comap_jax.envs.helpdesk.environment import Helpdesk

class Desk(Helpdesk):
    def reset(self, task):
        return super().reset(f"train/{int(task.partition('/')[2]) % 3}")
"""


def typed(beginning, *settings, upstream=UPSTREAM):
    return [
        *(upstream if word == UPSTREAM else word for word in command(beginning)),
        *(f"--set={it}" for it in settings),
    ]


@contextlib.contextmanager
def served(words):
    server, client = (
        start(*words, "--port", port := free_port()),
        openai.OpenAI(api_key="none", base_url=f"http://127.0.0.1:{port}/v1"),
    )

    def answers():
        with contextlib.suppress(openai.APIConnectionError):
            return client.with_options(max_retries=0).models.list()

    try:
        wait_until(answers, server)
        yield str(client.base_url)
    finally:
        server.kill()


def test_logs_become_a_world_model_that_guards_an_agent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    async def play(ask, seeds):
        """So small a model can only learn a few tickets by heart. The agent's slips differ with the seed."""
        return [await guard.play(lambda it: ask(it | {"user": str(seed)}), f"train/{seed % 3}") for seed in seeds]  # noqa: B023

    async def directly(request):
        return guard.fallible(request)

    records = (it | {"task_id": seed} for seed, it in enumerate(asyncio.run(play(directly, range(300)))))
    (logs := tmp_path / "desk.jsonl").write_text("\n".join(map(json.dumps, records)))
    comap(
        *typed(
            "train --logs", *SMALL, "Warmup.epochs = 10", "Warmup.learning_rate = 1e-2", "Packing.batch_decisions = 12"
        )
    )
    (scores,) = comap_jax.summary("runs/desk")
    assert set(scores["by_tool"]) == {"lookup", "route", "track", "refund", "replace"}
    assert scores["world_model"]["losses_foreseen"] > 0.9 and scores["world_model"]["false_alarms"] < 0.1
    assert "foreseen" in comap(*command("data show runs/desk"))

    imagined = comap_jax.ImaginedEnvironment("runs/desk")
    imagined.reset(imagined.tasks("test")[0])
    assert "item" in imagined.step("lookup()").text
    logs.unlink()
    model, turns = comap_jax.load_world_model("runs/desk"), [("lookup()", '{"item": "shorts"}')]
    spaced, tight = (model.step("New ticket.", f'route({{"team":{gap}"food"}})', turns) for gap in (" ", ""))
    assert spaced == tight and spaced.done and not spaced.success and 0 < spaced.confidence == tight.confidence <= 1

    with guard.upstream() as url, served(typed("serve runs/desk", upstream=url)) as guarded:
        alone, helped = (asyncio.run(play(ask, range(1000, 1030))) for ask in (directly, guard.client(guarded)))
    assert sum(not it["reward"] for it in helped) <= sum(not it["reward"] for it in alone) / 2 > 3

    def in_words(request):
        """It sends every ticket to one team, until it is asked to think again."""
        system, *turns = request["messages"]
        assert system["role"] == "system" and "support desk" in system["content"] and "- route:" in system["content"]
        assert [it["role"] for it in turns] == ["user", *["assistant", "user"] * (len(turns) // 2)]
        replies = ["lookup()", 'route({"team": "electronics"})', 'route({"team": "clothing"})']
        return completion("my-model", {"role": "assistant", "content": replies[min(len(turns) // 2, 2)]})

    with guard.upstream(in_words) as url:
        (tmp_path / "known.py").write_text(KNOWN_TICKETS)
        settings = "Prompting.refined_tokens = 24", "Env.name = 'known:Desk'"
        scored = json.loads(comap(*typed("eval --workdir runs/desk", *settings, upstream=url)))
    assert scored["episodes"] == 8 and scored["revisions"] >= 6


def test_an_agent_is_trained_through_its_own_code_and_runs_against_the_server(small_model, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path / "examples"))
    short = [
        "Rounds.count = 1",
        "Rounds.steps = 2",
        "Rounds.tasks = 2",
        "Evaluation.test_tasks = 4",
        "Evaluation.dev_tasks = 1",
    ]
    short += [
        "Prompting.context_length = 384",
        "Packing.row_length = 384",
        "Batching.slots = 4",
        "Evaluation.fixed_episodes = 1",
    ]
    finish(start(*typed("train --config own_agent.gin", f"Model.pretrained = '{small_model}'", *short)))
    updates = [line for line in untimed(tmp_path / "examples/runs/own") if line["event"] == "train"]
    assert all(line["gradient_norm/policy"] > 0 < line["gradient_norm/world_model"] for line in updates) and updates

    async def played(url, episode):
        """The calls that the example's loop is given."""
        client, calls = openai.AsyncOpenAI(base_url=url, api_key="none"), []
        create = client.chat.completions.create

        async def recording(**request):
            calls.append((reply := await create(**request)).comap["draft"])
            return reply

        client.chat.completions.create = recording
        return calls, await own_agent.route_ticket(client, own_agent.TASKS["test"][int(episode.task.partition("/")[2])])

    with served(command("serve runs/own")) as url:
        for episode in comap_jax.episodes("runs/own"):
            assert asyncio.run(played(url, episode)) == ([it.draft.text for it in episode.steps], episode.success)
    assert len((ROOT / "examples/own_agent.py").read_text().splitlines()) <= 40
