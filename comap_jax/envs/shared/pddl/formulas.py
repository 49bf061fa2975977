"""PDDL's parentheses, and the first-order formulas written in them."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Tree = Any  # A word, or a list of trees.


class GameError(ValueError):
    """A fault in a game's text. `Game` reports it with the name of the file."""


class Variable(NamedTuple):
    """`serial` keeps apart quantified variables that have the same name."""

    name: str
    type: str
    serial: int = 0


Term = Variable | str
Scope = tuple[Variable, ...]


@dataclasses.dataclass(frozen=True)
class Atom:
    predicate: str
    terms: tuple[Term, ...]


@dataclasses.dataclass(frozen=True)
class Not:
    body: "Formula"


@dataclasses.dataclass(frozen=True)
class And:
    parts: tuple["Formula", ...]


@dataclasses.dataclass(frozen=True)
class Or:
    parts: tuple["Formula", ...]


@dataclasses.dataclass(frozen=True)
class Exists:
    variables: Scope
    body: "Formula"


Formula = Atom | Not | And | Or | Exists
TRUE = And(())


def free_variables(formula: Formula) -> Scope:
    """In order of first appearance."""
    if isinstance(formula, Atom):
        return tuple(dict.fromkeys(term for term in formula.terms if isinstance(term, Variable)))
    if isinstance(formula, Not):
        return free_variables(formula.body)
    if isinstance(formula, Exists):
        return tuple(free for free in free_variables(formula.body) if free not in formula.variables)
    return tuple(dict.fromkeys(free for part in formula.parts for free in free_variables(part)))


def conjuncts(formula: Formula) -> tuple[list[Formula], Scope]:
    """Flattens a formula into conditions that must all hold, and the variables quantified over them."""
    if isinstance(formula, Exists):
        parts, variables = conjuncts(formula.body)
        return parts, formula.variables + variables
    if isinstance(formula, And) or (isinstance(formula, Or) and len(formula.parts) == 1):
        flat = [conjuncts(part) for part in formula.parts]
        return [part for parts, _ in flat for part in parts], tuple(v for _, inner in flat for v in inner)
    return [formula], ()


def without_comments(text: str) -> str:
    """Also in lower case, because PDDL ignores case."""
    return (re.sub(r";.*", "", text) if ";" in text else text).lower()


def read_tree(text: str) -> Tree:
    """The one parenthesised list in `text`."""
    stack: list[list[Tree]] = [[]]
    for token in text.replace("(", " ( ").replace(")", " ) ").split():
        if token == "(":
            stack.append([])
        elif token != ")":
            stack[-1].append(token)
        elif len(stack) > 1:
            stack[-2].append(stack.pop())
        else:
            raise GameError("a ')' closes nothing")
    if len(stack) > 1:
        raise GameError("a '(' is never closed")
    if len(stack[0]) != 1 or not isinstance(stack[0][0], list):
        raise GameError("expected one list in parentheses")
    return stack[0][0]


def show(tree: Tree) -> str:
    """The start of a tree, for messages."""
    return tree if isinstance(tree, str) else f"({' '.join(map(show, tree))})"[:80]


def typed_names(words: Sequence[Tree]) -> list[tuple[str, str]]:
    """`a b - t c` as (name, type) pairs. A name without a type is an `object`."""
    pairs = []
    waiting: list[str] = []
    remaining = iter(words)
    for word in remaining:
        if word == "-":
            kind = next(remaining, None)
            if not isinstance(kind, str):
                raise GameError(f"expected one type after '-' in {show(words)}")
            pairs += [(name, kind) for name in waiting]
            waiting.clear()
        elif isinstance(word, str):
            waiting.append(word)
        else:
            raise GameError(f"expected a name, not {show(word)}")
    return pairs + [(name, "object") for name in waiting]


class FormulaReader:
    """Turns trees into formulas, checking them against the declared predicates."""

    def __init__(self, arities: Mapping[str, int]) -> None:
        self._arities = {**arities, "=": 2}
        self._serials = itertools.count(1)

    def declare(self, words: Sequence[Tree]) -> Scope:
        return tuple(Variable(name, kind, next(self._serials)) for name, kind in typed_names(words))

    def formula(self, tree: Tree, scope: Scope) -> Formula:
        match tree:
            case []:
                return TRUE
            case ["and", *parts]:
                return And(tuple(self.formula(part, scope) for part in parts))
            case ["or", *parts]:
                return Or(tuple(self.formula(part, scope) for part in parts))
            case ["not", body]:
                return Not(self.formula(body, scope))
            case ["imply", premise, conclusion]:
                return Or((Not(self.formula(premise, scope)), self.formula(conclusion, scope)))
            case ["exists", list(words), body]:
                variables = self.declare(words)
                return Exists(variables, self.formula(body, scope + variables))
            case ["forall", list(words), body]:
                return Not(self.formula(["exists", words, ["not", body]], scope))
        return self.atom(tree, scope)

    def atom(self, tree: Tree, scope: Scope) -> Atom:
        if isinstance(tree, str) or not tree or not all(isinstance(word, str) for word in tree):
            raise GameError(f"unsupported formula {show(tree)}")
        if self._arities.get(tree[0]) != len(tree) - 1:
            raise GameError(f"{show(tree)} matches no declared predicate")
        variables = {variable.name: variable for variable in scope}
        for word in tree[1:]:
            if word.startswith("?") and word not in variables:
                raise GameError(f"{word} is not declared in {show(tree)}")
        return Atom(tree[0], tuple(variables.get(word, word) for word in tree[1:]))
