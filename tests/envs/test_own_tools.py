"""Games that are made of a user's functions, or of their agent's loop."""

import asyncio
import json
from typing import Literal

import pytest

from comap_jax import envs
from comap_jax.envs.shared.calls import Call
from comap_jax.envs.shared.tools import ToolLanguage, every_call, fault_of, tool
from comap_jax.errors import UserError
from examples import own_agent

TASKS = {split: [{"prompt": "Refund me.", "paid": {"7": 20}}] for split in ("train", "test")}


def paid(order: str, state) -> dict:
    """What an order cost."""
    return {"amount": state["paid"][order]}


def refund(amount: int, state, to: Literal["card", "cash"] = "card") -> str:
    state["refunded"] = amount
    return f"Sent to your {to}."


def reward(state):
    return float(state["refunded"] == 20) if "refunded" in state else None


def test_typed_functions_and_a_reward_are_a_game():
    envs.check(game := envs.FunctionGame([paid, refund], reward, TASKS))
    first, second = (it["function"] for it in game.language.tools)
    assert (first["description"], first["parameters"]["properties"]) == (paid.__doc__, {"order": {"type": "string"}})
    assert second["parameters"]["required"] == ["amount"] and not game.has_snapshots

    assert game.reset("train/0").text == "Refund me."
    for wrong in ('paid({"order": "8"})', 'paid({"order": 7})', "paid()", 'paid({"order": "7", "state": {}})', "pay()"):
        assert game.language.refuses((seen := game.step(wrong)).text) and not seen.done
    both = game.step('paid({"order": "7"})\nrefund({"amount": 20})')
    assert json.loads(both.text) == ['{"amount": 20}', "Sent to your card."] and both.success
    game.reset("train/0")
    assert game.step("No.") == envs.Observation("", done=True) and "refunded" not in TASKS["train"][0]
    with pytest.raises(UserError, match="argument order of the tool <lambda> a type"):
        envs.FunctionGame([lambda order: order], reward, TASKS)


def test_a_policy_is_held_to_the_calls_only_if_it_may_not_answer_in_words():
    def wait() -> str:
        return "Later."

    free, held = (envs.FunctionGame([wait], reward, TASKS, tool_choice=it) for it in ("auto", "required"))
    assert (free.reset("train/0").admissible, held.reset("train/0").admissible) == ((), ("wait()",))
    assert free.step("No.").done and held.language.refuses(held.step("No.").text)


def test_a_schemas_reference_to_elsewhere_is_not_followed(tmp_path):
    (elsewhere := tmp_path / "any.json").write_text("{}")
    assert "does not hold" in fault_of([Call("go", {})], [tool("go", "", {"$ref": elsewhere.as_uri()})])


def test_calls_are_listed_only_if_every_argument_has_few_values():
    def calls(**properties):
        return every_call([tool("go", "", {"properties": properties, "required": ["to"]})])

    assert calls(to={"enum": ["a"]}, fast={"type": "boolean"}) == (
        'go({"fast": true, "to": "a"})',
        'go({"fast": false, "to": "a"})',
        'go({"to": "a"})',
    )
    assert calls(to={"type": "string"}) == calls(to={"enum": list(range(300))}) == ()


def test_an_error_is_told_from_a_reply_that_has_none():
    errors = ("Error: no such user", "KeyError: 'a'", '{"error": "denied"}', '{"error": {"code": 4}}')
    others = ('{"error": null, "a": 1}', '{"error": "", "a": 1}', '{"errors_seen": 0}', "No error.", "Errol is in.")
    assert all(map(ToolLanguage().refuses, errors)) and not any(map(ToolLanguage().refuses, others))


def test_an_agents_own_loop_is_played_through_its_client_and_wins_where_the_game_does():
    envs.check(loop := own_agent.build())
    desk, wins = envs.make("helpdesk"), 0
    for route in loop.reset("test/3").admissible[1:]:
        assert loop.reset("test/3").text == desk.reset("test/3").text
        assert all(loop.language.refuses(loop.step(it).text) for it in ("Hello.", "refund()", 'route({"team": "x"})'))
        assert loop.step("lookup()").text == desk.step("lookup()").text
        end = loop.step(route)
        assert end.done and end.success == desk.step(route).text.startswith("Routed")
        wins += end.reward
    assert wins == 1
    loop.close()


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (lambda ask, chat: ask(messages=chat[:1]), "must hold its last one's messages"),
        (lambda ask, chat: ask(messages=chat, stream=True), "not stream"),
        (lambda ask, chat: ask(messages=chat, tools=[tool("new")]), "The tool new"),
        (lambda ask, chat: asyncio.gather(ask(messages=chat), ask(messages=chat)), "two requests at once"),
        (lambda ask, chat: asyncio.sleep(0), "A reward must be a number"),
    ],
)
def test_what_training_cannot_honour_in_an_agent_is_refused(second, cause):
    async def agent(client, task):
        def ask(**fields):
            return client.chat.completions.create(model="any", **fields)

        chat = [{"role": "user", "content": task}]
        chat += (await ask(messages=chat)).choices[0].message, {"role": "user", "content": "And?"}
        return await second(ask, chat)

    loop = envs.AgentLoop(agent, {"train": ["Hello."]})
    loop.reset("train/0")
    with pytest.raises(UserError, match=cause):
        loop.step("Hi."), loop.step("Yes.")
    loop.close()
