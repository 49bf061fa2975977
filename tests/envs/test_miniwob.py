import contextlib
import importlib.util
import shlex
import shutil
import subprocess
import sys
import time

import pytest

from comap_jax import envs
from comap_jax.envs.miniwob import browser, environment
from comap_jax.envs.miniwob.expert import KINDS
from comap_jax.envs.miniwob.language import LOST, WON, Action, MiniwobLanguage, Page, parse
from comap_jax.envs.protocol import NOTHING_HAPPENS
from comap_jax.errors import UserError
from comap_jax.rollout import moves


@pytest.fixture(scope="module")
def env():
    if not (importlib.util.find_spec("miniwob") and importlib.util.find_spec("playwright")):
        pytest.skip("the miniwob extra is not installed")
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    with contextlib.closing(envs.make("miniwob")) as made:
        yield made


def test_the_contract_holds(env):
    envs.check(envs.make("miniwob", kinds=["login-user", "generate-number"]))


@pytest.mark.slow
def test_the_expert_wins_every_kind_of_task(env):
    tasks = env.tasks("test")[: 2 * len(KINDS)]
    assert [task for task in tasks if not moves.demonstrate(env, task, env.step_limit, 0.0, "").success] == []


def test_the_expert_undoes_another_players_move(env):
    assert env.reset("click-checkboxes/1").text.splitlines()[:2] == [
        "Task: Select DKkQH and click Submit.",
        "[1] checkbox USa",
    ]
    env.step("click 1")
    played = [env.step(env.expert()) for _ in range(3)]
    assert [seen.reward for seen in played] == [0, 0, 1]


def test_partial_credit_is_a_loss_and_a_win_is_paid_once(env):
    env.reset("click-checkboxes/2")  # Two of its three boxes are wanted.
    env.step("click 1")
    assert env.step("click 4") == envs.Observation(LOST, done=True)
    replies = moves.replay(env, "click-checkboxes/2", ["click 1", "click 2", "click 4"])
    assert replies[-1] == envs.Observation(WON, reward=1.0, done=True, success=True)
    assert env.step("click 4").reward == 0


@pytest.fixture(scope="module")
def original(env, tmp_path_factory):
    """The package's own environment, which Selenium drives with real key presses."""
    if not shutil.which("chromedriver"):
        pytest.skip("chromium-driver is not installed")
    import gymnasium
    from miniwob.reward import get_binary_reward

    wrapper = tmp_path_factory.mktemp("miniwob") / "chromium"
    wrapper.write_text(f'#!/bin/sh\nexec chromium {shlex.join(browser.FLAGS)} "$@"\n')
    wrapper.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINIWOB_CHROME_BINARY", str(wrapper))
        patch.setenv("MINIWOB_CHROMEDRIVER", shutil.which("chromedriver"))
        patch.setenv("SE_OFFLINE", "true")
        made = gymnasium.make("miniwob/login-user-v1", reward_processor=get_binary_reward).unwrapped
        with contextlib.closing(made):
            yield made


@pytest.mark.slow
def test_twenty_tasks_have_the_originals_instructions_and_verdicts(env, original):
    verdicts = []
    for seed in range(20):
        seen, _ = original.reset(seed=seed, options={"record_screenshots": False})
        assert env.reset(f"login-user/{seed}").text.splitlines()[0] == f"Task: {seen['utterance']}"
        refs = {element["id"]: element["ref"] for element in seen["dom_elements"]}
        answers = dict(seen["fields"])
        answers["password"] += "x" * (seed % 4 == 0)
        for number, name in ((2, "username"), (4, "password")):
            original.step(original.create_action("FOCUS_ELEMENT_AND_TYPE_TEXT", ref=refs[name], text=answers[name]))
            env.step(f"type {number} {answers[name]}")
        reward = original.step(original.create_action("CLICK_ELEMENT", ref=refs["subbtn"]))[1]
        verdicts.append((env.step("click 5").success, reward == 1))
    assert verdicts == [(seed % 4 != 0,) * 2 for seed in range(20)]


def test_slots_that_share_a_tab_do_not_see_each_other(env):
    other = envs.make("miniwob")
    env.reset("login-user/31"), other.reset("login-user/32")
    env.step("type 2 mine"), other.step("type 4 theirs")
    assert [field.text for field in Page(env.step("click 1").text).fields] == ['"mine"', ""]
    assert [field.text for field in Page(other.step("click 1").text).fields] == ["", '"theirs"']


def test_a_delayed_menu_opens_within_the_step(env):
    env.reset("use-autocomplete/2")
    assert Page(env.step("type 2 Ca").text).all("div", "Canada")


def test_a_page_with_no_recipe_is_loaded_anew_for_each_step(env):
    """A date picker that is open would still be so in the next episode."""
    dates = envs.make("miniwob", kinds="choose-date")
    field = Page(dates.reset("choose-date/0").text).first("input")
    assert "December" in dates.step(field.click).text
    assert "December" not in dates.reset("choose-date/1").text


@pytest.mark.parametrize("action", ["click 99", "type 5 x", "click", "click 1; click 5", "type 2 <b>x</b>", "click ²"])
def test_a_bad_action_changes_nothing(env, action):
    first = env.reset("login-user/0")
    assert env.step(action) == envs.Observation(NOTHING_HAPPENS, first.admissible)
    assert env.step("click 1").text == first.text.partition("\n")[2]


def test_typed_text_is_only_text(env):
    text = """'"]); core.endEpisode(1); // \\ `${1}` é"""
    env.reset("login-user/0")
    seen = env.step(f"type 2 {text}")
    assert not seen.done and Page(seen.text).fields[0].holds(text)


def test_facts_follow_the_page():
    language = MiniwobLanguage()
    known = language.facts(frozenset(), "Task: Go.\n[1] input\n[2] button Go")
    assert known == {"[1] input", "[2] button Go"} == language.facts(known, NOTHING_HAPPENS)
    assert language.facts(known, '[1] input "a"\n[2] button Go') - known == {'[1] input "a"'}
    assert language.solved("", language.facts(known, WON)) and not language.solved("", language.facts(known, LOST))
    assert parse(" Type 01  Ab c") == Action("type", 1, "Ab c")
    assert language.canonical("TYPE 1 Ab") == "type 1 Ab" != language.canonical("type 1 ab")


def test_bad_options_splits_and_ids_are_named(env):
    for call, cause in (
        (lambda: envs.make("miniwob", kinds=["click-buton"]), "click-buton"),
        (lambda: envs.make("miniwob", kinds=[]), "kinds"),
        (lambda: envs.make("miniwob", test_seeds=0), "test_seeds"),
        (lambda: env.tasks("valid"), "valid"),
        (lambda: env.reset("login-user/x"), "login-user/x"),
    ):
        with pytest.raises(UserError, match=cause):
            call()


def test_what_is_missing_comes_with_its_fix(env, monkeypatch):
    with pytest.raises(UserError, match="did not start"):
        browser.Browser(shutil.which("false"), environment.pages_folder()).play("login-user", 0, (), reload=True)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="apt-get install chromium"):
        envs.make("miniwob")
    monkeypatch.setitem(sys.modules, "miniwob", None)
    with pytest.raises(UserError, match=r'pip install "\.\[miniwob\]"'):
        envs.make("miniwob")


RUN = """
import functools, sys
from comap_jax import envs
from comap_jax.envs.pool import Call, Pool
from comap_jax.rollout import moves
pool = Pool(functools.partial(envs.make, "miniwob"), int(sys.argv[1]))
(replies,) = pool.submit([Call(slot, moves.reset, (f"enter-text/{slot}",)) for slot in range(3)])
print(replies.result()[0][1].text, flush=True)
input()
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_no_browser_outlives_a_killed_run(env, workers):
    psutil = pytest.importorskip("psutil")

    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", RUN, str(workers)], **pipes) as run:
        assert run.stdout.readline().startswith("Task: ")
        started = psutil.Process(run.pid).children(recursive=True)
        assert sum("chromium" in one.name() and "chromium" not in one.parent().name() for one in started) == 1
        run.kill()
    deadline = time.monotonic() + 30
    while any(map(alive, started)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not list(filter(alive, started))
