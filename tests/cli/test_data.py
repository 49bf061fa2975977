import html
import itertools
import json
import shutil

import pytest

import comap_jax
from comap_jax.cli.main import main
from comap_jax.cli.showing import decision, say
from comap_jax.data.episode import Episode, Step, Text
from comap_jax.data.shards import Trajectories
from comap_jax.experiment import configuration
from comap_jax.storage.workdir import Workdir
from tests.cli.running import SMOKE, comap


def printed(capsys, *arguments, status=0):
    assert main(list(map(str, arguments))) == status
    return "".join(capsys.readouterr())


def test_episodes_are_counted_shown_exported_and_imported_again(run, tmp_path, capsys):
    episodes, file = list(comap_jax.episodes(run, "imitation")), tmp_path / "out.jsonl"
    counts = f"| 32 | {sum(len(episode.steps) for episode in episodes)} |"
    assert f"| imitation {counts}" in printed(capsys, "data", "stats", run)
    assert episodes[3].opening.text in printed(capsys, "data", "show", run, "--split", "imitation", "--index", 3)
    assert "no episode 99" in printed(capsys, "data", "show", run, "--index", 99, status=2)
    export = ("data", "export", run, "--split", "imitation", "--output", file)
    printed(capsys, *export)
    assert "exists already" in printed(capsys, *export, status=2)
    assert counts in printed(capsys, "data", "stats", file)
    again = map(json.loads, printed(capsys, "data", "import", file).splitlines())
    assert [it["messages"] for it in again] == [json.loads(line)["messages"] for line in file.read_text().splitlines()]


def test_an_export_holds_held_out_episodes_only_if_they_are_named(run, tmp_path, capsys):
    def tasks(*options):
        return {json.loads(line)["task"] for line in printed(capsys, "data", "export", run, *options).splitlines()}

    held_out = tasks("--split", "test_round_1") | tasks("--split", "dev_round_1")
    assert tasks() > tasks("--split", "imitation") and held_out and not tasks() & held_out
    Trajectories(tmp_path).keep("evaluation", list(comap_jax.episodes(run)))
    assert "--split" in printed(capsys, "data", "export", tmp_path, status=2)


def test_old_wording_is_found_before_anything_is_trained(tmp_path, capsys, data_dir):
    actions = ("move mug 1 to desk 1", "Action: put mug 1 in/on desk 1")
    records = ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": it}]} for it in actions)
    (file := tmp_path / "old.jsonl").write_text("\n".join(map(json.dumps, records)))
    training = ("train", "--set", f"Warmup.demonstrations_from = '{file}'", "--workdir", tmp_path / "run")
    for command in (("data", "import", file), training):
        error = printed(capsys, *command, "--config", "envs/alfworld", status=2)
        assert "old.jsonl, line 2" in error and "move X to Y" in error
    assert not (tmp_path / "run").exists()


def test_terminal_escapes_are_shown_and_not_obeyed(capsys):
    say(decision(Step(Text("look\r", (1,))), "\x1b[2J\u202e"))
    assert capsys.readouterr().out.split() == ["action:", r"look\r", "real:", r"\x1b[2J\u202e"]


def test_every_packaged_config_is_listed_with_what_it_is(capsys):
    lines = dict(line.split(maxsplit=1) for line in printed(capsys, "configs").splitlines())
    assert sorted(lines) == configuration.packaged()


@pytest.mark.slow
def test_metrics_reach_weights_and_biases(copy, tmp_path):
    pytest.importorskip("wandb")
    offline = {"WANDB_MODE": "offline", "WANDB_DIR": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
    offline["WANDB_BASE_URL"] = "http://127.0.0.1:1"
    comap("train", "--workdir", copy, "--set", "Rounds.count = 2", "--set", "Run.wandb = 'mine'", environment=offline)
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(key in log.read_bytes() for key in (b"train/loss", b"evaluate/success_rate", b"Rounds.tasks"))


@pytest.mark.slow
def test_a_runs_own_export_teaches_the_same_turns_again_under_any_name(run, tmp_path, capsys):
    printed(capsys, "data", "export", run, "--split", "imitation", "--output", tmp_path / "out.jsonl")
    printed(capsys, "data", "import", tmp_path / "out.jsonl", *SMOKE, "--output", tmp_path / "in.jsonl")
    settings = [f"Warmup.demonstrations_from = '{tmp_path / 'in.jsonl'}'", "Rounds.count = 0"]
    comap("train", *SMOKE, *(f"--set={it}" for it in settings), "--workdir", (again := tmp_path / "lr[1e-3] *?"))

    def taught(workdir):
        return sorted(
            (it.opening.text, index, step.action.text, step.observation.text, it.success and step.expert == step.action)
            for it in comap_jax.episodes(workdir, "imitation")
            for index, step in enumerate(it.steps)
        )

    assert taught(again) == taught(run)
    steps = [step for it in comap_jax.episodes(again, "imitation") if it.success for step in it.steps]
    assert {step.expert == step.action if step.expert else None for step in steps} == {True, None}


def test_saved_episodes_are_read_as_a_runs_are(run, tmp_path, capsys):
    episodes = list(comap_jax.episodes(run))
    Trajectories(tmp_path).keep("evaluation", episodes)
    assert "| evaluation | 8 |" in printed(capsys, "data", "stats", tmp_path)
    assert episodes[1].opening.text in printed(capsys, "data", "show", tmp_path, "--index", 1)
    printed(capsys, "report", tmp_path)
    assert html.escape(episodes[1].task) in (tmp_path / "report.html").read_text()


def test_show_counts_only_the_episodes_that_pass_its_filters(tmp_path, run, capsys):
    right, wrong = Text("Yes.", (1,)), Text("No.", (2,))
    kinds = itertools.product((False, True), repeat=3)
    episodes = [
        Episode(f"task {failed:d}{revised:d}{off:d}", right, (step,), success=not failed)
        for failed, revised, off in kinds
        for step in [Step(right, observation=right, revised=revised, action_prediction=wrong if off else right)]
    ]
    Workdir(folder := shutil.copytree(run, tmp_path / "run")).trajectories.keep("mine", episodes)
    show = ["data", "show", str(folder), "--split", "mine"]
    for flags, task in (("--failed", "100"), ("--revised --index 2", "110"), ("--mispredicted --failed", "101")):
        assert main([*show, *flags.split()]) == 0 and capsys.readouterr().out.startswith(f"task {task}")
    assert main([*show, "--failed", "--revised", "--index", "2"]) == 2 and "2 match" in capsys.readouterr().err
