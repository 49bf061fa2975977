"""Loads runs' configs as comap will, and answers with `configs.Findings`. It runs in comap's own Python."""

import ast
import contextlib
import functools
import importlib.metadata
import importlib.util
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gin
import huggingface_hub

from comap_jax import envs
from comap_jax.backbones.settings import Model
from comap_jax.data import conversations
from comap_jax.envs.shared import needs
from comap_jax.errors import UserError
from comap_jax.experiment import configuration
from comap_jax.experiment.sections import Env
from comap_jax.models import hub
from comap_jax.models.config import preset
from launcher.configs import Findings
from launcher.needs import is_path


def examine(configs: list[str], bindings: list[str], stored: str | None, verb: str, split: str) -> dict[str, Any]:
    default = "base/pretrained" if verb == "eval" and stored == "" else "quickstart"
    experiment, config = configuration.load(configs, bindings, stored or "", default)
    settings, imports = _read(config)
    settings |= {f"Env.{name}": value for name, value in experiment.env.options.items() if isinstance(value, str)}
    parts: Any = experiment.env.options.get("parts") if experiment.env.name == "mix" else {}
    if not (isinstance(parts, dict) and all(isinstance(part, dict) for part in parts.values())):
        envs.make("mix", parts=parts)  # It says what is wrong.
    games = [game.settings for game in Findings(settings, parts=parts).games.values()]
    if stored is not None:  # Otherwise the config that a dry run did not read may name another environment.
        of_training = [experiment.env.train_split, experiment.warmup_split, *experiment.env.other_test_splits]
        splits = [split] if verb == "eval" else of_training
        _check_environment(experiment.env, {experiment.env.test_split, *splits} - {"", "dev"}, games)
        if verb != "eval":
            experiment.check_trainable()
    for model in map(experiment.model.of, experiment.model.roles):
        _check_model(model)
    if (file := experiment.warmup.demonstrations_from) and Path(file).expanduser().exists():
        conversations.read(file)

    named = (game.get(name, "") for game in games for name in ("Env.name", "Env.id"))
    modules, packages = _follow([*imports, *(name.partition(":")[0] for name in named if ":" in name)])
    findings: dict[str, Any] = {"settings": settings, "modules": modules, "packages": packages, "parts": parts}
    if verb == "sweep":
        from comap_jax.storage import sharing  # It is slow to import.

        findings["warm_up"] = json.dumps(sharing.settings_of_imitation(experiment), sort_keys=True)
    return findings


class _Values(gin.config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> None:
        return None

    def macro(self, macro_name: str) -> Any:
        value = gin.query_parameter(f"%{macro_name}")
        return self.macro(value.scopes[-1]) if getattr(value, "selector", "").endswith("macro") else value


def _read(config: str) -> tuple[dict[str, str], list[str]]:
    """An operative config's settings that are text, and the modules that it imports."""
    statements = list(gin.config_parser.ConfigParser(config, _Values()))
    settings = {
        "/".join(filter(None, (it.scope, f"{it.selector.removeprefix('comap.')}.{it.arg_name}"))): it.value
        for it in statements
        if isinstance(it, gin.config_parser.BindingStatement) and it.arg_name and isinstance(it.value, str)
    }
    return settings, [it.module for it in statements if isinstance(it, gin.config_parser.ImportStatement)]


def _check_environment(env: Env, splits: set[str], games: list[dict[str, str]]) -> None:
    """Its name and its options' names. If this machine has all that it needs, their values and the splits too."""
    build = envs.builder(env.name, **env.options)
    paths = [value for own in games for name, value in own.items() if name.startswith("Env.") and is_path(name, value)]
    slow = any(own.get("Env.name") == "webshop" for own in games)  # It would index its catalogue, for minutes.
    if not slow and all(Path(path).expanduser().exists() for path in paths):
        with contextlib.suppress(needs.Missing), contextlib.closing(build()) as opened:
            for split in sorted(splits):
                opened.tasks(split)


def _check_model(model: Model) -> None:
    if (name := model.pretrained) is None:
        preset(model.preset)
        return
    folder = Path(name).expanduser()
    found = folder if folder.is_dir() else None if is_path("", name) else _from_the_hub(name)
    if found and not model.endpoint:
        hub.read_architecture(found)


@functools.cache
def _from_the_hub(name: str) -> Path | None:
    """A folder with a model's config.json. Only a plain "no" from the hub is a mistake: all else may pass."""
    token = os.environ.get("HF_TOKEN") or False  # The workers get no other.
    try:
        huggingface_hub.auth_check(name, token=token)
        return Path(huggingface_hub.hf_hub_download(name, "config.json", token=token)).parent
    except (huggingface_hub.errors.RepositoryNotFoundError, huggingface_hub.errors.HFValidationError) as error:
        advice = "Check the name and, for a gated or private model, export HF_TOKEN."
        raise UserError(f"{name!r} is no folder, and no model that the hub will serve. {advice}") from error
    except Exception as error:
        print(f"Warning: the hub did not answer ({type(error).__name__}), so {name} is unchecked.", file=sys.stderr)
        return None


def _follow(names: list[str]) -> tuple[list[str], dict[str, str]]:
    """Where the user's own modules are, among these and all that they import, and which other packages they load."""
    own: dict[str, Path] = {}
    installed = set()
    for name in names:  # It grows.
        top = name.partition(".")[0]
        if top in (*own, *sys.stdlib_module_names, "comap_jax") or not (spec := importlib.util.find_spec(top)):
            continue
        place = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or "")).absolute()
        if {"site-packages", "dist-packages"} & set(place.parts):
            installed |= {top} & sys.modules.keys()
            continue
        own[top] = place
        loaded = (getattr(it, "__file__", None) for key, it in sys.modules.copy().items() if key.split(".")[0] == top)
        names += (it for file in {spec.origin, *loaded} if file and file.endswith(".py") for it in _imports(file))
    sources = importlib.metadata.packages_distributions() if installed else {}
    others = {source for top in installed for source in sources.get(top, [top]) if not _comes_with_comap(source)}
    return list(map(str, own.values())), {source: _version(source) for source in sorted(others)}


def _imports(file: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(Path(file).read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def _comes_with_comap(package: str) -> bool:
    names = ["comap-jax"]
    for name in names:  # It grows.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            always = (it for it in importlib.metadata.requires(name) or () if "extra ==" not in it)
            names += {re.split(r"[^\w.-]", it)[0].lower().replace("_", "-") for it in always} - set(names)
    return package.lower().replace("_", "-") in names


def _version(package: str) -> str:
    return next((it.version for it in importlib.metadata.distributions(name=package)), "VERSION")


if __name__ == "__main__":
    sys.path.append(str(Path.cwd()))  # As comap does, for the user's own modules.
    try:
        Path(sys.argv[1]).write_text(json.dumps([examine(**question) for question in json.load(sys.stdin)]))
    except UserError as mistake:
        print(f"comap: error: {mistake}", file=sys.stderr)
        sys.exit(2)
