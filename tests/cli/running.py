"""Runs `comap` in processes of its own, and reads what it leaves."""

import json
import os
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import orbax.checkpoint as ocp

from tests.cli.forking import Forked

SMOKE = ["--config", "smoke"]
MAIN = "from comap_jax.cli.main import main; sys.exit(main())"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def local_bucket(port, tmp_path):
    """Variables that send every client of Cloud Storage to a port, and keep it from seeking credentials."""
    return {
        **dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://127.0.0.1:{port}"),
        **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), f"127.0.0.1:{port}"),
        "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "none.json"),
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "FSSPEC_GCS_TOKEN": "anon",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "TENSORSTORE_GCS_BACKEND": "gcs",
    }


def start(*arguments, script=MAIN, devices=1, environment=None, fresh=False):
    """A `fresh` interpreter reads every variable, has its own hash seed, and has pipes to read as it runs."""
    settings = {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    script, words, variables = (
        f"import sys\n{script}",
        list(map(str, arguments)),
        os.environ | settings | (environment or {}),
    )
    if not fresh:
        return Forked(script, words, variables)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", script, *words], env=variables, text=True, **pipes)


def finish(process, status=0, seconds=900):
    try:
        output, errors = process.communicate(timeout=seconds)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return output, errors


def comap(*arguments, **options):
    return finish(start(*arguments, **options))[0]


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.01)


def untimed(workdir):
    records = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    timed = ("time", "second", "utilisation", "compilations")
    return [
        {name: value for name, value in record.items() if not any(word in name for word in timed)} for record in records
    ]


def weights(workdir, stage, items=("policy", "world_model")):
    """Read with Orbax alone."""

    def read(path):
        checkpointer = ocp.PyTreeCheckpointer()
        layout = checkpointer.metadata(path).item_metadata.tree
        return checkpointer.restore(path, restore_args=jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), layout))

    roles = (workdir / "checkpoints" / stage / role for role in items)
    return {path.name: read(path) for path in roles if path.exists()}
