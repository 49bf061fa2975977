"""A model that plays a part in an environment: a user, a judge or a tool."""

import dataclasses
import functools
import json
import os
import re
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, runtime_checkable

from comap_jax.envs.shared import needs
from comap_jax.envs.shared.replies import split_thinking
from comap_jax.errors import UserError

#: Each has a `role` ("system", "user" or "assistant") and its `content`.
Messages = Sequence[Mapping[str, str]]
#: The statuses below 500 that the client retries.
_PASSING = (408, 409, 429)
#: A served Qwen3 thinks unless it is told not to, and a short reply would be all thought.
_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
#: What replaces a field that a server refuses. The older name goes first: a server may ignore the newer in silence.
_INSTEAD = dict.fromkeys(("chat_template_kwargs", "temperature", "top_p", "seed")) | {
    "max_tokens": "max_completion_tokens"
}
_UNSUPPORTED = re.compile(r"unsupported|unknown|unrecognized|unexpected|not (?:support|permitted)", re.IGNORECASE)


@runtime_checkable
class Chat(Hashable, Protocol):
    def reply(self, messages: Messages, seed: int = 0) -> str: ...


def require(chat: object, option: str) -> Chat:
    """`chat`, if it can play the part that this option of an environment names."""
    if isinstance(chat, type) or not isinstance(chat, Chat):
        raise UserError(
            f"The option {option} needs a model, not {chat!r}. Write `Env.{option} = @LocalModel()` or "
            f"`Env.{option} = @Endpoint()`, or pass a hashable object with reply(messages, seed)."
        )
    return chat


@functools.lru_cache(maxsize=2**14)
def ask(chat: Chat, *turns: tuple[str, str], seed: int = 0) -> str:
    """The reply to these (role, content) turns. It is remembered, so a restored game replays exactly and for free."""
    return chat.reply([{"role": role, "content": content} for role, content in turns], seed)


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """Any server of OpenAI's chat completions. It has no default address."""

    url: str = ""
    model: str = ""
    #: The environment variable that holds the key, which is never written to a config.
    key_variable: str = "OPENAI_API_KEY"
    temperature: ClassVar[float] = 0.0
    max_tokens: int = 256
    timeout: float = 60.0
    retries: ClassVar[int] = 3
    #: Ask for log-probabilities, which a method that gates on confidence needs. Not every server gives them.
    log_probs: bool = False
    #: More fields for every request, which override ours, as the text of a JSON object.
    extra_body: str = "{}"

    def __post_init__(self) -> None:
        if not (self.url.startswith(("http://", "https://")) and self.model):
            raise UserError("Set Endpoint.url, such as 'http://127.0.0.1:8000/v1', and Endpoint.model.")
        if self.timeout <= 0 or self.max_tokens < 1:
            raise UserError("An Endpoint needs timeout > 0 and max_tokens >= 1.")
        try:
            json.loads(self.extra_body).keys()
        except (ValueError, AttributeError) as error:
            raise UserError(f"Endpoint.extra_body must be a JSON object, not {self.extra_body!r}.") from error
        needs.packages("endpoint", "openai")

    def reply(self, messages: Messages, seed: int = 0) -> str:
        return self.complete(messages, temperature=self.temperature, max_tokens=self.max_tokens, seed=seed)[0]

    def complete(self, messages: Messages, **options: Any) -> tuple[str, float]:
        """The reply, and its tokens' mean log-probability or else 0. A fault that may pass is a `ConnectionError`."""
        given = {name: value for name, value in options.items() if value is not None}
        answer = self._post(messages, _NO_THINKING | given)
        if not getattr(answer, "choices", None):
            raise UserError(f"{self.url} did not answer with a chat completion. Its address usually ends in /v1.")
        first = answer.choices[0]
        text = split_thinking(first.message.content or "")[1].strip()
        if not text and first.finish_reason == "length" and _thought(answer):
            raise UserError(
                f"{self.model} spent its {given.get('max_tokens')} tokens on thinking, with no reply. Turn that off "
                """with the server's own field, as in Endpoint.extra_body = '{"reasoning_effort": "none"}', or raise """
                "the limit: Endpoint.max_tokens for a part in an environment, or Prompting's for the agent."
            )
        log_probs = [token.logprob for token in getattr(first.logprobs, "content", None) or ()]
        return text, sum(log_probs) / (len(log_probs) or 1)

    def _post(self, messages: Messages, fields: Mapping[str, Any]) -> Any:
        """Servers disagree on a few fields. One that is refused by name is replaced or left out from then on."""
        import openai

        named = ((_INSTEAD[name] if name in _refused(self) else name, value) for name, value in fields.items())
        body, extra = {name: value for name, value in named if name}, json.loads(self.extra_body)
        try:
            return _client(self).chat.completions.create(model=self.model, messages=messages, extra_body=body | extra)
        except (openai.APIConnectionError, openai.APIStatusError) as error:
            if (status := getattr(error, "status_code", 500)) >= 500 or status in _PASSING:
                raise ConnectionError(f"{self.url} failed {self.retries + 1} times: {error}") from error
            ours = (_INSTEAD.keys() & body.keys()) - extra.keys()
            said = f"{error} {error.body}"
            unknown = {name for name in ours if name in said and _UNSUPPORTED.search(said)}
            if status not in (400, 422) or not unknown:
                raise UserError(
                    f"{self.url} refused a request ({error}). "
                    f"Check Endpoint.url, Endpoint.model and {self.key_variable}."
                ) from error
        for name in sorted(unknown & {"temperature", "top_p", "seed"}):
            warnings.warn(f"{self.model} refuses our {name}, so it samples with its own.", stacklevel=2)
        _refused(self).update(unknown)
        return self._post(messages, fields)


def _thought(answer: Any) -> bool:
    """Whether a reply shows thinking: in its text, in vLLM's or DeepSeek's field, or in OpenAI's count of tokens."""
    message, counts = answer.choices[0].message, getattr(answer.usage, "completion_tokens_details", None)
    apart = any(getattr(message, name, None) for name in ("reasoning", "reasoning_content"))
    return bool(apart or split_thinking(message.content or "")[0] or getattr(counts, "reasoning_tokens", 0))


@functools.cache
def _refused(endpoint: Endpoint) -> set[str]:
    return set()


@functools.cache
def _client(endpoint: Endpoint) -> Any:
    import openai

    key = os.environ.get(endpoint.key_variable) or "none"
    return openai.OpenAI(base_url=endpoint.url, api_key=key, timeout=endpoint.timeout, max_retries=endpoint.retries)
