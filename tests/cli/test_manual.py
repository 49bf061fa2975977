"""Runs each page's commands and snippets in order, in one folder, cut short."""

import json
import os
import pathlib
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.api.notebooks import SHORT
from tests.cli.running import SMOKE, comap
from tests.conftest import data_folder
from tests.manual import PAGES, ROOT, blocks, command, commands

pytestmark = pytest.mark.slow

#: tests/planning, test_methods.py and test_tools.py run these, and look closely at what they give.
ELSEWHERE = [command(it) for it in ("plan", "ablate --variants methods", "train --config methods/worldevolver")]
ELSEWHERE += commands([ROOT / "docs/tools.md"])
SMALL = [
    *SHORT,
    "Model.pretrained = None",
    "Model.preset = 'micro'",
    "Optimizer.name = 'adamw'",
    "Packing.row_multiple = 1",
    "Env.workers = 0",
    "Rounds.count = 1",
    "Rounds.real_steps = None",
    "Rounds.world_replay = 2",
    "Imagination.openings = 2",
    "Planner.budget = 4",
]
IN_TURN = """
import json
from comap_jax.cli.main import main
for words in map(json.loads, sys.argv[1:]):
    assert main(words) == 0, words
"""


def to_run(page):
    return [words for words in commands([page]) if words not in ELSEWHERE]


def cut_short(words):
    if words[:2] == ["data", "fetch"]:
        return [*words, "--source", "games.zip"]
    # A budget that would cut the replies of a user's own game is refused.
    small = SMALL if any("Env.name" in word for word in words) else [*SMALL, "Prompting.prediction_tokens = 8"]
    if "no_foresight" in words:  # The recipe of the small model that stands in has none to take away.
        small = [*small, "RefinedDraft.weight = 1.0"]
    if words[0] == "ablate" and "--runs" not in words:  # Each variant's rounds would compile a step of their own.
        return [*words, *(f"--set={it}" for it in (*small, "Rounds.count = 0"))]
    if words[0] == "train" and "smoke" not in words:
        return [*words, *(f"--set={it}" for it in small)]
    return words


@pytest.fixture
def folder(run, tmp_path, monkeypatch):
    """With the runs and the file that the pages take a reader to have."""
    for name in ("quickstart", "helpdesk_smollm2", "a", "b", "c"):
        shutil.copytree(run, tmp_path / "runs" / name)
    manifest = json.loads((run / "run.json").read_text())
    manifest["experiment"]["Run.seed"] = "1"
    (tmp_path / "runs/b/run.json").write_text(json.dumps(manifest))
    (tmp_path / "mine.gin").write_text("Rounds.learning_rate = 1e-4\n")
    for game in ("lake.py", "shelter.py"):
        shutil.copy(ROOT / "examples" / game, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("page", list(filter(to_run, PAGES)), ids=lambda page: page.name)
def test_a_pages_commands_run(page, folder, monkeypatch):
    typed = to_run(page)
    if any("alfworld_tiny" in words for words in typed):
        data_folder("ALFWORLD_DATA")
    for config, package in (("envs/plancraft", "plancraft"), ("gem_tiny", "gem")):
        if any(config in words for words in typed):
            pytest.importorskip(package)
    if command("data fetch") in typed:
        with zipfile.ZipFile("games.zip", "w", strict_timestamps=False) as archive:
            for game in pathlib.Path(data_folder("ALFWORLD_DATA")).rglob("game.tw-pddl"):
                archive.write(game, "/".join(("json_2.1.1", *game.parts[-4:])))
        monkeypatch.setenv("ALFWORLD_DATA", str(folder / "fetched"))
    before = set(folder.rglob("report.html"))
    comap(*(json.dumps(cut_short(words)) for words in typed), script=IN_TURN)
    trainings = [words for words in typed if words[0] in ("train", "ablate")]
    assert len(set(folder.rglob("report.html")) - before) >= len(trainings)


@pytest.mark.skipif(not (ROOT / ".venv" / "installed-core").exists(), reason="It would install into .venv")
def test_the_first_command_sets_up_and_trains(tmp_path):
    script = blocks("", [ROOT / "README.md"])[0].split()[0]
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    subprocess.run([ROOT / script, *SMOKE, "--set", "Rounds.count = 0"], cwd=tmp_path, env=variables, check=True)
    assert (tmp_path / "runs" / "smoke" / "report.html").exists()


def test_the_engines_are_compared(tmp_path, data_dir):
    pytest.importorskip("alfworld")
    data_folder("ALFWORLD_LEGACY_DATA")
    (line,) = (code for code in blocks("") if "benchmarks.engine" in code)
    words = line.partition("python")[2].replace("FOLDER", str(tmp_path)).split()
    subprocess.run([sys.executable, *words, "--per-type", "1", "--output", tmp_path / "out"], cwd=ROOT, check=True)
    assert json.loads((tmp_path / "out").read_text())["games"] == 12


def test_the_python_snippets_run(folder, smollm2):
    assert len(blocks("python")) > 4
    comap(script="\n".join(blocks("python")).replace('train("quickstart"', 'train("smoke"'))
