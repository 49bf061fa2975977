import pathlib
import shutil
import subprocess
import time


def test_it_installs_the_pins_and_passes_bindings_on_unchanged(tmp_path):
    """Every program that the script calls is a stand-in that prints its arguments."""
    shutil.copytree(pathlib.Path(__file__).parents[2] / "launch", tmp_path / "launch")
    for name in ("scripts/install.sh", ".venv/bin/pip", ".venv/bin/comap"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text('#!/bin/sh\nprintf "%s\\n" "$JAX_PLATFORMS" "$@"\n')
        (tmp_path / name).chmod(0o755)

    binding, log = "Env.data_dir = '$HOME/my games'", tmp_path / "train.log"
    output = subprocess.check_output(["launch/tpu_vm.sh", "--set", binding], cwd=tmp_path, text=True)
    assert "requirements-tpu.txt" in output
    deadline = time.monotonic() + 30
    while not (log.exists() and log.read_text()) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert log.read_text().splitlines() == ["tpu,cpu", "train", "--set", binding]
