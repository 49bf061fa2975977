"""Builds an `Experiment` from gin files and bindings."""

import contextlib
import dataclasses
import os
import pathlib
import re
import tokenize
from collections.abc import Mapping, Sequence
from typing import Any

import gin

import comap_jax
from comap_jax import migrations
from comap_jax.envs.shared.chat import Endpoint
from comap_jax.errors import UserError, suggest
from comap_jax.experiment.parts import CLASSES, SECTIONS, builders
from comap_jax.experiment.sections import Env
from comap_jax.experiment.settings import Experiment
from comap_jax.sampling.local import LocalModel

_PACKAGE = pathlib.Path(comap_jax.__file__).resolve().parent
#: Inside the package once installed, and beside it in a checkout.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

_METHOD, _PRETRAINED, _SCRATCH = (CONFIGS / "base" / f"{name}.gin" for name in ("comap", "pretrained", "from_scratch"))
#: The packaged configs for a model from scratch, and the settings that they lend a pretrained one: a game and a budget.
_FROM_SCRATCH = re.compile(r"from_scratch|hint|quickstart|smoke|\w+_tiny")
_LENT = re.compile(
    r"(Env|Evaluation|Run|Mesh)\.\w+|Rounds\.(count|steps|tasks|group_size|real_steps|max_steps|replay)"
    r"|Warmup\.(demonstrations|reflection_episodes|replay|split)"
)
#: Settings that may name a file or a folder.
_PATHS = re.compile(
    r"Model\.(world_)?pretrained|Warmup\.demonstrations_from|LocalModel\.name"
    r"|Env\.(\w+_(dir|file|path)|train_queries|source)"
)
#: How gin heads each section of the config.gin that a run or an export holds.
_OPERATIVE = "# Parameters for "


class _Macros(gin.config.ParserDelegate):
    """Gin reads `seed = 1` as a macro, and says nothing if no `%seed` refers to it."""

    def __init__(self) -> None:
        super().__init__()
        self._defined: dict[str, str] = {}
        self._used: set[str] = set()
        #: The model is known to be a pretrained one.
        self.pretrained = False
        #: Each setting that was bound, by its scope, section and name, and whether a packaged config did so last.
        self.bound: dict[tuple[str, str, str], bool] = {}

    def macro(self, name: str) -> Any:
        self._used.add(name)
        return super().macro(name)

    def define(self, name: str, value: Any, where: str, in_file: bool) -> None:
        gin.bind_parameter((name, "gin.macro", "value"), value)
        # A file may hold constants for others to include.
        if not in_file or _settings_named(name):
            self._defined[name] = where

    def check(self) -> None:
        for name, where in self._defined.items():
            if name not in self._used:
                meant = " or ".join(_settings_named(name)) or "Section.setting"
                raise UserError(f"{where}: {name} alone is a macro, which nothing uses. Did you mean {meant}?")


def packaged() -> list[str]:
    names = (path.relative_to(CONFIGS).with_suffix("").as_posix() for path in CONFIGS.rglob("*.gin"))
    return sorted(name for name in names if not name.startswith("base/"))


def load(
    configs: Sequence[str],
    bindings: Sequence[str],
    stored: str = "",
    default: str = "quickstart",
    variant: Sequence[str] = (),
    last: Sequence[str] = (),
    resumed: str = "",
) -> tuple[Experiment, str]:
    """The experiment, and its operative config: `stored` or a recipe, `configs`, `bindings`, the configs of an
    ablation's `variant`, and the bindings that come `last`. A run keeps the constants of the config that it `resumed`.

    The model selects the recipe, wherever it is named. Configs that choose none are overlays on `default`.
    """
    paths, overlays = list(map(_find, configs)), list(map(_find, variant))
    build, macros = builders(), _Macros()

    def parse(*first: pathlib.Path) -> dict[str, Any]:
        """Returns the model's settings as the configs left them."""
        gin.clear_config()
        macros.bound.clear()
        _parse(stored, "the run's config.gin", macros)
        _parse(resumed, "the run's config.gin", macros, constants_only=True)
        for path in (*first, *paths):
            _parse_file(path, macros)
        chosen = gin.get_bindings("Model", resolve_references=False)
        for binding in bindings:
            _parse(binding, f"--set {binding!r}", macros)
        for path in overlays:
            _parse_file(path, macros)
        _parse("\n".join(last), "the ablation", macros)
        return chosen

    chooses = {"pretrained", "preset"} & parse(*([] if stored else [_METHOD])).keys()
    if not stored and gin.get_bindings("Model", resolve_references=False).get("pretrained"):
        macros.pretrained = True
        parse(_METHOD, _PRETRAINED)
    elif not stored:
        parse(_METHOD, _SCRATCH if chooses else _find(default))
    macros.check()
    try:
        _settle_files(macros.bound)
        experiment = build[Experiment](**{name: build[kind]() for name, kind in SECTIONS.items()})
    except (UserError, TypeError, ValueError, KeyError) as error:
        if macro := re.search(r"configurable 'macro'.* in scope '(.+)'", str(error)):
            raise UserError(f"The macro %{macro[1]} has no value. Write `{macro[1]} = ...`.") from error
        raise UserError(_first_line(error)) from error
    return experiment, gin.operative_config_str()


def _settle_files(bound: Mapping[tuple[str, str, str], bool]) -> None:
    """Makes paths absolute, so that a run finds its files from any folder, and lifts a packaged count off a file."""
    for key in (key for key in bound if _PATHS.fullmatch(f"{key[1]}.{key[2]}")):
        value = gin.query_parameter(f"{key[0]}/{key[1]}.{key[2]}".lstrip("/"))
        if getattr(value, "selector", "").endswith("macro"):
            with contextlib.suppress(ValueError):  # One with no value is named when its section is built.
                value = gin.query_parameter(f"%{value.scopes[-1]}")
        if isinstance(value, str) and os.path.exists(value):  # noqa: PTH110 (It is False for any text, however long.)
            gin.bind_parameter(key, str(pathlib.Path(value).absolute()))
        if value and key[2] == "demonstrations_from" and bound.get(("", "Warmup", "demonstrations"), True):
            gin.bind_parameter("Warmup.demonstrations", 0)


def _find(config: str, beside: pathlib.Path | None = None) -> pathlib.Path:
    path = pathlib.Path(config).expanduser()
    for candidate in ((beside or pathlib.Path()) / path, path, CONFIGS / config, CONFIGS / f"{config}.gin"):
        if candidate.is_file():
            return candidate
    raise UserError(f"{config!r} is no file and no packaged config.{suggest(config, packaged())}")


def _parse_file(path: pathlib.Path, macros: _Macros, including: tuple[pathlib.Path, ...] = ()) -> None:
    if path.resolve() in including:
        raise UserError(f"{path} includes itself.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {path} as UTF-8 text: {error}") from error
    _parse(migrations.config(text) if _OPERATIVE in text else text, str(path), macros, (*including, path.resolve()))


def _parse(
    text: str, source: str, macros: _Macros, including: tuple[pathlib.Path, ...] = (), constants_only: bool = False
) -> None:
    """Applies statements one at a time, so that an error can name its line and an include can be a packaged name."""
    line, packaged = 1, bool(including) and including[-1].is_relative_to(CONFIGS)
    lends = macros.pretrained and packaged and _FROM_SCRATCH.fullmatch(including[-1].stem)
    try:
        for statement in gin.config_parser.ConfigParser(text, macros):
            line = statement.location.line_num
            if isinstance(statement, gin.config_parser.ImportStatement):
                gin.parse_config(statement.format())
            elif (_OPERATIVE in text and _kept_as_constant(statement)) or constants_only:
                continue
            elif isinstance(statement, gin.config_parser.IncludeStatement):
                _parse_file(_find(statement.filename, including[-1].parent if including else None), macros, including)
            elif isinstance(statement, gin.config_parser.BindingStatement) and not statement.arg_name:
                name = "/".join(filter(None, (statement.scope, statement.selector)))
                macros.define(name, statement.value, _where(source, line, including), in_file=bool(including))
            elif isinstance(statement, gin.config_parser.BindingStatement) and (not lends or _is_lent(statement)):
                _bind(statement.scope, statement.selector, statement.arg_name, statement.value)
                macros.bound[statement.scope, statement.selector.removeprefix("comap."), statement.arg_name] = packaged
    except SyntaxError as error:
        hint = " Write `Section.setting = value`, with text in quotes and True, False or None capitalised."
        raise UserError(f"{_where(source, error.lineno, including)}: {error.msg.splitlines()[0]}{hint}") from error
    except (ValueError, ImportError, tokenize.TokenError) as error:
        if within := re.search(r"In .* line (\d+)", str(error)):  # The statement was never finished.
            line = int(within[1])
        raise UserError(f"{_where(source, line, including)}: {_first_line(error)}") from error


def _kept_as_constant(binding: Any) -> bool:
    """Whether it binds what was once a setting. If that is now a constant, the run keeps its own value."""
    kind, name = CLASSES.get(getattr(binding, "selector", "").removeprefix("comap.")), getattr(binding, "arg_name", "")
    if (gone := bool(kind and migrations.instead_of(kind, name))) and hasattr(kind, name):
        gin.bind_parameter((binding.scope, binding.selector, name), binding.value)
    return gone


def _is_lent(binding: Any) -> bool:
    return bool(_LENT.fullmatch(f"{binding.selector}.{binding.arg_name}"))


def _where(source: str, line: int | None, including: tuple[pathlib.Path, ...]) -> str:
    return f"{source}, line {line}" if including else source


def _bind(scope: str, selector: str, name: str, value: Any) -> None:
    renamed = migrations.RENAMED
    if (old := f"{selector}.{name}") in renamed or ((old := selector) in renamed and not is_known(selector)):
        raise UserError(f"{old} is now {renamed[old]}.")
    # An environment may have several parts for a model to play, each under a scope of its own.
    if scope not in ("", "warmup") and selector in CLASSES.keys() - {Endpoint.__name__, LocalModel.__name__}:
        raise UserError(f"There is no scope {scope!r}. The warm-up's terms are under warmup/.")
    kind = CLASSES.get(selector.removeprefix("comap."))
    if kind and (instead := migrations.instead_of(kind, name)):
        raise UserError(f"{selector}.{name} is no longer a setting: {instead}. Delete the line.")
    settings = [field.name for field in dataclasses.fields(kind)] if kind else []
    if kind and kind is not Env and name not in settings:
        raise UserError(f"{selector} has no setting {name!r}.{suggest(name, settings)}")
    try:
        gin.bind_parameter((scope, selector, name), value)
    except ValueError as error:
        if kind:
            raise
        raise UserError(f"{_first_line(error)}{suggest(selector, sorted(CLASSES))}") from error


def is_known(selector: str) -> bool:
    """Whether it names a section, a part, or something that the user has registered."""
    builders()
    try:
        return bool(gin.get_configurable(selector))
    except ValueError:
        return False


def _settings_named(name: str) -> list[str]:
    fields = ((section, field) for section, kind in CLASSES.items() for field in dataclasses.fields(kind))
    return [f"{section}.{name}" for section, field in fields if field.name == name]


def _first_line(error: Exception) -> str:
    """Gin appends its call stack to a message."""
    return str(error).partition("\n")[0]
