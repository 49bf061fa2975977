"""A run's folder: whose it is, and what has been finished in it."""

import fcntl
import importlib.metadata
import json
import os
import pathlib
import re
import subprocess
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

from etils import epath

import comap_jax
from comap_jax import migrations
from comap_jax.data.shards import Trajectories
from comap_jax.distributed.hosts import hardware
from comap_jax.errors import UserError
from comap_jax.experiment.plan import round_name
from comap_jax.experiment.settings import Experiment
from comap_jax.files import locate, write_atomically
from comap_jax.migrations import FORMAT_VERSION
from comap_jax.storage.checkpoints import Checkpoints

_DIGESTED = {
    "Model.pretrained": "local_weights",
    "Model.world_pretrained": "local_weights",
    "Warmup.demonstrations_from": "demonstrations",
}


class Workdir:
    def __init__(self, path: os.PathLike[str] | str) -> None:
        self.path = locate(path)
        self.trajectories = Trajectories(self.path / "trajectories")
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.config = self.path / "config.gin"
        self.report = self.path / "report.html"
        #: Left by `comap ablate` once the run is finished: the command that repeats it.
        self.command = self.path / "command.txt"
        self.tokenizer = self.path / "tokenizer"
        self._unlock: Callable[[], object] = lambda: None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Lets go of the lock. In a notebook, a traceback would keep this object, and so the lock, alive."""
        self._unlock()

    @property
    def started(self) -> bool:
        return (self.path / "run.json").exists()

    @property
    def name(self) -> str:
        """What a report calls it. In an ablation, that is the variant."""
        return self.path.parent.name if re.fullmatch(r"seed-?\d+", self.path.name) else self.path.name

    def manifest(self) -> dict[str, Any]:
        if not self.started:
            raise UserError(f"{self.path} holds no run. Check the path, or start one there with `comap train`.")
        return self._read("run.json")

    def identity(self) -> dict[str, str]:
        return self.manifest()["experiment"]

    def check(self, experiment: Experiment) -> None:
        """Refuses a folder that holds anything but this experiment."""
        if not self.started:
            if self.path.exists() and (
                not self.path.stat().is_directory or any(not p.name.startswith(".") for p in self.path.iterdir())
            ):
                raise UserError(f"{self.path} is not empty, and holds no run. Choose another --workdir.")
            return
        stored, wanted = self.identity(), experiment.identity()
        # A setting that is newer than the run had its default there. One that is gone is kept by its config.
        names = {name for name in stored if name in wanted or name.startswith("Env.options")} - {"Lessons"}
        names |= wanted.keys() & migrations.not_default(experiment)
        digests = self.manifest()["revisions"][0]
        # A file may move, if its digest says whether it is the same.
        names -= {name for name, digest in _DIGESTED.items() if digest in digests and wanted[name] != "None"}
        if "demonstrations" not in digests and not experiment.warmup.demonstrations and self.trajectories.splits():
            names -= {"Warmup.demonstrations"} if experiment.warmup.demonstrations_from else set()  # Once a file's cap.
        differences = [
            f"\n  {name}: {stored.get(name, 'unset')} there, {wanted.get(name, 'unset')} here"
            for name in sorted(names)
            if wanted.get(name) not in migrations.spellings(stored.get(name))
        ]
        if differences:
            raise UserError(
                f"{self.path} holds a different experiment. Choose another --workdir, fork it with --init-from, "
                "or leave out --config to resume it as it is." + "".join(differences)
            )

    def check_inputs(self, experiment: Experiment, revisions: Mapping[str, str | None]) -> None:
        """Refuses to resume on other inputs. A hub model's commit is no test, as its README changes it too."""
        first = self.manifest()["revisions"][0] if self.started else {}
        inputs = {
            "data": f"The tasks, the instructions or the release of {experiment.env.name}",
            "demonstrations": f"The demonstrations in {experiment.warmup.demonstrations_from}",
            "hub_weights": f"The hub's weights for {experiment.model.pretrained}",
        }
        if "local_weights" in first:
            inputs |= dict.fromkeys(("weights", "local_weights"), "The pretrained weights or their config.json")
        for name, what in inputs.items():
            if name in first.keys() & revisions.keys() and first[name] != revisions[name]:
                raise UserError(f"{what} have changed since this run began. Restore them, or start another run.")

    def claim(self, experiment: Experiment, config: str, revisions: dict[str, Any], parent: str | None) -> None:
        """Records the experiment, and the revisions of what this launch runs on."""
        self._lock()
        self.check(experiment)
        fresh = {
            "format_version": FORMAT_VERSION,
            "experiment": experiment.identity(),
            "parent": parent,
            "revisions": [],
        }
        self.add_revisions([_code_revisions() | revisions | {"hardware": hardware()}], None if self.started else fresh)
        write_atomically(self.config, config)
        self.trajectories.convert()
        if self.rounds():
            self._summarise(self.rounds())

    def stored_config(self) -> str:
        return migrations.config(self.config.read_text()) if self.config.exists() else ""

    def add_revisions(self, launches: list[dict[str, Any]], manifest: dict[str, Any] | None = None) -> None:
        manifest = manifest or self.manifest()
        manifest["revisions"] += [launch for launch in launches if launch not in manifest["revisions"]]
        self._write("run.json", manifest)

    def _lock(self) -> None:
        """Keeps other runs out of a local folder. The system lets go when this process ends, however it does."""
        if "://" in str(self.path):
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path / ".lock", os.O_CREAT | os.O_RDWR)
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Choose another --workdir.") from error
        self._unlock = weakref.finalize(self, os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UserError(f"Another run is using {self.path}. Stop it, or choose another --workdir.") from error
        except OSError:
            pass  # Some network and FUSE file systems have no locks.

    def rounds(self) -> list[dict[str, Any]]:
        """The results of the rounds evaluated so far."""
        return self._read("summary.json")["rounds"] if (self.path / "summary.json").exists() else []

    def add_round(self, result: dict[str, Any]) -> None:
        self._summarise([*self.rounds(), result])

    def _summarise(self, rounds: list[dict[str, Any]]) -> None:
        best = max(reversed(rounds), key=lambda entry: entry["dev"].get("success_rate", 0))["round"] if rounds else None
        self._write("summary.json", {"format_version": FORMAT_VERSION, "best_round": best, "rounds": rounds})

    def prune(self, latest: int) -> None:
        """Removes rounds' checkpoints, but for the warm-up's, the best and that many of the latest."""
        saved = self.checkpoints.rounds()
        for number in set(saved[:-latest]) - {0, self._read("summary.json")["best_round"]}:
            self.checkpoints.remove(round_name(number))

    def fall_back(self, ends: Mapping[str, int]) -> list[str]:
        """Sets damaged checkpoints aside until the latest is sound, and says which. Rounds after that one are taken
        out of the summary, to be trained again from their episodes."""
        checkpoints, reports = self.checkpoints, []
        if self.rounds() and not (checkpoints.folder.exists() and any(checkpoints.folder.iterdir())):
            raise UserError(
                f"{self.path} has finished rounds, but {checkpoints.folder} is gone. Restore it from a copy, or delete "
                "summary.json to train the run again from its episodes."
            )
        if self.rounds():
            self.trajectories.shards(f"test_{round_name(0)}")  # It says if the episodes are gone.
        while (name := checkpoints.latest(ends)[0]) and (report := checkpoints.set_aside_if_damaged(name)):
            reports.append(report)
        if len(self.rounds()) > (kept := max(checkpoints.rounds(), default=-1) + 1):
            self._summarise(self.rounds()[:kept])
        return reports

    def memories(self, stage: str) -> dict[str, Any]:
        """What the agent and the world model remember after a round."""
        name = f"memories/{stage}.json"
        return self._read(name)["memories"] if (self.path / name).exists() else {}

    def remember(self, stage: str, memories: Mapping[str, Any]) -> None:
        content = {"format_version": FORMAT_VERSION, "memories": memories}
        write_atomically(self.path / "memories" / f"{stage}.json", json.dumps(content) + "\n")

    def choose_round(self, wanted: str | None) -> int:
        """A saved round: the latest by default, the "best" on the development split, or one by number."""
        self.manifest()
        saved = self.checkpoints.rounds()
        if not saved and self.rounds():
            raise UserError(f"{self.checkpoints.folder} is missing or empty. Restore it from a copy.")
        if not saved:
            raise UserError(f"{self.path} has not finished its warm-up. Resume it with `comap train`.")
        if wanted in (None, "latest"):
            return saved[-1]
        if wanted == "best" and self.rounds():
            return self._read("summary.json")["best_round"]
        if wanted not in map(str, saved):
            raise UserError(f"{self.path} has no round {wanted}. It has: {', '.join(map(str, saved))}.")
        return int(wanted)

    def _read(self, name: str) -> dict[str, Any]:
        return read_versioned(self.path / name)

    def _write(self, name: str, content: dict[str, Any]) -> None:
        write_atomically(self.path / name, json.dumps(content, indent=2) + "\n")


def read_versioned(path: epath.Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} is damaged. Restore it from a copy.")
    return migrations.document(content, path)


def _code_revisions() -> dict[str, Any]:
    revisions = {
        "comap_jax": comap_jax.__version__,
        **{name: importlib.metadata.version(name) for name in ("jax", "flax")},
    }
    checkout = pathlib.Path(comap_jax.__file__).parents[1]
    if commit := os.environ.get("COMAP_COMMIT"):  # The launcher ships the code without its history.
        revisions["commit"] = commit
    elif (checkout / ".git").exists():
        described = subprocess.run(
            "git describe --always --dirty", shell=True, cwd=checkout, capture_output=True, text=True
        )
        revisions["commit"] = described.stdout.strip()
    return revisions
