"""`comap ablate` and `comap report`: trains variants over seeds, and compares runs."""

import argparse
import dataclasses
import json
import pathlib
import re
import shlex
from collections.abc import Sequence

from etils import epath

from comap_jax.api import runtime
from comap_jax.cli import budget, grid
from comap_jax.console import Console
from comap_jax.data.prompts import Prompts
from comap_jax.errors import UserError
from comap_jax.evaluation import tables
from comap_jax.evaluation.comparison import compare
from comap_jax.evaluation.results import EPISODES, check_alike, result_of, write_report
from comap_jax.experiment import configuration
from comap_jax.experiment.settings import Experiment
from comap_jax.files import locate, write_atomically
from comap_jax.migrations import FORMAT_VERSION
from comap_jax.run import loop
from comap_jax.run.context import RolloutContext
from comap_jax.run.opening import open_run
from comap_jax.storage import tokenizer_files
from comap_jax.storage.workdir import Workdir

_FULL = "full"
_PACKAGED, _METHODS = "ablations/", "methods/"


@dataclasses.dataclass(frozen=True)
class _Job:
    """One variant of an experiment, with one seed. `variant` is as it was typed: configs joined by "+"."""

    configs: tuple[str, ...]
    bindings: tuple[str, ...]
    variant: str
    seed: int
    point: grid.Point = ()

    @property
    def name(self) -> str:
        name = "+".join(pathlib.PurePath(config).name.removesuffix(".gin") for config in self.variant.split("+"))
        return ",".join(filter(None, (name, grid.name_of(self.point))))

    @property
    def command(self) -> str:
        options = [*(("--config", config) for config in self.configs), *(("--set", b) for b in self.bindings)]
        options += (("--grid", f"{setting} = [{value}]") for setting, value in self.point)
        words = (word for option in options for word in option)
        return shlex.join(["comap", "ablate", *words, "--variants", self.variant, "--seeds", str(self.seed)])

    def load(self, last: Sequence[str] = (), resumed: str = "") -> tuple[Experiment, str]:
        packaged = configuration.packaged()
        parts = [] if self.variant == _FULL else self.variant.split("+")
        overlays = [next((at + part for at in (_PACKAGED, _METHODS) if at + part in packaged), part) for part in parts]
        last = [*map(" = ".join, self.point), *last, f"Run.seed = {self.seed}"]
        return configuration.load(self.configs, self.bindings, variant=overlays, last=last, resumed=resumed)

    def checked(self) -> Experiment:
        """Its experiment, if that can be trained and is not the full method under another name."""
        experiment, full = self.load()[0], dataclasses.replace(self, variant=_FULL).load()[0]
        try:
            experiment.check_trainable()
        except UserError as error:
            raise UserError(f"{self.variant}: {error}") from error
        if self.variant != _FULL and experiment.in_effect() == full.in_effect():
            raise UserError(f"{self.variant} changes nothing in this config, so there is nothing to compare.")
        return experiment


def ablate(arguments: argparse.Namespace) -> None:
    given, console = _named(arguments.runs), Console()
    trains = arguments.config or arguments.set or arguments.variants or arguments.grid or not given
    stem = "-".join(pathlib.Path(config).stem for config in arguments.config) or ("quickstart" if trains else "runs")
    folder = locate(arguments.workdir or pathlib.Path("runs", f"ablate-{stem}"))
    if folder.exists() and (not folder.is_dir() or Workdir(folder).started):
        raise UserError(f"{folder} is a run or a file. Give the ablation a --workdir of its own.")
    for job in _jobs(arguments, folder) if trains else ():
        console.say(f"{job.name}, seed {job.seed}")
        _train(job, folder, [run for runs in given.values() for run in runs], console)
        _tabulate(folder, given, arguments.round)
    print(_tabulate(folder, given, arguments.round), end="")
    write_report(_variants(folder, given), folder / "report.html", arguments.round)
    console.say(f"The tables and the report are in {folder}")


def report(arguments: argparse.Namespace) -> None:
    sources = [*arguments.runs, *filter(None, [arguments.workdir])]
    if not sources:
        raise UserError("Name the workdir of a run or of an ablation.")
    variants = _named(sources)
    if len(sources) > 1 and not arguments.output:
        raise UserError("Say where a report on several runs goes, with --output.")
    path = locate(arguments.output) if arguments.output else _split(sources[0])[1] / "report.html"
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give --output a file, such as report.html.")
    write_report(variants, path, arguments.round, EPISODES if arguments.episodes is None else arguments.episodes)
    print(path)


def _jobs(arguments: argparse.Namespace, folder: epath.Path) -> list[_Job]:
    """Every run to make, a seed at a time. All are checked here, so that a mistake is not found hours later."""
    everything = [name.removeprefix(_PACKAGED) for name in configuration.packaged() if name.startswith(_PACKAGED)]
    methods = [name.removeprefix(_METHODS) for name in configuration.packaged() if name.startswith(_METHODS)]
    typed = (name for it in arguments.variants or () for name in (methods if it == "methods" else [it]))
    base = tuple(arguments.config), tuple(arguments.set)
    fitting = (name for name in (*everything, "reward_free", "paper") if _applies(_Job(*base, name, 0)))
    variants = dict.fromkeys([_FULL, *(typed if arguments.variants or arguments.grid else fitting)])
    seeds = dict.fromkeys(arguments.seeds or [configuration.load(*base)[0].run.seed])
    points = grid.points(arguments.grid)
    jobs = [_Job(*base, variant, seed, point) for seed in seeds for point in points for variant in variants]
    if len({job.name for job in jobs}) < len(variants) * len(points):
        raise UserError("Two variants have one name. Rename one of their files.")
    for job in jobs:
        if not _is_matched(job, experiment := job.checked()):
            _workdir(folder, job.name, job.seed).check(experiment)
        if arguments.round not in ("latest", "best", *map(str, range(experiment.rounds.count + 1))):
            raise UserError(f"{job.name} will have no round {arguments.round}. Give best, latest or a round's number.")
    return jobs


def _applies(job: _Job) -> bool:
    try:
        return bool(job.checked())
    except UserError as error:
        Console().say(f"Left out: {error}")
        return False


def _is_matched(job: _Job, experiment: Experiment) -> bool:
    return experiment.rounds.imitate and job.variant != _FULL


def _train(job: _Job, folder: epath.Path, others: Sequence[Workdir], console: Console) -> None:
    workdir = _workdir(folder, job.name, job.seed)
    experiment, config = job.load(resumed=workdir.stored_config())
    runtime.start()
    if _is_matched(job, experiment):
        reference = _workdir(folder, dataclasses.replace(job, variant=_FULL).name, job.seed)
        tokenizer = tokenizer_files.saved_tokenizer(reference.tokenizer)
        assert tokenizer
        with RolloutContext(experiment) as context:
            prompts = Prompts(experiment.prompting, tokenizer, context.env.language)
        settings = budget.matching(reference, experiment, prompts)
        experiment, config = job.load(
            [f"Rounds.{name} = {value}" for name, value in settings.items()], workdir.stored_config()
        )
    workdir.check(experiment)
    if len(workdir.rounds()) <= experiment.rounds.count:
        peers = [*(run for runs in _found(folder).values() for run in runs), *others]
        with open_run(experiment, config, workdir, console, peers=peers) as run:
            loop.finish(run)
    write_atomically(workdir.command, job.command + "\n")


def _tabulate(folder: epath.Path, given: dict[str, list[Workdir]], choice: str) -> str:
    """Writes the tables and results.json, and returns the Markdown."""
    check_alike(_variants(folder, given))
    results = {name: [result_of(run, choice) for run in runs] for name, runs in _variants(folder, given).items()}
    rows = compare(results)
    for extension, as_text in tables.FORMATS.items():
        write_atomically(folder / f"table.{extension}", as_text(rows))
    variants = {name: list(map(dataclasses.asdict, runs)) for name, runs in results.items()}
    write_atomically(folder / "results.json", json.dumps({"format_version": FORMAT_VERSION, "variants": variants}))
    return tables.as_markdown(rows)


def _workdir(folder: epath.Path, name: str, seed: int) -> Workdir:
    return Workdir(folder / name / f"seed{seed}")


def _found(folder: epath.Path) -> dict[str, list[Workdir]]:
    """The runs in an ablation's folder, finished or not, with the full method's first."""
    found: dict[str, list[Workdir]] = {}
    variants = [path for path in folder.iterdir() if path.is_dir()] if folder.is_dir() else []
    named = (place for own in variants for place in own.iterdir() if re.fullmatch(r"seed-?\d+", place.name))
    places = (place for place in named if Workdir(place).started)
    for place in sorted(
        places, key=lambda p: (p.parent.name.split(",")[0] != _FULL, p.parent.name, len(p.name), p.name)
    ):
        found.setdefault(place.parent.name, []).append(Workdir(place))
    return found


def _variants(folder: epath.Path, given: dict[str, list[Workdir]]) -> dict[str, list[Workdir]]:
    """An ablation's finished runs, and then those `given`. One that is half done would pass for a poor one."""
    named = {run.path for runs in given.values() for run in runs}
    # Runs of its own that are given too come first, which is how a launcher's sweep says which is the reference.
    variants: dict[str, list[Workdir]] = {name: [] for name, runs in given.items() if folder in runs[0].path.parents}
    for name, runs in _found(folder).items():
        variants[name] = [run for run in runs if run.path not in named and _is_finished(run)]
    for name, runs in given.items():
        variants[name] = variants.get(name, []) + runs
    return {name: runs for name, runs in variants.items() if runs}


def _is_finished(run: Workdir) -> bool:
    """The launcher's sweeps leave no command, so theirs is told from the rounds that they were to have."""
    count = re.search(r"^Rounds\.count = (\d+)", run.config.read_text(), re.MULTILINE) if run.config.exists() else None
    return run.command.exists() or bool("-" in run.path.name and count and len(run.rounds()) > int(count[1]))


def _split(source: str) -> tuple[str | None, epath.Path]:
    named = None if locate(source).exists() else re.fullmatch(r"([^=/]+)=(.+)", source)
    return (named[1], locate(named[2])) if named else (None, locate(source))


def _named(sources: Sequence[str]) -> dict[str, list[Workdir]]:
    """From `[NAME=]WORKDIR`s. Runs of one name are its seeds, and an ablation's folder stands for its runs."""
    variants: dict[str, list[Workdir]] = {}
    for name, path in map(_split, sources):
        run = Workdir(path)
        found = {} if run.started or not path.is_dir() else _variants(path, {})
        if not found:
            result_of(run)  # It says what is wrong.
        for own, runs in (found or {name or run.name: [run]}).items():
            variants.setdefault(f"{name}/{own}" if name and found else own, []).extend(runs)
    return variants
