"""What is found, sent and refused before anything is billed. Here comap loads the real config."""

import ast
import json
import re
import sys

import pytest
from launcher import CHECKOUT, needs, preflight
from launcher.cloud import Mistake
from launcher.configs import Findings
from launcher.options import Options

from comap_jax import envs
from comap_jax.errors import UserError
from comap_jax.experiment import configuration

SLICE, RUN = ("--topology", "v5e-16"), ("--workdir", "gs://bucket/run")
OWN_GAME = "def build(data_dir):\n    return old()\n"
TALK = {"messages": [{"role": "user", "content": "A room."}, {"role": "assistant", "content": "look"}]}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def sets(*bindings):
    return [word for binding in bindings for word in ("--set", binding)]


def planned(config, *bindings, **flags):
    """What the launcher would install, and send."""
    found = Findings(**preflight.examine([config], list(bindings), "", "train", ""))
    options = Options("train", "pod", dry_run=True, **flags)
    return needs.requirements(found, options), needs.inputs(found, options)


def test_a_dry_run_refuses_a_typo(cloud, hub):
    cloud.install_comap(hub)
    output = cloud.train("--dry-run", "--config", "smoke", *sets("Rounds.cuont = 2"), status=2)
    assert "Did you mean count?" in output and "gcloud" not in output


def test_demonstrations_outside_modules_and_java_are_found_by_a_dry_run_and_reach_the_workers(cloud, hub, tmp_path):
    cloud.install_comap(hub)
    mine = tmp_path / "my code"
    write(mine / "plugin/__init__.py", "import numpy\ndef later():\n    import sibling")
    write(mine / "plugin/words.txt", "data")
    write(mine / "sibling.py", "")
    write(mine / "unused.py", "")
    demonstrations = write(tmp_path / "my talks.jsonl", json.dumps(TALK))
    config = write(mine / "a.gin", f"import plugin\nFILE = '{demonstrations}'\nWarmup.demonstrations_from = %FILE")
    cloud.environment["PYTHONPATH"] += f":{mine}"
    (cloud.python.parent / "java").symlink_to("/bin/false")
    flags = ("--config", "scienceworld_qwen3_4b", "--config", str(config))
    # Nor does the launcher's own check take a passing fault for a mistake.
    hub.status = lambda: 503

    shown = cloud.train(*flags, "--dry-run")
    assert "--editable=.[scienceworld]' java" in shown and f"a copy of {mine / 'plugin'}" in shown
    assert f"storage cp '{demonstrations}'" in shown and "Qwen/Qwen3-4B is unchecked" in shown
    assert cloud.calls() == []

    cloud.behave(f"train*) '{sys.executable}' -BP -c 'import sibling' ;;")
    cloud.train(*flags, "--retries", "0")
    assert sum("default-jre-headless" in line for line in cloud.lines("apt")) == len(cloud.disks()) == 2
    for disk in cloud.disks():
        (place,) = re.findall(r'^Warmup.demonstrations_from = "/opt/comap/(.+)"$', cloud.arguments()[0][-3])
        assert json.loads((disk / place).read_text()) == TALK
        sent = {path.name for path in (disk / "code/.launch/modules").rglob("*") if path.is_file()}
        assert sent == {"__init__.py", "words.txt", "sibling.py"}


def test_chromium_is_installed_and_on_the_jobs_path(cloud):
    cloud.behave("""train*) [[ $(command -v chromium) == ~/opt/venv/bin/chromium ]] && chromium ;;""")
    cloud.train("--config", "miniwob_tiny", "--retries", "0")
    assert [call[2:] for call in cloud.calls("playwright")] == [["--with-deps", "chromium"]] * 2


def test_a_stored_config_says_what_a_run_needs(cloud, hub):
    cloud.install_comap(hub)
    write(cloud.folder / "buckets/bucket/run/config.gin", configuration.load(["alfworld_tiny"], [])[1])
    cloud.train()
    assert [(disk / "alfworld/fetched").exists() for disk in cloud.disks()] == [True] * 2
    (cloud.folder / "buckets/bucket/run/config.gin").unlink()
    assert "holds no run" in cloud.train("--init-from", "gs://bucket/typo:best", status=2)


@pytest.mark.parametrize(
    ("binding", "cause"),
    [
        ("Env.name = 'alfwrld'", "Unknown environment"),
        ("Env.wokers = 8", "no option 'wokers'"),
        ("Env.test_split = 'tset'", "tset"),
        ("Env.name = 'absent:Game'", "Cannot load absent:Game"),
        ("Model.preset = 'tinny'", "tinny"),
        ("Packing.row_length = 64", "at least Prompting.context_length"),
        ("Warmup.demonstrations_from = 'absent.json'", "there is no absent.json here"),
        ("Warmup.demonstrations_from = 'prose.json'", "not JSON"),
        ("Model.pretrained = './absent'", "there is no ./absent here"),
        ("Model.pretrained = '/opt/comap/weights'", "give the original again"),
        ("Env.name = 'plain:build'", "imports hypothesis, which the workers lack. Give --pip hypothesis=="),
    ],
)
def test_what_cannot_work_on_a_worker_is_refused(binding, cause, tmp_path, monkeypatch):
    write(tmp_path / "prose.json", "Dear reader")
    write(tmp_path / "plain.py", "import hypothesis, yaml\nfrom comap_jax.envs.household.environment import build")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises((UserError, Mistake), match=re.escape(cause)):
        planned("smoke", binding)
    if "--pip" in cause:
        assert planned("smoke", binding, pip=("Hypothesis>=6",)) == ([], {})
        del sys.modules["plain"]


def test_a_file_among_an_environments_options_is_sent_and_other_text_is_not(tmp_path):
    levels = str(write(tmp_path / "levels.txt", ""))
    options = {"Env.levels": levels, "Env.separator": "/", "Env.scratch": "/tmp", "Env.instructions": "Go. " * 999}
    assert needs.inputs(Findings(options), Options("train", "pod")) == {"Env.levels": levels}


def test_a_model_that_the_hub_does_not_have_is_refused(cloud, hub):
    cloud.install_comap(hub)
    hub.status = lambda: 404
    assert "no model that the hub will serve" in cloud.train("--config", "alfworld_qwen3_4b", status=2)
    assert cloud.calls("create") == []
    assert "has not checked" in cloud.train("--config", "alfworld_qwen3_4b", "--no-preflight", "--dry-run")


def test_a_benchmarks_data_is_sent_from_where_it_lies_here_or_else_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("WEBSHOP_DATA", str(tmp_path))
    requirements, inputs = planned("webshop_tiny")
    assert requirements[0] == "--editable=.[webshop]" and requirements[1].startswith("en_core_web_sm @ ")
    assert inputs == {"Env.data_dir": str(tmp_path)}
    monkeypatch.setenv("WEBSHOP_DATA", str(tmp_path / "absent"))
    with pytest.raises(Mistake, match=r"need Env\.data_dir"):
        planned("webshop_tiny")
    with pytest.raises(Mistake, match="--pip FOLDER/tau2-bench"):
        needs.requirements(Findings({"Env.name": "tau2"}), Options("train", "pod"))


@pytest.mark.parametrize("name", envs._NAMES)
def test_the_launcher_knows_what_each_benchmark_asks_for(name):
    source = "".join(path.read_text() for path in (CHECKOUT / "comap_jax/envs" / name).glob("*.py"))
    known = needs.BENCHMARKS.get(name, needs.Benchmark())
    assert set(re.findall(r'needs\.packages\("(\w+)"', source)) == {known.extra} - {""}
    assert ["java"] * ("jvm." in source) + re.findall(r'needs\.program\("(\w+)"', source) == known.program.split()
    assert set(re.findall(r'needs\.folder\(\w+, "(\w+)"', source)) == {known.variable} - {""}
    assert known.default in source


def test_each_part_of_a_mix_gets_its_packages_programs_and_data(cloud, hub, tmp_path):
    cloud.install_comap(hub)
    (cloud.python.parent / "java").symlink_to("/bin/false")
    write(tmp_path / "mine/my_game.py", "from comap_jax.envs.sokoban.environment import build as old\n" + OWN_GAME)
    levels = write(tmp_path / "my levels/all.txt", "walls")
    cloud.environment["PYTHONPATH"] += f":{tmp_path / 'mine'}"
    parts = {"science": {"name": "scienceworld"}, "own": {"name": "my_game:build", "data_dir": str(levels.parent)}}
    cloud.train("--config", "mix_tiny", *sets(f"Env.parts = {parts}"), "--retries", "0", "--no-selfcheck")

    assert sum("default-jre-headless" in line for line in cloud.lines("apt")) == len(cloud.disks())
    *_, binding = (it for it in cloud.arguments()[0] if it.startswith("Env.parts"))
    assert ast.literal_eval(binding.partition(" = ")[2])["own"]["options"] == {"data_dir": "/opt/comap/data-own"}
    for disk in cloud.disks():
        assert (disk / "data-own/all.txt").read_text() == "walls"
        assert (disk / "code/.launch/modules/my_game.py").exists()
        assert "--editable=.[scienceworld]" in (disk / "code/.launch/job").read_text()
