"""A game, and the immutable states that playing it passes through."""

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from comap_jax.envs.protocol import NOTHING_HAPPENS, Observation
from comap_jax.envs.shared.pddl.domain import Action, read_domain
from comap_jax.envs.shared.pddl.formulas import GameError
from comap_jax.envs.shared.pddl.grammar import Wording, read_grammar
from comap_jax.envs.shared.pddl.narration import Scene, Writer, compile_text, naming_positions
from comap_jax.envs.shared.pddl.problem import read_problem
from comap_jax.envs.shared.pddl.relations import Row, World, key_at
from comap_jax.errors import UserError

_PARTS = ("pddl_domain", "pddl_problem", "grammar")
_MOST_BYTES = 8 << 20

#: Gives entities their names in the text. One that it leaves out goes by its id.
Naming = Callable[[Sequence[str]], Mapping[str, str]]


def read_game_file(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise _malformed(path, f"it is over {_MOST_BYTES >> 20} MiB")
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise _malformed(path, f"it cannot be read as JSON: {error}") from error
    for part in _PARTS:
        if not isinstance(content, dict) or not isinstance(content.get(part), str):
            raise _malformed(path, f"it has no {part!r} text")
    return content


def _malformed(source: object, cause: object) -> UserError:
    return UserError(f"Bad game {source}: {cause}. Repair it or fetch it again.")


class _Verb:
    """An action in one game's words."""

    def __init__(self, action: Action, wording: Wording | None, fluents: frozenset[str]) -> None:
        if wording is None:
            raise GameError(f"action {action.name} has no template")
        self.action = action
        self.feedback = compile_text(wording.feedback, action.scope)
        self._template = compile_text(wording.template, action.scope)
        positions = naming_positions(wording.template, action.scope, fluents)
        self._key = None if positions is None else key_at(positions)
        self._written: dict[Hashable, str] = {}

    def offer(self, scene: Scene, moves: dict[str, tuple["_Verb", Row]]) -> None:
        """Adds the commands that are possible now. Of two moves with one command, the first is kept."""
        key, written = self._key, self._written
        for arguments in self.action.applicable(scene.world, [()]):
            if key is None:
                command = self._template(scene, arguments)
            elif not (command := written.get(key(arguments), "")):
                command = written[key(arguments)] = self._template(scene, arguments)
            if command not in moves:
                moves[command] = self, arguments


class Game:
    """`content` holds `pddl_domain`, `pddl_problem` and `grammar`. `source` names it in messages."""

    def __init__(self, content: Mapping[str, str], source: object, naming: Naming | None = None) -> None:
        self.source = source
        part = "domain"
        try:
            domain = read_domain(content["pddl_domain"])
            part = "problem"
            self._world, entities, self._goal = read_problem(content["pddl_problem"], domain)
            part = "grammar"
            self._rules, wordings = read_grammar(content["grammar"])
            self._verbs = [_Verb(action, wordings.get(action.name), domain.fluents) for action in domain.actions]
        except (GameError, RecursionError) as error:
            raise _malformed(source, f"in its {part}, {error}") from error
        self._names = naming(entities) if naming else {}

    @classmethod
    def from_file(cls, path: Path, naming: Naming | None = None) -> "Game":
        return cls(read_game_file(path), path, naming)

    def start(self) -> tuple["State", Observation]:
        return self.enter(self._world, compile_text("#intro#", ()), ())

    def enter(self, world: World, describe: Writer, arguments: Row) -> tuple["State", Observation]:
        """The state in which `world` holds, and what the player is told on reaching it."""
        scene = Scene(world, self._names, self._rules)
        moves: dict[str, tuple[_Verb, Row]] = {}
        try:
            text = describe(scene, arguments)
            for verb in self._verbs:
                verb.offer(scene, moves)
            admissible, won = tuple(sorted(moves)), bool(self._goal(world, [()]))
        except (GameError, RecursionError) as error:
            raise _malformed(self.source, f"in its rules, {error}") from error
        state = State(self, world, moves, admissible, won)
        return state, state.observe(text)


class State(NamedTuple):
    """A moment in a game. Playing returns another one, so a state is its own snapshot."""

    game: Game
    world: World
    moves: Mapping[str, tuple[_Verb, Row]]
    admissible: tuple[str, ...]
    won: bool

    def play(self, command: str) -> tuple["State", Observation]:
        if (move := self.moves.get(command.strip())) is None:
            return self, self.observe(NOTHING_HAPPENS)
        verb, arguments = move
        try:
            world = verb.action.apply(self.world, arguments)
        except GameError as error:
            raise _malformed(self.game.source, f"in the effect of {verb.action.name}, {error}") from error
        return self.game.enter(world, verb.feedback, arguments)

    def observe(self, text: str) -> Observation:
        return Observation(text, self.admissible, float(self.won), self.won, self.won)
