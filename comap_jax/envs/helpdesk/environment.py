"""A ticket is routed to a team and then resolved. Neither can be undone, and only the order says what was bought."""

import json
import random
import re
from collections.abc import Sequence
from typing import NamedTuple

from comap_jax.envs.helpdesk import words
from comap_jax.envs.protocol import Environment, Immutable, Observation
from comap_jax.envs.shared.calls import Call, CallLanguage
from comap_jax.errors import UserError

_SIZES = {"train": 4096, "valid": 200, "test": 200}
_LOOK = Call("lookup", {})
_ROUTES = {team: Call("route", {"team": team}) for team in words.TEAMS}
#: The tool that closes each kind of ticket.
_REMEDIES = {"damaged": Call("replace", {}), "late": Call("track", {}), "unwanted": Call("refund", {})}
_ERROR = "Error:"


def build() -> Environment:
    return Helpdesk()


class HelpdeskLanguage(CallLanguage):
    def refuses(self, text: str) -> bool:
        return text.startswith(_ERROR)

    def task_type(self, task: str) -> str:
        return _Ticket.of(task).problem


class _Ticket(NamedTuple):
    complaint: str
    item: str
    team: str
    problem: str
    routed: bool = False
    closed: bool = False

    @classmethod
    def of(cls, task: str) -> "_Ticket":
        if not (match := re.fullmatch(r"(\w+)/(0|[1-9][0-9]*)", task)) or int(match[2]) >= _SIZES.get(match[1], 0):
            raise UserError(f"helpdesk has no task {task!r}. Its ids are like 'train/0' and 'test/0'.")
        rng, split = random.Random(task), match[1]
        team, problem = rng.choice(words.TEAMS), rng.choice(words.PROBLEMS)
        complaint, item = rng.choice(words.complaints(problem, split)), rng.choice(words.items(team, split))
        return cls(complaint, item, team, problem)

    @property
    def calls(self) -> list[Call]:
        """Those that it accepts now."""
        if self.closed:
            return []
        return [_LOOK, *(_REMEDIES if self.routed else _ROUTES).values()]


class Helpdesk(Immutable[_Ticket]):
    language = HelpdeskLanguage("You work at a support desk. Look up the order, route it to a team, then resolve it.")
    step_limit = 4

    def tasks(self, split: str) -> Sequence[str]:
        if split not in _SIZES:
            raise UserError(f"helpdesk has no split {split!r}. Choose from: {', '.join(_SIZES)}.")
        return [f"{split}/{index}" for index in range(_SIZES[split])]

    def reset(self, task: str) -> Observation:
        self._moment = None  # A reset that fails must not leave the previous game running.
        self._moment = _Ticket.of(task)
        return self._says(self._now.complaint)

    def step(self, action: str) -> Observation:
        ticket, call = self._now, Call.read(action)
        if call is None or call not in ticket.calls:
            return self._says(f"{_ERROR} the tools now are {', '.join(map(str, ticket.calls)) or 'none'}.")
        if call == _LOOK:
            return self._says(json.dumps({"item": ticket.item}))
        if call == _ROUTES[ticket.team]:
            self._moment = ticket._replace(routed=True)
            return self._says("Routed.")
        self._moment = ticket._replace(closed=True)
        if not ticket.routed:
            return self._says(f"Wrong team: it needed {ticket.team}.")
        if call != (remedy := _REMEDIES[ticket.problem]):
            return self._says(f"Wrong: it is {ticket.problem}, so {remedy.name} it.")
        return self._says("Resolved.", won=True)

    def _says(self, text: str, won: bool = False) -> Observation:
        return Observation(text, tuple(map(str, self._now.calls)), float(won), self._now.closed, won)
