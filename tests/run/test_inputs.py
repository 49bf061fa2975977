"""What a run is given is used whole and as it was named, or is refused before anything is written."""

import json
import shutil

import pytest

import comap_jax
from comap_jax import envs
from comap_jax.cli.main import main
from comap_jax.errors import UserError
from comap_jax.experiment import configuration
from comap_jax.models import hub
from comap_jax.rollout.tasks import DEV
from comap_jax.run.context import RolloutContext
from comap_jax.storage.workdir import Workdir


class Rooms(envs.Environment):
    """It is never won, and going left pays."""

    step_limit = 1

    def __init__(self, said="Out."):
        self.said = said

    def tasks(self, split):
        rooms = {"train": range(40), "test": range(40, 50), "dev": range(50, 60), "all": range(60)}
        return [f"room/{number}" for number in rooms[split]]

    def reset(self, task):
        return envs.Observation(f"In {task}.", ("left", "right"))

    def step(self, action):
        return envs.Observation(self.said, reward=float(action == "left"), done=True)


ROOMS = [f"Env.name = '{__name__}:Rooms'", "Env.workers = 0"]
FILE = "Warmup.demonstrations_from = 'shown.jsonl'"


@pytest.fixture
def collect(tmp_path, monkeypatch, capsys):
    """Gives the error, or else the demonstrations that were stored."""
    monkeypatch.chdir(tmp_path)

    def collected(*bindings, workdir="run"):
        if main(["collect", "--config", "smoke", *(f"--set={it}" for it in (*ROOMS, *bindings)), "--workdir", workdir]):
            return capsys.readouterr().err
        return list(comap_jax.episodes(workdir, "imitation"))

    return collected


def write(folder, count=1, action="left", reply="Out.", **fields):
    def record(number):
        said = (("user", f"Hall {number}."), ("assistant", action), ("user", reply))
        return json.dumps({"messages": [{"role": role, "content": text} for role, text in said]} | fields) + "\n"

    (folder / "shown.jsonl").write_text("".join(map(record, range(count))))


@pytest.mark.parametrize(
    "binding",
    [
        "Env.test_split = 'all'",
        "Env.test_split = 'train'",
        "Env.train_split = 'all'",
        "Env.other_test_splits = ['all']",
        "Warmup.split = 'all'",
    ],
)
def test_splits_that_overlap_are_refused(collect, binding, tmp_path):
    assert "of its tasks with the test split" in collect(binding) and not (tmp_path / "run").exists()


def test_a_games_own_dev_split_is_never_taken_for_the_held_out_tasks():
    with RolloutContext(configuration.load(["smoke"], [*ROOMS, "Env.test_split = 'dev'"])[0]) as context:
        assert set(context.splits.tasks("dev")) == set(Rooms().tasks("dev")) and set(context.splits.tasks(DEV)) < set(
            Rooms().tasks("train")
        )
    with RolloutContext(configuration.load(["smoke"], ROOMS)[0]) as context, pytest.raises(UserError, match=DEV):
        context.splits.check_named("dev")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"task": "room/45"}, "line 1: this is a test"),
        ({"split": "test_round_3"}, "line 1: this is a test"),
        ({"action": "go to the far left door"}, "Prompting.draft_tokens"),
        ({"reply": " ".join(map(str, range(40)))}, "Prompting.prediction_tokens"),
        ({"success": False}, "no policy would be trained"),
    ],
)
def test_a_file_that_would_leak_or_be_cut_or_teach_nothing_is_refused(collect, tmp_path, fields, message):
    write(tmp_path, **fields)
    assert message in collect(FILE) and not (tmp_path / "run").exists()


def test_a_games_replies_that_would_be_cut_are_refused(collect):
    assert "Prompting.prediction_tokens" in collect(f"Env.said = {' '.join(map(str, range(40)))!r}")


def test_a_file_is_used_whole_with_its_fields_and_may_move_but_not_change(collect, tmp_path):
    write(tmp_path, 50, system="Mind the jug.", rewards=[1], success=True)
    assert main(["data", "import", "shown.jsonl", "--output", "moved.jsonl"]) == 0
    episodes = collect("Warmup.demonstrations_from = 'moved.jsonl'")
    assert {it.opening.text for it in episodes} == {f"Mind the jug.\n\nHall {number}." for number in range(50)}
    assert {it.steps[0].ending.text for it in episodes} == {"won 1"}
    assert "shown.jsonl have changed" in collect(FILE)
    (tmp_path / "moved.jsonl").replace(tmp_path / "shown.jsonl")
    assert collect(FILE) == episodes
    assert configuration.load(["smoke"], [FILE, "Warmup.demonstrations = 7"])[0].warmup.demonstrations == 7


def test_with_no_wins_the_best_random_play_is_imitated_and_changed_tasks_are_refused(collect, monkeypatch):
    assert {(it.steps[0].action.text, it.steps[0].expert.text) for it in collect()} == {("left", "left"), ("right", "")}
    monkeypatch.setattr(Rooms, "revision", "2")
    assert "have changed since this run began" in collect()


def test_a_stored_config_finds_its_files_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    bindings = ["PLACE = 'mine'", "Model.pretrained = %PLACE", "Env.data_dir = './mine'"]
    experiment, config = configuration.load(["smoke"], bindings)
    with Workdir("run") as run:  # As a release that stored the path as it was typed.
        run.claim(experiment, config, {}, None)
        typed = run.identity() | {"Model.pretrained": "'./mine'"}
        run.add_revisions([], run.manifest() | {"experiment": typed})
        run.check(experiment)
    monkeypatch.chdir(tmp_path / "mine")
    again = configuration.load([], [], config)[0]
    assert again.model.pretrained == again.env.options["data_dir"] == str(tmp_path / "mine")


@pytest.mark.slow
def test_a_run_resumes_on_a_new_commit_of_a_hub_model_but_not_on_new_weights(
    small_model, tmp_path, monkeypatch, capsys
):
    def resume(commit, contents):
        snapshot = shutil.copytree(small_model, tmp_path / "snapshots" / commit)
        (tmp_path / "blobs").mkdir(exist_ok=True)
        (snapshot / "model.safetensors").symlink_to(
            (snapshot / "model.safetensors").replace(tmp_path / "blobs" / contents)
        )
        monkeypatch.setattr(hub, "_download", lambda *_: snapshot)
        settings = (*ROOMS, "Model.pretrained = 'some/model'", "Rounds.tasks = 1", "Evaluation.dev_tasks = 2")
        arguments = [*(f"--set={it}" for it in settings), "--workdir", str(tmp_path / "run")]
        return main(["collect", "--config", "helpdesk_smollm2", *arguments])

    assert [resume("first", "a"), resume("readme", "a"), resume("retrained", "b")] == [0, 0, 2]
    assert "The hub's weights for some/model have changed" in capsys.readouterr().err
