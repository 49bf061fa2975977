"""Finds the command, or the list, in what a model wrote."""

import re
from typing import TYPE_CHECKING, NamedTuple

from comap_jax.data.episode import Text

if TYPE_CHECKING:
    from comap_jax.data.prompts import History

_THINKING = re.compile(r"<think>.*?(?:</think>|$)", re.DOTALL)
_LABEL = re.compile(r"\baction(?: \d+)?\**\s*:\**", re.IGNORECASE)
_TAG = re.compile(r"<(?:action|answer)>", re.IGNORECASE)
_END_TAG = re.compile(r"</(?:action|answer)>", re.IGNORECASE)
#: One that begins or ends a line. Within a line, it is part of a command.
_FENCE = re.compile(r"^[ \t]*```(?:[\w+-]*[ \t]*\n)?|```[ \t]*$", re.MULTILINE)
_BOXED = re.compile(r"\\boxed\{(.*)\}")
_THOUGHT_MARKS = re.compile(r"</?think>|\**\bthought(?: \d+)?\**\s*:\**", re.IGNORECASE)


class Reply(NamedTuple):
    thought: str
    action: str
    #: Further lines where the action is, which are not played.
    rest: str


def split_reply(text: str) -> Reply:
    """The action is the first line in the last <action> tags, else after the last "Action:", else of the whole
    text, and is within a code fence or \\boxed{} if there is one. A think block never holds it."""
    if "</think>" in text.partition("<think>")[0]:  # The prompt opened the block.
        text = f"<think>{text}"
    before, said = _THINKING.findall(text), _THINKING.sub("", text)
    *earlier, said = (_TAG if _TAG.search(said) else _LABEL).split(said)
    said, before = _END_TAG.split(said)[0], before + earlier
    if len(fenced := _FENCE.split(said)) > 2 and fenced[1].strip() and not (earlier and fenced[0].strip()):
        said, before = fenced[1], [*before, fenced[0]]
        said = " ".join(map(str.strip, said.strip().splitlines())) if said.lstrip().startswith("{") else said
    elif not earlier and "\\boxed{" in said and (boxed := _BOXED.match(said, said.rindex("\\boxed{"))):
        said, before = boxed[1], [*before, said[: boxed.start()]]
    first, *rest = said.strip().splitlines() or [""]
    thought = " ".join(_THOUGHT_MARKS.sub("", " ".join(before)).strip(" \n*").split())
    return Reply(thought, first.strip().removeprefix(">").strip(" \t`"), "\n".join(rest).strip(" \n`"))


def parse_action(text: str) -> str:
    return split_reply(text).action


def names_an_action(text: str) -> bool:
    return bool(_LABEL.search(text) or _TAG.search(text))


def command(history: "History", written: Text) -> Text:
    """The action in a sample. A bare action keeps the very ids that were sampled."""
    action = parse_action(written.text)
    return Text(action, written.ids) if action == written.text.strip() else history.prompts.action(action)


def listed(text: str, most: int = 12) -> list[str]:
    """The items of a list that a model wrote, without their bullets or numbers."""
    items = (re.sub(r"^\s*(?:[-*•]|\d+[.)])\s*", "", line).strip() for line in _THINKING.sub("", text).splitlines())
    return [item for item in items if item][:most]
