"""The arrays that the train step reads, and the examples that they are made from."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from comap_jax.data.prompts import Prompt
from comap_jax.models.tokenizer import Tokens

if TYPE_CHECKING:
    Array = Any
else:
    #: NumPy's on the host, and JAX's within the step.
    Array = np.ndarray | jax.Array

#: Targets are scored this many to a row at a time, and a row's length is a multiple of it.
CHUNK = 64


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    """Tokens to score after a prompt."""

    prompt: Prompt
    tokens: Tokens
    #: The term's own number: an advantage, or a label.
    value: float = 0.0
    #: The tokens' log-probabilities when they were sampled, and the temperature that scaled them.
    log_probs: tuple[float, ...] = ()
    temperature: float = 1.0
    #: Each token's weight in the term's mean.
    weight: float = 1.0
    #: What the term's teacher reads in place of `prompt`, before the same tokens.
    teacher_prompt: Prompt | None = None
    #: What each token adds to the denominator of that mean, if not its weight.
    tally: float | None = None
    #: If the sampler was held to listed actions: for each token, those that it chose among.
    allowed: tuple[Tokens, ...] = ()


class Trees(NamedTuple):
    """Trees of tokens laid out depth first. A token's descendants stop before index `ends`."""

    tokens: Int[Array, "*rows length"]
    positions: Int[Array, "*rows length"]
    ends: Int[Array, "*rows length"]

    @classmethod
    def padding(cls, length: int) -> "Trees":
        zeros = np.zeros(length, np.int32)
        return cls(zeros - 1, zeros, np.arange(1, length + 1, dtype=np.int32))


class Targets(NamedTuple):
    """A term's targets, padding last. `token` is predicted from the hidden state at index `source`."""

    source: Int[Array, "*rows targets"]
    teacher_source: Int[Array, "*rows targets"]
    token: Int[Array, "*rows targets"]
    weight: Float[Array, "*rows targets"]
    value: Float[Array, "*rows targets"]
    log_prob: Float[Array, "*rows targets"]
    temperature: Float[Array, "*rows targets"]
    tally: Float[Array, "*rows targets"]
    #: 1 at an example's first token.
    first: Int[Array, "*rows targets"]
    #: The number of the row's menu that the token was chosen from, or 0 for the whole vocabulary.
    menu: Int[Array, "*rows targets"]

    @property
    def example(self) -> Int[Array, "*rows targets"]:
        """The number of each target's example within its row."""
        return self.first.cumsum(-1)

    @classmethod
    def padding(cls, length: int) -> "Targets":
        index, zero = np.zeros(length, np.int32), np.zeros(length, np.float32)
        return cls(index, index, index, zero, zero, zero, zero + 1, zero, index, index)


class Menus(NamedTuple):
    """Sets of tokens, end to end. A menu's number is 1 more than the index at which it starts. Padding has -1."""

    number: Int[Array, "*rows length"]
    token: Int[Array, "*rows length"]

    @classmethod
    def padding(cls, length: int) -> "Menus":
        return cls(np.full(length, -1, np.int32), np.zeros(length, np.int32))


class Rows(NamedTuple):
    """What one set of weights trains on. `targets` and `teachers` are keyed by the name of a term."""

    trees: Trees
    targets: dict[str, Targets]
    teachers: dict[str, Trees]
    menus: Menus


#: Rows for each set of weights, shaped [micro-batches, rows, length], the empty rows last.
Batch = dict[str, Rows]
