"""Real processes that meet on loopback, as a pod's hosts do."""

import json
import shutil
import signal
import urllib.request

import pytest
from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import create_server

from tests.bench import assert_trees_close
from tests.cli.running import SMOKE, comap, finish, free_port, local_bucket, start, untimed, wait_until, weights
from tests.manual import ROOT

# Three shards of demonstrations, one short, so the hosts' shares are unequal. Later steps have one shard, so the
# second host has no episodes.
JOB = [*SMOKE, "--set", "Warmup.demonstrations = 272"]

pytestmark = [pytest.mark.xdist_group("hosts"), pytest.mark.slow]


@pytest.fixture(scope="module")
def hosts():
    started = []

    def launch(*arguments, **options):
        address = f"127.0.0.1:{free_port()}"
        started.extend(start(*arguments, "--distributed", f"{address},2,{rank}", **options) for rank in range(2))
        return started[-2:]

    yield launch
    for process in started:
        process.kill()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("alone") / "run"
    comap("train", *JOB, "--workdir", workdir)
    return workdir


def losses(workdir, stage):
    return {r["part"]: r["loss"] for r in untimed(workdir) if (r["event"], r["stage"]) == ("train", stage)}


def test_two_hosts_are_stopped_and_killed_and_still_end_as_one_process_does(hosts, alone, tmp_path):
    workdir = tmp_path / "run"
    job, checkpoints = (
        ["train", *JOB, "--set", "Run.checkpoint_seconds = 0", "--workdir", workdir],
        workdir / "checkpoints",
    )

    first, second = hosts(*job)
    wait_until(lambda: list(workdir.glob("trajectories/*00000-of*")), first)
    first.send_signal(signal.SIGTERM)
    for process in (first, second):
        finish(process, 143)
    assert not checkpoints.exists()
    collected = {path: path.stat().st_mtime_ns for path in workdir.glob("trajectories/*tfrecord*")}

    for rank, step in ((1, 5), (0, 10)):
        survivor = hosts(*job)
        victim = survivor.pop(rank)
        wait_until((checkpoints / f"step_0_update_{step}").exists, victim)
        victim.kill()
        survivor[0].communicate(timeout=400)
        assert survivor[0].returncode not in (0, 2)
        assert not (checkpoints / "imitation").exists()
    shutil.copytree(workdir, tmp_path / "elsewhere")

    for process in hosts(*job):
        finish(process)
    assert {path: path.stat().st_mtime_ns for path in collected} == collected
    for shard in alone.glob("trajectories/*imitation*"):
        assert (workdir / "trajectories" / shard.name).read_bytes() == shard.read_bytes()
    rounds = json.loads((workdir / "summary.json").read_text())["rounds"]
    assert [(entry["episodes"], entry["dev"]["episodes"]) for entry in rounds] == [(8, 8)] * 2

    # The killed run also goes on from its checkpoint on one host, with another number of devices.
    comap("train", "--workdir", tmp_path / "elsewhere")
    for resumed in (workdir, tmp_path / "elsewhere"):
        assert losses(resumed, "imitation") == pytest.approx(losses(alone, "imitation"), rel=1e-3)
        assert_trees_close(weights(resumed, "imitation"), weights(alone, "imitation"), 5e-3)


def test_sigterm_to_one_host_saves_a_step_that_both_agree_on(hosts, tmp_path):
    workdir = tmp_path / "run"
    first, second = hosts("train", *JOB, "--set", "Run.profile = 'imitation'", "--workdir", workdir)
    wait_until(lambda: list(workdir.glob("tensorboard/plugins/profile/*")), first)
    second.send_signal(signal.SIGTERM)
    for process in (first, second):
        finish(process, 143)
    (saved,) = (workdir / "checkpoints").iterdir()
    assert saved.name == f"step_0_update_{max(losses(workdir, 'imitation'))}"


def test_two_hosts_learn_while_a_slow_game_is_played_and_stop_at_the_same_update(hosts, tmp_path):
    """The first host has two of a step's three shards, so the second runs out of episodes before updates."""
    settings = ["Env.name = 'tests.wires:Wires'", "Rounds.steps = 4", "Rounds.tasks = 3", "Run.shard_episodes = 4"]
    settings += ["Packing.batch_decisions = 8", "Batching.slots = 4", "Warmup.demonstrations = 8"]
    settings += ["Warmup.epochs = 1", "Evaluation.audit_episodes = 0"]
    slow = {"PYTHONPATH": str(ROOT), "SECONDS_A_CUT": "0.05"}
    job = ["train", *SMOKE, *(f"--set={it}" for it in settings), "--workdir", run := tmp_path / "run"]
    first, second = hosts(*job, environment=slow)
    wait_until(lambda: list(run.glob("trajectories/*round_1.tfrecord-00006*")), first)
    second.send_signal(signal.SIGTERM)
    for process in (first, second):
        finish(process, 143)
    (saved,) = run.glob("checkpoints/step_*")
    assert int(saved.name.split("_")[1]) >= 3 and (saved / "behaviour").exists()


LATE = """
import os, time, urllib.error
from comap_jax.cli import commands
from comap_jax.cli.main import main
from comap_jax.distributed.hosts import Hosts
from comap_jax.errors import PassingFault, UserError

def busy():
    raise UserError("Cannot read.") from urllib.error.HTTPError("", 503, "Busy", None, None)

def play(arguments):
    commands.runtime.start(arguments.distributed)
    hosts = Hosts()
    for seconds in (0, 5):
        print(hosts.each(lambda: time.sleep(seconds * hosts.index) or [hosts.index]), flush=True)
    try:
        hosts.lead(busy)
    except PassingFault:
        print("passing", flush=True)
    hosts.lead(lambda: None) if hosts.leads else busy()

commands.COMMANDS["train"] = play
sys.exit(main())
"""


def test_a_host_is_waited_for_longer_than_a_collective_would_and_one_with_a_passing_fault_leaves_at_once(hosts):
    """`python -m benchmarks.late_host` makes one host of a real run five minutes late."""
    first, second = hosts("train", script=LATE, environment={"XLA_FLAGS": "--xla_cpu_collective_timeout_seconds=3"})
    assert finish(second, 75, seconds=200)[0].splitlines()[-3:] == ["[0, 1]", "[0, 1]", "passing"]
    first.kill()


def test_two_hosts_take_over_a_peers_warm_up_and_score_it_as_one_process_does(hosts, run, tmp_path):
    workdir, peers = tmp_path / "run", {"COMAP_PEERS": f"{tmp_path / 'not begun'}\n{run}"}
    job = hosts("train", *SMOKE, "--set", "Rounds.count = 0", "--workdir", workdir, environment=peers)
    (_, report), _ = map(finish, job)
    assert f"round_0: taken from {run}" in report
    assert_trees_close(weights(workdir, "round_0"), weights(run, "round_0"), 1e-9)

    (scores, _), (nothing, _) = map(finish, hosts("eval", "--workdir", workdir, "--save", tmp_path / "scores"))
    scores = json.loads(scores[scores.index("{") :])
    warmed_up = json.loads((run / "summary.json").read_text())["rounds"][0]
    assert [scores[name] for name in ("episodes", "success_rate")] == [8, warmed_up["success_rate"]]
    assert "{" not in nothing and json.loads((tmp_path / "scores/evaluation.json").read_text())["scores"] == scores


def test_the_self_check_passes_and_leaves_nothing(hosts, tmp_path):
    first, second = hosts("selfcheck", *SMOKE, "--set", "Model.attention = 'pallas'", "--workdir", tmp_path)
    (_, report), (_, other) = finish(first), finish(second)
    assert "every host takes a step of household" in report
    assert "This is process 0 of 2" in report and "This is process 1 of 2" in other
    assert all(words in report for words in ("on 2 host(s)", "pallas is within", "trainer agrees", "back unchanged"))
    assert not list(tmp_path.iterdir())


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The variables for an emulator of Cloud Storage."""
    port, download = free_port(), objects.download

    def with_generation(request, response, storage):
        """Cloud Storage sends this header, and TensorStore needs it to rewrite a file that it has read."""
        download(request, response, storage)
        if response.status < 300:
            stored = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
            response["x-goog-generation"] = stored["generation"]

    monkeypatch.setattr(objects, "download", with_generation)
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="runs"):
        yield local_bucket(port, tmp_path)


def test_two_hosts_share_a_bucket_and_resume_from_it(hosts, alone, bucket):
    def get(path):
        with urllib.request.urlopen(f"{bucket['STORAGE_EMULATOR_HOST']}/{path}") as reply:
            return reply.read()

    def stored():
        return [item["name"] for item in json.loads(get("storage/v1/b/runs/o")).get("items", ())]

    job = ["train", *JOB, "--set", "Run.checkpoint_seconds = 0"]
    first, second = hosts(*job, "--workdir", "gs://runs/a", environment=bucket)
    wait_until(lambda: any("step_0_update_" in name for name in stored()), first)
    second.send_signal(signal.SIGTERM)
    for process in (first, second):
        finish(process, 143)

    comap("train", "--workdir", "gs://runs/a", "--set", "Run.checkpoint_seconds = 600", environment=bucket)
    assert [entry["round"] for entry in json.loads(get("runs/a/summary.json"))["rounds"]] == [0, 1]
    assert not any("_update_" in name for name in stored())
    for shard in alone.glob("trajectories/*imitation*"):
        assert get(f"runs/a/trajectories/{shard.name}") == shard.read_bytes()
    records = [record for record in map(json.loads, get("runs/a/metrics.jsonl").splitlines()) if "loss" in record]
    last = [record["loss"] for record in records if record["stage"] == "imitation"][-1]
    assert last == pytest.approx(losses(alone, "imitation")[max(losses(alone, "imitation"))], rel=1e-3)
