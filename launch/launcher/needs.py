"""What a run needs on a worker besides comap: packages, programs and files. What cannot be sent is refused."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from launcher import workers
from launcher.cloud import Cloud, Mistake
from launcher.configs import Findings
from launcher.options import Options

#: Settings that name a file or a folder, and those that name a folder or a hub model.
_FILES = re.compile(r"Env\.(data_dir|cache_dir|train_queries)|Warmup\.demonstrations_from")
_MODELS = re.compile(r"Model\.(world_)?pretrained|(.+/)?LocalModel\.name")
_TAGGER = "https://github.com/explosion/spacy-models/releases/download/en_core_web_sm-3.8.0"


class Benchmark(NamedTuple):
    #: Of setup.py.
    extra: str = ""
    #: One that worker.sh can install.
    program: str = ""
    #: Where it looks for its data: in the folder that this variable names, or else in the default.
    variable: str = ""
    default: str = ""


BENCHMARKS = {
    "browsergym": Benchmark("browsergym", "chromium"),
    "gem": Benchmark("gem"),
    "gymnasium": Benchmark("gymnasium"),
    "miniwob": Benchmark("miniwob", "chromium"),
    "openenv": Benchmark("openenv"),
    "plancraft": Benchmark("plancraft"),
    "scienceworld": Benchmark("scienceworld", "java"),
    "stabletoolbench": Benchmark(variable="STABLETOOLBENCH_DATA", default="~/.cache/StableToolBench"),
    "tau2": Benchmark("tau2", variable="TAU2_DATA_DIR"),
    "textarena": Benchmark("textarena"),
    "textworld_express": Benchmark("textworld_express", "java"),
    "webshop": Benchmark("webshop", variable="WEBSHOP_DATA", default="~/.cache/webshop"),
}


def benchmark(found: Findings) -> Benchmark:
    return BENCHMARKS.get(found.settings.get("Env.name", ""), Benchmark())


def requirements(found: Findings, options: Options) -> list[str]:
    """What pip must install besides the user's --pip."""
    settings, games = found.settings, [game.settings for game in found.games.values()]
    named = {game.get("Env.name") for game in games}
    wanted = {benchmark(game).extra: True for game in found.games.values()} | {
        "alfworld": any((game.get("Env.name"), game.get("Env.engine")) == ("alfworld", "official") for game in games),
        "endpoint": any(setting.endswith("Endpoint.url") for setting in settings),
        "wandb": settings.get("Run.wandb"),
    }
    extras = [extra for extra, needed in wanted.items() if extra and needed]
    ours = [f"--editable=.[{','.join(extras)}]"] if extras else []
    if "webshop" in named:
        ours.append(f"en_core_web_sm @ {_TAGGER}/en_core_web_sm-3.8.0-py3-none-any.whl")
    suites = {game.get("Env.suite", "miniwob") for game in games if game.get("Env.name") == "browsergym"}
    ours += (f"browsergym-{suite}" for suite in sorted(suites - {"miniwob"}))

    # A folder brings whatever its own metadata names.
    files = (Path(it.partition("[")[0], file) for it in options.pip for file in ("pyproject.toml", "setup.py"))
    theirs = " ".join([*options.pip, *(file.read_text(errors="replace") for file in files if file.is_file())])
    if "tau2" in named and not any("tau2" in it for it in options.pip if not it.startswith(".[")):
        raise Mistake("The workers need τ²-bench itself. Clone it, and give --pip FOLDER/tau2-bench.")
    for package, version in found.packages.items():
        spelt = re.sub(r"[-_.]", "[-_.]", package)
        if not re.search(rf"\b{spelt}\b", " ".join([theirs, *extras]), re.IGNORECASE):
            raise Mistake(f"Your code imports {package}, which the workers lack. Give --pip {package}=={version}.")
    return ours


def is_path(setting: str, value: str) -> bool:
    """Whether it can be nothing else, such as a hub model's name."""
    return bool(_FILES.fullmatch(setting) or re.match(r"gs://|(~|\.\.?)?/", value))


def inputs(found: Findings, options: Options) -> dict[str, str]:
    """The settings that name something to send, each with its path here or in a bucket."""
    settings, kind = dict(found.settings), benchmark(found)
    if kind.variable and not settings.get("Env.data_dir") and kind.variable not in options.env:
        settings["Env.data_dir"] = os.environ.get(kind.variable) or kind.default
    if settings.get("Env.name") == "webshop":  # Each worker builds its own index.
        settings.pop("Env.cache_dir", None)
    if options.verb == "eval" and not options.shots:
        settings.pop("Warmup.demonstrations_from", None)
    names = sorted((name for name in settings if settings[name]), key="Model.pretrained".__ne__)
    return {name: source for name in names if (source := _source(name, settings[name], options.cloud))}


def _source(setting: str, value: str, cloud: Cloud) -> str | None:
    path = Path(value).expanduser() if value.startswith("~/") else Path(value)
    if not (_FILES.fullmatch(setting) or _MODELS.fullmatch(setting)):
        # An option of the user's own environment may name a file too. Nobody means to send / or /tmp.
        may_be_one = setting.startswith("Env.") and re.fullmatch(r"[^\n]{0,200}[./]\w[^\n]{0,50}", value)
        return str(path) if may_be_one and path.exists() and len(path.resolve().parts) > 2 else None
    if value.startswith("gs://"):
        if not cloud.has(value):
            raise Mistake(f"{setting} names {value}, where there is nothing that you may read.")
        return None if setting == "Warmup.demonstrations_from" else value.rstrip("/")  # comap reads it from there.
    if path.exists():
        return str(path)
    if value.startswith("/mnt/"):
        cloud.say(f"Warning: there is no {value} here, so {setting} works only if the workers have it.")
    elif is_path(setting, value):
        again = "That is a copy that an earlier launch made, so give the original again with --set."
        advice = again if value.startswith(f"{workers.HOME}/") else "Set it to a path on this machine, or on gs://."
        raise Mistake(f"The workers need {setting}, but there is no {value} here. {advice}")
    return None
