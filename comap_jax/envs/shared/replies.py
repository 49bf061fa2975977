"""Tells a model's think blocks from the rest of its reply, which may quote their marks."""

import re

_QUOTED = re.compile(r'"(?:[^"\\\n]|\\.)*+"')
_BLOCK = re.compile(r"^[ \t]*<think>(.*?)(?:</think>|\Z)", re.DOTALL | re.MULTILINE)
#: The end of a block that the prompt opened. It starts a line, ends one before the answer, or follows plain prose.
_CLOSE = re.compile(
    r"^[ \t]*</think>|</think>(?=[ \t]*\n\s*+(?!Observation)\S)"
    r"|^(?=[A-Z])(?![\w.]*[(\[])(?:(?!(?i:action)[ \d*]*[:>]|<answer>|\\boxed).)*?</think>",
    re.MULTILINE,
)


def unquoted(text: str) -> str:
    """The text at the same length, with whatever stands in double quotes blanked out."""
    return _QUOTED.sub(lambda match: "_" * len(match[0]), text)


def split_thinking(text: str) -> tuple[list[str], str]:
    """What each think block holds, and all else. A block starts a line, and an unclosed one runs to the end."""
    opened = []
    if (close := _CLOSE.search(unquoted(text))) and not _BLOCK.search(text, 0, close.end()):
        opened, text = [text[: close.end()].removesuffix("</think>")], text[close.end() :]
    return opened + _BLOCK.findall(text), _BLOCK.sub("", text)
