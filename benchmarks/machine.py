"""Runs a contender in a process of its own, and keeps figures with the hardware that they were measured on."""

import json
import os
import pathlib
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

ROOT = pathlib.Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
RUNS = 3


def figures_of(program: Sequence[str], arguments: Sequence[Any], python: str = sys.executable) -> dict[str, Any]:
    """The last line that a program prints. JSON goes both ways."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    command = [python, *program, *map(json.dumps, arguments)]
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    print(program[-1], figures := json.loads(output.splitlines()[-1]), file=sys.stderr)
    return figures


def spread(runs: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """Each figure's median, and under "ranges" its least and greatest."""
    figures = {name: sorted(run[name] for run in runs) for name in runs[0]}
    ranges = {name: [values[0], values[-1]] for name, values in figures.items()}
    return {name: statistics.median(values) for name, values in figures.items()} | {"runs": len(runs), "ranges": ranges}


def keep(name: str, result: dict[str, Any]) -> None:
    """Prints a result, and writes it to results/NAME.json."""
    from comap_jax.distributed.hosts import hardware  # It starts JAX, which must wait until all is measured.

    print(text := json.dumps(result | {"hardware": hardware()}, indent=1))
    (RESULTS / f"{name}.json").write_text(text + "\n")
