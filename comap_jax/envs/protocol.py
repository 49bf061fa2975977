"""What an environment is: a game to play, and the language that the game is played in."""

import abc
import dataclasses
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

from comap_jax.errors import UserError
from comap_jax.grids import split_grid

Facts = frozenset[str]
Moment = TypeVar("Moment")
NOTHING_HAPPENS = "Nothing happens."
#: Rewards are stored, summed and squared in float32.
MOST_REWARD = 1e15
_MOST_CHARACTERS = 4_000_000
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclasses.dataclass(frozen=True)
class Observation:
    """An environment's reply, in the benchmark's own words."""

    text: str
    admissible: tuple[str, ...] = ()
    reward: float = 0.0
    done: bool = False
    success: bool = False
    #: It is `done` only because a step limit was reached, which is no ending for a world model to learn.
    out_of_steps: bool = False


def fault_of(seen: object) -> str:
    """What keeps a reply from being an `Observation` that can be stored and trained on, if anything does."""
    if not isinstance(seen, Observation):
        return f"it gave a {type(seen).__name__}, not an Observation"
    if not isinstance(seen.text, str):
        return "text must be a string"
    if len(seen.text) > _MOST_CHARACTERS or _HALF_A_CHARACTER.search(seen.text):
        return f"text must be valid Unicode, of at most {_MOST_CHARACTERS} characters"
    if not (isinstance(seen.reward, numbers.Real) and -math.inf < seen.reward < math.inf):
        return "reward must be a finite number"
    if abs(seen.reward) > MOST_REWARD:  # Playing the episode again would only drop the best ones.
        raise UserError(f"The game gave a reward beyond ±{MOST_REWARD:.0e}, too large for float32. Scale it down.")
    if any(flag not in (True, False, None) for flag in (seen.done, seen.success)):
        return "done and success must be True or False"
    if isinstance(seen.admissible, str):
        return "admissible must be a tuple of strings"
    return "success needs done" if seen.success and not seen.done else ""


def sentences(text: str) -> Facts:
    parts = (" ".join(part.lower().split()) for part in re.split(r"[.!?]\s|[.!?]$|\n", text))
    return frozenset(filter(None, parts))


class Language:
    """Pure functions over an environment's text. They hold no game state, so an agent may use them."""

    #: What a pretrained model is told about the game and its commands.
    instructions: str = "You act in a text environment. Reply with one action at a time."
    #: With False, `Observation.admissible` is only some of what is legal, and a policy is never held to it.
    lists_every_action: bool = True
    #: If its actions are tool calls: their schemas, as in OpenAI's `tools`.
    tools: Sequence[Mapping[str, Any]] | None = None
    #: If the game looks for its move anywhere in a reply: the pattern of one.
    move: str = ""

    def for_opening(self, opening: str) -> "Language":
        """The language of the episode that begins so. Only a mix has several."""
        return self

    def opening(self, text: str) -> str:
        """The first observation as a model should read it."""
        return text.strip()

    def goal(self, opening: str) -> str:
        """The part of an opening that states the task, for comparing tasks by meaning."""
        stated = [line for line in opening.splitlines() if re.search(r"\b(task|goal)\b", line, re.IGNORECASE)]
        return stated[0] if stated else opening

    def canonical(self, action: str) -> str:
        """A form in which two spellings of one action are equal."""
        return " ".join(action.lower().split())

    def is_foreign(self, action: str) -> bool:
        """Whether a demonstrated action is surely of some other game."""
        return False

    def outdated(self, action: str) -> str:
        """Why a demonstrated action belongs to another release of the game, if it does."""
        return ""

    def facts(self, known: Facts, text: str) -> Facts:
        """What a player believes after reading `text`, real or predicted. By default, its sentences and the numbered
        rows of any grid in it. A refusal changes nothing."""
        if self.refuses(text):
            return known
        before, grid, after = split_grid(text)
        return sentences(before + after) | {f"row {number}: {row}" for number, row in enumerate(grid.splitlines(), 1)}

    def refuses(self, text: str) -> bool:
        """Whether a reply says that the action was not valid."""
        return text.strip() == NOTHING_HAPPENS

    def task_type(self, task: str) -> str:
        """The heading under which a task's success is reported."""
        return "all"

    def episode_score(self, rewards: Sequence[float]) -> float:
        """An episode's score, as the benchmark reports it. Training reads the rewards themselves."""
        return sum(rewards)

    def solved(self, opening: str, known: Facts) -> bool:
        """Whether these beliefs meet the task. It judges episodes that are played inside a world model."""
        raise NotImplementedError(f"{type(self).__name__} cannot judge success from text")

    @property
    def judges_success(self) -> bool:
        return type(self).solved is not Language.solved


def told(instructions: str) -> Language:
    """The plain language, with these instructions."""
    (language := Language()).instructions = instructions
    return language


class TypeFirstLanguage(Language):
    """For a game whose task ids begin with their type, as in `boil/0`."""

    def task_type(self, task: str) -> str:
        return task.partition("/")[0]


class Environment(abc.ABC):
    """A text game. `tasks`, `reset` and `step` are required; snapshots and an expert are optional."""

    language: Language = Language()
    #: The benchmark's usual limit, which its caller applies unless `Env.max_steps` says otherwise.
    step_limit: int = 50
    #: The release of the benchmark, if its tasks change from one to the next. A run records it.
    revision: str = ""

    @abc.abstractmethod
    def tasks(self, split: str) -> Sequence[str]:
        """The ids of a split's tasks, in a fixed order."""

    @abc.abstractmethod
    def reset(self, task: str) -> Observation:
        """Starts `task`."""

    @abc.abstractmethod
    def step(self, action: str) -> Observation:
        """Plays `action`. Any text is allowed: the game says when it does nothing."""

    def scene(self, task: str) -> str:
        """The room or map that a task is set in. With `Evaluation.hold_out_scenes`, development tasks share none
        with training."""
        return task

    def weighted(self, tasks: Sequence[str]) -> Sequence[str]:
        """These training tasks, each as many times as it is to be drawn in one pass over them."""
        return tasks

    def shares(self, tasks: Sequence[str]) -> list[tuple[float, Sequence[str]]]:
        """These training tasks in groups, each with its share of the development split."""
        return [(1.0, tasks)]

    def limit_steps(self, limit: int) -> None:  # noqa: B027
        """Says that the caller applies this in place of `step_limit`. Only a game that ends itself need care."""

    def snapshot(self) -> Any:
        """The current state, for `restore`. Override both only if a restored game replays exactly."""
        raise NotImplementedError(f"{type(self).__name__} has no snapshots")

    def restore(self, saved: Any) -> None:
        """Returns to a snapshot, any number of times."""
        raise NotImplementedError(f"{type(self).__name__} has no snapshots")

    def expert(self) -> str:
        """A good next action, from whatever state the game is in. Asking changes nothing."""
        raise NotImplementedError(f"{type(self).__name__} has no expert")

    def expert_thought(self) -> str:
        """A few words that lead to the expert's action, from what the player has read and nothing else."""
        return ""

    def close(self) -> None:  # noqa: B027
        """Frees whatever the environment holds."""

    @property
    def has_snapshots(self) -> bool:
        return type(self).snapshot is not Environment.snapshot

    @property
    def has_expert(self) -> bool:
        return type(self).expert is not Environment.expert


class Immutable(Environment, Generic[Moment]):
    """A game whose whole state is one value that is never changed in place, and so is its own snapshot."""

    _moment: Moment | None = None

    @property
    def _now(self) -> Moment:
        if self._moment is None:
            raise RuntimeError("No game is running: call reset first.")
        return self._moment

    def snapshot(self) -> Moment:
        return self._now

    def restore(self, saved: Moment) -> None:
        self._moment = saved
