"""What a sampler is asked, what it answers, and a request's progress in between."""

import dataclasses
import random
from collections.abc import Callable, Hashable

from comap_jax.models.tokenizer import Tokens
from comap_jax.sampling.pages import Page, spelt


@dataclasses.dataclass(frozen=True)
class Request:
    """A prompt to continue. Whatever start of it the cache still holds, from any request, is not read again."""

    slot: int
    prompt: Tokens
    max_tokens: int
    stops: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_p: float = 1.0
    seed: str = ""
    #: The first tokens to write, whatever the model prefers. This is how a given text is scored.
    forced: Tokens = ()
    #: Also return the likeliest tokens at each position.
    alternatives: bool = False
    #: Whose adapters to use, in a sampler that has several.
    role: str = ""
    #: For a request of one token: its `alternatives` are these tokens, each with its logit.
    among: Tokens = ()
    #: Is shown the tokens so far, as they are written.
    watch: Callable[[Tokens], None] | None = None

    def question(self, adapter: int) -> Hashable:
        """All that decides its completion, or None if chance has a part."""
        if self.temperature:
            return None
        return adapter, self.prompt, self.max_tokens, self.stops, self.forced, self.alternatives, self.among


@dataclasses.dataclass(frozen=True)
class Completion:
    """The sampled ids, with the stop token if one came, and the refinement head's p after the prompt."""

    tokens: Tokens
    log_probs: tuple[float, ...]
    p: float
    #: If they were asked for, the likeliest tokens at each position, each with its log-probability.
    alternatives: tuple[dict[int, float], ...] = ()


class Progress:
    def __init__(self, request: Request, adapter: int) -> None:
        self.request, self.adapter = request, adapter
        #: The prompt's last token is left to a writing call, which alone computes logits.
        self.to_read = spelt(request.prompt[:-1])
        self.pages: list[Page] = []
        self.numbers: list[int] = []
        self.cached = 0
        self.tokens: list[int] = []
        self.log_probs: list[float] = []
        self.alternatives: list[dict[int, float]] = []
        self.p = 0.0
        #: One for each token. A burst that ends early leaves those it did not use to the next call.
        self._uniforms, self._random = list[float](), random.Random(request.seed) if request.temperature else None

    def row(self, width: int) -> tuple[list[int], list[float]]:
        """Its lane of a call that writes up to `width` tokens. A burst knows only one of its stops."""
        request, written, blank = self.request, len(self.tokens), [0] * width
        read = [self.tokens[-1] if written else request.prompt[-1], *blank[1:]]
        forced = [*request.forced[written : written + width], *[-1] * width][:width]
        while self._random and len(self._uniforms) < written + width:
            self._uniforms.append(self._random.random())
        count = min(width, request.max_tokens - written) if width > 1 else 1
        whole = [self.cached, count, self.adapter, request.alternatives, max(request.stops, default=-1), *read, *forced]
        return whole, [request.temperature, request.top_p, *(self._uniforms[written : written + width] or blank)]

    def accept(self, tokens: list[int], log_probs: list[float]) -> int:
        """Keeps what its lane wrote, as far as the first of its stops, and returns how many tokens that is."""
        count = 1
        while count < len(tokens) and tokens[count] >= 0 and tokens[count - 1] not in self.request.stops:
            count += 1
        self.tokens += tokens[:count]
        self.log_probs += log_probs[:count]
        self.cached += count
        if self.request.watch:
            self.request.watch(tuple(self.tokens))
        return count

    @property
    def is_finished(self) -> bool:
        return self.tokens[-1] in self.request.stops or len(self.tokens) >= self.request.max_tokens
