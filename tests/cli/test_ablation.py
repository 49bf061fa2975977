"""`comap ablate` and `comap report`, end to end, on the `smoke` config."""

import csv
import json
import shlex

import jax
import numpy as np
import pytest

from comap_jax.cli.main import main
from comap_jax.experiment import configuration
from tests.bench import assert_trees_close
from tests.cli.running import SMOKE, comap, untimed, weights
from tests.evaluation.browser import opened

sharing_one_ablation = pytest.mark.xdist_group("ablation")


@pytest.fixture(scope="module")
def ablation(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ablate")
    (folder / "mine.gin").write_text("Rounds.learning_rate = 1e-4\n")
    arguments = ["ablate", *SMOKE, "--variants", "sft_only", f"frozen_world_model+{folder / 'mine.gin'}"]
    arguments += ["--workdir", folder / "all"]
    return folder / "all", arguments, comap(*arguments)


def results(folder):
    return {name: run for name, (run,) in json.loads((folder / "results.json").read_text())["variants"].items()}


@sharing_one_ablation
@pytest.mark.slow
def test_it_ends_in_tables_and_a_report_of_what_the_runs_scored(ablation):
    folder, _, printed = ablation
    assert printed == (folder / "table.md").read_text()
    assert (folder / "table.tex").read_text().startswith(r"\begin{tabular}")
    rows = {row["variant"]: row for row in csv.DictReader((folder / "table.csv").read_text().splitlines())}
    for name in ("full", "sft_only", "frozen_world_model+mine"):
        last = json.loads((folder / name / "seed0" / "summary.json").read_text())["rounds"][-1]
        assert [float(rows[name][key]) for key in ("success", "delta_f1", "tokens_per_decision")] == [
            *(last["success_rate"], last["world_model"]["delta_f1"], last["tokens_per_decision"])
        ]
    with opened(folder / "report.html") as (page, _):
        assert page.locator(".comparison td:first-child").all_inner_texts() == list(rows)


@sharing_one_ablation
@pytest.mark.slow
def test_a_frozen_world_model_stays_as_it_was_while_the_policy_moves(ablation):
    before, after = (weights(ablation[0] / "frozen_world_model+mine" / "seed0", f"round_{n}") for n in (0, 1))
    assert_trees_close(after["world_model"], before["policy"], 0)
    assert not all(map(np.array_equal, jax.tree.leaves(after["policy"]), jax.tree.leaves(before["policy"])))


@sharing_one_ablation
@pytest.mark.slow
def test_the_imitating_baseline_gets_at_least_the_tokens_and_queries_of_the_full_method(ablation):
    full, baseline = (results(ablation[0])[name] for name in ("full", "sft_only"))
    assert full["training_tokens"] <= baseline["training_tokens"] <= 1.1 * full["training_tokens"]
    assert full["expert_queries"] <= baseline["expert_queries"]


@sharing_one_ablation
@pytest.mark.slow
def test_a_shared_warm_up_gives_the_run_that_its_own_would(ablation, tmp_path):
    shared = ablation[0] / "frozen_world_model+mine" / "seed0"
    (tmp_path / "alone.gin").write_text((shared / "config.gin").read_text())
    comap("train", "--config", tmp_path / "alone.gin", "--workdir", tmp_path / "alone")
    assert_trees_close(weights(shared, "round_1"), weights(tmp_path / "alone", "round_1"), 0)
    assert untimed(shared) == untimed(tmp_path / "alone")
    # Times are copied too, so an equal first line shows that the warm-up was not trained again.
    lines = (run.joinpath("metrics.jsonl").read_text().splitlines()[0] for run in (shared, ablation[0] / "full/seed0"))
    assert len(set(lines)) == 1


@sharing_one_ablation
@pytest.mark.slow
def test_running_again_trains_nothing_and_finished_runs_are_tabled_by_name(ablation, tmp_path, capsys):
    folder, arguments, printed = ablation
    written = {path: path.stat().st_mtime_ns for path in folder.glob("*/seed0/metrics.jsonl")}
    assert comap(*arguments) == printed
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert shlex.split(results(folder)["sft_only"]["command"])[-4:] == ["--variants", "sft_only", "--seeds", "0"]

    runs = [f"ours={folder}/full/seed0", f"theirs={folder}/sft_only/seed0"]
    assert main(["ablate", "--runs", *runs, "--workdir", str(tmp_path / "table")]) == 0
    assert list(results(tmp_path / "table")) == ["ours", "theirs"]
    assert main(["report", *runs, "--output", str(tmp_path / "both.html")]) == 0
    assert "theirs, seed 0" in (tmp_path / "both.html").read_text()
    assert main(["report", *runs]) == 2
    assert "--output" in capsys.readouterr().err


@pytest.mark.parametrize("base", ["quickstart", "alfworld_qwen3_4b"])
def test_every_packaged_ablation_is_another_experiment(base):
    variants = [name for name in configuration.packaged() if name.startswith("ablations/")]
    variants = [name for name in variants if "qwen" in base or "no_foresight" not in name]  # Its recipe has none.
    overlays = ([], ["paper"], *([name] for name in variants))
    experiments = [
        configuration.load([base, "imagination", "self_distillation", "feedback_distillation", *overlay], [])[0]
        for overlay in overlays
    ]
    for experiment in experiments:
        experiment.check_trainable()
    assert len({repr(experiment.identity()) for experiment in experiments}) == len(experiments) > 11


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ablate", *SMOKE, "--variants", "sft_only", "no_reflektion"], "no_reflection"),
        (["ablate", *SMOKE, "--variants", "no_imagination"], "no_imagination changes nothing"),
        (["ablate", "--config", "sokoban_tiny", "--variants", "no_foresight"], "changes nothing"),
        (["ablate", "--config", "sokoban_tiny", "--variants", "gigpo"], "gigpo: A policy-gradient baseline needs"),
        (["ablate", "--runs", "nowhere"], "holds no run"),
        (["report"], "Name the workdir"),
    ],
)
def test_a_mistake_is_found_before_any_run_starts(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_table_is_of_the_round_that_is_named(run, tmp_path, capsys):
    def ablate(*words):
        return main(["ablate", "--workdir", str(tmp_path), *words])

    assert ablate("--runs", f"mine={run}", "--round", "0") == 0
    first = results(tmp_path)["mine"]
    assert first["round"] == 0 and first["outcomes"] == first["warm_up"]
    assert ablate("--runs", f"mine={run}", "--round", "7") == ablate(*SMOKE, "--round", "7") == 2
    assert capsys.readouterr().err.count("no round 7") == 2
