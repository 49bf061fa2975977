"""Times `comap train` from nothing, with an empty compilation cache, and keeps its figures in results/NAME.json.

python -m benchmarks.whole_run NAME WORKDIR --config quickstart [more arguments of comap train]
"""

import contextlib
import json
import os
import pathlib
import shlex
import sys
import tempfile
import time
from typing import Any

import psutil

from benchmarks.machine import keep


def watch(process: psutil.Popen) -> dict[str, float]:
    """The time that a process takes, and the most memory that it and its workers hold together."""
    began, peak = time.monotonic(), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
        time.sleep(0.5)
    if process.returncode:
        sys.exit(process.returncode)
    return {"seconds": round(time.monotonic() - began), "peak_memory_mb": round(peak / 1e6)}


def efficiency(workdir: pathlib.Path) -> dict[str, Any]:
    records = list(map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines()))
    training = [record for record in records if record["event"] == "train"]
    sampling = [record for record in records if "sampling_seconds" in record]

    def total(records: list[dict[str, Any]], name: str) -> float:
        return sum(record.get(name, 0) for record in records)

    def rate(records: list[dict[str, Any]], name: str, seconds: str) -> float:
        return sum(record[name] * record[seconds] for record in records) / total(records, seconds)

    return {
        "padding_share": total(training, "padding") / (total(training, "padding") + total(training, "tokens")),
        "training_tokens_per_second": rate(training, "tokens_per_second", "training_seconds"),
        "training_flops_utilisation": rate(training, "flops_utilisation", "training_seconds"),
        "sampling_decisions_per_second": rate(sampling, "decisions_per_second", "seconds"),
        "environment_wait_share": total(sampling, "environment_seconds") / total(sampling, "seconds"),
        "compilations_by_round": [record["compilations"] for record in records if record["event"] == "evaluate"],
    }


def main() -> None:
    if len(sys.argv) < 3 or pathlib.Path(sys.argv[2]).exists():
        sys.exit(f"{__doc__}\nWORKDIR must be new.")
    name, workdir, arguments = sys.argv[1], pathlib.Path(sys.argv[2]), sys.argv[3:]
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "comap_jax", "train", "--workdir", workdir, *arguments]
        cost = watch(psutil.Popen(command, env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}, stdout=sys.stderr))
    manifest, summary = (json.loads((workdir / file).read_text()) for file in ("run.json", "summary.json"))
    origin = {"command": shlex.join(["comap", "train", *arguments]), "seed": int(manifest["experiment"]["Run.seed"])}
    keep(name, origin | manifest["revisions"][0] | cost | efficiency(workdir) | summary)


if __name__ == "__main__":
    main()
