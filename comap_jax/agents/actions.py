"""Finds the command in what a model wrote."""

import re

_THINKING = re.compile(r"<think>.*?(?:</think>|$)", re.DOTALL)
_LABEL = re.compile(r"\baction\**\s*:\**", re.IGNORECASE)


def parse_action(text: str) -> str:
    """The first line after the last "Action:", or of the whole text, without any think block or quoting."""
    lines = _LABEL.split(_THINKING.sub("", text))[-1].strip().splitlines()
    return lines[0].strip().removeprefix(">").strip(" \t`") if lines else ""
