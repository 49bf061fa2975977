"""How soon `comap --help` answers, and how soon `smoke` ends its first train step with the compilation cache warm.

python -m benchmarks.startup
"""

import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.machine import keep

COMAP = [sys.executable, "-m", "comap_jax"]


def help_seconds() -> float:
    began = time.monotonic()
    subprocess.run([*COMAP, "--help"], check=True, capture_output=True)
    return time.monotonic() - began


def smoke_seconds(cache: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as workdir:
        command = [*COMAP, "train", "--config", "smoke", "--set", "Run.log_steps = 1", "--workdir", workdir]
        began = time.time()
        subprocess.run(command, check=True, capture_output=True, env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache})
        ended = time.time()
        records = map(json.loads, pathlib.Path(workdir, "metrics.jsonl").read_text().splitlines())
        first = next(record for record in records if record["event"] == "train")
    return {"first_step_seconds": first["time"] - began, "run_seconds": ended - began}


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        runs = {name: smoke_seconds(cache) for name in ("cold", "warm")}
    keep("startup", runs | {"help_seconds": statistics.median(help_seconds() for _ in range(5))})


if __name__ == "__main__":
    main()
