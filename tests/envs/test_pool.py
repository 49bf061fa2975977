import functools
import os
import signal
import subprocess
import sys
import time
import types

import pytest

from comap_jax import envs
from comap_jax.envs.pool import Call, Failure, Pool
from comap_jax.errors import UserError


class Tally(envs.Environment):
    """Would happily step without a reset."""

    def __init__(self, closed_marker=None):
        self.text, self.closed_marker = "", closed_marker

    def tasks(self, split):
        return []

    def reset(self, task):
        self.text = task
        return envs.Observation(self.text)

    def step(self, action):
        self.text += action
        return envs.Observation(self.text)

    def close(self):
        if self.closed_marker:
            self.closed_marker.touch()


def reset(env, task):
    return env.reset(task).text


def step(env, action):
    return env.step(action).text


def wait_for(env, path, ballast=None):
    while not path.exists():
        time.sleep(0.01)
    return ballast


def process_id(env):
    return os.getpid()


def run(pool, *calls):
    calls = [Call(slot, function, tuple(args)) for slot, function, *args in calls]
    results = {id(call): result for replies in pool.submit(calls) for call, result in replies.result()}
    return [results[id(call)] for call in calls]


def scheduled(pool, function, slots=1):
    from comap_jax.rollout.scheduler import Scheduler  # Workers import this module, and have no need of JAX.

    return Scheduler({}, pool, slots).run([lambda slot: slot.call(function)] * slots)


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_slots_keep_their_state_and_results_keep_their_order(workers):
    with Pool(Tally, workers) as pool:
        assert run(pool) == []
        assert run(pool, (3, reset, "a"), (0, reset, "b"), (1, reset, "c")) == ["a", "b", "c"]
        assert run(pool, (1, step, "1"), (0, step, "2"), (1, step, "3")) == ["c1", "b2", "c13"]
        ids = run(pool, *((slot, process_id) for slot in range(4)))
        assert ids[:2] == ids[2:] and len(set(ids)) == max(workers, 1)
        assert (os.getpid() in ids) == (workers == 0)


def test_a_packaged_environment_plays_the_same_in_a_worker():
    make = functools.partial(envs.make, "household")
    with Pool(make, 1) as pool:
        assert run(pool, (0, reset, "test/wash/1")) == [make().reset("test/wash/1").text]


def test_code_that_a_worker_could_not_import_is_sent_whole(monkeypatch):
    module = types.ModuleType("loaded_from_a_path")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec("def shout(env, text): return env.reset(text).text.upper()", vars(module))
    with Pool(Tally, 1) as pool:
        assert run(pool, (0, module.shout, "a")) == ["A"]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_fails_its_call_and_a_user_error_is_raised(workers):
    with Pool(Tally, workers) as pool:
        results = run(pool, (0, lambda env: 1 / 0), (0, reset, "a"))
        assert results == [Failure("ZeroDivisionError: division by zero"), "a"]
        with pytest.raises(UserError, match="Unknown environment"):
            scheduled(pool, lambda env: envs.make("nowhere"))
        assert run(pool, (0, step, "b")) == ["ab"]
        assert pool.replaced == 0


def test_a_result_that_cannot_be_sent_fails_alone():
    with Pool(Tally, 1) as pool:
        failure, text = run(pool, (0, lambda env: (n for n in "ab")), (0, reset, "a"))
        assert "generator" in failure.cause and text == "a"


@pytest.mark.parametrize(
    ("accident", "cause"),
    [(lambda env: time.sleep(600), "timed out"), (lambda env: os._exit(7), "died with status 7")],
)
def test_a_lost_worker_is_replaced_and_its_episodes_do_not_go_on(accident, cause):
    with Pool(Tally, 2, timeout=4) as pool:
        lost, *_ = run(pool, (0, process_id), *((slot, reset, "a") for slot in range(3)))
        first, spared, second = run(pool, (0, accident), (1, step, "b"), (2, step, "b"))
        assert cause in first.cause and second == first and spared == "ab"
        assert pool.replaced == 1
        with pytest.raises(ProcessLookupError):
            os.kill(lost, 0)
        blank, *fresh = run(pool, (2, step, "c"), (0, reset, "d"), (0, step, "e"))
        assert isinstance(blank, Failure) and fresh == ["d", "de"]


def test_submit_returns_before_a_large_batch_has_run(tmp_path):
    with Pool(Tally, 1, timeout=30) as pool:
        (first,) = pool.submit([Call(0, wait_for, (tmp_path / "go", bytes(2**23)))])
        (second,) = pool.submit([Call(0, reset, ("a",))])
        assert not (first.done() or second.done())
        (tmp_path / "go").touch()
        assert [replies.result()[0][1] for replies in (first, second)] == [bytes(2**23), "a"]


def _spin(env):
    began = time.process_time()
    while time.process_time() - began < 0.2:
        pass


@pytest.mark.parametrize(
    ("workers", "call", "count"),
    [(None, lambda env: time.sleep(0.2), 3), (None, _spin, 1), (1, lambda env: time.sleep(0.2), 1)],
)
def test_by_default_a_game_that_waits_gets_a_worker_for_each_slot(workers, call, count):
    with Pool(Tally, workers) as pool:
        run(pool, (0, call))
        assert len(set(scheduled(pool, process_id, slots=3))) == count


def test_workers_survive_ctrl_c_and_close_their_environments(tmp_path):
    with Pool(functools.partial(Tally, tmp_path / "closed"), 1) as pool:
        worker, _ = run(pool, (0, process_id), (0, reset, "a"))
        os.kill(worker, signal.SIGINT)
        assert run(pool, (0, step, "b")) == ["ab"]
    assert (tmp_path / "closed").exists()


def test_workers_do_not_rerun_the_script_and_die_with_it(tmp_path):
    (tmp_path / "script.py").write_text("""
import functools, sys, time
from comap_jax import envs
from comap_jax.envs.pool import Call, Pool

def hang(env):
    print("inherited" if "colorsys" in sys.modules else "fresh", flush=True)
    time.sleep(100)

import colorsys
print("script", flush=True)
pool = Pool(functools.partial(envs.make, "household"), 1)
pool.submit([Call(0, hang, ())])[0].result()
""")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, tmp_path / "script.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as parent:
        lines = [parent.stdout.readline(), parent.stdout.readline()]
        parent.kill()
        # The worker shares the pipe, so it reaches its end only when the worker has gone too.
        assert parent.communicate(timeout=30)[0] == ""
    assert lines == ["script\n", "fresh\n"]
