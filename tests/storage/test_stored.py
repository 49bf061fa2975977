"""What users stored with a release opens in every later one. Each folder in `stored` is kept as it was written."""

import json
import pathlib
import shutil

import pytest

import comap_jax
from comap_jax import envs
from comap_jax.cli.main import main
from comap_jax.data import schema, tfrecord
from comap_jax.data.shards import Trajectories
from tests.cli.running import SMOKE, comap, untimed

STORED = pathlib.Path(__file__).parent / "stored"


@pytest.fixture(params=["format_1", "release_07812be/run"])
def stored(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / "run")


def rounds(workdir):
    return json.loads((workdir / "summary.json").read_text())["rounds"]


def episodes(workdir):
    store = Trajectories(workdir / "trajectories")
    return {split: list(store.episodes(split)) for split in store.splits()}


def test_its_episodes_open_and_its_weights_play_them_again(stored, tmp_path):
    store = Trajectories(stored / "trajectories")
    assert {split: len(own) for split, own in episodes(stored).items()} == {
        split: sum(lengths) for split, lengths in store.splits().items()
    }
    comap("eval", "--workdir", stored, "--save", tmp_path / "again")
    again = Trajectories(tmp_path / "again").episodes("evaluation")
    for then, now in zip(store.episodes("test_round_1"), again, strict=True):
        assert now.steps[0].prediction.ids == then.steps[0].prediction.ids
        assert now.steps[0].draft.log_probs == pytest.approx(then.steps[0].draft.log_probs, abs=1e-3)


@pytest.mark.slow
def test_it_trains_one_more_round_and_is_converted(stored):
    before, played = rounds(stored), episodes(stored)
    comap("train", "--workdir", stored, "--set", "Rounds.count = 2")
    assert rounds(stored)[:-1] == before
    assert {split: own for split, own in episodes(stored).items() if split in played} == played
    assert_converted(stored)


def assert_converted(workdir):
    for shard in (workdir / "trajectories").glob("*.tfrecord*"):
        assert set(map(schema.version_of, tfrecord.unframe(shard.read_bytes(), ""))) == {2}
    assert {json.loads((workdir / it).read_text())["format_version"] for it in ("run.json", "summary.json")} == {2}
    assert all("part" in line for line in untimed(workdir))


@pytest.mark.slow
def test_an_unfinished_run_goes_on_from_within_its_round_by_the_command_that_began_it(tmp_path):
    stored = shutil.copytree(STORED / "release_c352491/unfinished", tmp_path / "run")
    played, lines = episodes(stored), (stored / "metrics.jsonl").read_text().splitlines()
    comap("train", *SMOKE, "--set", "Run.log_steps = 1", "--workdir", stored)
    assert len(rounds(stored)) == 2 and all(episodes(stored)[split] == own for split, own in played.items())
    assert sorted(path.name for path in (stored / "checkpoints").iterdir()) == ["imitation", "round_0", "round_1"]
    now = [json.loads(line) for line in (stored / "metrics.jsonl").read_text().splitlines()]
    assert [line["time"] for line in now[: len(lines)]] == [json.loads(line)["time"] for line in lines]
    assert [line["part"] for line in now if (line["event"], line["step"]) == ("train", 3)][:2] == [1, 2]
    assert_converted(stored)


def test_a_conversion_that_is_stopped_leaves_a_run_that_opens_and_is_finished_later(stored, monkeypatch):
    played, store, left = episodes(stored), Trajectories(stored / "trajectories"), iter(range(2))
    with monkeypatch.context() as failing, pytest.raises(StopIteration):
        failing.setattr(store, "write", lambda *shard: next(left) < 0 or Trajectories.write(store, *shard))
        store.convert()
    assert episodes(stored) == played
    store.convert()
    assert episodes(stored) == played
    shards = (stored / "trajectories").glob("*.tfrecord*")
    assert {schema.version_of(it) for shard in shards for it in tfrecord.unframe(shard.read_bytes(), "")} == {2}


@pytest.mark.parametrize("binding", ["Rounds.steps = 2", "Prompting.listed_actions = True", "Labeling.tau_wm = 0.1"])
def test_another_experiment_is_refused_even_by_a_setting_that_its_release_lacked(stored, binding, capsys):
    assert main(["train", "--workdir", str(stored), "--set", binding]) == 2
    assert binding.partition(" ")[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    ("export", "run", "split"),
    [
        ("release_07812be/export", "release_07812be/run", "test_round_1"),
        ("release_c352491/export", "release_c352491/unfinished", "test_round_0"),
    ],
)
def test_a_released_export_acts_as_its_run_did(export, run, split):
    agent, env = comap_jax.load_agent(STORED / export), envs.make("household")
    for episode in episodes(STORED / run)[split]:
        agent.reset(env.reset(episode.task).text, episode.task)
        replies = [None, *(step.observation.text for step in episode.steps[:-1])]
        assert [agent.act(reply) for reply in replies] == [step.action.text for step in episode.steps]


def test_a_newer_format_is_refused_by_name(stored, capsys):
    manifest = json.loads((stored / "run.json").read_text())
    (stored / "run.json").write_text(json.dumps(manifest | {"format_version": 99}))
    assert main(["eval", "--workdir", str(stored)]) == 2
    assert "run.json has format 99" in capsys.readouterr().err
