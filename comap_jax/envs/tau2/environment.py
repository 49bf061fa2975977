"""τ²-bench's official domains as an `Environment`."""

import dataclasses
from collections.abc import Sequence

from comap_jax.envs.protocol import Environment, Immutable, Observation
from comap_jax.envs.shared import chat, checks
from comap_jax.envs.shared.calls import Call
from comap_jax.envs.tau2.conversation import AGENT, Conversation
from comap_jax.envs.tau2.customer import Customer, leaves
from comap_jax.envs.tau2.domain import Domain, find
from comap_jax.envs.tau2.expert import next_action
from comap_jax.envs.tau2.language import DONE, MALFORMED, SAY, Tau2Language
from comap_jax.envs.tau2.scoring import score
from comap_jax.errors import UserError

_GREETING = "Hi! How can I help you today?"
_OVER = "The conversation is over."


def build(
    domain: str = "retail",
    user: chat.Chat | None = None,
    judge: chat.Chat | None = None,
    data_dir: str | None = None,
    seed: int = 0,
) -> Environment:
    found, user = find(domain, data_dir), chat.require(user, "user")
    if not isinstance(seed, int):
        raise UserError(f"tau2's seed must be a whole number, not {seed!r}.")
    return Tau2(found, Customer(user, found, seed), user if judge is None else chat.require(judge, "judge"))


class Tau2(Immutable[Conversation]):
    #: The official limit is 200 messages, and a step is two.
    step_limit = 100

    def __init__(self, domain: Domain, customer: Customer, judge: chat.Chat) -> None:
        self.language, self.revision = Tau2Language.of(domain.world()), domain.revision
        self._domain, self._customer, self._judge = domain, customer, judge

    def tasks(self, split: str) -> Sequence[str]:
        checks.among("tau2", "split", split, self._domain.splits)
        return self._domain.splits[split]

    def reset(self, task: str) -> Observation:
        self._moment = None  # A reset that fails must not leave the previous game running.
        official = self._domain.task(task)
        greeted = Conversation(official, self._domain.world(official)).saying(AGENT, _GREETING)
        self._moment = self._customer.answer(greeted)
        return Observation(f"Customer: {self._moment.last_words}")

    def step(self, action: str) -> Observation:
        conversation = self._now
        if conversation.over:
            return Observation(_OVER, done=True)
        match Call.read(action):
            case Call(name, _) if name == DONE:
                return self._end(conversation, _OVER)
            case Call(name, {"text": str(text)}) if name == SAY and text.strip():
                conversation = self._customer.answer(conversation.saying(AGENT, text))
                reply = f"Customer: {conversation.last_words}"
                if leaves(reply):
                    return self._end(conversation, reply)
            case Call(name, _) as call if name != SAY:
                conversation = conversation.calling(AGENT, call)
                reply = conversation.last_words
            case _:
                reply = MALFORMED
        self._moment = conversation
        return Observation(reply)

    def expert(self) -> str:
        return next_action(self._now)

    def _end(self, conversation: Conversation, text: str) -> Observation:
        reward = score(conversation, self._domain, self._judge)
        self._moment = dataclasses.replace(conversation, over=True)
        return Observation(text, reward=reward, done=True, success=reward == 1)
