"""Compiles the Qwen3 configs for several slices, and prints a table. Finished rows are not done again.

python -m benchmarks.plans   # needs scripts/install_tpu_compiler.sh; delete results/plans.json to start afresh
"""

import json
import shlex
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks.machine import RESULTS

RESULT = RESULTS / "plans.json"
_SLICES = ("v5e-8", "v5e-16", "v6e-8", "v4-32", "v5p-8", "v5e-256")
_FILL_64_ROWS = ("Packing.batch_decisions = 4096", "Packing.row_multiple = 64", "Packing.max_rows = 256")


def rows() -> Iterator[tuple[str, list[str]]]:
    def row(size: str, topology: str, *bindings: str) -> list[str]:
        settings = (word for binding in bindings for word in ("--set", binding))
        return ["--config", f"alfworld_qwen3_{size}", "--config", "pod", "--topology", topology, *settings]

    for size in ("4b", "8b"):
        for topology in _SLICES:
            yield size.upper(), row(size, topology, *_FILL_64_ROWS * (topology == "v5e-256"))
    yield "4B, every weight", row("4b", "v5p-16", "Model.lora = None")


def line(name: str, plan: dict[str, Any]) -> str:
    memory = f"{plan['peak_hbm_bytes'] / 2**30:.1f} / {plan['hbm_bytes'] / 2**30:.1f}"
    cells = [name, plan["topology"], "yes" if plan["fits"] else "no", memory]
    if step := plan.get("step"):
        moved = sum(totals["bytes"] for totals in step["collectives"].values())
        cells += [str(step["batch_decisions"]), f"{step['flops_ratio']:.2f}", f"{moved / 2**30:.0f}"]
        cells.append(f"{plan['roofline_estimate']['step_seconds']:.1f}")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    plans = json.loads(RESULT.read_text()) if RESULT.exists() else {}
    for name, arguments in rows():
        if (command := shlex.join(["comap", "plan", *arguments])) not in plans:
            output = subprocess.check_output([sys.executable, "-m", "comap_jax", "plan", "--json", *arguments])
            plans[command] = json.loads(output)
            RESULT.write_text(json.dumps(plans, indent=1) + "\n")
        print(line(name, plans[command]), flush=True)


if __name__ == "__main__":
    main()
