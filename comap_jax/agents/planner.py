"""Plans inside the world model: a best-first search over the policy's drafts, for a line that is foreseen to win."""

import dataclasses
import heapq
import itertools
import math
import random
from typing import ClassVar, NamedTuple

from comap_jax.agents.agent import Agent, Turn, collector_of
from comap_jax.agents.comap import Comap
from comap_jax.data.episode import Step, Text
from comap_jax.data.history import History, command
from comap_jax.data.prompts import Prompt
from comap_jax.envs.endings import Ending
from comap_jax.envs.protocol import Facts
from comap_jax.models.tokenizer import Tokens
from comap_jax.settable import Count
from comap_jax.world_models.agreement import exact_match
from comap_jax.world_models.beliefs import Beliefs, believe

#: Drafts less likely than this are mostly not commands at all, and the world model has never met them.
_LEAST_LOG_PROB = math.log(1e-5)
#: A short search is always made, since a long game's end comes within reach only late.
_MOST_HALVINGS = 3
#: How many drafts may take the place of an action that is foreseen to lose.
_SCREENED = 8


class Move(NamedTuple):
    """An action, and what the world model foresees of it."""

    action: Text
    outcome: Text
    ending: Ending


class _Node(NamedTuple):
    history: History
    known: Facts
    moves: tuple[Move, ...] = ()
    cost: float = 0.0


@dataclasses.dataclass
class _Memo:
    """What an episode has asked of the two models, so that a later search asks only what is new."""

    moves: dict[Prompt, Move] = dataclasses.field(default_factory=dict)
    drafts: dict[tuple[Prompt, Tokens], tuple[Text, list[tuple[Tokens, float]]]] = dataclasses.field(
        default_factory=dict
    )
    plan: tuple[Move, ...] = ()
    failures: int = 0
    #: The prompt that foresaw the action just played, if the plan chose it.
    played: Prompt = ()


@dataclasses.dataclass(frozen=True)
class Planner:
    """Follows a plan for as long as the real replies are those foreseen. With none, `fallback` decides."""

    fallback: Agent = dataclasses.field(default_factory=Comap)
    #: The most actions that one search tries. A failed search or plan halves this for the rest of the episode.
    budget: Count = 64
    #: A line costs this much a step, plus the negative log-probability of its actions and replies. The cheapest
    #: line goes first.
    step_cost: ClassVar[float] = 0.0
    #: A line is cut where the world model gives any token of its prediction less probability than this.
    least_confidence: ClassVar[float] = 0.5
    #: While real episodes are collected, the share of actions drawn evenly from those that a search might try.
    exploration: ClassVar[float] = 0.5

    @property
    def collector(self) -> Agent:
        """A plan hides the policy's mistakes, and those are what real episodes are for."""
        return _Explorer(collector_of(self.fallback), self.exploration)

    async def decide(self, turn: Turn) -> Step:
        memo, history = _memo(turn), turn.history
        if memo.played and not _came_true(turn, foreseen := memo.moves[memo.played]):
            # The real reply takes the wrong prediction's place, or the next search would find the same plan.
            memo.moves[memo.played] = Move(foreseen.action, history.prompts.observation(history.latest), Ending())
            memo.plan, memo.failures = (), memo.failures + 1
        memo.plan, memo.played = memo.plan or await self.search(turn), ()
        if not memo.plan:
            memo.failures += 1
            return await self._screened(turn, await self.fallback.decide(turn))

        move, memo.plan = memo.plan[0], memo.plan[1:]
        memo.played = history.predicting(move.action)
        memo.moves[memo.played] = move
        draft = await turn.policy.draft(history)
        drafted = await _foresee(turn, history, command(history, draft))
        revised = turn.language.canonical(move.action.text) != turn.language.canonical(drafted.action.text)
        return Step(move.action, draft, drafted.outcome, revised=revised)

    async def search(self, turn: Turn) -> tuple[Move, ...]:
        """The first line found that ends in a foreseen win, or nothing."""
        root, order = _Node(turn.history, turn.beliefs.known), itertools.count()
        frontier: list[tuple[float, int, _Node, Tokens]] = [(0.0, next(order), root, ())]
        reached = {root.known}
        for _ in range(self.budget >> min(_memo(turn).failures, _MOST_HALVINGS)):
            if not frontier:
                break
            *_, node, start = heapq.heappop(frontier)
            draft, others = await _drafts(turn, node.history, start)
            for other, log_prob in others:
                heapq.heappush(frontier, (node.cost - log_prob, next(order), node, other))

            move = await _foresee(turn, node.history, command(node.history, draft))
            if not self._is_sure(move):
                continue
            if move.ending.success:
                return (*node.moves, move)
            known = believe(turn.language, node.known, move.outcome.text)
            if not move.ending.done and known not in reached:
                reached.add(known)
                history = node.history.after(Step(move.action, observation=move.outcome))
                cost = node.cost + self.step_cost - sum(draft.log_probs) - sum(move.outcome.log_probs)
                child = _Node(history, known, (*node.moves, move), cost)
                heapq.heappush(frontier, (child.cost, next(order), child, ()))
        return ()

    def _is_sure(self, move: Move) -> bool:
        return math.exp(min(move.outcome.log_probs, default=0.0)) >= self.least_confidence

    async def _screened(self, turn: Turn, step: Step) -> Step:
        """Swaps an action that is foreseen to lose at once for the likeliest that is not."""
        history = turn.history
        if not (await _foresee(turn, history, step.action)).ending.lost:
            return step
        async for _, action in turn.policy.ranked(history, _SCREENED):
            if not (await _foresee(turn, history, action)).ending.lost:
                return dataclasses.replace(
                    step, action=action, revised=action.text != command(history, step.draft).text
                )
        return step


@dataclasses.dataclass(frozen=True)
class _Explorer:
    """A search is drawn to whatever its world model gets wrong, so the world model has to meet unlikely actions."""

    agent: Agent
    share: float

    async def decide(self, turn: Turn) -> Step:
        history, rng = turn.history, random.Random(f"{turn.policy.seed}/explore")
        if rng.random() >= self.share:
            return await self.agent.decide(turn)
        _, others = await _drafts(turn, history, ())
        draft, _ = await _drafts(turn, history, rng.choice([(), *(start for start, _ in others)]))
        action = command(history, draft)
        return Step(action, action, await turn.predict(history, action), overruled=True)


def _memo(turn: Turn) -> _Memo:
    return turn.scratch.setdefault("planner", _Memo())


def _came_true(turn: Turn, move: Move) -> bool:
    """The episode goes on, so a foreseen end did not come."""
    history, language = turn.history, turn.language
    if move.ending.done:
        return False
    if history.prompts.settings.target == "observation":
        return exact_match(move.outcome.text, history.latest)
    before = Beliefs.of(language, history.task, history.past[:-1])
    return before.after(move.outcome.text).known == before.after(history.latest).known


async def _drafts(turn: Turn, history: History, start: Tokens) -> tuple[Text, list[tuple[Tokens, float]]]:
    drafts, key = _memo(turn).drafts, (history.drafting(), start)
    if key not in drafts:
        draft, others = await turn.policy.likeliest(history, start)
        drafts[key] = draft, [other for other in others if other[1] > _LEAST_LOG_PROB]
    return drafts[key]


async def _foresee(turn: Turn, history: History, action: Text) -> Move:
    moves, key = _memo(turn).moves, history.predicting(action)
    if key not in moves:
        outcome = await turn.predict(history, action)
        moves[key] = Move(action, outcome, await turn.predict_ending(history, action, outcome))
    return moves[key]
