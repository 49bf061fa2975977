"""Imports point one way."""

import ast
import pathlib
import re
import sys

import pytest

import comap_jax

ROOT = pathlib.Path(comap_jax.__file__).parent
#: Each may import only those before it.
LAYERS = """
    errors settable migrations text grids console files compilation envs distributed models sampling backbones data
    objectives training world_models agents rollout experiment storage evaluation run planning api cli __main__
""".split()  # noqa: SIM905


def imported(layer, root=ROOT):
    for path in [*(root / layer).rglob("*.py"), *root.glob(f"{layer}.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)


def test_every_part_of_the_package_has_its_place():
    assert {path.stem for path in ROOT.iterdir()} - {"__init__", "__pycache__"} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_earlier_ones(layer):
    own = {name[1] for name in imported(layer) if name[0] == "comap_jax" and name[1:]}
    assert own <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_environments_import_no_jax_and_nothing_imports_torch_or_tensorflow():
    assert not {name[0] for name in imported("envs")} & {"jax", "flax", "optax"}
    assert not {name[0] for layer in LAYERS for name in imported(layer)} & {"torch", "tensorflow"}


def test_training_imports_nothing_that_reads_files_or_plays_games():
    names = {".".join(name[:3]) for name in imported("training")}
    barred = r"comap_jax\.(envs|files|storage|data\.(shards|tfrecord|conversations)|models\.(hub|pretrained|export))"
    assert names and not [name for name in names if re.match(rf"{barred}|os\b|pathlib|etils|orbax", name)]


def test_the_launcher_needs_only_the_standard_library_but_for_its_preflight():
    launcher = ROOT.parent / "launch/launcher"
    parts = [path.stem for path in launcher.glob("*.py") if path.stem != "preflight"]
    names = [name for part in parts for name in imported(part, launcher)]
    assert {name[0] for name in names} - sys.stdlib_module_names == {"launcher"}
    assert not any("preflight" in name for name in names)


def test_the_architecture_page_lists_the_packages_in_this_order():
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT.parent / "docs/architecture.md").read_text(), re.MULTILINE)
    assert listed == [layer for layer in LAYERS if (ROOT / layer).is_dir()]
