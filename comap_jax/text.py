"""Text from a model or an environment, made safe to show."""

import re

# Control characters, and those that reorder the text around them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
#: A thing's name with its number, such as "mug 2".
NUMBERED = re.compile(r"[^\W\d]+ \d+\b")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def verb_of(action: str) -> str:
    return action.partition(" ")[0].partition("[")[0]
