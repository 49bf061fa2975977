"""GEM, TextArena and OpenEnv, against the real packages."""

import contextlib
import random
import subprocess
import sys

import pytest

import comap_jax
from comap_jax import envs
from comap_jax.data.episode import Text
from comap_jax.data.history import History, command
from comap_jax.data.prompts import Prompts
from comap_jax.errors import PassingFault, UserError
from tests.cli.running import SMOKE, comap, free_port
from tests.manual import ROOT


def test_a_gem_game_replies_as_gem_does_and_only_the_right_guess_wins():
    gem, name = pytest.importorskip("gem"), "game:GuessTheNumber-v0-easy"
    ours, theirs, wins = envs.make("gem", id=name), gem.make(name), []
    envs.check(ours)
    for seed in range(20):
        assert ours.reset(f"seed/{seed}").text.startswith(theirs.reset(seed)[0].rstrip())
        for guess in (5, 3, 8, 1):
            seen, (text, reward, done, *_) = ours.step(str(guess)), theirs.step(f"\\boxed{{{guess}}}")
            assert (seen.text.startswith(text), seen.reward, seen.done) == (True, reward, done)
            if done:
                wins.append((seen.success, guess == theirs.game_number))
                break
    assert set(wins) == {(True, True), (False, False)}
    with pytest.raises(UserError, match="could draw a training question"):
        envs.make("gem", id="rg:leg_counting")


def test_a_textarena_move_is_found_on_any_line_of_a_reply(bench):
    pytest.importorskip("textarena")
    env = envs.make("textarena", id="GuessTheNumber-v0")
    prompts = Prompts(bench.prompts.settings, bench.tokenizer, env.language)
    history = History.of(prompts, prompts.opening(env.reset("seed/3").text))
    action = command(history, Text("Let me halve the range.\nSo I guess [10].\nGood luck to me!", (1,))).text
    assert action == "So I guess [10]." and not env.language.refuses(env.step(action).text)


def test_a_textarena_game_gives_only_what_is_new_and_partial_credit_is_no_win():
    textarena = pytest.importorskip("textarena")
    ours, theirs = envs.make("textarena", id="GuessTheNumber-v0"), textarena.make("GuessTheNumber-v0-raw")
    envs.check(ours)
    theirs.reset(num_players=1, seed=3)
    assert ours.reset("seed/3").text == theirs.get_observation()[1][0][1]
    assert ours.step(str(theirs.game_number + 1)).text == "The target number is lower."
    assert ours.language.refuses(ours.step("what?").text)
    lost = ours.step("what?")
    assert lost.done and 0.9 < lost.reward < 1 and not lost.success
    ours.reset("seed/3")
    assert ours.step(f"[{theirs.game_number}]").success
    with pytest.raises(UserError, match="for one player"):
        envs.make("textarena", id="TicTacToe-v0")


@pytest.mark.parametrize(("library", "name"), [("gem", "game:Game2048-v0-easy"), ("textarena", "2048-v0")])
def test_games_that_share_a_process_do_not_share_random_numbers(library, name):
    pytest.importorskip(library)
    alone, one, other = (envs.make(library, id=name) for _ in range(3))
    moves, state = ["left", "up", "right", "down"] * 2, random.getstate()
    expected = [alone.reset("seed/1"), *map(alone.step, moves)]
    found, _ = [one.reset("seed/1")], other.reset("seed/2")
    found += [(other.step(move), one.step(move))[1] for move in moves]
    assert found == expected and len({seen.text for seen in found}) > 4
    assert random.getstate() == state


@pytest.fixture(scope="module")
def doors():
    pytest.importorskip("openenv")
    command = [sys.executable, "-m", "uvicorn", "examples.openenv_doors:app", "--port", str(port := free_port())]
    with subprocess.Popen([*command, "--log-level", "warning"], cwd=ROOT) as server:
        probe = envs.make("openenv", url=(url := f"http://127.0.0.1:{port}"))
        while server.poll() is None:
            with contextlib.suppress(PassingFault), contextlib.closing(probe):
                probe.reset("seed/0")
                break
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(0.5)
        yield url
        server.terminate()


@pytest.mark.slow
@pytest.mark.xdist_group("openenv")
def test_an_openenv_session_plays_by_fields_or_json_and_a_wrong_field_is_named(doors):
    def session(**options):
        return contextlib.closing(envs.make("openenv", url=doors, **options))

    with session(text_field="text") as env, session(action_field=None) as raw:
        envs.check(env)
        door = env.reset("seed/0").text.split()[-1].rstrip(".")
        assert raw.reset("seed/0").text == f'{{"text": "The way out is {door}."}}'
        assert env.step(f"open {door}").success
        assert {raw.step(text).text for text in ("open", "3", '{"door": 1}')} == {"Nothing happens."}
        assert raw.step(f'{{"message": "open {door}"}}').success
    for options in ({"action_field": "command"}, {"text_field": "view"}):
        with session(**options) as env, pytest.raises(UserError, match=f"Env.{next(iter(options))}"):
            env.reset("seed/0"), env.step("open red")


@pytest.mark.slow
@pytest.mark.xdist_group("openenv")
def test_an_openenv_episode_does_not_go_on_in_a_new_session(doors):
    with contextlib.closing(envs.make("openenv", url=doors, text_field="text")) as env:
        door = env.reset("seed/0").text.split()[-1].rstrip(".")
        env._session.disconnect()
        env._session.reset(seed=0)  # Many servers begin a game unasked.
        with pytest.raises(RuntimeError, match="dropped"):
            env.step(f"open {door}")
        env.reset("seed/0")
        assert env.step(f"open {door}").success


@pytest.mark.slow
@pytest.mark.xdist_group("openenv")
@pytest.mark.parametrize("library", ["gem", "textarena", "openenv"])
def test_a_round_runs_from_a_gin_file(library, request, tmp_path):
    pytest.importorskip(library)
    settings = ["--config", f"envs/{library}"]
    if library == "openenv":
        url = request.getfixturevalue("doors")
        settings = ["--config", ROOT / "examples/openenv_doors.gin", "--set", f"Env.url = {url!r}"]
    comap("train", *SMOKE, *settings, "--workdir", tmp_path)
    assert [scores["episodes"] for scores in comap_jax.summary(tmp_path)] == [8, 8]
    assert any(episode.success for episode in comap_jax.episodes(tmp_path, "imitation"))
