"""Finds the command, or the list, in what a model wrote."""

import re
from typing import NamedTuple

from comap_jax.envs.shared.replies import split_thinking, unquoted

_LABEL = r"(?P<bold>\*\*)?\baction(?: \d+)?(?P<closed>\*\*)?[ \t]*:(?(bold)(?(closed)|(?P<shut>\*\*)?))"
_TAG = r"<(?P<tag>action|answer|tool_call)>"
#: What announces an action, the surest first: at the start of a line, at that of a sentence, and anywhere.
_MARKS = [
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (
        rf"^[ \t>#`-]*{_LABEL}|(?:^[ \t]*|(?=<\w+>.*</(?:action|answer|tool_call)>)){_TAG}",
        rf"(?<=[.!?])[ \t]+(?:{_LABEL}|{_TAG})",
        rf"{_LABEL}|{_TAG}",
    )
]
_CALL = r"(?:[\w.]+[(\[]|\{)"
#: A line that is a command and not prose: a call, or a first line in lower case. All that it holds is its argument.
_COMMAND = re.compile(rf"^[ \t>`]*{_CALL}.*|\A[\s>]*`?(?!(?:thought|action)[ \d]*:)[a-z].*", re.MULTILINE)
_OBSERVATION = re.compile(r"^[ \t*]*observation[ \d*]*:", re.IGNORECASE | re.MULTILINE)
_THOUGHT = re.compile(r"^[ \t*`]*thought[ \d*]*:\**", re.IGNORECASE | re.MULTILINE)
_FENCED = re.compile(r"^[ \t]*```(?:[\w+-]*[ \t]*\n)?(.+?)```[ \t]*$", re.DOTALL | re.MULTILINE)
_WRAPPED = re.compile(r"(`+|\*\*)(.+)\1\.?")
_BULLET = re.compile(r"^\s*(?:[-*•]|\d+[.)])(?![\d*])")
_BOXED = "\\boxed{"


class Reply(NamedTuple):
    thought: str
    action: str
    #: Further lines where the action is, which are not played.
    rest: str


def split_reply(text: str) -> Reply:
    """The action is the first line after the first "Action:" or tag, else in a code fence or the last \\boxed{},
    else of the whole text. A think block never holds it, nor does what follows an observation that was made up."""
    thoughts, said = split_thinking(text.replace("\r\n", "\n"))
    end = observed.start() if (observed := _OBSERVATION.search(said)) else len(said)
    before, action = _announced(said[:end]) or ("", "")
    if action:
        action += said[end:] if said[:end].endswith(action) else ""
    elif re.fullmatch(r"\s*.*[^.!?\s]\s*", said[:end]) and not _THOUGHT.search(said[:end]):
        action = said
    else:
        before, action = _announced(said) or ("", said)
    action = action.strip()
    # A call goes on until its brackets close.
    length = _closed_at(action) if re.match(_CALL, action) else 0
    first, _, rest = (re.sub(r"\s*\n\s*", " ", action[:length]) + action[length:]).partition("\n")
    first = first.strip().removeprefix(">").strip()
    thought = " ".join(_THOUGHT.sub("", "\n".join([*thoughts, before])).strip(" \n*`").split())
    return Reply(thought, wrapped[2] if (wrapped := _WRAPPED.fullmatch(first)) else first, rest.strip(" \n`"))


def _announced(said: str) -> tuple[str, str] | None:
    """What comes before an action that is marked as one, and the text from there to the mark's end."""
    prose = _prose(said)
    if mark := next(filter(None, (pattern.search(prose) for pattern in _MARKS)), None):
        before, after = said[: mark.start()], said[mark.end() :].lstrip(" \t")
        if tagged := re.match(_TAG, after, re.IGNORECASE):
            after = after[tagged.end() :]
        if (tag := (tagged or mark)["tag"]) and (end := re.search(f"</{tag}>", unquoted(after), re.IGNORECASE)):
            after = after[: end.start()]
        elif mark["bold"] and not (mark["closed"] or mark["shut"]):
            after = re.sub(r"\*\*[ \t]*$", "", after, count=1, flags=re.MULTILINE)
        elif ticks := re.search("`+", mark[0]):
            after = after.rstrip().removesuffix(ticks[0])
        return before, fenced[1] if (fenced := _FENCED.match(after.lstrip())) else after
    if fenced := _FENCED.search(said):
        return said[: fenced.start()], fenced[1]
    if (start := prose.rfind(_BOXED)) >= 0 and (length := _closed_at(said[start:])):
        return said[:start], said[start + len(_BOXED) : start + length - 1]
    return None


def _prose(said: str) -> str:
    """The text at the same length, without its commands and quotations."""
    return _COMMAND.sub(lambda match: re.sub(".", "_", match[0]), unquoted(said))


def _closed_at(text: str) -> int:
    """The length up to the bracket that closes the first one, or 0."""
    depth = 0
    for bracket in re.finditer(r"([(\[{])|[)\]}]", unquoted(text)):
        if not (depth := depth + (1 if bracket[1] else -1)):
            return bracket.end()
    return 0


def parse_action(text: str, move: str = "") -> str:
    """If the action holds no `move`, the last line that does takes its place."""
    action, lines = split_reply(text).action, split_thinking(text)[1].splitlines()[::-1] if move else ()
    return next((line.strip() for line in (action, *lines) if re.search(move, line)), action) if move else action


def names_an_action(text: str) -> bool:
    """Whether a thought has given way to its action, and does not merely speak of one."""
    return any(pattern.search(_prose(text)) for pattern in _MARKS[:2])


def listed(text: str, most: int = 12) -> list[str]:
    """The items of a list that a model wrote, without their bullets or numbers."""
    items = (_BULLET.sub("", line).strip() for line in split_thinking(text)[1].splitlines())
    return [item for item in items if item][:most]
