"""Reads a game's grammar: the rules that write its text, and each action's command and feedback."""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from comap_jax.envs.shared.pddl.formulas import Atom, GameError, Variable


@dataclasses.dataclass(frozen=True)
class Reference:
    """`#rule#`"""

    rule: str


@dataclasses.dataclass(frozen=True)
class Field:
    """`o.name`"""

    variable: str
    attribute: str


@dataclasses.dataclass(frozen=True)
class Expression:
    """`a + b or c`: the first alternative that is not empty."""

    alternatives: tuple[tuple[Field | str, ...], ...]


@dataclasses.dataclass(frozen=True)
class Each:
    """`{item | query}`: an item for every match. In square brackets they are `listed`, with separators."""

    item: Reference | Expression
    query: tuple[Atom, ...]
    listed: bool


Symbol = str | Reference | Expression | Each


class Production(NamedTuple):
    """One way to write a rule, as source text. An empty condition always holds."""

    condition: str
    text: str


class Wording(NamedTuple):
    template: str
    feedback: str


Rules = Mapping[str, tuple[Production, ...]]

_OUTLINE = re.compile(
    r"""\s+ | \#.* | (?P<close>\}) | action\s+(?P<action>[\w/-]+)\s*\{
    | (?P<block>grammar|pddl)\s*::\s*\0\s*; | (?P<field>template|feedback)\s*::\s*"(?P<value>[^"]*)"\s*;
    | (?P<unknown>.+)""",
    re.VERBOSE,
)
_SYMBOL = re.compile(
    r"""(?P<listed>\[)? \{ (?P<item>[^|{}]+) (?:\|(?P<query>[^{}]+))? \} (?(listed)\])
    | \#(?P<rule>[^#]+)\# | "(?P<quoted>[^"]*)" | (?P<plain>[^;|"<>\[\]\#{}]+)""",
    re.VERBOSE,
)
_OPERAND = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|(\w+)(?:\.(\w+))?)\s*(\+|or\b|$)""")
_ATOM = re.compile(r"\s*([\w/-]+)\s*\(([\w\s:,'/-]*)\)\s*")
_ATTRIBUTES = ("name", "id", "definite", "indefinite")


def read_grammar(text: str) -> tuple[Rules, dict[str, Wording]]:
    """The rules and the actions. Games differ in little but their goal sentence, so each part is cached on its own."""
    pieces = text.split('"""')
    if len(pieces) % 2 == 0:
        raise GameError('a """ block is never closed')
    kinds, actions = _read_outline("\0".join(pieces[::2]))
    if len(kinds) != len(pieces) // 2:
        raise GameError('every """ block must follow `grammar ::` or `pddl ::`')
    rules = {}
    for kind, block in zip(kinds, pieces[1::2], strict=True):
        if kind == "grammar":
            rules.update(_read_rules(block))
    return rules, actions


@functools.lru_cache(maxsize=16)
def _read_outline(outline: str) -> tuple[list[str], dict[str, Wording]]:
    """The kinds of block and the actions, in a grammar whose blocks have been replaced by NUL."""
    kinds, actions, action = [], {}, None
    fields: dict[str, str] = {}
    for token in _OUTLINE.finditer(outline):
        if token["action"] and not action:
            action, fields = token["action"].lower(), {}
        elif token["block"]:
            kinds.append(token["block"])
        elif token["field"] and action:
            fields[token["field"]] = token["value"]
        elif token["close"] and action:
            if len(fields) < 2:
                raise GameError(f"action {action} needs a template and a feedback")
            actions[action], action = Wording(**fields), None
        elif token.lastgroup:
            raise GameError(f"unexpected {token[0][:80]!r}")
    if action:
        raise GameError(f"action {action} is never closed")
    return kinds, actions


@functools.lru_cache(maxsize=256)
def _read_rules(block: str) -> dict[str, tuple[Production, ...]]:
    try:
        rules = {
            name: tuple(Production(choice.get("condition", ""), choice["rhs"]) for choice in choices)
            for name, choices in json.loads(re.sub(r"\n[ \t]*#.*", "\n", block)).items()
        }
        for productions in rules.values():
            for condition, text in productions:
                read_query(condition)
                read_symbols(text)
    except json.JSONDecodeError as error:
        raise GameError(f"a block of rules is not JSON: {error}") from error
    except (AttributeError, KeyError, TypeError) as error:
        raise GameError('a block must map each rule to a list of {"rhs": text, "condition": text}') from error
    return rules


@functools.lru_cache(maxsize=4096)
def read_symbols(text: str) -> tuple[Symbol, ...]:
    """As in the official engine, leading space is dropped, and a stray `]`, `}` or `;` ends the text."""
    text = text.lstrip()
    symbols: list[Symbol] = []
    position = 0
    while match := _SYMBOL.match(text, position):
        position = match.end()
        if match["item"]:
            item = match["item"].strip()
            body = Reference(item.strip("#")) if item.startswith("#") else _read_expression(item)
            query = read_query(match["query"] or "")
            symbols.append(Each(body, query, bool(match["listed"])) if query else body)
        elif match["rule"]:
            symbols.append(Reference(match["rule"]))
        else:
            symbols.append(match["plain"] or match["quoted"])
    if text[position:].startswith(("{", "[", "#")):
        raise GameError(f"cannot read {text[position:][:80]!r}")
    return tuple(symbols)


@functools.lru_cache(maxsize=1024)
def read_query(text: str) -> tuple[Atom, ...]:
    """`p(a:type, b:type) & q(b:type)`. A variable without a type has its name for one."""
    atoms = []
    for part in text.split("&") if text.strip() else ():
        if not (match := _ATOM.fullmatch(part)):
            raise GameError(f"cannot read the condition {text!r}")
        terms = (term.partition(":") for term in "".join(match[2].split()).split(",") if term)
        atoms.append(Atom(match[1], tuple(Variable(name, kind or name.rstrip("'")) for name, _, kind in terms)))
    return tuple(atoms)


def _read_expression(text: str) -> Expression:
    alternatives: list[list[Field | str]] = [[]]
    position = 0
    while match := _OPERAND.match(text, position):
        single, double, variable, attribute, operator = match.groups()
        if attribute not in (None, *_ATTRIBUTES):
            break
        alternatives[-1].append(Field(variable, attribute or "name") if variable else single or double or "")
        if not operator:
            return Expression(tuple(map(tuple, alternatives)))
        if operator == "or":
            alternatives.append([])
        position = match.end()
    raise GameError(f"unsupported expression {{{text}}}")
