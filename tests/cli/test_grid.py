"""`comap ablate --grid`, on a mix with a second test split and DAPO's refills."""

import csv
import json
import shlex

import pytest

import comap_jax
from comap_jax.cli import grid
from comap_jax.cli.main import main
from comap_jax.errors import UserError
from comap_jax.objectives.advantages import Advantages, estimate
from tests.cli.running import SMOKE, comap


def test_a_grid_is_every_combination_however_it_is_typed():
    points = grid.points([" warmup/Revise.weight=[1e-3, 0.001, 2]", 'Experiment.agent = [@React(), "../a"]'])
    assert list(map(grid.name_of, points)) == [
        f"Experiment.agent={agent},warmup%2FRevise.weight={weight}"
        for agent in ("@React()", "..%2Fa")
        for weight in (0.001, 2)
    ]


@pytest.mark.parametrize(
    "typed", ["Rounds.tasks = 3", "Rounds.tasks = []", "Rounds.tasks = [1,", "", "Run.seed = [0, 1]"]
)
def test_what_is_no_grid_is_refused(typed):
    with pytest.raises(UserError, match=r"--grid takes|--seeds"):
        grid.points([typed])


def test_a_wrong_value_is_found_before_anything_trains(tmp_path, capsys):
    assert main(["ablate", *SMOKE, "--grid", "Rounds.tasks = [4, 0]", "--workdir", str(tmp_path / "all")]) == 2
    assert "Rounds.tasks" in capsys.readouterr().err and not (tmp_path / "all").exists()


@pytest.mark.slow
def test_each_point_is_a_row_with_its_development_success_and_its_parts(tmp_path):
    (tmp_path / "mine.gin").write_text(
        'include "envs/mix.gin"\ninclude "rl/dapo.gin"\nEnv.other_test_splits = ["seen"]\nEnv.max_steps = 4\n'
        'Env.parts = {"household": {"splits": {"seen": "test"}}, "sokoban": {"splits": {"seen": "test"}}}\n'
        "Evaluation.test_tasks = 16\n"
    )
    folder = tmp_path / "all"
    comap("ablate", *SMOKE, "--config", tmp_path / "mine.gin", "--grid", "Rounds.refills = [0, 1]", "--workdir", folder)
    rows = {row["variant"]: row for row in csv.DictReader((folder / "table.csv").read_text().splitlines())}
    for refills in (0, 1):
        run = folder / (name := f"full,Rounds.refills={refills}") / "seed0"
        last = comap_jax.summary(run)[-1]
        assert float(rows[name]["dev_success"]) == last["dev"]["success_rate"]
        parts = last["by_type"] | last["other_splits"]
        assert list(parts) == ["household", "sokoban", "seen"] and parts["seen"]["episodes"] == 16
        assert [float(rows[f"{name}, on {part}"]["success"]) for part in parts] == [
            it["success_rate"] for it in parts.values()
        ]

        episodes = list(comap_jax.episodes(run, "round_1"))
        scored = {
            it.group
            for it, own in zip(episodes, estimate(episodes, Advantages(discount=0.95)), strict=True)
            if any(own)
        }
        flat = set(range(4)) - scored
        assert flat and len(episodes) == 4 * (4 + refills * len(flat))
    (result,) = json.loads((folder / "results.json").read_text())["variants"][name]
    assert "Rounds.refills = [1]" in shlex.split(result["command"])
