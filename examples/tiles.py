"""The eight puzzle: slide tiles into the gap until they are in order."""

import functools
import zlib
from collections.abc import Sequence

from comap_jax import envs

SOLVED = "12345678_"
#: Where the gap goes, by rows and columns.
MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
FEWEST_MOVES, MOST_MOVES = 4, 14


class Tiles(envs.Environment):
    """A task is a board, and one board in ten is kept for the test."""

    step_limit = MOST_MOVES + 4

    def tasks(self, split: str) -> Sequence[str]:
        boards = (board for board, moves in distances().items() if FEWEST_MOVES <= moves <= MOST_MOVES)
        return [board for board in boards if (zlib.crc32(board.encode()) % 10 == 0) == (split == "test")]

    def reset(self, task: str) -> envs.Observation:
        self.board = task
        return self.seen()

    def step(self, action: str) -> envs.Observation:
        if action not in (boards := following(self.board)):
            return envs.Observation("Nothing happens.", tuple(MOVES))
        self.board = boards[action]
        return self.seen()

    def seen(self) -> envs.Observation:
        won, rows = self.board == SOLVED, (self.board[start : start + 3] for start in (0, 3, 6))
        return envs.Observation("\n".join(rows), tuple(MOVES), reward=float(won), done=won, success=won)

    def expert(self) -> str:
        boards = following(self.board)
        return min(boards, key=lambda move: distances()[boards[move]])

    def snapshot(self) -> str:
        return self.board

    def restore(self, saved: str) -> None:
        self.board = saved


def following(board: str) -> dict[str, str]:
    row, column = divmod(board.index("_"), 3)
    cells = {move: (row + down, column + right) for move, (down, right) in MOVES.items()}
    tiles = {move: board[3 * r + c] for move, (r, c) in cells.items() if 0 <= r < 3 and 0 <= c < 3}
    return {move: board.translate(str.maketrans(f"{tile}_", f"_{tile}")) for move, tile in tiles.items()}


@functools.cache
def distances() -> dict[str, int]:
    """The fewest moves that solve each board."""
    found, queue = {SOLVED: 0}, [SOLVED]
    for board in queue:
        for ahead in following(board).values():
            if ahead not in found:
                found[ahead] = found[board] + 1
                queue.append(ahead)
    return found
