"""ALFWorld's data folder: where the games are, and which of them count."""

import functools
import os
import re
from pathlib import Path

from comap_jax.envs.shared import needs
from comap_jax.envs.shared.pddl.game import read_game_file
from comap_jax.errors import UserError

SPLITS = ("train", "valid_seen", "valid_unseen")
RELEASE = "json_2.1.1"
_GAME = "game.tw-pddl"
#: The games of a split's folder.
GAMES = f"*/*/{_GAME}"
_SOLVABLE = re.compile(rb'[{,]\s*"solvable"\s*:\s*(\w+)')
_TAIL_BYTES = 4096
DEFAULT = "~/.cache/alfworld"


class Folder:
    """The games under `data_dir`, or else under ALFWORLD_DATA, or else where they are downloaded to."""

    def __init__(self, data_dir: str | os.PathLike[str] | None) -> None:
        given = data_dir or os.environ.get("ALFWORLD_DATA") or DEFAULT
        root = Path(given).expanduser().absolute()
        self.root = root / RELEASE if (root / RELEASE).is_dir() else root
        self.splits = tuple(split for split in SPLITS if (self.root / split).is_dir())
        games = (game for split in self.splits for game in (self.root / split).glob(GAMES))
        if (example := next(games, None)) is None:
            raise (UserError if data_dir else needs.Missing)(
                f"No ALFWorld games in {given}. Get them with `comap data fetch alfworld`, "
                f"or set ALFWORLD_DATA or data_dir to the folder that holds {RELEASE}."
            )
        self._example = example

    def tasks(self, split: str) -> tuple[str, ...]:
        if split not in self.splits:
            raise UserError(f"No split {split!r} in {self.root}. Choose from: {', '.join(self.splits)}.")
        return _list_tasks(self.root, split)

    def path(self, task: str) -> Path:
        parts = task.split("/")
        path = self.root / task / _GAME
        if len(parts) != 3 or parts[0] not in SPLITS or ".." in parts or not path.is_file():
            raise UserError(f"No task {task!r} in {self.root}. Take an id from env.tasks(split).")
        return path

    def put_command(self) -> str:
        """The template for putting things down, which changed between releases of the games."""
        return _put_command(self._example)


@functools.lru_cache(maxsize=16)
def _put_command(game: Path) -> str:
    return "move {} to {}" if '"move {o} to {r}"' in read_game_file(game)["grammar"] else "put {} in/on {}"


@functools.lru_cache(maxsize=16)
def _list_tasks(root: Path, split: str) -> tuple[str, ...]:
    games = (root / split).glob(GAMES)
    trials = {"/".join(game.parts[-4:-1]): game for game in games}
    # The benchmark leaves out ALFRED's tasks with slicing or movable receptacles.
    supported = (task for task in trials if "movable" not in task and "Sliced" not in task)
    return tuple(sorted(task for task in supported if _is_solvable(trials[task])))


def _is_solvable(game: Path) -> bool:
    # The flag is normally among the last keys, which saves parsing some 400 MB of JSON.
    with game.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        flag = _SOLVABLE.search(file.read())
    return flag[1] == b"true" if flag else bool(read_game_file(game).get("solvable"))
