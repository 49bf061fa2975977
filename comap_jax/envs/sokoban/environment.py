"""Sokoban as an `Environment`."""

import dataclasses
from collections.abc import Sequence

from comap_jax.envs.protocol import NOTHING_HAPPENS, Environment, Immutable, Language, Observation
from comap_jax.envs.shared import checks
from comap_jax.envs.sokoban.levels import Levels
from comap_jax.envs.sokoban.rules import MOVES, Board, solution
from comap_jax.errors import UserError

#: The step limit leaves room for this many wasted moves.
_SPARE_MOVES = 3


def build(size: int = 6, boxes: int = 1, train_tasks: int = 20_000, test_tasks: int = 500) -> Environment:
    # The expert and the generator search every position, so larger levels would take them minutes.
    checks.whole_number("sokoban's size", size, 6, 10)
    checks.whole_number("sokoban's boxes", boxes, 1, 3)
    checks.whole_number("sokoban's train_tasks", train_tasks, 1, 1_000_000)
    checks.whole_number("sokoban's test_tasks", test_tasks, 1, 1_000_000)
    if boxes == 3 and size not in (7, 8):
        raise UserError("sokoban has three boxes only at size 7 or 8. Smaller rooms are too full, and larger too slow.")
    return Sokoban(Levels(size, boxes, size * (boxes + 1)), {"train": train_tasks, "test": test_tasks})


@dataclasses.dataclass(frozen=True)
class SokobanLanguage(Language):
    instructions = (
        "You play Sokoban: push every box onto a target. Boxes cannot be pulled. On the map, # is a wall, _ the floor, "
        "P you, X a box, O a target, * a box on a target and S you on a target. "
        "The commands are: up, down, left, right."
    )


class Sokoban(Immutable[Board]):
    language = SokobanLanguage()

    def __init__(self, levels: Levels, sizes: dict[str, int]) -> None:
        self._levels, self._sizes, self.step_limit = levels, sizes, levels.most_moves + _SPARE_MOVES

    def tasks(self, split: str) -> Sequence[str]:
        return checks.numbered_tasks("sokoban", split, self._sizes)

    def scene(self, task: str) -> str:
        return self._levels.layout(task)

    def reset(self, task: str) -> Observation:
        self._moment = None  # A reset that fails must not leave the previous game running.
        checks.split_and_number("sokoban", task, self._sizes)
        self._moment = self._levels.board(task)
        return self._seen(self._now.drawn())

    def step(self, action: str) -> Observation:
        move = self.language.canonical(action)
        if self._now.solved or move not in MOVES or (board := self._now.after(move)) is None:
            return self._seen(NOTHING_HAPPENS)
        self._moment = board
        return dataclasses.replace(self._seen(board.drawn()), reward=float(board.solved))

    def expert(self) -> str:
        """In a level that is lost, it makes the first move that it can."""
        return (solution(self._now) or self._seen("").admissible or tuple(MOVES))[0]

    def _seen(self, text: str) -> Observation:
        board = self._now
        return Observation(text, tuple(move for move, _ in board.successors()), done=board.solved, success=board.solved)
