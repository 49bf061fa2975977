"""A finished conversation's reward: the product of the official checks that its task names."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from comap_jax.envs.shared.chat import Chat, ask
from comap_jax.envs.tau2.conversation import AGENT, Called, Conversation, Said
from comap_jax.envs.tau2.domain import Domain
from comap_jax.envs.tau2.worlds import World, as_official

_JUDGING = "Read a customer service conversation and a claim about it. Answer Yes if the claim holds, or else No."


def score(conversation: Conversation, domain: Domain, judge: Chat) -> float:
    # The module that combines these three imports LiteLLM, which takes seconds in every worker.
    from tau2.evaluator.evaluator_action import ActionEvaluator
    from tau2.evaluator.evaluator_communicate import CommunicateEvaluator
    from tau2.evaluator.evaluator_env import EnvironmentEvaluator

    task, turns = conversation.task, conversation.turns
    if (criteria := task.evaluation_criteria) is None:
        return 1.0
    basis, rewards = {kind.value for kind in criteria.reward_basis}, []
    if basis & {"DB", "ENV_ASSERTION"}:
        # The evaluator replays calls and demands the same replies, but telecom's reads can show a random bill id.
        writes = list(_messages(turn for turn in turns if _writes(conversation.world, turn)))
        rewards.append(EnvironmentEvaluator.calculate_reward(lambda **_: domain.world(), task, writes).reward)
    for name, evaluator in {"ACTION": ActionEvaluator, "COMMUNICATE": CommunicateEvaluator}.items():
        if name in basis:
            rewards.append(evaluator.calculate_reward(task, list(_messages(turns))).reward)
    if "NL_ASSERTION" in basis and all(rewards):
        rewards.append(all(_holds(claim, turns, judge) for claim in criteria.nl_assertions or ()))
    return float(math.prod(rewards))


def _writes(world: World, turn: Said | Called) -> bool:
    if isinstance(turn, Said):
        return False
    tools = world.tools if turn.by == AGENT else world.user_tools
    return tools.has_tool(turn.call.name) and tools.tool_type(turn.call.name).value == "write"


def _messages(turns: Iterable[Said | Called]) -> Iterator[Any]:
    from tau2.data_model.message import AssistantMessage, ToolMessage, UserMessage

    for turn in turns:
        kind = AssistantMessage if turn.by == AGENT else UserMessage
        if isinstance(turn, Said):
            yield kind(role=turn.by, content=turn.text)
        else:
            call = as_official(turn.call, turn.by)
            yield kind(role=turn.by, tool_calls=[call])
            yield ToolMessage(role="tool", id=call.id, content=turn.reply, requestor=turn.by)


def _holds(claim: str, turns: Iterable[Said | Called], judge: Chat) -> bool:
    lines = (f"{t.by}: {t.text}" if isinstance(t, Said) else f"{t.by} calls {t.call}: {t.reply}" for t in turns)
    verdict = ask(judge, ("system", _JUDGING), ("user", "\n".join([*lines, f"\nClaim: {claim}"])))
    return re.findall(r"\b(yes|no)\b", verdict.lower())[:1] == ["yes"]
