"""Answers a sampler's requests from an OpenAI-compatible endpoint."""

import re
import zlib
from concurrent import futures

from comap_jax.envs.shared.chat import Endpoint, Messages
from comap_jax.errors import UserError
from comap_jax.models.tokenizer import Tokenizer, Tokens
from comap_jax.sampling.pages import spelt
from comap_jax.sampling.requests import Completion, Request


class RemoteSampler:
    """The `tokenizer` only measures text and marks turns. It need not be the endpoint's own."""

    def __init__(self, endpoint: Endpoint, tokenizer: Tokenizer, lanes: int) -> None:
        self._endpoint, self._tokenizer, self._lanes = endpoint, tokenizer, lanes
        self._waiting: list[Request] = []

    def submit(self, request: Request) -> None:
        if request.forced or request.max_tokens == 1:
            raise UserError("This method scores text or reads the refinement head, which an endpoint cannot do.")
        self._waiting.append(request)

    @property
    def load(self) -> float:
        return len(self._waiting) / self._lanes

    def advance(self) -> list[tuple[int, Completion]]:
        requests, self._waiting = self._waiting, []
        try:
            with futures.ThreadPoolExecutor(self._lanes) as threads:
                return list(zip((it.slot for it in requests), threads.map(self._complete, requests), strict=True))
        except ConnectionError as error:
            raise UserError(f"{error}. Once it answers, the same command resumes.") from error

    def _complete(self, request: Request) -> Completion:
        text, log_prob = self._endpoint.complete(
            as_messages(self._tokenizer, request.prompt),
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            seed=zlib.crc32(request.seed.encode()) >> 1,
            logprobs=self._endpoint.log_probs or None,
        )
        tokens = (*self._tokenizer.encode(text), self._tokenizer.end_of_turn)[: request.max_tokens]
        return Completion(tokens, (log_prob,) * len(tokens), p=0.0)


def as_messages(tokenizer: Tokenizer, prompt: Tokens) -> Messages:
    """A prompt, cut at its template's tokens. No text can spell those, so none can add a turn."""
    template = tokenizer.template
    lone = prompt[: len(template.before_lone_user)] == template.before_lone_user
    start = template.before_lone_user if lone else template.before_system
    body = spelt(prompt[len(start) : len(prompt) - len(template.before_generation)])
    between = template.before_first_user, template.before_user, template.before_assistant
    contents = re.split("|".join(re.escape(spelt(piece)) for piece in between), body)
    # A template need not mark roles. They alternate, and end with the user's.
    roles = ["system"] * (1 - len(contents) % 2) + ["user", "assistant"] * len(contents)
    turns = zip(roles, contents, strict=False)
    return [{"role": role, "content": tokenizer.decode(tuple(map(ord, content)))} for role, content in turns]
