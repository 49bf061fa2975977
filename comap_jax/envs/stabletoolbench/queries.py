"""The official queries, and their APIs under the names that the official cache and server know."""

import dataclasses
import functools
import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from comap_jax.envs.shared.calls import describe
from comap_jax.errors import UserError

FOLDER = "solvable_queries/test_instruction"
_RESERVED = frozenset({"and", "class", "false", "from", "id", "return", "true"})
_TYPES = {"NUMBER": "integer", "BOOLEAN": "boolean"}
_DESCRIPTION_LENGTH, _NAME_LENGTH = 256, 64


class Parameter(NamedTuple):
    name: str
    required: bool
    kind: str
    description: str
    example: Any

    def __str__(self) -> str:
        example = "" if self.example == "" else f" Example: {self.example}"
        return f"{self.kind}{'' if self.required else ', optional'}. {self.description}".strip() + example


@dataclasses.dataclass(frozen=True)
class Api:
    category: str
    tool: str
    name: str
    description: str
    parameters: tuple[Parameter, ...] = dataclasses.field(compare=False)
    #: The shape of a reply, where the benchmark records one.
    template: Any = dataclasses.field(compare=False)

    @property
    def function(self) -> str:
        """What an agent calls it."""
        return f"{self.name}_for_{self.tool}"[-_NAME_LENGTH:]

    def __str__(self) -> str:
        return describe(self.function, self.description, {it.name: str(it) for it in self.parameters})


class Query(NamedTuple):
    text: str
    #: By function name.
    apis: Mapping[str, Api]
    #: Those that the query was written for.
    relevant: tuple[Api, ...]


class Catalogue(NamedTuple):
    queries: Mapping[str, Query]
    splits: Mapping[str, tuple[str, ...]]


@functools.cache
def load(data: Path, training: Path | None) -> Catalogue:
    """With no file of `training` queries, two thirds of the official ones stand in for them."""
    groups = {path.stem: _read(path, path.stem) for path in sorted((data / FOLDER).glob("*.json"))}
    official = {task: query for group in groups.values() for task, query in group.items()}
    if training:
        seen = {query.text for query in official.values()}
        train = {task: query for task, query in _read(training, "train").items() if query.text not in seen}
    else:
        # By text, because one query comes under two ids.
        train = {task: query for task, query in official.items() if zlib.crc32(query.text.encode()) % 3}
    splits = {"train": tuple(train), "test": tuple(task for task in official if task not in train)}
    return Catalogue(official | train, splits | {name: tuple(group) for name, group in groups.items()})


def _read(path: Path, group: str) -> dict[str, Query]:
    try:
        read: dict[str, Query] = {}
        for entry in json.loads(path.read_bytes()):
            if read.setdefault(f"{group}/{entry['query_id']}", query := _query(entry)) != query:
                raise ValueError(f"Two queries have the query_id {entry['query_id']}")
        return read
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"Cannot read ToolBench queries from {path}: {error!r}") from error


def _query(entry: Mapping[str, Any]) -> Query:
    listed = {(api["tool_name"], api["api_name"]): _api(api) for api in entry["api_list"]}
    apis: dict[str, Api] = {}
    for api in listed.values():
        apis.setdefault(api.function, api)
    wanted = (listed[tool, name].function for tool, name in entry.get("relevant APIs", ()) if (tool, name) in listed)
    return Query(entry["query"].strip(), apis, tuple(apis[function] for function in dict.fromkeys(wanted)))


def _api(entry: Mapping[str, Any]) -> Api:
    parameters = (_parameter(it, need) for need in ("required", "optional") for it in entry[f"{need}_parameters"])
    return Api(
        category=re.sub(r"[ ,/]", "_", entry["category_name"]).replace("__", "_"),
        tool=_identifier(entry["tool_name"]),
        name=_name(entry["api_name"]),
        description=_brief(entry["api_description"]),
        parameters=tuple(parameters),
        template=entry.get("template_response"),
    )


def _parameter(entry: Mapping[str, Any], need: str) -> Parameter:
    name, kind = _name(entry["name"]), _TYPES.get(entry["type"], "string")
    return Parameter(name, need == "required", kind, _brief(entry["description"]), entry["default"])


def _identifier(title: str) -> str:
    joined = "_".join(re.findall(r"[\u4e00-\u9fa5a-zA-Z0-9^]+", title)).lower()
    return f"get_{joined}" if joined[:1].isdigit() else joined


def _name(title: str) -> str:
    name = _identifier(title)
    return f"is_{name}" if name in _RESERVED else name


def _brief(description: str | None) -> str:
    return (description or "").strip()[:_DESCRIPTION_LENGTH]
