"""Guesses a completion's next tokens from its context, so that one pass can check several.

A guess only saves time. Each token is still chosen from the model's own logits with its own random number, and those
after the first wrong guess are thrown away.
"""

import operator
from collections.abc import Sequence

#: A guess is looked up by the last few tokens written, and reaches this far.
_SUFFIXES, _REACH = (4, 2, 1), 64


def agreed(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items the two have in common before they first differ."""
    return [*map(operator.eq, first, second), False].index(False)


class Guesser:
    """All texts are `spelt` tokens. `expected` is what the completion is likely to resemble, token for token."""

    def __init__(self, prompt: str, expected: str) -> None:
        self.ahead, self._context, self._trust = expected, prompt, 1

    def follow(self, written: str, beyond: str) -> None:
        """Takes the tokens just written, and what the model chose after them where it had read a wrong guess."""
        self._context += written
        guessed, self.ahead = self.ahead[: len(written)], self.ahead[len(written) :]
        agreeing = sum(map(operator.eq, beyond, self.ahead))
        right = agreed(written, guessed)
        self._trust += right - 2 * (guessed != written) + (2 * agreeing - len(beyond))
        if self.ahead and self._trust >= 0:
            # A changed cell or word leaves the rest in place, and the model has just shown what else it will change.
            self.ahead, self._trust = beyond + self.ahead[len(beyond) :], min(self._trust, 3)
        else:
            self.ahead, self._trust = self._looked_up(), 0

    def _looked_up(self) -> str:
        for length in _SUFFIXES:
            if (found := self._context.rfind(self._context[-length:], 0, -1)) >= 0:
                return self._context[found + length : found + length + _REACH]
        return ""


class Odds:
    """Whether checking guesses pays, by how often they have been right. It never reads a clock, so runs repeat."""

    def __init__(self, cost: float) -> None:
        """`cost` is that of checking one more token, as a share of a plain step's."""
        self._cost, self._right, self._checked = cost, 16.0, 16.0

    def note(self, right: int, checked: int) -> None:
        self._right, self._checked = 0.95 * self._right + right, 0.95 * self._checked + checked

    def favour(self, guesses: list[int], width: int) -> bool:
        """`guesses` is how many tokens each lane would check."""
        chance = min(self._right / (self._checked + 1), 0.99)
        gained = sum(chance * (1 - chance**count) / (1 - chance) for count in guesses)
        return gained > self._cost * (width - 1) * len(guesses)
