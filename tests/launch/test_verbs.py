import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

LAUNCH = Path(__file__).parents[2] / "launch"
SLICE, RUN = "--topology v5e-16", "--workdir gs://bucket/run"


def test_the_scripts_pass_shellcheck():
    shellcheck = shutil.which("shellcheck", path=Path(sys.executable).parent) or shutil.which("shellcheck")
    assert shellcheck, "Install the test extra."
    checked = subprocess.run([shellcheck, *LAUNCH.glob("*.sh")], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_a_slice_by_hand(cloud):
    cloud.behave("train*) echo hello from $HOSTNAME; hang ;;")
    cloud.tpu("create", *SLICE.split(), "--slices", "2")
    assert cloud.tpu("status").splitlines() == ["pod: ACTIVE"] + ["not set up"] * 4
    assert "passed" in cloud.tpu("selfcheck", *RUN.split())
    cloud.tpu("run", *RUN.split())
    cloud.await_files(*(f"hanging-pod-{node}.{worker}" for node in "01" for worker in "01"))
    assert "busy" in cloud.tpu("setup", *RUN.split(), status=2)
    assert cloud.tpu("status").count("running gs://bucket/run") == 4
    assert cloud.tpu("logs", "--worker", "1:0").splitlines()[1:] == ["hello from pod-1.0"]
    assert cloud.tpu("ssh", "--worker", "1", "--", "echo $HOSTNAME; exit 7", status=7) == "pod-0.1\n"
    cloud.tpu("stop")
    assert len(cloud.lines("saved")) == 4
    cloud.tpu("delete")
    assert "no slice called pod" in cloud.tpu("status", status=2)


def test_logs_follow_process_0_on_whichever_worker_it_is(cloud):
    cloud.behave("""train*) [[ $HOSTNAME == pod-1.1 ]]; echo "This is process $? of 4. On $HOSTNAME"; hang ;;""")
    cloud.tpu("create", *SLICE.split(), "--slices", "2")
    cloud.tpu("run", *RUN.split())
    cloud.await_files(*(f"hanging-pod-{node}.{worker}" for node in "01" for worker in "01"))
    assert cloud.tpu("logs").splitlines()[1:] == ["This is process 0 of 4. On pod-1.1"]
    assert cloud.tpu("logs", "--worker", "0").splitlines()[1:] == ["This is process 1 of 4. On pod-0.0"]
    assert "busy" in cloud.tpu("eval", *SLICE.split(), "--slices", "2", *RUN.split(), status=2)


def test_eval_outlasts_a_preemption_prints_the_scores_and_gives_the_slice_back(cloud):
    scores = cloud.folder / "buckets/bucket/scores"
    cloud.behave(f"""
        'eval 0 1') preempt ;;
        'eval 0 2') mkdir {scores}; echo '{{"success_rate": 0.5}}' >{scores}/evaluation.json ;;""")
    flags = ["--round", "best", "--tasks", "5", "--save", "gs://bucket/scores"]
    assert cloud.tpu("eval", *SLICE.split(), *RUN.split(), *flags).endswith('{"success_rate": 0.5}\n')
    assert cloud.arguments("eval") == [["eval", "--distributed", *RUN.split(), *flags]] * 4
    assert cloud.launches("selfcheck") == cloud.slices() == []
    assert "exists already" in cloud.tpu("eval", *SLICE.split(), *RUN.split(), *flags, status=2)


def test_the_manual_asks_for_chips_in_zones_that_have_them():
    # Those of Google's page "TPU regions and zones" that are open to every project.
    zones = {"v5e": {"us-central1-a", "us-south1-a", "us-west1-c", "us-west4-a"}}
    asked = re.findall(r"--zone (\S+) .*--topology (\w+)-", (LAUNCH.parent / "docs/tpu.md").read_text())
    assert asked and all(zone in zones[chip] for zone, chip in asked)


def test_zone_and_project_default_to_gclouds(cloud):
    assert "Give --zone" in cloud.raw("delete", "pod", status=2)
    cloud.write("configured", "")
    cloud.raw("delete", "pod")
    assert {"--zone=default-zone", "--project=default-project"} <= set(cloud.calls("describe")[0])


@pytest.mark.parametrize(
    ("topology", "accelerator", "runtime"),
    [
        ("v4-32", "v4-32", "tpu-ubuntu2204-base"),
        ("v5e-16", "v5litepod-16", "v2-alpha-tpuv5-lite"),
        ("v5litepod-16", "v5litepod-16", "v2-alpha-tpuv5-lite"),
        ("v5p-8", "v5p-8", "v2-alpha-tpuv5"),
        ("v6e-8", "v6e-8", "v2-alpha-tpuv6e"),
    ],
)
def test_a_topology_chooses_its_runtime(cloud, topology, accelerator, runtime):
    words = cloud.tpu("create", f"--topology={topology}", "--dry-run").split()
    assert {f"--accelerator-type={accelerator}", f"--runtime-version={runtime}"} <= set(words)


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        (f"train {SLICE} {RUN}", "queued-resources delete pod"),
        (f"train {SLICE} {RUN} --detach", "instances create pod-supervisor"),
        (f"sweep {SLICE} {RUN} --seed 0 --seed 1 --slices 2 --max-slices 5", "ssh pod-1-1"),
        (f"gke {SLICE} {RUN} --cluster lab --image comap", "xpk workload create"),
        (f"setup {RUN}", "worker.sh setup"),
        (f"selfcheck {RUN}", "start selfcheck"),
        (f"run {RUN}", "start train"),
        (f"eval {SLICE} {RUN} --round best", "comap eval --distributed --workdir gs://bucket/run --round best --save"),
        ("status", "worker.sh status"),
        ("logs --follow", "--follow=name"),
        ("ssh", "tpu-vm ssh pod --worker=0"),
        ("stop", "worker.sh stop"),
        ("delete", "queued-resources delete pod"),
    ],
)
def test_a_dry_run_shows_its_commands_and_calls_nothing(cloud, line, shown):
    verb, *options = line.split()
    assert shown in cloud.raw(verb, "pod", "--dry-run", *options)
    assert cloud.calls() == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fly", "no verb 'fly'"),
        (f"train {RUN}", "Give a --topology"),
        (f"train {RUN} --topology v5e-12", "no v5e-12"),
        (f"train {RUN} --topology v4-4", "multiples of 8"),
        (f"train {SLICE} --workdir runs/a", "gs://BUCKET/RUN"),
        (f"train {SLICE} --workdir gs://typo/run", "Cannot write to gs://typo/run"),
        (f"train {SLICE} {RUN} --spot --reserved", "not both"),
        (f"train {SLICE} {RUN} --spot=no", "takes no value"),
        (f"train {SLICE} {RUN} --slices 0", "from 1 up"),
        (f"train {SLICE} {RUN} --seed 1 --seed 2", "Only 'sweep'"),
        (f"train {SLICE} {RUN} --set", "--set needs a value"),
        (f"train {SLICE} {RUN} --config smok", "'smok' is no file"),
        (f"train {SLICE} {RUN} --config loop.gin", "includes itself"),
        (f"train {SLICE} {RUN} --pip ./absent", "no folder"),
        (f"train {SLICE} {RUN} --env UNSET", "not exported"),
        (f"sweep {SLICE} {RUN} --seed 1 --seed 1", "would share"),
        (f"sweep {SLICE} {RUN} --slices 3", "--max-slices"),
        (f"gke {SLICE} {RUN}", "--cluster"),
        (f"gke {SLICE} {RUN} --cluster lab --image comap --topology v5e-4", "xpk has no v5e-4"),
        (f"gke {SLICE} {RUN} --cluster lab --image comap:1", "without a tag"),
        (f"eval {SLICE} {RUN} --round 1 --model a/b", "not both"),
        (f"eval {SLICE} {RUN} --save scores", "--save must be on gs://"),
        (f"train {SLICE} {RUN} --set 'Env.data_dir = \"gs://bucket/typo\"'", "nothing that you may read"),
        ("status --spot", "takes no '--spot'"),
        ("ssh --worker all", "needs a command"),
    ],
)
def test_a_mistake_is_named_before_anything_is_created(cloud, line, cause):
    (cloud.checkout / "loop.gin").write_text('include "loop.gin"')
    assert cause in cloud.tpu(*shlex.split(line), status=2)
    assert cloud.calls("create") == []
