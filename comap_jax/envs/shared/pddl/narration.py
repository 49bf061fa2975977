"""Writes a game's text, by compiling its grammar into closures. Nothing in a game is ever executed."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

from comap_jax.envs.shared.pddl.formulas import And, Atom, GameError, Scope, free_variables
from comap_jax.envs.shared.pddl.grammar import (
    Each,
    Expression,
    Field,
    Reference,
    Rules,
    Symbol,
    read_query,
    read_symbols,
)
from comap_jax.envs.shared.pddl.queries import compile_query
from comap_jax.envs.shared.pddl.relations import Row, World


@dataclasses.dataclass(slots=True)
class Scene:
    """Everything that text can depend on, apart from the variables in scope."""

    world: World
    names: Mapping[str, str]
    rules: Rules
    #: Characters that rules and lists may still write. Rules that name each other twice would write without end.
    allowance: int = 2_000_000

    def spend(self, text: str) -> str:
        self.allowance -= len(text) + 8
        if self.allowance < 0:
            raise GameError("a text is too long")
        return text


Writer = Callable[[Scene, Row], str]
_ARTICLES = {"definite": "the", "indefinite": "a"}


@functools.lru_cache(maxsize=4096)
def compile_text(text: str, scope: Scope) -> Writer:
    """Writes `text` for a row of values of `scope`."""
    return _concatenate([_compile_symbol(symbol, scope) for symbol in read_symbols(text)])


@functools.lru_cache(maxsize=1024)
def naming_positions(text: str, scope: Scope, fluents: frozenset[str]) -> tuple[int, ...] | None:
    """The positions in `scope` that alone decide `text` throughout a game, or None if more may matter."""
    names: set[str] = set()
    for symbol in read_symbols(text):
        if isinstance(symbol, Each):
            variables = free_variables(And(symbol.query))
            changes = any(atom.predicate.removeprefix("not_") in fluents for atom in symbol.query)
            if changes or not set(variables) <= set(scope):
                return None
            names.update(variable.name for variable in variables)
        item = symbol.item if isinstance(symbol, Each) else symbol
        if isinstance(item, Reference):
            return None
        if isinstance(item, Expression):
            names.update(p.variable for parts in item.alternatives for p in parts if isinstance(p, Field))
    return tuple(position for position, variable in enumerate(scope) if variable.name in names)


def _concatenate(writers: list[Writer]) -> Writer:
    if len(writers) == 1:
        return writers[0]
    return lambda scene, row: "".join([write(scene, row) for write in writers])


def _compile_symbol(symbol: Symbol | Field, scope: Scope) -> Writer:
    if isinstance(symbol, str):
        return lambda scene, row: symbol
    if isinstance(symbol, Field):
        return _compile_field(symbol, scope)
    if isinstance(symbol, Reference):
        return _compile_reference(symbol.rule, scope)
    if isinstance(symbol, Each):
        return _compile_each(symbol, scope)
    writers = [_concatenate([_compile_symbol(part, scope) for part in parts]) for parts in symbol.alternatives]
    if len(writers) == 1:
        return writers[0]
    return lambda scene, row: next(filter(None, (write(scene, row) for write in writers)), "")


def _compile_field(field: Field, scope: Scope) -> Writer:
    position = {variable.name: position for position, variable in enumerate(scope)}.get(field.variable)
    if position is None:
        raise GameError(f"the variable {field.variable!r} is not in scope")
    if field.attribute == "name":
        return lambda scene, row: scene.names.get(row[position], row[position])
    if field.attribute == "id":
        return lambda scene, row: row[position]
    return _compile_symbol(_ARTICLES[field.attribute], scope)


def _compile_reference(rule: str, scope: Scope) -> Writer:
    """The rule is looked up on use, so that games with different rules can share the closure."""

    def write(scene: Scene, row: Row) -> str:
        for condition, text in scene.rules.get(rule, ()):
            if not condition or _compile_condition(condition, scope)(scene.world, row):
                return scene.spend(compile_text(text, scope)(scene, row))
        raise GameError(f"no rule for #{rule}# applies")

    return write


def _compile_each(each: Each, scope: Scope) -> Writer:
    matches, inner = _compile_matches(each.query, scope)
    item = _compile_symbol(each.item, inner)
    empty, separator, last_separator = (
        _compile_reference(rule, scope) for rule in ("list_empty", "list_separator", "list_last_separator")
    )

    def write(scene: Scene, row: Row) -> str:
        items = [scene.spend(item(scene, match)) for match in matches(scene.world, row)]
        if not each.listed or len(items) == 1:
            return "".join(items)
        if not items:
            return empty(scene, row)
        between = separator(scene, row) if len(items) > 2 else ""
        start = "".join(item + scene.spend(between) for item in items[:-2])
        return start + items[-2] + last_separator(scene, row) + items[-1]

    return write


@functools.lru_cache(maxsize=1024)
def _compile_condition(condition: str, scope: Scope) -> Callable[[World, Row], list[Row]]:
    return _compile_matches(read_query(condition), scope)[0]


def _compile_matches(atoms: tuple[Atom, ...], scope: Scope) -> tuple[Callable[[World, Row], list[Row]], Scope]:
    """Matches in order of id, and their scope. A new variable never takes another variable's value."""
    new = tuple(v for v in free_variables(And(atoms)) if v not in scope)
    query = compile_query(And(atoms), scope, new)

    def matches(world: World, row: Row) -> list[Row]:
        found = query(world, [row])
        if not new or not found:
            return found
        distinct = len(set(row)) + len(new)
        return sorted([match for match in found if len(set(match)) == distinct])

    return matches, scope + new
