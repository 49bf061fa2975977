"""What workers do with an environment. Each function runs there whole, and imports no JAX."""

import dataclasses
import random
from collections.abc import Sequence

from comap_jax.envs.endings import Ending
from comap_jax.envs.near_misses import NearMisses
from comap_jax.envs.protocol import Environment, Language, Observation
from comap_jax.errors import UserError


def reset(env: Environment, task: str) -> Observation:
    first = env.reset(task)
    if first.done:
        raise UserError(f"The task {task} is over as soon as it is reset. Leave it out of its split.")
    return first


def step(env: Environment, action: str) -> Observation:
    return env.step(action)


def try_a_step(env: Environment, task: str) -> None:
    env.step(next(iter(reset(env, task).admissible), ""))


def ask_expert(env: Environment) -> str:
    return env.expert()


def ask_thought(env: Environment) -> str:
    return env.expert_thought()


def probe(env: Environment, actions: Sequence[str]) -> list[Observation]:
    """What each action would lead to. The game is left as it was."""
    saved, outcomes = env.snapshot(), []
    for action in actions:
        outcomes.append(env.step(action))
        env.restore(saved)
    return outcomes


def probe_and_step(env: Environment, probed: Sequence[str], action: str) -> list[Observation]:
    """In one call, so that a decision waits for a slow game once, and one update can fill that wait."""
    return [*(probe(env, probed) if probed else ()), env.step(action)]


def probe_by_replay(
    env: Environment, task: str, opening: str, path: Sequence[tuple[str, str]], action: str
) -> tuple[Observation | None, int]:
    """The reply to an action after these actions and replies, unless a new game goes otherwise. And the steps."""
    if env.reset(task).text != opening:
        return None, 0
    for taken, (played, reply) in enumerate(path, 1):
        if (seen := env.step(played)).done or seen.text != reply:
            return None, taken
    return env.step(action), len(path) + 1


def mark(env: Environment) -> None:
    """Keeps a snapshot for `go_back`. It stays in the worker, since it may not be fit to send."""
    vars(env)["_comap_mark"] = env.snapshot()


def go_back(env: Environment) -> None:
    env.restore(vars(env)["_comap_mark"])


def probe_path(env: Environment, actions: Sequence[str]) -> Observation:
    """The last reply to these actions in turn. The game is left as it was."""
    saved = env.snapshot()
    replies = [env.step(action) for action in actions]
    env.restore(saved)
    return replies[-1]


def replay(env: Environment, task: str, actions: Sequence[str]) -> list[Observation]:
    """The replies to `actions` in a new game, up to its end."""
    env.reset(task)
    replies: list[Observation] = []
    for action in actions:
        replies.append(env.step(action))
        if replies[-1].done:
            break
    return replies


def expert_plays_out(env: Environment, action: str, limit: int) -> list[Ending]:
    """The endings of `action`, and of each step that the expert then takes. The game is left as it was."""
    saved, endings = env.snapshot(), [Ending.of(env.step(action))]
    while not endings[-1].done and len(endings) < limit:
        endings.append(Ending.of(env.step(env.expert())))
    env.restore(saved)
    return endings


#: The action to imitate if there is one, the action played, and the reply's text and ending if they are known.
Turn = tuple[str | None, str, str | None, Ending | None]


@dataclasses.dataclass(frozen=True)
class Demonstration:
    task: str
    opening: str
    turns: list[Turn]
    success: bool
    expert_queries: int = 0
    real_steps: int = 0
    #: What was thought before each action.
    thoughts: tuple[str, ...] = ()
    #: It was imported, and its opening is already as a model reads it.
    prepared: bool = False
    #: At each step, some actions that were tried and taken back, each with its reply.
    near_misses: tuple[Sequence[tuple[str, str]], ...] = ()
    #: Of an imported one: what its player was told beforehand, and the task and the split that it names.
    briefing: str = ""
    origin: tuple[str, str] = ("", "")

    @property
    def earned(self) -> float:
        return sum(ending.reward for *_, ending in self.turns if ending)

    def opening_as_read(self, language: Language) -> str:
        return self.opening if self.prepared else language.opening(self.opening)


def demonstrate(
    env: Environment,
    task: str,
    max_steps: int,
    mistake_rate: float,
    seed: str,
    thinks: bool = False,
    probes: int = 0,
    pairs: int = 0,
) -> Demonstration:
    """The expert plays, but slips at `mistake_rate`: a world model must meet failures, and a policy recoveries."""
    strays = mistake_rate or probes or pairs
    plan = [turn[1] for turn in demonstrate(env, task, max_steps, 0.0, seed).turns] if strays else []
    rng, first, turns = random.Random(seed), reset(env, task), list[Turn]()
    seen, thoughts, probed, misses = first, [], [], NearMisses(plan, f"{seed}/near misses")
    while not seen.done and len(turns) < max_steps:
        action = expert = env.expert()
        thoughts += [env.expert_thought()] if thinks else []
        if probes or pairs:
            tried = misses.draw(seen.admissible, probes) + misses.pairs(seen.admissible, pairs)
            probed.append([(miss, reply.text) for miss, reply in zip(tried, probe(env, tried), strict=True)])
        if rng.random() < mistake_rate:
            action = _slip(rng, expert, seen.admissible, plan, [turn[1] for turn in turns[-1:]])
        seen = env.step(action)
        turns.append((expert, action, seen.text, Ending.of(seen)))
    asked = len(plan) + len(turns)
    costs = asked, asked + sum(map(len, probed))
    return Demonstration(task, first.text, turns, seen.success, *costs, tuple(thoughts), near_misses=tuple(probed))


def wander(env: Environment, task: str, max_steps: int, seed: str) -> Demonstration:
    """Plays admissible actions at random. They are to be imitated only if they win."""
    rng, first, played = random.Random(seed), reset(env, task), list[tuple[str, Observation]]()
    seen = first
    while not seen.done and len(played) < max_steps:
        if not seen.admissible:
            raise UserError(
                "A model trained from scratch needs an expert, admissible actions or Warmup.demonstrations_from, "
                f"and the task {task} offers none. Add one, or set Model.pretrained."
            )
        action = rng.choice(seen.admissible)
        played.append((action, seen := env.step(action)))
    turns: list[Turn] = [(action if seen.success else None, action, it.text, Ending.of(it)) for action, it in played]
    return Demonstration(task, first.text, turns, seen.success, real_steps=len(turns))


def play_unaided(env: Environment, task: str, max_steps: int, mistake_rate: float) -> Demonstration | None:
    """An episode that depends on its task alone, if an expert or admissible actions can give one."""
    try:
        if env.has_expert:
            return demonstrate(env, task, max_steps, mistake_rate, task)
        return wander(env, task, max_steps, task)
    except Exception:  # An expert need only know the training tasks, and may fail on others in any way.
        return None


def _slip(rng: random.Random, expert: str, legal: Sequence[str], plan: Sequence[str], last: Sequence[str]) -> str:
    """A learner's kind of mistake: any legal action, a right one at the wrong time, the last again, or a wrong word."""
    words = expert.split()
    index = rng.randrange(len(words) or 1)
    # Words in the same place of other commands are of the same sort, and so make plausible mistakes.
    alike = sorted({word for other in (*legal, *plan) for word in other.split()[index : index + 1]})
    misworded = [" ".join([*words[:index], word, *words[index + 1 :]]) for word in alike]
    return rng.choice(rng.choice([kind for kind in (legal, plan, plan, last, misworded) if kind]))
