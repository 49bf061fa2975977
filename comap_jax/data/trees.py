"""Merges an episode's examples into a tree, so that what their prompts share is read once."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from comap_jax.data.prompts import Prompt
from comap_jax.data.rows import Example, Menus, Rows, Targets, Trees
from comap_jax.models.tokenizer import Tokens


@dataclasses.dataclass(slots=True, eq=False)
class _Node:
    tokens: Tokens
    position: int
    children: dict[Tokens, "_Node"] = dataclasses.field(default_factory=dict)
    start: int = 0
    end: int = 0


class _Tree:
    def __init__(self) -> None:
        self.root, self.size = _Node((), 0), 0

    def find(self, prompt: Prompt, tokens: Tokens) -> tuple[_Node, _Node, Prompt]:
        """The last two nodes on the way to reading `tokens` after `prompt`, and the runs not yet in the tree."""
        # The last token is only ever predicted, so it needs no place.
        runs = tuple(filter(None, (*prompt, tokens[:-1])))
        parent = node = self.root
        for index, run in enumerate(runs):
            if (child := node.children.get(run)) is None:
                return parent, node, runs[index:]
            parent, node = node, child
        return parent, node, ()

    def grow(self, parent: _Node, node: _Node, runs: Prompt) -> tuple[_Node, _Node]:
        for run in runs:
            parent, node = node, _Node(run, node.position + len(node.tokens))
            parent.children[run] = node
            self.size += len(run)
        return parent, node

    def lay_out(self) -> Trees:
        """Numbers the nodes depth first."""
        order: list[_Node] = []
        tokens: list[int] = []
        stack = [self.root]
        while stack:
            order.append(node := stack.pop())
            node.start = len(tokens)
            tokens += node.tokens
            stack += reversed(node.children.values())
        for node in reversed(order):
            node.end = max((child.end for child in node.children.values()), default=node.start + len(node.tokens))
        lengths = [len(node.tokens) for node in order]
        positions = np.arange(len(tokens)) + np.repeat([node.position - node.start for node in order], lengths)
        return Trees(np.array(tokens), positions, np.repeat([node.end for node in order], lengths))


def _sources(last_two: tuple[_Node, _Node], count: int) -> list[int]:
    """A branch's first token is predicted from its parent, which need not lie just before it."""
    parent, node = last_two
    if count == 1:
        return [node.start + len(node.tokens) - 1]
    return [parent.start + len(parent.tokens) - 1, *range(node.start, node.start + count - 1)]


class _Piece:
    """As many examples as fit in one row."""

    def __init__(self, length: int) -> None:
        self.length, self.tree = length, _Tree()
        self.teachers: dict[str, _Tree] = {}
        self.placed: dict[str, list[tuple[Example, list[tuple[_Node, _Node]]]]] = {}
        self.counts: dict[str, int] = {}
        #: Each menu's number, and the tokens in them all.
        self.menus, self.offered = dict[Tokens, int](), 0

    def add(self, term: str, example: Example) -> bool:
        readers = [(self.tree, example.prompt)]
        if example.teacher_prompt is not None:
            readers.append((self.teachers.get(term) or _Tree(), example.teacher_prompt))
        found = [(tree, tree.find(prompt, example.tokens)) for tree, prompt in readers]
        count = self.counts.get(term, 0) + len(example.tokens)
        menus = [menu for menu in dict.fromkeys(example.allowed) if menu not in self.menus]
        offered = self.offered + sum(map(len, menus))
        if max(count, offered, *(tree.size + sum(map(len, place[2])) for tree, place in found)) > self.length:
            return False
        self.counts[term] = count
        for menu in menus:
            self.menus[menu], self.offered = self.offered + 1, self.offered + len(menu)
        self.placed.setdefault(term, []).append((example, [tree.grow(*place) for tree, place in found]))
        if example.teacher_prompt is not None:
            self.teachers[term] = readers[1][0]
        return True

    def arrays(self) -> Rows:
        trees, teachers = self.tree.lay_out(), {term: tree.lay_out() for term, tree in self.teachers.items()}
        targets = {term: _targets(placed, self.menus) for term, placed in self.placed.items()}
        pairs = np.array([(number, token) for menu, number in self.menus.items() for token in menu], np.int32)
        return Rows(trees, targets, teachers, Menus(*pairs.reshape(-1, 2).T))


def _targets(placed: Sequence[tuple[Example, list[tuple[_Node, _Node]]]], menus: Mapping[Tokens, int]) -> Targets:
    columns: list[list[float]] = [[] for _ in Targets._fields]
    for example, places in placed:
        count = len(example.tokens)
        values = Targets(
            source=_sources(places[0], count),
            teacher_source=_sources(places[-1], count),
            token=example.tokens,
            weight=[example.weight] * count,
            value=[example.value] * count,
            log_prob=example.log_probs or [0.0] * count,
            temperature=[example.temperature] * count,
            tally=[example.weight if example.tally is None else example.tally] * count,
            first=[1] + [0] * (count - 1),
            menu=[menus[menu] for menu in example.allowed] or [0] * count,
        )
        for column, part in zip(columns, values, strict=True):
            column += part
    return Targets(*map(np.array, columns))


def merge(examples: Iterable[tuple[str, Example]], length: int) -> Iterator[Rows]:
    """Unpadded pieces of at most `length` tokens. A piece that follows a full one repeats the trunk, unscored."""
    piece = _Piece(length)
    for term, example in examples:
        if piece.add(term, example):
            continue
        full, piece = piece, _Piece(length)
        if not piece.add(term, example):
            raise ValueError(f"An example of the term {term} is longer than a row of {length} tokens.")
        yield full.arrays()
    if piece.placed:
        yield piece.arrays()
