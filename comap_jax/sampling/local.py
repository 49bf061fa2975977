"""A pretrained model that answers chat messages in this process. In an environment's worker, that is on the CPU."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from comap_jax.errors import UserError
from comap_jax.models import hub, qwen3
from comap_jax.models.execution import Execution
from comap_jax.models.pretrained import load_pretrained
from comap_jax.models.tokenizer import Tokenizer, Tokens
from comap_jax.sampling.requests import Request
from comap_jax.sampling.sampler import Batching, Sampler

# A piece costs the same however little of it is used, and most turns are short.
_BATCHING = Batching(slots=1, lanes=1, prefill_length=32, prefill_lanes=1)
#: Each length is compiled for, so a cache holds this many tokens, times a power of two.
_SHORTEST = 1024


@dataclasses.dataclass(frozen=True)
class LocalModel:
    #: A hub name or a folder.
    name: str = "Qwen/Qwen3-0.6B"
    temperature: ClassVar[float] = 0.0
    max_tokens: int = 256
    #: If this is set, a longer conversation loses its middle, with a warning. Otherwise each is read whole.
    context_length: int | None = None

    def __post_init__(self) -> None:
        if self.max_tokens < 1 or (self.context_length is not None and self.max_tokens > self.context_length // 2):
            raise UserError("LocalModel.max_tokens must lie between 1 and half of LocalModel.context_length.")

    def reply(self, messages: Sequence[Mapping[str, str]], seed: int = 0) -> str:
        prompt = (tokenizer := _loaded(self.name)[0]).conversation(messages)
        length = self.context_length or max(_SHORTEST, 1 << (len(prompt) + self.max_tokens).bit_length())
        sampler, room = _sampler(self.name, length), length - self.max_tokens
        if len(prompt) > room:
            warnings.warn(f"{self.name} reads {room} tokens: longer conversations lose their middle.", stacklevel=1)
            prompt = prompt[: room // 2] + prompt[room // 2 - room :]
        sampler.submit(Request(0, prompt, self.max_tokens, tokenizer.stops, self.temperature, seed=str(seed)))
        while not (finished := sampler.advance()):
            pass
        written: Tokens = tuple(token for token in finished[0][1].tokens if token not in tokenizer.stops)
        return tokenizer.decode(written).strip()


@functools.cache
def _loaded(name: str) -> tuple[Tokenizer, qwen3.Qwen3, dict[str, Any]]:
    """One copy serves every environment of a process."""
    tokenizer, (model, variables) = Tokenizer.load(hub.locate(name)), load_pretrained(name)
    params = variables["params"] | {"layers": qwen3.unstacked(variables["params"]["layers"])}
    model = model.clone(token_count=tokenizer.size, execution=Execution(scan=False))
    return tokenizer, model, {"params": params, "head": qwen3.initial_head(model.shape)}


@functools.cache
def _sampler(name: str, length: int) -> Sampler:
    return Sampler(*_loaded(name)[1:], _BATCHING, length)
