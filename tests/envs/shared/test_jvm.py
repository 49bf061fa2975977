"""The JVM behind textworld_express and scienceworld."""

import contextlib
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from comap_jax import envs
from comap_jax.errors import UserError

TASKS = {"textworld_express": "cookingworld/train/0", "scienceworld": "boil/0"}
RUN = """
import functools, sys
from comap_jax import envs
from comap_jax.envs.pool import Call, Pool
from comap_jax.rollout import moves

name, task, workers = sys.argv[1:]
pool = Pool(functools.partial(envs.make, name), int(workers))
(replies,) = pool.submit([Call(slot, moves.reset, (task,)) for slot in range(2)])
print(all(isinstance(first, envs.Observation) for _, first in replies.result()), flush=True)
input()
"""


@pytest.fixture(params=TASKS)
def name(request):
    pytest.importorskip(request.param, reason=f"the {request.param} extra is not installed")
    if not shutil.which("java"):
        pytest.skip("java is not on PATH")
    return request.param


def running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("workers", [0, 1])
def test_slots_share_one_jvm_that_does_not_outlive_a_killed_run(name, workers):
    command = [sys.executable, "-c", RUN, name, TASKS[name], str(workers)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout.readline() == "True\n"
        (jvm,) = [child for child in psutil.Process(run.pid).children(recursive=True) if child.name() == "java"]
        run.kill()
    deadline = time.monotonic() + 30
    while running(jvm) and time.monotonic() < deadline:
        time.sleep(0.05)
    if running(jvm):
        jvm.kill()
        pytest.fail("the JVM outlived the run")


def test_a_missing_java_gives_the_command(name, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="apt-get install default-jre-headless"):
        envs.make(name)


@pytest.mark.parametrize("extra", TASKS)
def test_a_missing_extra_gives_the_command(extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(UserError, match=rf'pip install ".\[{extra}\]"'):
        envs.make(extra)


def test_a_java_that_does_not_start_is_named(monkeypatch, tmp_path):
    pytest.importorskip("textworld_express", reason="the textworld_express extra is not installed")
    (tmp_path / "java").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "java").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="did not start"):
        envs.make("textworld_express", game="coin", parameters={"numLocations": 9}).reset("coin/train/0")
