"""A whole round on every benchmark, and on a user's own environment."""

import json
import shutil

import pytest

from comap_jax import envs
from comap_jax.cli import data
from comap_jax.cli.main import main
from comap_jax.data.shards import Trajectories
from comap_jax.errors import UserError
from comap_jax.experiment import configuration
from tests.api.notebooks import SHORT
from tests.cli.running import SMOKE, comap
from tests.manual import ROOT

BENCHMARKS = [name for name in configuration.packaged() if name.startswith("envs/") and name != "envs/household"]
RELEASED_EXAMPLES = ROOT / "tests/storage/stored/release_07812be/examples"


SETTINGS = [f"--set={binding}" for binding in SHORT]


def completes_a_round(workdir, *arguments):
    comap("train", *SMOKE, *arguments, *SETTINGS, "--workdir", workdir)
    assert [entry["round"] for entry in json.loads((workdir / "summary.json").read_text())["rounds"]] == [0, 1]
    losses = (json.loads(line).get("loss") for line in (workdir / "metrics.jsonl").read_text().splitlines())
    first, *later = filter(None, losses)
    assert min(later) < first
    return Trajectories(workdir / "trajectories")


def exported_and_imported(folder, *options):
    """The expert's demonstrations, and the option that makes a run read them back from a file."""
    first, exported, imported = (str(folder / name) for name in ("first", "out.jsonl", "in.jsonl"))
    assert main(["collect", *SMOKE, *options, *SETTINGS, "--workdir", first]) == 0
    assert main(["data", "export", first, "--split", "imitation", "--output", exported]) == 0
    # So few steps seldom win, and a policy imitates only wins.
    (file := folder / "out.jsonl").write_text(file.read_text().replace('"success": false', '"success": true'))
    assert main(["data", "import", exported, *SMOKE, *options, "--output", imported]) == 0
    return Trajectories(folder / "first" / "trajectories"), f"--set=Warmup.demonstrations_from = {imported!r}"


def assert_read_back(store, played):
    def texts(store):
        return sorted(
            (it.opening.text, [(step.action.text, step.observation.text) for step in it.steps])
            for it in store.episodes("imitation")
        )

    # The expert would play the very same episodes again.
    assert all(it.task.startswith("in.jsonl:") for it in store.episodes("imitation")), "not from the file"
    assert texts(store) == texts(played), "not the same turns"


def only_the_first_turn(shown, converted=data._converted):
    record = converted(shown)
    return record | {"messages": record["messages"][:3], "rewards": record["rewards"][:1]}


@pytest.mark.parametrize(
    ("name", "broken", "fault"),
    [
        ("comap_jax.cli.data._converted", only_the_first_turn, "same turns"),
        ("comap_jax.run.demonstrations.Demonstrations._file", property(lambda _: None, lambda *_: None), "the file"),
    ],
    ids=["a turn is lost", "the file is ignored"],
)
def test_the_round_trip_fails_if_the_import_is_broken(name, broken, fault, tmp_path, monkeypatch):
    monkeypatch.setattr(name, broken, raising=False)
    played, option = exported_and_imported(tmp_path)
    assert main(["collect", *SMOKE, option, *SETTINGS, "--workdir", str(tmp_path / "run")]) == 0
    with pytest.raises(AssertionError, match=fault):
        assert_read_back(Trajectories(tmp_path / "run" / "trajectories"), played)


@pytest.mark.slow
@pytest.mark.parametrize("config", BENCHMARKS)
def test_a_benchmark_is_one_config_away_and_trains_on_its_own_exported_demonstrations(config, tmp_path, request):
    try:
        settings = configuration.load(["smoke", config], [])[0].env
        env = envs.make(settings.name, **settings.options)
        tasks = env.tasks(settings.test_split)
        env.close()
    except UserError as missing:
        pytest.skip(str(missing))
    chosen = ["--config", config]
    if "LocalModel" in repr(settings.options):  # tests/sampling/test_local.py has the real one.
        chosen.append(f"--set=small/LocalModel.name = '{request.getfixturevalue('small_model')}'")
    shown, *option = exported_and_imported(tmp_path, *chosen) if env.has_expert else [None]
    store = completes_a_round(tmp_path / "run", *chosen, *option)
    if shown:
        assert_read_back(store, shown)
    played = list(store.episodes("test_round_1"))
    assert played and {episode.task for episode in played} <= set(tasks)


@pytest.mark.slow
def test_a_users_own_game_agent_and_loss_term_train_from_their_folder(tmp_path, monkeypatch):
    # Today's examples are the released ones, so one run shows that both work.
    for path in RELEASED_EXAMPLES.glob("*.*"):
        assert path.read_text() == (ROOT / "examples" / path.name).read_text()
    monkeypatch.chdir(shutil.copytree(RELEASED_EXAMPLES, tmp_path / "mine"))
    store = completes_a_round(tmp_path / "run", "--config", "extensions.gin")
    assert {episode.opening.text for episode in store.episodes("round_1")} == {"The number is from 1 to 9."}
    assert "loss/fresh_action" in (tmp_path / "run" / "metrics.jsonl").read_text()
    assert json.loads((tmp_path / "run" / "run.json").read_text())["experiment"]["Agent.attempts"] == "3"
    assert json.loads(comap("eval", "--workdir", tmp_path / "run"))["episodes"] == 2
