"""Real damage to a real run."""

import json
import shutil

import pytest

from comap_jax.cli.main import main
from comap_jax.storage.workdir import Workdir
from tests.bench import assert_trees_close
from tests.cli.running import MAIN, comap, finish, start, untimed, weights


def largest(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.write_bytes(path.read_bytes()[:-1])])
@pytest.mark.parametrize(
    ("part", "command"),
    [("checkpoints/round_1", ["play"]), ("trajectories", ["data", "stats"])],
    ids=["weights", "shard"],
)
def test_damage_is_named(copy, part, command, damage, capsys):
    damage(file := largest(copy / part))
    assert main([*command, str(copy)]) == 2
    assert str(file) in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_falls_back_and_survives_a_full_disk_and_still_ends_the_same(run, copy):
    flip_a_bit(file := largest(copy / "checkpoints" / "round_1"))
    limited = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))\n{MAIN}"
    no_cache_writes = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "1000", "PYTHONDONTWRITEBYTECODE": "1"}
    _, said = finish(
        start("train", "--workdir", copy, script=limited, environment=no_cache_writes, fresh=True), status=2
    )
    assert f"{file} is damaged" in said and "Make room, and the same command resumes" in said
    comap("train", "--workdir", copy)
    assert_trees_close(weights(copy, "round_1"), weights(run, "round_1"), 0)
    assert untimed(copy) == untimed(run)
    assert not list(copy.rglob(".unfinished*"))


@pytest.mark.slow
def test_a_loss_that_stays_infinite_stops_the_run(copy, tmp_path):
    wild = ["--set", "NextState.weight = 1e39", "--set", "Rounds.epochs = 4"]
    _, said = finish(start("train", "--init-from", copy, *wild, "--workdir", tmp_path / "wild"), status=2)
    assert "The loss was not finite" in said
    assert {line["skipped"] for line in untimed(tmp_path / "wild") if line["event"] == "train"} == {1}


def test_pruning_keeps_the_warm_up_the_best_and_the_latest(copy):
    workdir, last = Workdir(copy), json.loads((copy / "summary.json").read_text())["rounds"][-1]
    for number in range(2, 8):
        (workdir.checkpoints.folder / f"round_{number}").mkdir()
        for path in (copy / "checkpoints" / "round_0").glob("*_*"):
            (copy / "checkpoints" / f"round_{number}" / path.name).touch()
        workdir.add_round(last | {"round": number, "dev": {"success_rate": 1.0 + (number == 3)}})
        workdir.prune(2)
    assert workdir.checkpoints.rounds() == [0, 3, 6, 7]


@pytest.mark.parametrize(
    ("lost", "command", "message"),
    [
        ("trajectories", ["report"], "lacks the episodes of test_round_1"),
        ("checkpoints", ["train", "--set", "Env.workers = 0", "--workdir"], "checkpoints is gone"),
        ("checkpoints", ["play"], "checkpoints is missing"),
    ],
)
def test_a_partial_copy_is_named_and_nothing_more_is_lost(copy, lost, command, message, capsys):
    shutil.rmtree(copy / lost)
    summary = (copy / "summary.json").read_text()
    assert main([*command, str(copy)]) == 2
    assert message in capsys.readouterr().err and (copy / "summary.json").read_text() == summary


def test_a_report_that_cannot_be_written_gets_a_short_message(run, capsys):
    assert main(["report", str(run), "--output", str(run / "run.json" / "below" / "report.html")]) == 2
    assert "Not a directory" in capsys.readouterr().err


@pytest.mark.slow
def test_a_failed_report_costs_no_round(copy):
    (copy / "report.html").unlink()
    (copy / "report.html").mkdir()
    _, errors = finish(start("train", "--workdir", copy, "--set", "Rounds.count = 2"))
    assert "the report was not written" in errors
    assert len(json.loads((copy / "summary.json").read_text())["rounds"]) == 3


def test_a_sweeps_runs_are_tabled_by_variant_and_other_experiments_are_never_pooled(run, tmp_path, capsys):
    def place(name, **changes):
        manifest = json.loads((shutil.copytree(run, tmp_path / name) / "run.json").read_text())
        manifest["experiment"] |= changes
        (tmp_path / name / "run.json").write_text(json.dumps(manifest))
        return str(tmp_path / name)

    place("sweep/base/seed-0"), place("sweep/base/seed-1", **{"Run.seed": "1"})
    other = place("sweep/fast/seed-2", **{"Run.seed": "2", "Rounds.learning_rate": "1"})
    assert main(["ablate", "--runs", str(tmp_path / "sweep"), "--workdir", str(tmp_path / "table")]) == 0
    variants = json.loads((tmp_path / "table" / "results.json").read_text())["variants"]
    assert {name: [own["seed"] for own in runs] for name, runs in variants.items()} == {"base": [0, 1], "fast": [2]}
    assert main(["report", f"one={run}", f"one={other}", "--output", str(tmp_path / "both.html")]) == 2
    assert "differ in Rounds.learning_rate" in capsys.readouterr().err
