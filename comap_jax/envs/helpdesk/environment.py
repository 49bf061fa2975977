"""A ticket is routed to a team and then resolved, and neither can be undone.

Only a lookup says what was bought, and only the right team can read the complaint.
"""

import json
import random
from collections.abc import Sequence
from typing import NamedTuple

from comap_jax.envs.helpdesk import words
from comap_jax.envs.protocol import Environment, Immutable, Observation
from comap_jax.envs.shared import checks
from comap_jax.envs.shared.calls import Call, CallLanguage
from comap_jax.envs.shared.tools import tool

_SIZES = {"train": 4096, "valid": 200, "test": 200}
_LOOK = Call("lookup", {})
_ROUTES = {team: Call("route", {"team": team}) for team in words.TEAMS}
#: The tool that closes each kind of ticket.
_REMEDIES = {"damaged": Call("replace", {}), "late": Call("track", {}), "unwanted": Call("refund", {})}
_TEAM = {"type": "object", "properties": {"team": {"type": "string", "enum": list(words.TEAMS)}}, "required": ["team"]}
_TOOLS = (tool(_LOOK.name), tool("route", parameters=_TEAM), *(tool(it.name) for it in _REMEDIES.values()))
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
        split, _ = checks.split_and_number("helpdesk", task, _SIZES)
        rng = random.Random(task)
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
    language = HelpdeskLanguage(
        "You work at a support desk. Look up the order, route it to a team, then resolve it.", _TOOLS
    )
    step_limit = 4

    def tasks(self, split: str) -> Sequence[str]:
        return checks.numbered_tasks("helpdesk", split, _SIZES)

    def reset(self, task: str) -> Observation:
        self._moment = None  # A reset that fails must not leave the previous game running.
        self._moment = _Ticket.of(task)
        return self._says("New ticket.")

    def step(self, action: str) -> Observation:
        ticket, call = self._now, Call.read(action)
        if call is None or call not in ticket.calls:
            return self._says(f"{_ERROR} the tools now are {', '.join(map(str, ticket.calls)) or 'none'}.")
        if call == _LOOK:
            return self._says(json.dumps({"item": ticket.item}))
        if call == _ROUTES[ticket.team]:
            self._moment = ticket._replace(routed=True)
            return self._says(f"Routed. Customer: {ticket.complaint}")
        self._moment = ticket._replace(closed=True)
        if not ticket.routed:
            return self._says(f"Wrong team: it needed {ticket.team}.")
        if call != (remedy := _REMEDIES[ticket.problem]):
            return self._says(f"Wrong: it is {ticket.problem}, so {remedy.name} it.")
        return self._says("Resolved.", won=True)

    def _says(self, text: str, won: bool = False) -> Observation:
        return Observation(text, tuple(map(str, self._now.calls)), float(won), self._now.closed, won)
