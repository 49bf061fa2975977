import importlib.metadata
import os
import pathlib
import shutil
import subprocess
import sys
import types

import pytest

import comap_jax
from comap_jax.api.notebook import finish_install
from tests.api.colab import Colab
from tests.api.notebooks import SHORT, SMALL_LORA, execute, sources
from tests.conftest import data_folder
from tests.manual import ROOT

NAMES = sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.slow
def test_the_quickstart(copy):
    printed = execute("quickstart", copy, CONFIG="smoke")
    assert "\nplayed: " in printed and printed.endswith("\n1\n")


@pytest.mark.slow
def test_lora(lora_run):
    printed = (lora_run / "printed").read_text()
    assert "support desk" in printed and "\npredicted: " in printed and printed.endswith("\n1\n")


@pytest.mark.slow
def test_ablations(run, tmp_path):
    shutil.copytree(run, tmp_path / "full" / "seed0")
    printed = execute("ablations", tmp_path, CONFIG="smoke", VARIANTS=["react"])
    assert "devices: cpu" in printed and "envs/household: ready" in printed
    assert "\n| react |" in printed and printed.endswith("\n1\n")


@pytest.mark.slow
def test_ones_own_environment(tmp_path):
    assert execute("own_environment", tmp_path, CONFIG="smoke", BINDINGS=SHORT).endswith("\n1\n")
    assert next(comap_jax.episodes(tmp_path, "round_1")).opening.text == "The number is from 1 to 9."


@pytest.fixture
def pip(monkeypatch):
    """Stands in for pip, and keeps what it was asked to install."""
    calls = types.SimpleNamespace(asked=[], returncode=0, stderr="No matching distribution")
    monkeypatch.setattr(subprocess, "run", lambda command, **_: calls.asked.append(command[4:]) or calls)
    return calls


def install(**parameters):
    exec("\n".join(sources("quickstart", **parameters)[:2]), {})


def test_every_notebook_installs_in_the_same_way():
    assert len({(settings.partition("\n")[0], cell) for settings, cell, *_ in map(sources, NAMES)}) == 1


def test_the_first_cell_installs_from_its_source_and_never_by_name(pip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(importlib.metadata, "distributions", list)
    with pytest.raises(FileNotFoundError, match=r"comap_jax\.zip does not exist"):
        install()
    (tmp_path / "comap_jax").mkdir()
    install(SOURCE="comap_jax")
    pip.returncode = 1
    with pytest.raises(RuntimeError, match="No matching distribution"):
        install(SOURCE="git+file:///project")
    assert [words[0] for words in pip.asked] == [tmp_path / "comap_jax", "git+file:///project"]


@pytest.mark.parametrize(("plugin", "extra"), [("libtpu", "tpu"), ("jax_cuda12_plugin", "cuda12")])
def test_a_plugin_follows_jax_only_if_jax_was_replaced(pip, plugin, extra):
    present = importlib.metadata.version("jax")
    finish_install({"jax": present, plugin: "0.1"})
    finish_install({"jax": "0.4.0"})
    assert not pip.asked
    finish_install({"jax": "0.4.0", plugin: "0.1"})
    assert pip.asked == [[f"jax[{extra}]=={present}"]]
    pip.returncode = 1
    with pytest.raises(comap_jax.UserError, match="its plugin was not"):
        finish_install({"jax": "0.4.0", plugin: "0.1"})


@pytest.mark.parametrize(("jax", "asked"), [("0.7.2", []), ("0.11.1", [["flax>=0.12.8", "jax==0.11.1"]])])
def test_flax_is_raised_only_beside_a_jax_that_breaks_it(pip, monkeypatch, jax, asked):
    monkeypatch.setattr(importlib.metadata, "version", {"jax": jax, "flax": "0.11.2"}.get)
    monkeypatch.setattr("comap_jax.api.notebook._SHARED", {})
    finish_install({"jax": jax})
    assert pip.asked == asked


@pytest.mark.parametrize("module", ["numpy", "google.protobuf"])
def test_a_kernel_that_holds_a_replaced_package_is_told_to_restart(pip, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(__version__="1.0"))
    with pytest.raises(comap_jax.UserError, match=rf"holds {module.split('.')[-1]} 1\.0 .* Restart"):
        finish_install({})


@pytest.fixture(scope="module")
def colab(tmp_path_factory):
    pins, python = pathlib.Path(data_folder("COLAB_PINS")), os.environ.get("COLAB_PYTHON", "python3.13")
    return Colab(tmp_path_factory.mktemp("colab"), python, pins)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_on_colabs_packages_it_installs_itself_and_runs_in_one_kernel(colab, name, request):
    parameters = {"CONFIG": "smoke", "BINDINGS": SHORT, "VARIANTS": ["react"]}
    if name == "lora":
        parameters = {"MODEL": str(request.getfixturevalue("small_model")), "BINDINGS": SMALL_LORA}
    ours = ("PYTHONPATH", "JAX_NUM_CPU_DEVICES", "MPLBACKEND")
    environment = {key: value for key, value in os.environ.items() if key not in ours}
    colab.reset()
    outputs = colab.execute(sources(name, **parameters), environment)
    assert "image/png" in {kind for output in outputs for kind in output.get("data", ())}
    after = colab.versions()
    assert {name for name, version in colab.fresh.items() if after[name] != version} <= {"protobuf", "flax"}
