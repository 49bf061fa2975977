"""What workers do with an environment. Each function runs there whole, and imports no JAX."""

import dataclasses
import random
from collections.abc import Sequence

from comap_jax.envs.protocol import Environment, Observation
from comap_jax.errors import UserError


def reset(env: Environment, task: str) -> Observation:
    first = env.reset(task)
    if first.done:
        raise UserError(f"The task {task} is over as soon as it is reset. Leave it out of its split.")
    return first


def step(env: Environment, action: str) -> Observation:
    return env.step(action)


def ask_expert(env: Environment) -> str:
    return env.expert()


def probe(env: Environment, actions: Sequence[str]) -> list[Observation]:
    """What each action would lead to. The game is left as it was."""
    saved, outcomes = env.snapshot(), []
    for action in actions:
        outcomes.append(env.step(action))
        env.restore(saved)
    return outcomes


def compare_branches(env: Environment, draft: str, expert: str, limit: int) -> tuple[bool, int]:
    """Whether the expert's action ends better than the draft when the expert plays on from each, and how
    many times the expert was asked. Success counts first, then fewer steps."""
    saved, endings, queries = env.snapshot(), [], 0
    for action in (draft, expert):
        seen, steps = env.step(action), 1
        while not seen.done and steps < limit:
            seen, steps = env.step(env.expert()), steps + 1
        endings.append((seen.success, -steps if seen.success else 0))
        queries += steps - 1
        env.restore(saved)
    return endings[1] > endings[0], queries


@dataclasses.dataclass(frozen=True)
class Demonstration:
    task: str
    opening: str
    #: The expert's action, the action played, and the reply's text and reward.
    turns: list[tuple[str, str, str, float]]
    success: bool


def demonstrate(env: Environment, task: str, max_steps: int, mistake_rate: float, seed: str) -> Demonstration:
    """The expert plays, but slips at `mistake_rate`: a world model must meet failures, and a policy recoveries."""
    rng, first, turns = random.Random(seed), reset(env, task), []
    seen, met = first, []
    while not seen.done and len(turns) < max_steps:
        action = expert = env.expert()
        met.append(expert)
        if rng.random() < mistake_rate:
            action = _mistake(rng, expert, seen, met, first.text)
        seen = env.step(action)
        turns.append((expert, action, seen.text, seen.reward))
    return Demonstration(task, first.text, turns, seen.success)


def _mistake(rng: random.Random, expert: str, seen: Observation, met: Sequence[str], opening: str) -> str:
    """A learner's kind of slip: another legal action, an earlier one again, or one word wrong."""
    kind = rng.randrange(3)
    if kind == 0 and seen.admissible:
        return rng.choice(seen.admissible)
    if kind == 1 and len(met) > 1:
        return rng.choice(met[:-1])
    words = expert.split() or [""]
    index = rng.randrange(len(words))
    # Words in the same place of other commands are of the same sort, and so make plausible mistakes.
    others = [other.split() for other in (*seen.admissible, *met)]
    alike = sorted({other[index] for other in others if index < len(other)} - {words[index]})
    words[index] = rng.choice(alike or opening.split() or [""])
    return " ".join(words)
