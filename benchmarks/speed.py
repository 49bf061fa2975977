"""Times comap_jax and its peers on the reference workload, one after another. Keep the machine otherwise idle.

python -m benchmarks.speed [--json] [--episodes N] [--grouped] [--runs N] [--peers NAME...]
"""

import argparse
import dataclasses
import pathlib
import subprocess
import sys
import venv
from collections.abc import Sequence
from typing import Any

from benchmarks import peak
from benchmarks.machine import ROOT, figures_of, keep, spread
from benchmarks.workload import Workload
from comap_jax.models.config import Architecture
from comap_jax.models.flops import useful_flops

PEERS = ("sequential", "batched", "google_tunix")
RATIOS = {
    "collect_vs_sequential": ("collect", "sequential"),
    "train_vs_row_per_step": ("train", "sequential"),
    "collect_vs_batched": ("collect", "batched"),
    "collect_vs_tunix": ("collect", "google_tunix"),
    "train_vs_tunix": ("train", "google_tunix"),
}


def run(contender: str, workload: Workload, python: str = sys.executable, **options: Any) -> dict[str, Any]:
    return figures_of(["-m", f"benchmarks.contenders.{contender}"], [dataclasses.asdict(workload), options], python)


def tunix_python(folder: pathlib.Path) -> str:
    """Tunix pins its own dependencies, so it gets an environment of its own."""
    python = folder / "bin" / "python"
    if not list(folder.glob("lib/*/site-packages/tunix")):
        venv.create(folder, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "google-tunix==0.1.7"], check=True, stdout=sys.stderr)
    return str(python)


def flops_per_decision(workload: Workload, shape: Architecture) -> dict[str, float]:
    """The least work that the workload allows: each role reads each token once, and only a target needs logits, or
    more of the last layer than its keys and values."""
    w = workload
    # Runs of tokens, as (position, length). Training scores the real observation, which lies on the trunk;
    # sampling writes a prediction in its place.
    acted = [w.history(decision) + w.draft for decision in range(w.decisions)]
    both = [(0, acted[-1])] * 2 + [(start, w.prediction + w.instruction + w.refined) for start in acted]

    def cost(runs: list[tuple[int, int]], targets: int, trains: str | None) -> float:
        keys = sum(length * (start + (length + 1) / 2) for start, length in runs)
        tokens, targets = sum(length for _, length in runs), targets * w.decisions
        # To be a bound, this leaves out the last layer's keys and values too, and the first layer's backward pass.
        first, middle, last = (dataclasses.replace(shape, layers=count) for count in (1, shape.layers - 2, 1))
        least = useful_flops(first, tokens, keys, 0) + useful_flops(middle, tokens, keys, 0, trains)
        return (least + useful_flops(last, targets, keys * targets / tokens, targets, trains)) / w.decisions

    shared = cost([(0, w.opening)] * 2, 0, None) * (1 - 1 / w.group)
    written = w.draft + w.prediction + w.refined
    return {
        "collect": cost(both + [(start, w.prediction) for start in acted], written, None) - shared,
        "train": cost([*both, (acted[-1], w.observation)], w.draft + w.observation + w.refined, "lora"),
    }


def decoding_per_decision(workload: Workload, shape: Architecture) -> tuple[float, float]:
    """Its arithmetic, and the bytes that it reads in float32: its own keys and values, and its share of the weights."""
    written = sum(new for _, _, new in workload.calls())
    keys = sum(new * (prompt + new / 2) for _, prompt, new in workload.calls())
    weights = useful_flops(shape, written, 0, written) / 2 / workload.episodes
    cached = keys * shape.layers * 2 * shape.kv_heads * shape.head_dim
    return useful_flops(shape, written, keys, written), 4 * (weights + cached)


def side_by_side(workload: Workload, peers: Sequence[str], tunix: str) -> tuple[dict[str, float], dict[str, Any]]:
    """The ratios of one run, and each contender's seconds."""
    rate, bandwidth, ours = peak.flops_per_second(), peak.bytes_per_second(), run("ours", workload)
    shape, seconds = ours.pop("architecture"), {"ours": ours}
    for peer in peers:
        seconds[peer] = (
            run(peer, workload, tunix, architecture=shape) if peer == "google_tunix" else run(peer, workload)
        )
    rate, bandwidth = max(rate, peak.flops_per_second()), max(bandwidth, peak.bytes_per_second())
    result = {name: seconds[peer][phase] / ours[phase] for name, (phase, peer) in RATIOS.items() if peer in seconds}
    least = flops_per_decision(workload, Architecture(**shape))
    assert least["collect"] <= ours.pop("sampled_flops"), "The samplers did less than the limit counts: it is no bound."
    for phase, flops in least.items():
        result |= {f"{phase}_gflop_per_decision": flops / 1e9, f"{phase}_share_of_limit": flops / rate / ours[phase]}
    decoding, read = decoding_per_decision(workload, Architecture(**shape))
    waiting = max(0, read / bandwidth - decoding / rate)
    result["collect_share_with_memory"] = 1 / (1 + waiting * rate / least["collect"])
    result |= {"decode_gb_per_decision": read / 1e9, "peak_gb_per_second": bandwidth / 1e9}
    return result | {"peak_gflops": rate / 1e9, "peak_memory_mb": ours.pop("peak_memory_mb")}, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print every figure, and keep them in results/")
    parser.add_argument("--episodes", type=int, default=Workload.episodes)
    parser.add_argument("--grouped", action="store_true", help="real text, in groups of eight with one opening")
    parser.add_argument("--runs", type=int, default=1, help="report the median and range of this many")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--tunix-venv", type=pathlib.Path, default=ROOT / ".venv-tunix", help="made if it is missing")
    arguments = parser.parse_args()
    workload = Workload(episodes=arguments.episodes, group=8 if arguments.grouped else 1, real_text=arguments.grouped)
    if arguments.runs < 1 or workload.episodes % workload.group:
        parser.error("--runs must be at least 1, and with --grouped, --episodes a multiple of 8")
    tunix = tunix_python(arguments.tunix_venv) if "google_tunix" in arguments.peers else ""

    runs = [side_by_side(workload, arguments.peers, tunix) for _ in range(arguments.runs)]
    result = spread([ratios for ratios, _ in runs])
    if arguments.json:
        keep("speed", result | {"seconds": runs[-1][1], "workload": dataclasses.asdict(workload)})
    else:
        for name, (least, most) in result["ranges"].items():
            print(f"{name:30}{result[name]:10.2f}" + f"  ({least:.2f} to {most:.2f})" * (len(runs) > 1))


if __name__ == "__main__":
    main()
