import os
import pathlib
import signal
import sys

import pytest

SLICE, RUN = ("--topology", "v5e-16"), ("--workdir", "gs://bucket/run")


def test_it_waits_in_the_queue_checks_trains_and_deletes(cloud):
    cloud.write("queue", "ACCEPTED|\nWAITING_FOR_RESOURCES|\nWAITING_FOR_RESOURCES|\nPROVISIONING|\nACTIVE|\n")
    cloud.write("undeletable", "once\n")
    output = cloud.tpu("train", *SLICE, *RUN, "--spot", "--config", "smoke", "--seed", "3", "--retries", "0")

    assert output.count("WAITING_FOR_RESOURCES") == 1
    assert output.index("comap selfcheck") < output.index("comap train")
    assert cloud.arguments("selfcheck") == [["selfcheck", "--distributed", "--config", "smoke", *RUN]] * 2
    assert cloud.arguments() == [["train", "--distributed", "--config", "smoke", *RUN, "--seed", "3"]] * 2
    for environment in cloud.environments():
        assert environment["JAX_PLATFORMS"] == "tpu,cpu"
        assert environment["JAX_COMPILATION_CACHE_DIR"] == "gs://bucket/.comap/compilation"
    assert [path.name for path in (cloud.folder / "buckets/bucket/run").iterdir()] == [".launch"]
    assert cloud.slices() == []


def test_a_preemption_costs_no_retry_and_the_new_slice_gets_the_same_code(cloud):
    code = cloud.checkout / "mine.py"
    code.write_text("as launched")
    # Google is also out of reach for a while, which must not pass for a deleted slice.
    cloud.behave(f"""
        'train 0 1') echo edited >'{code}'; seq 3 >"$CLOUD/offline"; preempt ;;
        'train 1 1') hang ;;""")
    cloud.tpu("train", *SLICE, *RUN, "--spot", "--retries", "0")

    first, second = cloud.calls("queued-resources create")
    assert first == second and "--spot" in first
    assert [(disk / "code/mine.py").read_text() for disk in cloud.disks()] == ["as launched"] * 4
    assert len(cloud.launches("selfcheck")) == 2
    assert cloud.arguments() == [["train", "--distributed", *RUN]] * 4
    assert cloud.slices() == []


@pytest.mark.parametrize("death", ["exit 1", "exit 143", "kill -KILL $PPID $$"], ids=["crash", "sigterm", "reboot"])
def test_when_a_worker_dies_the_others_are_stopped_and_all_resume(cloud, death):
    cloud.behave(f"""
        'train 0 1') hang ;;
        'train 1 1') until [[ -e $CLOUD/hanging-pod.0 ]]; do sleep 1; done; {death} ;;
        'train '?' 2') [[ -e $CLOUD/saved ]] || exit 2 ;;""")
    cloud.train()
    assert cloud.lines("saved") == ["pod.0"]
    assert len(cloud.launches()) == 4
    assert len(cloud.calls("queued-resources create")) == 1


def test_a_worker_that_outlasts_the_others_and_ignores_sigterm_is_killed(cloud):
    cloud.limit("launcher/supervisor.py", "STRAGGLING_POLLS", 4)
    cloud.limit("worker.sh", "SECONDS_TO_SAVE", 2)
    cloud.behave("""
        'train 0 1') until [[ -e $CLOUD/hanging-pod.1 ]]; do sleep 1; done ;;
        'train 1 1') trap '' TERM; hang ;;""")
    assert "Failure 1: crashed" in cloud.train()
    assert len(cloud.launches()) >= 4


def test_a_slice_with_an_unreachable_worker_is_replaced(cloud):
    cloud.limit("launcher/supervisor.py", "SILENT_POLLS", 2)
    cloud.behave("'train 0 1') hang ;; 'train 1 1') touch ~/down ;;")
    assert "unreachable" in cloud.train()
    assert len(cloud.calls("queued-resources create")) == 2
    assert cloud.slices() == []


def test_a_failing_job_is_given_up_and_its_logs_outlive_the_slice(cloud):
    cloud.behave("'train 1 '*) echo out of memory; exit 1 ;;")
    assert "out of memory" in cloud.train("--retries", "1", status=1)
    assert len(cloud.launches()) == 4
    assert cloud.slices() == []
    logs = (cloud.folder / "buckets/bucket/run/.launch").glob("*-train-pod.1.log")
    assert "out of memory" in next(logs).read_text()


def test_a_mistake_is_never_retried(cloud):
    cloud.behave("'train 0 '*) echo no such setting; exit 2 ;; 'train 1 '*) hang ;;")
    assert "no such setting" in cloud.train(status=2)
    assert len(cloud.launches()) == 2
    assert cloud.slices() == []


def test_nothing_trains_after_a_failed_selfcheck(cloud):
    cloud.behave("'selfcheck 1 '*) exit 1 ;;")
    cloud.tpu("train", *SLICE, *RUN, "--retries", "0", status=1)
    assert cloud.launches() == cloud.slices() == []


def test_a_failed_setup_says_why_and_gives_the_slice_back(cloud):
    assert "No solution found" in cloud.train("--pip", "no-such-package", "--retries", "0", status=1)
    assert cloud.launches() == cloud.slices() == []


def test_a_request_that_fails_in_the_queue_is_made_again(cloud):
    cloud.write("queue", "FAILED|\n")
    cloud.train()
    assert len(cloud.calls("queued-resources create")) == 2


def test_a_request_that_google_refuses_is_not_repeated(cloud):
    cloud.write("no-quota", "once\n")
    assert "quota" in cloud.train(status=2)
    assert len(cloud.calls("queued-resources create")) == 1


@pytest.mark.parametrize(("verb", "outcome", "saved"), [("stop", "stopped", 2), ("delete", "deleted", 0)])
def test_the_supervisor_does_not_undo_what_the_user_did(cloud, verb, outcome, saved):
    supervisor = cloud.train_in_background()
    cloud.tpu(verb)
    assert outcome in cloud.finish(supervisor, status=1)
    assert len(cloud.lines("saved")) == saved
    assert len(cloud.launches()) == 2
    assert cloud.slices() == []


def test_a_worker_that_lost_its_files_is_set_up_again_and_the_slice_is_not_left_billed(cloud):
    cloud.behave("""
        'train 0 1') hang ;;
        'train 1 1') until [[ -e $CLOUD/hanging-pod.0 ]]; do sleep 1; done; rm ~/opt/owner; hang ;;""")
    assert "Failure 1: crashed" in cloud.train()
    assert len(cloud.launches()) == 4
    assert cloud.slices() == []


def test_an_interrupted_supervisor_leaves_the_job_and_another_run_cannot_take_its_slice(cloud):
    supervisor = cloud.train_in_background()
    supervisor.send_signal(signal.SIGTERM)
    assert "STILL BILLED" in cloud.finish(supervisor, status=130)
    assert "busy with gs://bucket/run" in cloud.train("--workdir", "gs://bucket/ru", status=2)
    assert "1 x v5litepod-16" in cloud.train("--topology", "v4-8", status=2)
    assert cloud.lines("saved") == []
    assert cloud.slices() == ["pod"]


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lets a signal be aimed at a thread.")
def test_a_signal_that_lands_on_a_lane_ends_the_supervisor_too(cloud):
    supervisor = cloud.train_in_background()
    _, lane, *_ = pathlib.Path(f"/proc/{supervisor.pid}/task").iterdir()  # In the order of their starts.
    os.kill(int(lane.name), signal.SIGTERM)
    assert "STILL BILLED" in cloud.finish(supervisor, status=130)


def test_a_job_whose_workers_lost_their_owner_still_keeps_another_run_out(cloud):
    supervisor = cloud.train_in_background()
    supervisor.send_signal(signal.SIGTERM)
    cloud.finish(supervisor, status=130)
    for disk in cloud.disks():
        (disk / "owner").write_text("")
    assert "busy with gs://bucket/run" in cloud.train("--workdir", "gs://bucket/other", status=2)


def test_the_same_command_takes_over_from_a_running_supervisor(cloud):
    first = cloud.train_in_background()
    cloud.train()
    assert "replaced" in cloud.finish(first, status=1)
    assert len(cloud.lines("saved")) == 2
    assert len(cloud.launches()) == 4


def test_a_detached_supervisor_needs_nothing_from_the_laptop(cloud):
    cloud.environment["HF_TOKEN"] = "hf_secret"
    cloud.behave("'train 0 1') until [[ -e $CLOUD/laptop-gone ]]; do sleep 1; done; preempt ;;")
    cloud.train("--detach", "--reserved", "--set", "Env.name = '$HOME'", "--", "--network=lab")
    assert list(cloud.folder.parent.glob("comap.*")) == []
    cloud.checkout.rename(cloud.checkout.with_name("closed lid"))
    cloud.write("laptop-gone", "")
    cloud.await_files("deleted-vm")

    assert cloud.arguments()[-1] == ["train", "--distributed", "--set", "Env.name = '$HOME'", *RUN]
    assert cloud.environments()[-1]["HF_TOKEN"] == "hf_secret"
    assert [{"--reserved", "--network=lab"} <= set(call) for call in cloud.calls("resources create")] == [True] * 2
    assert cloud.slices() == []
    (log,) = (cloud.folder / "buckets/bucket/run/.launch").glob("supervisor-*.log")
    assert "finished" in log.read_text()


def test_a_vm_that_may_not_manage_tpus_is_reported_and_deleted(cloud):
    cloud.write("forbidden", "once\n")
    assert "PERMISSION_DENIED" in cloud.train("--detach", status=1)
    assert (cloud.folder / "deleted-vm").exists()


def test_a_sweep_keeps_to_its_cap_and_survives_a_bad_run(cloud):
    cloud.behave("""train*) [[ $* != *reward_free/seed-0* ]] || exit 2 ;;""")
    grid = ("--each", "authors", "--each", "reward_free", "--seed", "0", "--seed", "1")
    output = cloud.tpu("sweep", *SLICE, *RUN, "--config", "smoke", *grid, "--max-slices", "3", status=2)

    runs = [(config, seed, f"gs://bucket/run/{config}/seed-{seed}") for config in grid[1:4:2] for seed in "01"]
    assert sorted(cloud.arguments()) == [
        ["train", "--distributed", "--config", "smoke", "--config", config, "--workdir", workdir, "--seed", seed]
        for config, seed, workdir in runs
        for _ in range(2)
    ]
    outcomes = ("finished", "finished", "refused", "finished")
    assert output.split()[-8:] == [
        word for run, outcome in zip(runs, outcomes, strict=True) for word in (outcome, run[2])
    ]
    assert max(map(int, cloud.lines("held"))) == 3
    assert cloud.slices() == []
