"""ProPlay: a graph of procedures, learnt from rewarded episodes, from which each episode is planned beforehand."""

import copy
import dataclasses
import heapq
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from comap_jax.agents.agent import Turn
from comap_jax.agents.search import as_note
from comap_jax.data.actions import listed
from comap_jax.data.episode import Episode, Step
from comap_jax.data.history import command
from comap_jax.data.lessons import AuxiliaryExample, Shown
from comap_jax.envs.protocol import Language
from comap_jax.models.embedding import Embedder, Vector
from comap_jax.settable import Amount
from comap_jax.text import verb_of
from comap_jax.world_models.protocol import Ask

#: `procedures` are texts, `edges` have `from`, `to`, `uses` and `vector`, and `failures` have `goal` and `actions`.
Graph = dict[str, list[Any]]
_EMPTY: Graph = {"procedures": [], "edges": [], "failures": []}
_MOST_FAILURES, _WRONG_PLANS = 256, 0.15


def reliability(edge: dict[str, Any], task: Vector) -> float:
    length = np.linalg.norm(edge["vector"])
    return float(np.clip(task @ edge["vector"] / length, 0, 1)) if length else 0.5


def plan_request(
    goal: str, procedures: Sequence[str], edges: Sequence[tuple[str, str, float]], failures: Sequence[dict[str, Any]]
) -> str:
    """An edge is two procedures and its reliability."""
    lines = (
        *_known(procedures),
        *(["These have followed one another, and are this reliable for the task:"] if edges else []),
        *(f"{start} -> {end} ({reliable:.2f})" for start, end, reliable in edges),
        *(f"This failed at '{failure['goal']}': {'; '.join(failure['actions'])}" for failure in failures),
    )
    return "\n".join([*lines, goal, "List the procedures to follow, in order, one a line."])


def plan_note(plan: str) -> str:
    return f"A plan that may help:\n{plan}"


def procedure_request(goal: str, procedures: Sequence[str], actions: Sequence[str]) -> str:
    request = "Sum these commands up as a few procedures that would serve other tasks too, one a line."
    return "\n".join([*_known(procedures), goal, *actions, request + " Reuse known ones." * bool(procedures)])


def _known(procedures: Sequence[str]) -> list[str]:
    return ["Known procedures:", *procedures] if procedures else []


@dataclasses.dataclass(frozen=True)
class ProPlay:
    writes: ClassVar[str] = "plans"
    embedder: ClassVar[Embedder] = Embedder()
    #: A new procedure is merged with the nearest one whose cosine is at least this.
    merge_at: ClassVar[float] = 0.75
    #: How many of the most reliable edges the planner reads.
    edges: Amount = 16
    #: A failure is shown only if its task's cosine with this one is at least this.
    alike_at: ClassVar[float] = 0.75
    #: How many procedures, the nearest to the task, the model reads when it plans or sums an episode up.
    procedures: ClassVar[int] = 16

    @property
    def failures(self) -> int:
        """How many of the most similar failures it reads."""
        return self.edges // 8

    async def decide(self, turn: Turn) -> Step:
        if first := "plan" not in turn.scratch:
            graph = turn.memory or _EMPTY
            turn.scratch["plan"] = await self._preplay(turn, graph) if graph["procedures"] else ""
        plan = turn.scratch["plan"]
        draft = await turn.policy.draft(turn.history.noting(plan_note(plan)) if plan else turn.history)
        step = Step(command(turn.history, draft), draft)
        return dataclasses.replace(step, note=as_note(turn.history, plan)) if plan and first else step

    async def _preplay(self, turn: Turn, graph: Graph) -> str:
        request = self._plan_request(graph, turn.language.goal(turn.history.task))
        return "\n".join(listed(await turn.policy.ask(turn.history.prompts, request)))

    def _plan_request(self, graph: Graph, goal: str) -> str:
        task, names = self.embedder(goal), graph["procedures"]
        best = heapq.nlargest(self.edges, graph["edges"], lambda it: (round(reliability(it, task), 2), it["uses"]))
        edges = [(names[edge["from"]], names[edge["to"]], reliability(edge, task)) for edge in best]
        alike = (it for it in graph["failures"] if self.embedder.cosine(goal, it["goal"]) >= self.alike_at)
        failures = heapq.nlargest(self.failures, alike, lambda it: self.embedder.cosine(goal, it["goal"]))
        return plan_request(goal, self._nearest(graph, goal), edges, failures)

    async def learn(self, memory: Graph | None, episodes: Sequence[Episode], language: Language, ask: Ask) -> Graph:
        graph = copy.deepcopy(memory or _EMPTY)
        for episode in episodes:
            goal, reward = language.goal(episode.opening.text), sum(step.reward for step in episode.steps)
            actions = [step.action.text for step in episode.steps if not language.refuses(step.observation.text)]
            if reward <= 0:
                graph["failures"] = [*graph["failures"], {"goal": goal, "actions": actions[-6:]}][-_MOST_FAILURES:]
            else:
                path = listed(await ask(procedure_request(goal, self._nearest(graph, goal), actions)))
                self._add(graph, path, reward * self.embedder(goal))
        for edge in graph["edges"]:
            edge["vector"] = np.round(edge["vector"], 4).tolist()
        return graph

    def _add(self, graph: Graph, path: Sequence[str], vector: Vector) -> None:
        for start, end in itertools.pairwise(node for node, _ in itertools.groupby(self._place(graph, path))):
            edge = next((it for it in graph["edges"] if (it["from"], it["to"]) == (start, end)), None)
            if edge is None:
                graph["edges"].append(edge := {"from": start, "to": end, "uses": 0, "vector": 0.0})
            edge["uses"] += 1
            edge["vector"] = np.add(edge["vector"], vector, dtype=float)

    def lessons(
        self, shown: Shown, others: Sequence[Shown], rng: random.Random
    ) -> Iterator[tuple[int, AuxiliaryExample]]:
        """A task's procedures are the verbs of its milestones. Some plans shown are another's, as a plan is a guess."""
        if not (shown.success and (plan := "\n".join(_verbs(shown)))):
            return
        others = [other for other in others if other.success]
        graph, met = copy.deepcopy(_EMPTY), rng.sample(others, min(len(others), rng.choice((2, 32, 32, 32))))
        for other in met:
            self._add(graph, _verbs(other), self.embedder(other.goal))
        for other in shown.likest(others, rng.randint(0, self.failures)):
            graph["failures"].append({"goal": other.goal, "actions": [move.action for move in other.moves[:6]]})
        actions = [move.action for move in shown.moves if not move.refused]
        yield 0, AuxiliaryExample("ask", procedure_request(shown.goal, self._nearest(graph, shown.goal), actions), plan)
        yield 0, AuxiliaryExample("ask", self._plan_request(graph, shown.goal), plan)
        if met and rng.random() < _WRONG_PLANS:
            plan = "\n".join(_verbs(met[0])) or plan
        yield from ((index, AuxiliaryExample("draft", plan_note(plan))) for index in range(len(shown.moves)))

    def _nearest(self, graph: Graph, goal: str) -> list[str]:
        return heapq.nlargest(self.procedures, graph["procedures"], lambda known: self.embedder.cosine(goal, known))

    def _place(self, graph: Graph, path: Sequence[str]) -> list[int]:
        """Each procedure's node. The nearest pairs merge first, and no two stages of one episode share a node."""
        known, texts, nodes = graph["procedures"], list(dict.fromkeys(path)), dict[str, int]()
        pairs = [(self.embedder.cosine(text, name), text, node) for text in texts for node, name in enumerate(known)]
        for cosine, text, node in sorted(pairs, reverse=True):
            if cosine >= self.merge_at and text not in nodes and node not in nodes.values():
                nodes[text] = node
        for text in texts:
            if text not in nodes:
                nodes[text] = len(known)
                known.append(text)
        return [nodes[text] for text in path]


def _verbs(shown: Shown) -> list[str]:
    return list(dict.fromkeys(verb_of(move.action) for move in shown.milestones.values()))
