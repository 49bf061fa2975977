"""A step's reward and whether it ends the episode, as the few words that a world model writes of them."""

import re
from typing import NamedTuple, Self

from comap_jax.envs.protocol import Observation

#: Enough for a word, and a number such as -1.23e-05 a character at a time.
ENDING_TOKENS = 12
_WRITTEN = re.compile(r"\W*(on|won|lost)\b(?:\s+([-+]?\d{1,12}(?:\.\d*)?(?:e[-+]?\d{1,2}\b)?))?", re.IGNORECASE)


class Ending(NamedTuple):
    reward: float = 0.0
    done: bool = False
    success: bool = False

    @classmethod
    def of(cls, seen: Observation) -> Self:
        return cls(float(seen.reward), bool(seen.done) and not seen.out_of_steps, bool(seen.success))

    @classmethod
    def read(cls, text: str) -> Self:
        """Text that cannot be read says that the episode goes on."""
        if not (written := _WRITTEN.match(text)):
            return cls()
        return cls(float(written[2] or 0), written[1].lower() != "on", written[1].lower() == "won")

    @property
    def lost(self) -> bool:
        """The episode is over, and this step earned nothing."""
        return self.done and not self.success and self.reward <= 0

    def __str__(self) -> str:
        word = "won" if self.success else "lost" if self.done else "on"
        return f"{word} {self.reward:.3g}" if self.reward else word
