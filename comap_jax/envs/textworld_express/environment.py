"""TextWorldExpress as an `Environment`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from comap_jax.envs.protocol import Environment, Immutable, Observation
from comap_jax.envs.shared import checks, jvm, needs
from comap_jax.envs.textworld_express import simulator
from comap_jax.envs.textworld_express.expert import Expert
from comap_jax.envs.textworld_express.language import COMMANDS, UNKNOWN_ACTION, ExpressLanguage
from comap_jax.envs.textworld_express.simulator import Reply
from comap_jax.errors import UserError

_SEEDS = {"train": range(1000), "dev": range(10_000, 11_000), "test": range(20_000, 21_000)}


def build(game: str = "cookingworld", parameters: Mapping[str, int] | None = None) -> Environment:
    needs.packages("textworld_express", "textworld_express", "py4j")
    jvm.java()
    checks.among("textworld_express", "game", game, COMMANDS)
    parameters = {} if parameters is None else parameters
    if not isinstance(parameters, Mapping) or not all(
        str(name).isalpha() and isinstance(value, int) and abs(value) < 2**31 for name, value in parameters.items()
    ):
        raise UserError(f"textworld_express's parameters look like {{'numLocations': 3}}, not {parameters!r}.")
    return TextWorldExpress(game, ",".join(f"{name}={value:d}" for name, value in sorted(parameters.items())))


class _Moment(NamedTuple):
    split: str
    seed: int
    #: The commands that the game accepted. No others touch it.
    actions: tuple[str, ...]
    #: The opening, and the reply to each of them.
    replies: tuple[Reply, ...]


class TextWorldExpress(Immutable[_Moment]):
    """A snapshot is the commands so far. They are replayed only if the game goes on from an earlier moment."""

    step_limit = 100

    def __init__(self, game: str, parameters: str) -> None:
        self.language = ExpressLanguage(game)
        self._game, self._parameters = game, parameters
        self._simulator: simulator.Simulator | None = None
        self._table: Any = None
        #: Where the JVM's game stands.
        self._on_table: _Moment | None = None

    def tasks(self, split: str) -> Sequence[str]:
        checks.among("textworld_express", "split", split, _SEEDS)
        return [f"{self._game}/{split}/{seed}" for seed in _SEEDS[split]]

    def reset(self, task: str) -> Observation:
        self._moment = None
        split, _, seed = task.removeprefix(f"{self._game}/").partition("/")
        if not (task.startswith(f"{self._game}/") and seed.isdecimal() and int(seed) in _SEEDS.get(split, ())):
            raise UserError(f"textworld_express has no task {task!r}. Its ids look like {self.tasks('test')[0]!r}.")
        first = self._deal(split, int(seed))
        self._moment = self._on_table = _Moment(split, int(seed), (), (first,))
        return Observation(f"{self._table.getTaskDescription()}\n{first.text}", first.admissible)

    def step(self, action: str) -> Observation:
        moment, action = self._now, action.strip()
        before = moment.replies[-1]
        if action in before.admissible:
            self._catch_up(moment)
            self._on_table = None
            reply = Reply.parse(self._table.stepJSON(action))
            self._moment = self._on_table = moment._replace(
                actions=(*moment.actions, action), replies=(*moment.replies, reply)
            )
        elif action == "help":
            self._catch_up(moment)
            reply = before._replace(text=self._table.getTaskDescription())
        else:
            reply = before._replace(text=UNKNOWN_ACTION)
        return Observation(reply.text, reply.admissible, reply.score - before.score, reply.won or reply.lost, reply.won)

    def expert(self) -> str:
        split, seed, actions, replies = self._now
        expert = Expert.of_path(simulator.shared(self._game, self._parameters).gold_path(split, seed), replies[0])
        for action, reply in zip(actions, replies[1:], strict=True):
            expert = expert.after(action, reply)
        return expert.command()

    def close(self) -> None:
        self._simulator = self._table = self._on_table = None

    def _deal(self, split: str, seed: int) -> Reply:
        self._on_table = None
        if (running := simulator.shared(self._game, self._parameters)) is not self._simulator:
            self._simulator, self._table = running, running.table()
        return Reply.parse(self._table.generateNewGameJSON(seed, split, False))

    def _catch_up(self, moment: _Moment) -> None:
        # Games of sorting share their objects across the JVM, so dealing one can empty another's room.
        if self._on_table is not moment or self._game == "sorting":
            self._deal(moment.split, moment.seed)
            for action in moment.actions:
                self._table.stepJSON(action)
            self._on_table = moment
