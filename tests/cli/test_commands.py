"""The commands, end to end, on the `smoke` config."""

import json
import signal

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from comap_jax import envs
from comap_jax.cli.main import main
from comap_jax.data.shards import Trajectories
from comap_jax.rollout import moves
from tests.bench import assert_trees_close
from tests.cli.running import SMOKE, comap, start, untimed, wait_until, weights


def test_a_run_leaves_everything_that_a_workdir_promises(run):
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["format_version"], [entry["round"] for entry in summary["rounds"]]) == (2, [0, 1])
    store = Trajectories(run / "trajectories")
    for entry in summary["rounds"]:
        played = list(store.episodes(f"test_round_{entry['round']}"))
        assert (entry["episodes"], entry["success_rate"]) == (8, sum(episode.success for episode in played) / 8)
        assert entry["world_model"].keys() >= {"exact_match", "delta_f1"}

    trained = {episode.task for split in ("imitation", "round_0", "round_1") for episode in store.episodes(split)}
    assert not trained & {
        episode.task for split in ("dev_round_1", "test_round_1") for episode in store.episodes(split)
    }
    assert "Rounds.count = 1" in (run / "config.gin").read_text()

    logged = [record["loss"] for record in untimed(run) if record["event"] == "train"]
    plotted = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in plotted] == pytest.approx(logged)
    imitated = [record["loss"] for record in untimed(run) if record["stage"] == "imitation" and "loss" in record]
    assert imitated[-1] < 0.7 * imitated[0]


@pytest.mark.slow
def test_killed_and_resumed_equals_uninterrupted(run, tmp_path, capsys):
    workdir = tmp_path / "run"
    arguments = ["train", *SMOKE, "--set", "Run.checkpoint_seconds = 0", "--workdir", workdir]
    process = start(*arguments)
    wait_until((workdir / "checkpoints" / "step_0_update_10").exists, process)
    process.send_signal(signal.SIGSTOP)
    assert main(list(map(str, arguments))) == 2
    assert "Another run is using" in capsys.readouterr().err
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert not (workdir / "checkpoints" / "imitation").exists()
    collected = {path: path.stat().st_mtime_ns for path in (workdir / "trajectories").glob("*tfrecord*")}

    comap(*arguments)
    assert {path: path.stat().st_mtime_ns for path in collected} == collected
    assert untimed(workdir) == untimed(run)
    assert sorted(path.name for path in (workdir / "checkpoints").iterdir()) == ["imitation", "round_0", "round_1"]
    assert_trees_close(weights(workdir, "round_1"), weights(run, "round_1"), 0)
    for shard in (run / "trajectories").iterdir():
        assert (workdir / "trajectories" / shard.name).read_bytes() == shard.read_bytes()


@pytest.mark.slow
def test_collect_then_train_adds_a_round_and_compiles_nothing_after_the_first(copy):
    comap("collect", "--workdir", copy, "--set", "Rounds.count = 3")
    (shard,) = Trajectories(copy / "trajectories").shards("round_2")
    written = shard.stat().mtime
    assert not (copy / "checkpoints" / "round_2").exists()
    comap("train", "--workdir", copy, "--set", "Run.profile = 'round_3'")
    assert list((copy / "tensorboard").rglob("*.xplane.pb"))
    assert (shard.stat().mtime, len(json.loads((copy / "summary.json").read_text())["rounds"])) == (written, 4)
    records = map(json.loads, (copy / "metrics.jsonl").read_text().splitlines())
    counts = {record["stage"]: record["compilations"] for record in records if record["event"] == "evaluate"}
    assert counts["round_3"] == counts["round_2"] > 0


#: Runs a command in a process where the games, played in that process, refuse the named methods.
FORBIDDING = """
from comap_jax import envs
from comap_jax.cli.main import main
def refuse(*_): raise SystemExit("forbidden call")
for method in {methods}: setattr(type(envs.make("household")), method, refuse)
sys.exit(main())
"""


@pytest.mark.slow
def test_evaluation_never_probes_or_asks_the_expert_and_repeats_the_runs_own(run):
    script = FORBIDDING.format(methods=("snapshot", "restore", "expert"))
    scores = json.loads(comap("eval", "--workdir", run, "--round", "0", "--set", "Env.workers = 0", script=script))
    recorded = json.loads((run / "summary.json").read_text())["rounds"][0]
    assert scores.pop("world_model") == recorded["world_model_on_policy"]
    assert scores.items() <= recorded.items()


@pytest.mark.slow
def test_gate_thresholds_and_the_split_change_at_will(run, tmp_path):
    open_gate = [
        "--set",
        "Comap.tau_p = 0",
        "--set",
        "Comap.tau_q = 0",
        "--set",
        "Comap.tau_c = 0",
        "--save",
        tmp_path / "episodes",
    ]
    scores = json.loads(comap("eval", "--workdir", run, "--split", "dev", "--tasks", 5, *open_gate))
    episodes = list(Trajectories(tmp_path / "episodes").episodes("evaluation"))
    assert (scores["round"], scores["episodes"], len(episodes)) == (1, 5, 5)
    assert scores["revisions"] == sum(step.revised for episode in episodes for step in episode.steps) > 0


@pytest.mark.slow
def test_a_reward_free_fork_never_asks_the_expert_which_dagger_does(run, tmp_path):
    fork, script = (["--init-from", f"{run}:0", "--set", "Env.workers = 0"], FORBIDDING.format(methods=("expert",)))
    comap("train", "--config", "reward_free", *fork, "--workdir", tmp_path / "free", script=script)
    free, parent = (json.loads((path / "summary.json").read_text())["rounds"] for path in (tmp_path / "free", run))
    assert (free[0], len(free)) == (parent[0], 2)

    dagger = start("collect", "--set", "Labeling.dagger = True", *fork, "--workdir", tmp_path / "dagger", script=script)
    assert "forbidden call" in dagger.communicate()[1]


@pytest.mark.slow
def test_an_untrained_hub_model_is_evaluated_with_examples(small_model):
    short = [
        "--set",
        "Env.max_steps = 2",
        "--set",
        "Prompting.prediction_tokens = 4",
        "--set",
        "Prompting.draft_tokens = 4",
    ]
    scores = json.loads(comap("eval", "--model", small_model, "--config", "smoke", "--shots", 2, "--tasks", 2, *short))
    assert (scores["round"], scores["episodes"], scores["steps"]) == (None, 2, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--config", "smok"], "Did you mean smoke?"),
        (["train", "--set", "Rounds.cont = 2"], "Did you mean count?"),
        (["train", "--set", "Round.count = 2"], "Did you mean Rounds?"),
        (["train", "--set", "Rounds.count = 'two'"], "Rounds.count should be of type int"),
        (["train", "--set", "Rounds.count = -1"], "at least 0"),
        (["train", "--set", "Rounds.count = 1000000000"], "at most 2,000"),
        (["train", "--set", "Warmup.demonstrations = 1000000000"], "at most 10,000,000"),
        (["train", "--set", "React.tau = 1"], "It has no settings at all."),
        (["train", "--set", "Env.name = alfworld"], "text in quotes"),
        (["train", "--set", "Env.rooms = 3"], "household has no option 'rooms'"),
        (["train", "--set", "Env.test_split = 'valid'"], "'valid'"),
        (["train", "--set", "Model.preset = 'huge'"], "no model preset 'huge'"),
        (["train", "--set", "Model.pretrained = './nowhere'"], "./nowhere does not exist"),
        (["train", "--set", "Mesh.tensor = 3"], "does not fit 8 device(s)"),
        (["train", "--config", "alfworld_tiny"], "ALFWORLD_DATA"),
        (["train", "--config", "smoke", "--config", "reward_free", "--set", "Labeling.dagger = True"], "never asks"),
        (["train", "--init-from", "nowhere"], "holds no run"),
        (["train", "--distributed", "localhost"], "HOST:PORT,COUNT,RANK"),
        (["plan", "--topology", "v5e-12"], "v5e-8, v5e-16"),
        (["eval"], "no model to evaluate"),
        (["eval", "--workdir", "nowhere"], "holds no run"),
    ],
)
def test_a_mistake_gets_a_short_message_and_writes_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    assert main(arguments) == 2
    error = capsys.readouterr().err
    assert message in error
    assert len(error.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_another_experiment_a_missing_round_and_a_foreign_folder_are_refused(run, tmp_path, capsys):
    before = (run / "config.gin").read_text()
    assert main(["train", *SMOKE, "--seed", "3", "--set", "Comap.tau_p = 0.9", "--workdir", str(run)]) == 2
    error = capsys.readouterr().err
    assert "Run.seed: 0 there, 3 here" in error
    assert "tau_p: 0.85 there, 0.9 here" in error
    assert (run / "config.gin").read_text() == before

    assert main(["eval", "--workdir", str(run), "--round", "7"]) == 2
    assert "has no round 7. It has: 0, 1" in capsys.readouterr().err
    (tmp_path / "thesis.tex").touch()
    assert main(["train", *SMOKE, "--workdir", str(tmp_path)]) == 2
    assert "is not empty" in capsys.readouterr().err


def test_every_round_is_scored_on_transitions_that_no_model_played(run):
    before, after = (entry["world_model"] for entry in json.loads((run / "summary.json").read_text())["rounds"])
    fixed, game = list(Trajectories(run / "trajectories").episodes("transitions")), envs.make("household")
    assert (before["set"], before["transitions"]) == (after["set"], sum(len(episode.steps) for episode in fixed))
    for episode in fixed:
        shown = moves.demonstrate(game, episode.task, 8, 0.3, episode.task)
        assert [step.action.text for step in episode.steps] == [turn[1] for turn in shown.turns]


def test_help_imports_nothing_heavy():
    script = "from comap_jax.cli.main import main\ntry: main()\nfinally: print('jax' in sys.modules)"
    assert comap("--help", script=script, fresh=True).endswith("False\n")
