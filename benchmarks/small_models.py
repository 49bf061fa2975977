"""Times the from-scratch models, with the weights of finished runs, beside the first release and plain torch.

python -m benchmarks.small_models --alfworld runs/alfworld_tiny --household runs/quickstart --sokoban runs/sokoban_tiny

The release must be able to run the ALFWorld model, so train that with `--config benchmarks/alfworld_as_released.gin`.
"""

import argparse
import functools
import pathlib
import tempfile
from typing import Any

from benchmarks.machine import ROOT, RUNS, figures_of, keep, released_tree, spread

_CONTENDERS = ROOT / "benchmarks" / "contenders"


def _tiny(tree: pathlib.Path, config: str, workdir: pathlib.Path, *bindings: str, **options: Any) -> dict[str, Any]:
    # One device, so that torch's threads and XLA's share out the same rows.
    bindings = ("Mesh.cpu_devices = 1", *bindings)
    settings = {"config": config, "workdir": str(workdir.resolve()), "bindings": bindings, **options}
    return figures_of(["-P", str(_CONTENDERS / "tiny.py")], [settings], tree)


def beside_the_release(config: str, workdir: pathlib.Path, tasks: int, release: pathlib.Path) -> dict[str, float]:
    with tempfile.NamedTemporaryFile(suffix=".npz") as rows:
        own = str(ROOT / "benchmarks/alfworld_as_released.gin") if config == "alfworld_tiny" else config
        ours = _tiny(ROOT, own, workdir, tasks=tasks, rows=rows.name)
        torch = figures_of(["-m", "benchmarks.contenders.plain_torch"], [rows.name])
    theirs = _tiny(release, config, workdir, tasks=tasks)
    return {
        "collect_vs_release": ours["decisions_per_second"] / theirs["decisions_per_second"],
        "train_vs_release": ours["tokens_per_second"] / theirs["tokens_per_second"],
        "train_vs_torch": ours["tokens_per_second"] / torch["tokens_per_second"],
        **{name: ours[name] for name in ("decisions_per_second", "tokens_per_second")},
    }


def speculation(workdir: pathlib.Path) -> dict[str, float]:
    imagine = functools.partial(_tiny, ROOT, "sokoban_tiny", workdir, tasks=1000, imagine=True)
    guessing, bursting = imagine("Batching.burst = 1"), imagine()
    plain = imagine("Batching.burst = 1", "Batching.speculation = 0")
    return {
        "speculation_alone": guessing["steps_per_second"] / plain["steps_per_second"],
        "fewer_passes": plain["passes"] / guessing["passes"],
        "with_bursts": bursting["steps_per_second"] / plain["steps_per_second"],
        "steps_per_second": bursting["steps_per_second"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("alfworld", "household", "sokoban"):
        parser.add_argument(f"--{name}", type=pathlib.Path, required=True, metavar="WORKDIR")
    arguments = parser.parse_args()
    with released_tree() as release:
        trials = {
            "alfworld_tiny": lambda: beside_the_release("alfworld_tiny", arguments.alfworld, 16, release),
            "quickstart": lambda: beside_the_release("quickstart", arguments.household, 64, release),
            "sokoban_tiny": lambda: speculation(arguments.sokoban),
        }
        keep("small_models", {name: spread([trial() for _ in range(RUNS)]) for name, trial in trials.items()})


if __name__ == "__main__":
    main()
