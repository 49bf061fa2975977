"""Passes over the policy's drafts that would be refused or lead nowhere, for the likeliest that would not."""

import dataclasses
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import ClassVar

from comap_jax.agents.agent import Agent, Turn
from comap_jax.data.episode import Step, Text
from comap_jax.data.history import History, command
from comap_jax.envs.near_misses import NearMisses, renamings
from comap_jax.envs.protocol import Facts, Observation
from comap_jax.objectives.policy import NO_OP
from comap_jax.objectives.world import NEAR_MISSES
from comap_jax.world_models.beliefs import Beliefs, believe

#: How many actions are drafted for a decision, and for the one after it.
_DRAFTED, _DRAFTED_AHEAD = 8, 3
#: What a draft is worth, from the least.
_REPEATED, _REFUSED, _ACCEPTED, _LEADS_ON = range(4)
#: The replies that an action may get after a history, of which the first is likeliest. There are none if it is
#: refused or fatal. An empty one is worth having whatever it says.
_Replies = Callable[[History, Text], Awaitable[list[str]]]


@dataclasses.dataclass(frozen=True)
class Screen:
    """The world model says what each would bring. While collecting the game does, and both models learn from that."""

    #: A refusal is believed only if it is this likely. Half of the verdicts learnt are refusals, and few drafts are.
    sure: ClassVar[float] = 0.8

    @property
    def collector(self) -> Agent:
        return Probing()

    async def decide(self, turn: Turn) -> Step:
        earlier, beliefs = replies_so_far(turn), turn.beliefs

        async def foresee(history: History, action: Text) -> list[str]:
            """What a small world model writes of a place that it has seen is less true than what was seen there."""
            foreseen = await turn.predict(history, action)
            recalled = [earlier[action.text]] if action.text in earlier else []
            if turn.language.refuses(foreseen.text):
                return [] if math.exp(sum(foreseen.log_probs)) >= self.sure else [*recalled, ""]
            return recalled if recalled and still_holds(recalled[0], beliefs) else [*recalled, foreseen.text]

        async def allows_the_draft(action: Text, reply: str) -> bool:
            its = await foresee(turn.history, action) and await foresee(_after(turn.history, action, reply), drafted)
            return bool(its and its[0]) and _is_news(its[0], beliefs.after(reply).known, beliefs)

        drafted = command(turn.history, first := await turn.policy.draft(turn.history))
        back = None if await foresee(turn.history, drafted) else await way_back(turn, allows_the_draft)
        action = back or (await sift(turn, first, foresee))[1]
        return Step(action, first, await turn.predict(turn.history, drafted), revised=action != drafted)


@dataclasses.dataclass(frozen=True)
class Probing:
    """Tries each draft for real, and takes it back. The one that is played stands as the draft."""

    sees_the_future: ClassVar[bool] = True

    async def decide(self, turn: Turn) -> Step:
        first, legal, prompts = (
            await turn.policy.draft(turn.history),
            turn.scratch.get("legal", ()),
            turn.history.prompts,
        )
        seen: dict[tuple[str, ...], Observation] = {}

        async def probe(*actions: str) -> Observation:
            assert turn.probe
            seen[actions] = seen.get(actions) or await turn.probe(actions)
            return seen[actions]

        async def replies(history: History, action: Text) -> list[str]:
            reply = await probe(*(it for it, _ in history.past[len(turn.history.past) :]), action.text)
            if reply.success or reply.reward > 0:
                return [""]
            return [] if reply.done or turn.language.refuses(reply.text) else [reply.text]

        draft, action, leads_on = await sift(turn, first, replies)
        turn.scratch["legal"] = (await probe(action.text)).admissible
        misses = NearMisses([action.text, *(it for it, _ in turn.history.past)], turn.policy.seed)
        for miss in (*misses.draw(legal, 1), *misses.pairs(legal, 1)) if legal else ():
            await probe(miss)
        now = {actions[0]: reply.text for actions, reply in seen.items() if len(actions) == 1}
        verdicts = [(prompts.action(it).ids, prompts.observation(text).ids[0]) for it, text in now.items()]
        step = Step(action, draft, overruled=draft != first).with_extra(NEAR_MISSES, verdicts)
        return step if leads_on else step.with_extra(NO_OP, True)


def replies_so_far(turn: Turn) -> dict[str, str]:
    """The latest reply to each action that the game has accepted."""
    return {action: reply for action, reply in turn.history.past if not turn.language.refuses(reply)}


def still_holds(reply: str, beliefs: Beliefs) -> bool:
    """An earlier reply may bring back one fact, such as where the player is. If it brings more, things have changed."""
    return len(beliefs.after(reply).known - beliefs.known) <= 1


async def way_back(turn: Turn, helps: Callable[[Text, str], Awaitable[bool]]) -> Text | None:
    """The newest of the earlier actions that `helps`, given its reply then, and has not been played from here."""
    known, played = turn.beliefs.known, turn.scratch.setdefault("played", set())
    for text, reply in reversed(replies_so_far(turn).items()):
        if (known, text) not in played and await helps(action := turn.history.prompts.action(text), reply):
            played.add((known, text))
            return action
    return None


async def sift(turn: Turn, first: Text, replies: _Replies) -> tuple[Text, Text, bool]:
    """The likeliest draft that leads on, its action, and True. Failing that, the likeliest of the next best.

    An action leads on if its reply holds a fact that the episode has never held, or if it opens the way for the
    policy's next such action. To play one again from the same beliefs is worst.
    """
    history, beliefs, played = turn.history, turn.beliefs, turn.scratch.setdefault("played", set())

    async def opens_the_way(action: Text, reply: str) -> bool:
        after = _after(history, action, reply)
        async for _, then in turn.policy.ranked(after, _DRAFTED_AHEAD):
            if (its := await replies(after, then)) and _is_news(its[0], beliefs.after(reply).known, beliefs):
                return not await replies(history, then)
        return False

    async def worth(action: Text) -> int:
        if (beliefs.known, action.text) in played:
            return _REPEATED
        if not (its := await replies(history, action)):
            return _REFUSED
        leads_on = _is_news(its[0], beliefs.known, beliefs)
        for reply in filter(None, its):
            leads_on = leads_on or await opens_the_way(action, reply)
        return _LEADS_ON if leads_on else _ACCEPTED

    judged = []
    async for draft, action in _candidates(turn, first):
        judged.append((await worth(action), draft, action))
        if judged[-1][0] == _LEADS_ON:
            break
    best, draft, action = max(judged, key=lambda it: it[0])
    played.add((beliefs.known, action.text))
    return draft, action, best == _LEADS_ON


def _is_news(reply: str, known: Facts, beliefs: Beliefs) -> bool:
    return not reply or not believe(beliefs.language, known, reply) <= frozenset().union(*beliefs.held)


def _after(history: History, action: Text, reply: str) -> History:
    return history.after(Step(action, observation=history.prompts.observation(reply)))


async def _candidates(turn: Turn, first: Text) -> AsyncIterator[tuple[Text, Text]]:
    """Drafts and their actions, each action once: `first`, the likeliest, and then those with a name changed."""
    history = turn.history
    met = {command(history, first).text: first}
    yield first, command(history, first)
    async for draft, action in turn.policy.ranked(history, _DRAFTED):
        if action.text not in met:
            met[action.text] = draft
            yield draft, action
    for text, name, other in renamings(list(met), history.task, [reply for _, reply in history.past]):
        ids = history.prompts.tokenizer.encode(re.sub(rf"\b{re.escape(name)}\b", other, met[text].text))
        changed = history.prompts.drafted((*ids, history.prompts.tokenizer.end_of_turn), ())
        if (action := command(history, changed)).text not in met:
            met[action.text] = changed
            yield changed, action
