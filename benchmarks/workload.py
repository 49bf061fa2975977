"""The reference workload. Every contender imports this, so it needs nothing but the standard library."""

import contextlib
import dataclasses
import json
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclasses.dataclass(frozen=True)
class Workload:
    """Every decision drafts, predicts, reflects and refines, and then executes its draft. Training scores three
    things a decision: the draft, the refined action, and the observation."""

    model: str = SMOLLM2
    episodes: int = 16
    decisions: int = 12
    #: Of the episodes, how many our trainer is timed on.
    trained_episodes: int = 4
    opening: int = 350
    draft: int = 12
    prediction: int = 36
    instruction: int = 16
    refined: int = 12
    observation: int = 36
    rank: int = 8
    temperature: float = 0.7
    #: This many episodes have the same opening.
    group: int = 1
    #: Messages are cut from a game's real transcripts. Otherwise they are random tokens.
    real_text: bool = False

    def history(self, decision: float) -> int:
        return round(self.opening + decision * (self.draft + self.observation))

    def calls(self) -> list[tuple[str, int, int]]:
        """The role, prompt length and new tokens of a decision's calls, at the mean length of a history.

        Reading the history again costs at least linearly in its length, so this is fair to peers that do.
        """
        history = self.history((self.decisions - 1) / 2)
        return [
            ("policy", history, self.draft),
            ("world_model", history + self.draft, self.prediction),
            ("policy", history + self.draft + self.prediction + self.instruction, self.refined),
        ]


def tokens(count: int, seed: object = 0, vocabulary: int = 500) -> list[int]:
    return random.Random(str(seed)).choices(range(10, vocabulary), k=count)


class Stopwatch(dict[str, float]):
    @contextlib.contextmanager
    def time(self, name: str, per: float = 1) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self[name] = (time.perf_counter() - began) / per


def serve(measure: Callable[..., dict[str, Any]]) -> None:
    """Runs a contender on the workload and options in its arguments, and prints its figures as the last line."""
    print(json.dumps(measure(Workload(**json.loads(sys.argv[1])), **json.loads(sys.argv[2]))))
