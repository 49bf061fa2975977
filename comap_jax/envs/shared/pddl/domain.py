"""A PDDL domain, compiled once for all the games that share it."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from comap_jax.envs.shared.pddl.formulas import (
    TRUE,
    And,
    Atom,
    Formula,
    FormulaReader,
    GameError,
    Not,
    Or,
    Scope,
    Tree,
    Variable,
    conjuncts,
    read_tree,
    show,
    typed_names,
    without_comments,
)
from comap_jax.envs.shared.pddl.queries import Query, compile_query, compile_terms
from comap_jax.envs.shared.pddl.relations import EMPTY, Row, World


class Effect(NamedTuple):
    """For all `variables` that meet `condition`, `atom` becomes `value`."""

    variables: Scope
    condition: Formula
    atom: Atom
    value: bool


class Action:
    """`applicable(world, [()])` lists the arguments with which the action can be taken."""

    def __init__(
        self, name: str, parameters: Scope, needs: Formula, effects: Sequence[Effect], fluents: Collection[str]
    ) -> None:
        self.name = name
        #: The parameters as a grammar names them.
        self.scope = tuple(Variable(parameter.name.lstrip("?"), parameter.type) for parameter in parameters)
        self.applicable = compile_query(And((needs, *_not_idle(needs, effects))), (), parameters, fluents)
        self._effects: list[tuple[Query, str, Callable[[Row], Row], bool]] = [
            (
                compile_query(condition, parameters, variables, fluents),
                atom.predicate,
                compile_terms(atom.terms, parameters + variables),
                value,
            )
            # In PDDL, a fact that is both deleted and added ends up true.
            for variables, condition, atom, value in sorted(effects, key=lambda effect: effect.value)
        ]

    def apply(self, world: World, arguments: Row) -> World:
        after = world.copy()
        for matches, predicate, fact_of, value in self._effects:
            # To a grammar, `not_p` means that an action has deleted `p`, and not merely that `p` is false.
            deleted = "not_" + predicate
            for fact in map(fact_of, matches(world, [arguments])):
                after[predicate] = after.get(predicate, EMPTY).with_row(fact, value)
                after[deleted] = after.get(deleted, EMPTY).with_row(fact, not value)
        return after


@dataclasses.dataclass(frozen=True, eq=False)
class Domain:
    parents: dict[str, str]
    constants: list[tuple[str, str]]
    arities: dict[str, int]
    fluents: frozenset[str]
    actions: tuple[Action, ...]


@functools.lru_cache(maxsize=16)
def read_domain(text: str) -> Domain:
    parents: dict[str, str] = {}
    arities: dict[str, int] = {}
    constants, schemas = [], []
    tree = read_tree(without_comments(text))
    if tree[:1] != ["define"]:
        raise GameError("expected (define (domain ...) ...)")
    for section in tree[1:]:
        match section:
            case ["domain" | ":requirements" | ":functions", *_]:
                pass
            case [":types", *words]:
                parents.update(typed_names(words))
            case [":constants", *words]:
                constants += typed_names(words)
            case [":predicates", *declarations]:
                arities.update(map(_read_predicate, declarations))
            case [":action", str(name), *fields]:
                schemas.append((name, fields))
            case _:
                raise GameError(f"unsupported section {show(section)}")
    reader = FormulaReader(arities)
    parsed = [(name, *_read_action(reader, name, fields)) for name, fields in schemas]
    fluents = frozenset(effect.atom.predicate for *_, effects in parsed for effect in effects)
    return Domain(parents, constants, arities, fluents, tuple(Action(*action, fluents) for action in parsed))


def _read_predicate(declaration: Tree) -> tuple[str, int]:
    match declaration:
        case [str(name), *words]:
            return name, len(typed_names(words))
    raise GameError(f"expected a predicate, not {show(declaration)}")


def _read_action(reader: FormulaReader, name: str, fields: list[Tree]) -> tuple[Scope, Formula, list[Effect]]:
    keys, values = fields[::2], fields[1::2]
    known = all(key in (":parameters", ":precondition", ":effect") for key in keys)
    if not known or len(keys) != len(values) or not all(isinstance(value, list) for value in values):
        raise GameError(f"action {name} takes :parameters, :precondition and :effect, each with a list")
    parts = dict(zip(keys, values, strict=True))
    parameters = reader.declare(parts.get(":parameters", []))
    needs = reader.formula(parts.get(":precondition", []), parameters)
    return parameters, needs, list(_read_effects(reader, parts.get(":effect", []), parameters))


def _read_effects(
    reader: FormulaReader, tree: Tree, parameters: Scope, variables: Scope = (), condition: Formula = TRUE
) -> Iterator[Effect]:
    scope = parameters + variables
    match tree:
        case [] | ["increase", ["total-cost"], _]:
            pass
        case ["and", *parts]:
            for part in parts:
                yield from _read_effects(reader, part, parameters, variables, condition)
        case ["forall", list(words), body]:
            yield from _read_effects(reader, body, parameters, variables + reader.declare(words), condition)
        case ["when", premise, body]:
            both = And((condition, reader.formula(premise, scope)))
            yield from _read_effects(reader, body, parameters, variables, both)
        case ["not", atom]:
            yield Effect(variables, condition, reader.atom(atom, scope), False)
        case _:
            yield Effect(variables, condition, reader.atom(tree, scope), True)


def _not_idle(needs: Formula, effects: Sequence[Effect]) -> list[Formula]:
    """Rules out arguments for which the precondition already implies every effect.

    The official engine's planner drops those, which is why going to where one stands does nothing.
    """
    if any(effect.variables or effect.condition != TRUE for effect in effects):
        return []
    parts, quantified = conjuncts(needs)
    true = [part for part in parts if isinstance(part, Atom)]
    false = [part.body for part in parts if isinstance(part, Not) and isinstance(part.body, Atom)]
    added = [effect.atom for effect in effects if effect.value]
    ways_to_matter = []
    for _, _, atom, value in effects:
        twins = [
            twin
            for twin in (true if value else false + added)
            if twin.predicate == atom.predicate and not set(twin.terms) & set(quantified)
        ]
        if not twins:
            return []
        ways_to_matter.append(And(tuple(_differ(atom, twin) for twin in twins)))
    return [Or(tuple(dict.fromkeys(ways_to_matter)))]


def _differ(one: Atom, other: Atom) -> Formula:
    pairs = (tuple(sorted(pair, key=str)) for pair in zip(one.terms, other.terms, strict=True))
    return Or(tuple(Not(Atom("=", pair)) for pair in pairs if pair[0] != pair[1]))
