import itertools
import json
import random

import pytest

from comap_jax import envs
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
        complaint, order = env.reset(task).text, json.loads(env.step("lookup()").text)
        (team,) = (it for it in words.TEAMS if order["item"] in words.items(it, "test"))
        (problem,) = (it for it in words.PROBLEMS if complaint in words.complaints(it, "test"))
        remedy, saved = {"damaged": "replace", "late": "track", "unwanted": "refund"}[problem], env.snapshot()

        lost = env.step(f'route({{"team": "{min(set(words.TEAMS) - {team})}"}})')
        assert lost.done and not lost.success and team in lost.text
        env.restore(saved)
        assert env.language.refuses(env.step(f"{remedy}()").text)
        assert not env.step(f'route( {{"team":"{team}"}} )').done
        assert env.step(f"{remedy}({{}})").success
