"""Cheap copies of an official environment. Its database is megabytes, and a call touches a record or two."""

import copy
import functools
from typing import Any

from comap_jax.envs.shared.calls import Call

#: A `tau2.environment.environment.Environment`.
World = Any


def fork(world: World) -> World:
    """A cheap copy that calls can change on its own. The database is megabytes, and a call touches a record or two."""
    if world.user_tools:  # Telecom's database is small, and its tables are lists.
        return copy.deepcopy(world)
    world, tools = copy.copy(world), copy.copy(world.tools)
    world.tools, tools.db = tools, tools.db.model_copy(update={name: _Table(table) for name, table in tools.db})
    tools.get_db_hash = functools.partial(_digest, tools)
    return world


def as_official(call: Call, by: str) -> Any:
    from tau2.data_model.message import ToolCall

    return ToolCall(id="call", name=call.name, arguments=copy.deepcopy(call.arguments), requestor=by)


def _digest(tools: Any) -> str:
    """Equal for two forks exactly when their official hashes are, which take a pass over every record."""
    if not all(isinstance(table, _Table) for _, table in tools.db):  # The task replaced the database.
        return type(tools).get_db_hash(tools)
    return repr([sorted(table.changes().items()) for _, table in tools.db])


class _Table(dict[str, Any]):
    """Shares its records until they are looked up by key, which is how the tools reach those that they change."""

    def __init__(self, source: dict[str, Any]) -> None:
        super().__init__(source)
        self.original: dict[str, Any] = source.original if isinstance(source, _Table) else source
        self._own: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        if key not in self._own:
            self[key] = copy.deepcopy(super().__getitem__(key))
            self._own.add(key)
        return super().__getitem__(key)

    def changes(self) -> dict[str, str | None]:
        """The official hash of each record that differs from the original, or None if it is gone."""
        from tau2.utils import get_pydantic_hash as hashed

        touched = {key: hashed(record) for key, record in self.items() if record is not self.original.get(key)}
        same = {key for key in touched.keys() & self.original.keys() if touched[key] == hashed(self.original[key])}
        return {key: touched.get(key) for key in (touched.keys() - same) | (self.original.keys() - self.keys())}
