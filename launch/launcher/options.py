"""The command line, with its mistakes refused before anything costs money."""

import ast
import dataclasses
import itertools
import os
import re
import shutil
import subprocess
import urllib.parse
from pathlib import PurePath
from typing import NamedTuple

from launcher.cloud import Cloud, Mistake

USAGE = """\
Usage: launch/tpu.sh VERB NAME [OPTION]... [-- MORE]

  train      SLICE RUN SUPERVISOR  queue, set up, check, train through preemptions, delete the slice
  sweep      SLICE RUN SUPERVISOR  the same for every --each CONFIG and --seed N, on --max-slices N (2), and a table
                                   [--grid 'SETTING = [VALUE, ...]']...
  eval       SLICE RUN SUPERVISOR  score a run's [--round N], or a --model NAME, and delete the slice
                                   [--split SPLIT] [--tasks N] [--shots N] [--save gs://BUCKET/FOLDER]
  gke        SLICE RUN             build --image REGISTRY/IMAGE, and submit it to --cluster CLUSTER
  create     SLICE                 queue for a slice, and wait for it
  setup      RUN                   bring code, packages, weights and data to every worker
  selfcheck  RUN                   set up, then try the environment, kernel, weights, bucket and a restore
  run        RUN                   set up, then start training without a supervisor
  status                           the state of the slice, and of every worker
  logs       [--worker W] [--follow]      W is N, SLICE:N or all (the one that reports progress)
  ssh        [--worker W] [-- COMMAND]    (0)
  stop                             have every worker save and leave
  delete                           give the slice back

SLICE       --topology v5e-16 [--slices N] [--spot | --reserved] [-- more flags for gcloud or xpk]
RUN         --workdir gs://BUCKET/RUN [--config NAME|FILE]... [--set BINDING]... [--seed N]
            [--init-from WORKDIR[:ROUND]] [--pip REQUIREMENT|FOLDER]... [--env VARIABLE]... [--no-preflight]
SUPERVISOR  [--detach] [--retries N] [--hang-minutes N] [--no-selfcheck]
Every verb  [--zone ZONE] [--project PROJECT] [--dry-run]"""

_SLICE = "--topology --slices --spot --reserved --"
_RUN = "--workdir --config --set --seed --pip --no-preflight"
_SUPERVISED = f"{_SLICE} {_RUN} --env --detach --retries --hang-minutes"
_FLAGS = {
    "train": f"{_SUPERVISED} --init-from --no-selfcheck",
    "sweep": f"{_SUPERVISED} --init-from --no-selfcheck --each --grid --max-slices",
    "eval": f"{_SUPERVISED} --round --model --split --tasks --shots --save",
    "gke": f"{_RUN} --init-from --topology --slices --cluster --image --no-selfcheck --",
    "create": _SLICE,
    **dict.fromkeys(("setup", "selfcheck", "run"), f"{_RUN} --init-from --env"),
    "logs": "--worker --follow",
    "ssh": "--worker --",
    **dict.fromkeys(("status", "stop", "delete"), ""),
}
#: The flags that take a whole number, and the least that each takes.
_FLOORS = {
    "--slices": 1,
    "--max-slices": 1,
    "--hang-minutes": 1,
    "--tasks": 1,
    "--retries": 0,
    "--seed": 0,
    "--shots": 0,
}
_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5p": "v2-alpha-tpuv5",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v6e": "v2-alpha-tpuv6e",
}


class Run(NamedTuple):
    workdir: str
    configs: tuple[str, ...]
    bindings: tuple[str, ...]
    seed: str


@dataclasses.dataclass
class Options:
    """A field for each flag. A bool is a switch, and a tuple may be given again."""

    verb: str
    name: str
    zone: str = ""
    project: str = ""
    dry_run: bool = False
    #: The words after "--".
    more: tuple[str, ...] = ()

    topology: str = ""
    slices: int = 1
    spot: bool = False
    reserved: bool = False

    workdir: str = ""
    config: tuple[str, ...] = ()
    set: tuple[str, ...] = ()
    seed: tuple[str, ...] = ()
    init_from: str = ""
    pip: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    no_preflight: bool = False

    detach: bool = False
    retries: int = 3
    hang_minutes: int = 120
    no_selfcheck: bool = False
    each: tuple[str, ...] = ()
    grid: tuple[str, ...] = ()
    max_slices: int = 2

    round: str = ""
    model: str = ""
    split: str = ""
    tasks: str = ""
    shots: str = ""
    save: str = ""

    cluster: str = ""
    image: str = ""
    worker: str = ""
    follow: bool = False

    @property
    def cloud(self) -> Cloud:
        return Cloud(self.name, self.zone, self.project, self.dry_run)

    @property
    def job(self) -> str:
        """The command that comap runs."""
        return "eval" if self.verb == "eval" else "train"

    @property
    def accelerator(self) -> str:
        return self.topology.replace("v5e-", "v5litepod-")

    @property
    def runtime(self) -> str:
        return _RUNTIMES[self.accelerator.partition("-")[0]]

    @property
    def runs(self) -> list[Run]:
        """One for each variant, point of the grid and seed."""
        runs, points = [], itertools.product(*map(_axis, sorted(self.grid)))
        for variant, point, seed in itertools.product(self.each or [""], points, self.seed or [""]):
            values = (f"{setting}={value}" for setting, value in point)
            name = PurePath(variant or "base").name.removesuffix(".gin")
            own = "/" + ",".join([name, *(urllib.parse.quote(it, safe="=+") for it in values)])
            workdir = self.workdir + (own + (seed and f"/seed-{seed}")) * (self.verb == "sweep")
            bindings = (*self.set, *(f"{setting} = {value!r}" for setting, value in point))
            runs.append(Run(workdir, (*self.config, variant) if variant else self.config, bindings, seed))
        return runs


def _axis(grid: str) -> list[tuple[str, object]]:
    setting, _, listed = map(str.strip, grid.partition("="))
    try:
        values = ast.literal_eval(listed)
    except (SyntaxError, ValueError):
        values = None
    advice = "as in 'Rounds.learning_rate = [1e-5, 3e-5]'. Put any other change in an --each file"
    _need(isinstance(values, list) and values, f"--grid takes a setting and a list of plain values, {advice}.")
    _need(setting != "Run.seed", "Give seeds with --seed, so that they share a row.")
    return [(setting, value) for value in values or ()]


def parse(words: list[str]) -> Options:
    verb, name, *rest = words if words[1:] else (*words, "")
    _need(verb in _FLAGS, f"There is no verb '{verb}'. See launch/tpu.sh --help.")
    _need(
        re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", name),
        f"'{verb}' needs a name next: up to 40 lower-case letters, digits and hyphens, as in `{verb} my-run`.",
    )
    options, flags, left = Options(verb, name), f"--zone --project --dry-run {_FLAGS[verb]}".split(), iter(rest)
    for word in left:
        flag, equals, value = word.partition("=")
        _need(flag in flags, f"'{verb}' takes no '{flag}'. It takes: {' '.join(flags)}")
        old = getattr(options, field := flag[2:].replace("-", "_") or "more")
        if flag == "--" or isinstance(old, bool):
            _need(not equals, f"{flag} takes no value.")
            setattr(options, field, tuple(left) if flag == "--" else True)
            continue
        value = value if equals else next(left, "")
        _need(value and not value.startswith("--"), f"{flag} needs a value.")
        if flag in _FLOORS:
            whole = re.fullmatch(r"0|[1-9][0-9]{0,9}", value) and int(value) >= _FLOORS[flag]
            _need(whole, f"{flag} needs a whole number from {_FLOORS[flag]} up, not '{value}'.")
        setattr(options, field, (*old, value) if isinstance(old, tuple) else type(old)(value))

    if "--topology" in flags:
        _check_slice(options)
    if "--workdir" in flags:
        _check_run(options)
    _check_verb(options)
    # Read once, so that a later `gcloud config set` does not move a supervisor to another project.
    options.zone = options.zone or _default(options, "zone", "compute/zone")
    options.project = options.project or _default(options, "project", "core/project")
    return options


def _need(holds: object, otherwise: str) -> None:
    if not holds:
        raise Mistake(otherwise)


def _check_slice(it: Options) -> None:
    chip, _, size = it.accelerator.partition("-")
    given = it.topology and f", not {it.topology}"
    _need(chip in _RUNTIMES, f"Give a --topology such as v4-32, v5e-16, v5p-8 or v6e-8{given}.")
    if chip in ("v4", "v5p"):
        exists = re.fullmatch("[1-9][0-9]*", size) and int(size) % 8 == 0
        _need(exists, f"There is no {it.topology}. Its sizes are multiples of 8.")
    else:
        sizes = ("1", "4", "8", "16", "32", "64", "128", "256")
        _need(size in sizes, f"There is no {it.topology}. Its sizes are {', '.join(sizes)}.")
    _need(not (it.spot and it.reserved), "Give --spot or --reserved, not both.")


def _check_run(it: Options) -> None:
    it.workdir = it.workdir.rstrip("/")
    _need(re.fullmatch("gs://[^/]+(/.+)?", it.workdir), "Give --workdir gs://BUCKET/RUN. A slice's disks do not last.")
    for flag, place in (("--init-from", it.init_from), ("--save", it.save)):
        _need(not place or place.startswith("gs://"), f"{flag} must be on gs://, where the workers can reach it.")
    _need(it.verb == "sweep" or len(it.seed) < 2, "Only 'sweep' takes more than one --seed.")
    swept = [_axis(grid)[0][0] for grid in it.grid]
    _need(len(set(swept)) == len(swept), "Two --grid options name one setting. List all its values in one.")
    workdirs = [run.workdir for run in it.runs]
    for workdir in workdirs:
        advice = "Give each seed and each value once, and each config a name of its own."
        _need(workdirs.count(workdir) == 1, f"Two runs would share {workdir}. {advice}")
    for variable in it.env:  # Neither message repeats it, since it may be a token given by mistake.
        _need(re.fullmatch(r"(?a)(?!\d)\w+", variable), "--env takes a variable's name alone. Export its value first.")
        _need(variable in os.environ, "--env names a variable that is not exported. Export it first.")


def _check_verb(it: Options) -> None:
    _need(it.verb != "sweep" or it.max_slices >= it.slices, "--max-slices must be at least --slices.")
    _need(re.fullmatch(r"[0-9]*|best|latest", it.round), f"--round is N, best or latest, not '{it.round}'.")
    _need(not (it.round and it.model), "Give --round for a run, or --model for an untrained model, not both.")
    _need(it.verb != "gke" or (it.cluster and it.image), "'gke' needs --cluster CLUSTER and --image REGISTRY/IMAGE.")
    small = it.verb == "gke" and it.accelerator in ("v5litepod-1", "v5litepod-4")
    _need(not small, f"xpk has no {it.topology}. Its smallest v5e is v5e-8, which has two hosts.")
    _need(not re.search("[:@][^/]*$", it.image), "Give --image without a tag. Each submission gets a new one.")
    _need(re.fullmatch("|all|([0-9]+:)?[0-9]+", it.worker), f"--worker is N, SLICE:N or all, not '{it.worker}'.")
    if it.worker == "all":
        _need(it.verb != "ssh" or it.more, "--worker all needs a command, after --.")
        _need(not it.follow, "--follow takes one worker at a time.")
    for program in ("gcloud", "docker", "xpk") if it.verb == "gke" else ("gcloud",):
        _need(it.dry_run or shutil.which(program), f"'{it.verb}' needs {program}. Install it.")


def _default(it: Options, flag: str, setting: str) -> str:
    if it.dry_run:
        return flag.upper()
    value = subprocess.run(["gcloud", "config", "get", setting], capture_output=True, text=True).stdout.strip()
    _need(value, f"Give --{flag}, or run `gcloud config set {setting} {flag.upper()}`.")
    return value
