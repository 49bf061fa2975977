"""What customers order, by team, and what they write, by kind of problem."""

import tomllib
from pathlib import Path

_WORDS = tomllib.loads(Path(__file__).with_name("words.toml").read_text(encoding="utf-8"))
SPLITS = ("train", "valid", "test")
TEAMS, PROBLEMS = tuple(_WORDS["items"]), tuple(_WORDS["complaints"])


def items(team: str, split: str) -> list[str]:
    return list(_WORDS["items"][team][split])


def complaints(problem: str, split: str) -> list[str]:
    return list(_WORDS["complaints"][problem][split])
