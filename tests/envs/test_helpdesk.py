import itertools
import json
import random

import pytest

from comap_jax import envs
from comap_jax.data.actions import parse_action
from comap_jax.envs.helpdesk import words


@pytest.fixture
def env():
    return envs.make("helpdesk")


def test_it_keeps_to_the_protocol_and_has_no_expert(env):
    envs.check(env, words.SPLITS)
    assert env.has_snapshots and not env.has_expert


def test_no_item_or_sentence_is_in_two_splits():
    for listed, kinds in ((words.items, words.TEAMS), (words.complaints, words.PROBLEMS)):
        every = [it for kind, split in itertools.product(kinds, words.SPLITS) for it in listed(kind, split)]
        assert len(every) == len(set(every))


def test_random_play_seldom_wins(env):
    rng, wins = random.Random(0), []
    for task in env.tasks("test") * 10:
        seen = env.reset(task)
        for _ in range(env.step_limit):
            seen = seen if seen.done else env.step(rng.choice(seen.admissible))
        wins.append(seen.success)
    assert 0.02 < sum(wins) / len(wins) < 0.12


def test_what_the_player_can_read_wins_every_ticket_and_a_mistake_says_what_was_needed(env):
    for task in env.tasks("test"):
        assert env.reset(task).text == "New ticket."
        order = json.loads(env.step("lookup()").text)
        (team,) = (it for it in words.TEAMS if order["item"] in words.items(it, "test"))
        saved = env.snapshot()

        lost = env.step(f'route({{"team": "{min(set(words.TEAMS) - {team})}"}})')
        assert lost.done and not lost.success and team in lost.text
        env.restore(saved)
        assert env.language.refuses(env.step("refund()").text)
        complaint = env.step(f'route( {{"team":"{team}"}} )').text.partition("Customer: ")[2]
        (problem,) = (it for it in words.PROBLEMS if complaint in words.complaints(it, "test"))
        remedy = {"damaged": "replace", "late": "track", "unwanted": "refund"}[problem]
        assert env.step(f"{remedy}({{}})").success


def test_a_call_in_a_chat_models_own_format_is_played(env):
    env.reset("test/0")
    written = '<tool_call>\n{"name": "lookup",\n "arguments": {}}\n</tool_call>'
    assert env.step(parse_action(written)) == env.step("lookup()")
    for wrong in ('{"name": "lookup"}', '{"name": 1, "arguments": {}}', "[]", "3"):
        assert env.language.refuses(env.step(wrong).text)
