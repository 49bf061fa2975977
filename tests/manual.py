"""Reads the code blocks of the README and the docs."""

import pathlib
import re
import shlex

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def blocks(language, pages=PAGES):
    found = (pair for page in pages for pair in re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page], re.S | re.M))
    return [code for kind, code in found if kind == language]


def commands(pages=PAGES):
    """The words of each `comap` command that is meant to be typed. A synopsis has brackets or bars."""
    lines = (line for code in blocks("", pages) for line in code.replace("\\\n", "").splitlines())
    parts = (part.removeprefix(".venv/bin/") for line in lines for part in line.split(" && "))
    typed = (part for part in parts if part.startswith("comap ") and not re.search(r"[\[|]", part))
    return [shlex.split(part, comments=True)[1:] for part in typed]


def command(beginning):
    """The one command of the manual's that begins so."""
    first = beginning.split()
    (words,) = {tuple(words) for words in commands() if words[: len(first)] == first}
    return list(words)
