"""Gathers what the workers need, once, so that later edits here do not change a run after a preemption.

tokens          secrets, which go nowhere but over SSH
code/           the checkout, packed as code.tar.gz
code/.launch/   gin files, modules and packages from elsewhere, and job-N: the variables of run N for worker.sh
"""

import contextlib
import dataclasses
import hashlib
import os
import shlex
import shutil
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path

from launcher import CHECKOUT, configs, needs, workers
from launcher.cloud import Mistake
from launcher.configs import Findings
from launcher.options import Options, Run

#: Where these settings' folders go on a worker. The others' go under inputs/.
_PLACES = {"Model.pretrained": "weights", "Env.data_dir": "data"}


@dataclasses.dataclass(frozen=True)
class Stage:
    folder: Path
    #: Names this launch.
    owner: str
    #: For each run, the first that has the same warm-up.
    leaders: list[int]


@contextlib.contextmanager
def staged(options: Options) -> Iterator[Stage]:
    owner, cloud = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{os.getpid()}", options.cloud
    if options.verb == "eval":
        if options.save and not options.dry_run and cloud.has(options.save):
            raise Mistake(f"{options.save} exists already. Give --save a new folder.")
        options.save = options.save.rstrip("/") or f"{options.workdir}/.launch/eval-{owner}"
        cloud.say(f"The scores and episodes will be in {options.save}.")
    with tempfile.TemporaryDirectory(prefix="comap.") as scratch:
        folder = Path(scratch)
        findings, packer = configs.examine(options, folder), _Packer(options, folder / "code")
        for number, (run, found) in enumerate(zip(options.runs, findings, strict=True)):
            packer.add(number, run, found)
        (folder / "tokens").touch(0o600)
        names = [*["HF_TOKEN"] * bool(os.environ.get("HF_TOKEN")), *options.env]
        (folder / "tokens").write_bytes(_assignments({f"export {name}": os.environ[name] for name in names}))
        with tarfile.open(folder / "code.tar.gz", "w:gz", compresslevel=6) as archive:
            archive.add(folder / "code", ".")

        # This records the very code that ran, and finds a wrong bucket before hours in the queue.
        if not cloud.storage("cp", folder / "code.tar.gz", f"{options.workdir}/.launch/code-{owner}.tar.gz"):
            advice = "Check that the bucket exists, and that you may write to it."
            raise Mistake(f"Cannot write to {options.workdir}. {advice}")
        for url, path in packer.uploads.items():
            cloud.say(f"The workers get a copy of {path}.")
            whole = "rsync", path, url, "--recursive", "--no-ignore-symlinks"
            if not cloud.storage(*whole if path.is_dir() else ("cp", path, f"{url}/{path.name}")):
                raise Mistake(f"Cannot copy {path} to {url}.")
        keys = [found.warm_up if found.warm_up and not options.init_from else n for n, found in enumerate(findings)]
        yield Stage(folder, owner, list(map(keys.index, keys)))


class _Packer:
    """Fills the folder `code`, and lists the `uploads` that go through the bucket."""

    def __init__(self, options: Options, code: Path) -> None:
        self._options, self._code = options, code
        self._shared = f"gs://{options.workdir.split('/')[2]}/.comap"
        self._commit = _git(CHECKOUT, "describe", "--always", "--dirty").strip() or "unknown"
        self.uploads: dict[str, Path] = {}
        _copy_sources(CHECKOUT, code)
        (code / ".launch/modules").mkdir(parents=True)
        self._installed: list[Path] = []
        self._pip = [self._package(index, requirement) for index, requirement in enumerate(options.pip)]

    def add(self, number: int, run: Run, found: Findings) -> None:
        options, arguments, mirrors = self._options, list[str](), list[str]()
        for index, config in enumerate(run.configs):
            arguments += "--config", configs.portable(config, self._code, f".launch/{number}-{index}")
        for binding in run.bindings:
            arguments += "--set", binding
        parts = deepcopy(found.parts)
        for label, game in found.games.items():
            for setting, source in needs.inputs(game, options).items():
                if setting not in _PLACES and self._is_in_the_code(source):
                    continue
                place = _PLACES.get(setting, f"inputs/{setting.replace('/', '.')}") + (label and f"-{label}")
                mirrors += self._url(source, place), place
                sent = f"{workers.HOME}/{place}" + f"/{Path(source).name}" * Path(source).is_file()
                if label:  # What stands under a part's "options" overrides the rest.
                    parts[label].setdefault("options", {})[setting.removeprefix("Env.")] = sent
                else:
                    arguments += "--set", f"{setting} = " + (repr(sent) if {*'"\\'} & {*sent} else f'"{sent}"')
        arguments += ("--set", f"Env.parts = {parts!r}") * (parts != found.parts)
        for module in map(Path, found.modules):
            self._module(module)
        arguments += _flags(workdir="" if options.model else run.workdir, init_from=options.init_from)
        evaluation = {name: getattr(options, name) for name in ("round", "model", "split", "tasks", "shots", "save")}
        more = _flags(seed=run.seed, **evaluation)

        games = found.games.values()
        fetches = any(it.settings.get("Env.name") == "alfworld" and not it.settings.get("Env.data_dir") for it in games)
        programs = sorted({needs.benchmark(game).program for game in games} - {""})
        if fetches and os.environ.get("ALFWORLD_DATA") and not number:
            options.cloud.say("Workers will fetch the official games. To send yours, set Env.data_dir.")
        job: dict[str, str | list[str]] = {
            "workdir": run.workdir,
            "cache": f"{self._shared}/compilation",
            "commit": self._commit,
            "packages": [*needs.requirements(found, options), *self._pip],
            "programs": programs,
            "mirrors": mirrors,
            "benchmark": "alfworld" * fetches,
            "arguments": arguments,
            "more": more,
            "selfcheck": "" if options.no_selfcheck else "yes",
            "sweep": options.workdir,
            "peers": "\n".join(other.workdir for other in options.runs if other != run),
        }
        (self._code / f".launch/job-{number}").write_bytes(_assignments(job))
        if options.dry_run:
            if installed := [*job["packages"], *programs]:
                options.cloud.say(f"The workers also install {shlex.join(installed)}.")
            options.cloud.run("comap", options.job, "--distributed", *arguments, *more)

    def _package(self, index: int, requirement: str) -> str:
        """An argument for pip, which runs in the workers' copy of the checkout."""
        path, bracket, extras = requirement.partition("[")
        if path == "." and extras:
            return f"--editable={requirement}"
        if Path(path, "pyproject.toml").is_file() or Path(path, "setup.py").is_file():
            _copy_sources(Path(path), self._code / f".launch/package-{index}")
            self._installed.append(Path(path).resolve())
            return f"--editable=./.launch/package-{index}{bracket}{extras}"
        if path.startswith((".", "/", "~")) or Path(path).is_file():
            raise Mistake(f"--pip {requirement} is no folder with a pyproject.toml or a setup.py.")
        return requirement

    def _module(self, place: Path) -> None:
        """Puts a module or a package where the workers can import it, unless they can already."""
        in_the_checkout = place.parent.resolve() == CHECKOUT and (self._code / place.name).exists()
        if in_the_checkout or any(map(place.resolve().is_relative_to, self._installed)):
            return
        if not (copy := self._code / ".launch/modules" / place.name).exists():
            self._options.cloud.say(f"The workers get a copy of {place}.")
            (_copy_sources if place.is_dir() else shutil.copy)(place, copy)

    def _is_in_the_code(self, source: str) -> bool:
        """Whether a worker finds it by the same relative path."""
        path = Path(source)
        inside = not path.is_absolute() and ".." not in path.parts and Path.cwd().resolve() == CHECKOUT
        return inside and (self._code / path).exists()

    def _url(self, source: str, place: str) -> str:
        """Named by its listing, so that an unchanged folder is sent once and a changed one is not taken for it."""
        if source.startswith("gs://"):
            return source
        path = Path(source).absolute()
        inside = (Path(folder, name) for folder, _, names in os.walk(path, followlinks=True) for name in names)
        files = sorted(filter(Path.is_file, (path, *inside)))
        listing = repr([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files])
        url = f"{self._shared}/{place}-{hashlib.sha256(listing.encode()).hexdigest()[:16]}"
        self.uploads[url] = path
        return url


def _flags(**values: str) -> list[str]:
    return [word for name, value in values.items() if value for word in (f"--{name.replace('_', '-')}", value)]


def _assignments(variables: dict[str, str | list[str]]) -> bytes:
    """As bash."""
    quoted = (shlex.quote(it) if isinstance(it, str) else f"({shlex.join(it)})" for it in variables.values())
    return os.fsencode("".join(f"{name}={value}\n" for name, value in zip(variables, quoted, strict=True)))


def _git(folder: Path, *words: str) -> str:
    if not shutil.which("git"):
        return ""
    return os.fsdecode(subprocess.run(["git", *words], cwd=folder, capture_output=True).stdout)


def _copy_sources(source: Path, copy: Path) -> None:
    """A project as it is now: uncommitted and untracked files too, but no ignored ones and no .env."""
    if not _git(source, "ls-files"):

        def clutter(folder: str, names: list[str]) -> list[str]:
            known = ("__pycache__", "runs", "venv") if Path(folder) == source else ("__pycache__",)
            return [name for name in names if name in known or name[0] == "." or not Path(folder, name).exists()]

        shutil.copytree(source, copy, ignore=clutter)
        return
    for name in _git(source, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")[:-1]:
        if (path := source / name).is_dir():  # A submodule, or a link.
            if not (path / "pyvenv.cfg").exists():
                _copy_sources(path, copy / name)
        elif path.exists() and path.name != ".env":
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy / name)
