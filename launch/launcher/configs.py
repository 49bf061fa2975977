"""Finds out what each run's config says, and makes its gin files fit to travel."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from launcher import CHECKOUT
from launcher.cloud import Failure, Mistake
from launcher.options import Options, Run

_PACKAGED = CHECKOUT / "configs"


@dataclasses.dataclass(frozen=True)
class Findings:
    #: Those whose value is text, by their gin names.
    settings: dict[str, str]
    #: The files and folders of the user's own modules.
    modules: list[str] = dataclasses.field(default_factory=list)
    #: The installed packages that it imports and comap does not, with their versions.
    packages: dict[str, str] = dataclasses.field(default_factory=dict)
    #: Equal for runs that can share a warm-up.
    warm_up: str = ""
    #: Of a mix: `Env.parts`.
    parts: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    @property
    def games(self) -> dict[str, "Findings"]:
        """Its own environment, under no label, and each part of a mix as if that were a run's."""

        def alone(label: str, part: dict[str, Any]) -> Findings:
            own = {"name": label} | part | part.get("options", {})
            return Findings({f"Env.{name}": value for name, value in own.items() if isinstance(value, str)})

        return {"": self} | {label: alone(label, part) for label, part in self.parts.items()}


def examine(options: Options, scratch: Path) -> list[Findings]:
    """Has comap load every run's config, in a process of its own."""
    if options.no_preflight or not (python := _python_with_comap()):
        options.cloud.say("Warning: comap has not checked the config, so a mistake in it is found only on the slice.")
        return [_skim(options, run) for run in options.runs]
    options.cloud.say("Checking the config.")
    model = [f"Model.pretrained = {options.model!r}", "Model.lora = @Lora()"] if options.model else []
    questions = [
        {
            "configs": run.configs,
            "bindings": [*model, *run.bindings, *([f"Run.seed = {run.seed}"] if run.seed else [])],
            "stored": _stored(options, run, scratch),
            "verb": options.verb,
            "split": options.split,
        }
        for run in options.runs
    ]
    folders = (Path(requirement.partition("[")[0], inner) for requirement in options.pip for inner in ("", "src"))
    path = [CHECKOUT, os.environ["PYTHONPATH"], *filter(Path.is_dir, folders)]
    status = subprocess.run(
        [python, "-P", "-m", "launcher.preflight", answers := scratch / "findings.json"],
        input=json.dumps(questions).encode(),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), "JAX_PLATFORMS": "cpu"},
    ).returncode
    if status:
        raise (Mistake if status == 2 else Failure)("Nothing was launched. To launch unchecked, give --no-preflight.")
    return [Findings(**answer) for answer in json.loads(answers.read_text())]


def portable(config: str, code: Path, prefix: str) -> str:
    """What to give the workers for a --config. A file is copied into `code`, with its includes written out."""
    if (file := _find(config).resolve()).is_relative_to(_PACKAGED):
        return file.relative_to(_PACKAGED).as_posix().removesuffix(".gin")
    (code / (copy := f"{prefix}-{file.name}")).write_text(_flatten(file), encoding="utf-8")
    return copy


def _python_with_comap() -> str | None:
    if all(map(importlib.util.find_spec, ("gin", "jax", "flax"))):
        return sys.executable
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        subprocess.run([CHECKOUT / "scripts/install.sh"], env=os.environ | {"PYTHON": sys.executable}, check=True)
        return str(CHECKOUT / ".venv/bin/python")
    return None


def _stored(options: Options, run: Run, scratch: Path) -> str | None:
    """The config in the bucket that comap would begin from. A dry run reads none, and gives None if one must exist."""
    own = not options.model if options.verb == "eval" else not run.configs
    parent = re.sub(r":(\d+|best|latest)$", "", options.init_from).rstrip("/")
    for workdir in filter(None, [run.workdir * own, parent]):
        needed = workdir == parent or options.verb == "eval"
        copied = options.cloud.storage("cp", f"{workdir}/config.gin", copy := scratch / "stored.gin", capture=True)
        if copied and not options.dry_run:
            return copy.read_text(encoding="utf-8")
        if copied and needed:
            return None
        if needed:
            raise Mistake(f"{workdir} holds no run that you may read. Check the path.")
    return ""


def _skim(options: Options, run: Run) -> Findings:
    """Without comap, only plain strings in what was typed are seen."""
    text = "\n".join([*(_flatten(_find(config)) for config in run.configs), *run.bindings])
    bindings = re.findall(r"""^[ \t]*([\w/]+\.\w+)[ \t]*=[ \t]*(?:(["'])(.*?)\2)?""", text, re.MULTILINE)
    model = {"Model.pretrained": options.model} if options.model else {}
    return Findings(model | {name: value for name, _, value in bindings if name not in model})


def _find(config: str, beside: Path = Path()) -> Path:
    path = Path(config).expanduser()
    for candidate in (beside / path, path, _PACKAGED / config, _PACKAGED / f"{config}.gin"):
        if candidate.is_file():
            return candidate
    raise Mistake(f"'{config}' is no file and no packaged config.")


def _flatten(file: Path, including: tuple[Path, ...] = ()) -> str:
    if file.resolve() in including:
        raise Mistake(f"{file} includes itself.")
    return re.sub(
        r"""(?m)^include[ \t]*["'](.+?)["'].*\n""",
        lambda line: _flatten(_find(line[1], file.parent), (*including, file.resolve())),
        file.read_text(encoding="utf-8-sig", errors="replace").removesuffix("\n") + "\n",
    )
