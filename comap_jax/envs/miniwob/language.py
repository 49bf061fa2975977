"""The words of pages and actions, and a page's text read back into elements."""

import dataclasses
import re
from typing import NamedTuple

from comap_jax.envs.protocol import Facts, TypeFirstLanguage

WON, LOST = "The task is solved.", "The task is failed."
_CLICK = re.compile(r"click\s+([0-9]{1,6})", re.IGNORECASE)
# Some pages write what is typed into their HTML, where a tag could run a script.
_TYPE = re.compile(r"type\s+([0-9]{1,6})(?:\s+([^<\n]*))?", re.IGNORECASE)
_LINE = re.compile(r"^\[(\d+)\] (\S+) ?(.*?)((?: ?\((?:selected|open|focused|disabled)\))*)$", re.MULTILINE)


class Action(NamedTuple):
    verb: str
    number: int
    text: str = ""


def parse(action: str) -> Action | None:
    if click := _CLICK.fullmatch(action.strip()):
        return Action("click", int(click[1]))
    if typing := _TYPE.fullmatch(action.strip()):
        return Action("type", int(typing[1]), typing[2] or "")
    return None


class Element(NamedTuple):
    number: str
    kind: str
    text: str
    states: str

    @property
    def click(self) -> str:
        return f"click {self.number}"

    def type(self, text: str) -> str:
        return f"type {self.number} {text}"

    def holds(self, text: str) -> bool:
        return self.text == f'"{text}"'


@dataclasses.dataclass(frozen=True)
class Page:
    text: str
    #: Every page of the episode, this one included.
    history: str = ""

    def all(self, kind: str = r"\S+", text: str | None = None) -> list[Element]:
        """The elements whose kind matches a pattern, and that have exactly this text."""
        elements = map(Element._make, _LINE.findall(self.text))
        return [one for one in elements if re.fullmatch(kind, one.kind) and text in (None, one.text)]

    def first(self, kind: str, text: str | None = None) -> Element:
        return self.all(kind, text)[0]

    @property
    def fields(self) -> list[Element]:
        return self.all("input|password|number|textarea")

    @property
    def submit(self) -> str:
        return self.all("button")[-1].click


class MiniwobLanguage(TypeFirstLanguage):
    instructions = (
        "You do a task on a small web page. Each element is a line: its number, its kind and its text. "
        "The commands are: click NUMBER (which also picks an option or ticks a box), "
        "type NUMBER TEXT (which replaces what a field holds; add no quotes)."
    )
    lists_every_action = False

    def canonical(self, action: str) -> str:
        """Typed text keeps its case, since pages check it."""
        parsed = parse(action)
        return " ".join(map(str, parsed)).strip() if parsed else super().canonical(action)

    def facts(self, known: Facts, text: str) -> Facts:
        """The lines of the latest page. The verdict that ends an episode is added to them."""
        lines = frozenset(filter(None, (" ".join(line.split()) for line in text.splitlines())))
        if self.refuses(text) or not lines:
            return known
        if lines <= {WON, LOST}:
            return known | lines
        return frozenset(line for line in lines if not line.startswith("Task: "))

    def solved(self, opening: str, known: Facts) -> bool:
        return WON in known
