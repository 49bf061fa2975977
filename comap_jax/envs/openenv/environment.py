"""A session of an OpenEnv server as an `Environment`."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from comap_jax.envs.protocol import NOTHING_HAPPENS, Language, Observation
from comap_jax.envs.shared import needs
from comap_jax.envs.shared.seeded import Seeded
from comap_jax.errors import PassingFault, UserError


class OpenEnv(Seeded):
    """An action's text fills `action_field`, or with None is the whole action as JSON. The model reads an
    observation's `text_field`, or with None all of it as JSON."""

    def __init__(
        self,
        url: str,
        action_field: str | None = "message",
        text_field: str | None = None,
        actions: Sequence[str] = (),
        winning_return: float = 1.0,
        instructions: str = Language.instructions,
        train_tasks: int = 10_000,
        test_tasks: int = 200,
    ) -> None:
        needs.packages("openenv", "openenv")
        super().__init__(Language(), instructions, train_tasks, test_tasks, actions)
        self._url, self._action_field, self._text_field = url, action_field, text_field
        self._winning_return = winning_return
        self._session: Any = None
        self._began_on: object = None

    def reset(self, task: str) -> Observation:
        if self._session is None:  # One that only lists tasks takes none of the server's sessions.
            from openenv.core import GenericEnvClient

            self._session = GenericEnvClient(base_url=self._url).sync()
        seed = self._begin(task)
        result, self._began_on = self._ask(lambda: self._session.reset(seed=seed)), self._connection
        return Observation(self._text(result), self._actions)

    def step(self, action: str) -> Observation:
        try:
            fields = {self._action_field: action} if self._action_field else dict(json.loads(action))
        except (ValueError, TypeError):
            return Observation(NOTHING_HAPPENS, self._actions)
        result = self._ask(lambda: self._session.step(fields))
        if self._connection is not self._began_on:
            raise RuntimeError(f"The connection to {self._url} dropped, and the episode was lost with it.")
        if result is None:
            return Observation(NOTHING_HAPPENS, self._actions)
        return self._reply(self._text(result), float(result.reward or 0), bool(result.done), self._winning_return)

    def close(self) -> None:
        if self._session is not None:
            self._session.close()

    @property
    def _connection(self) -> object:
        """The client reconnects by itself, and the server then begins another game."""
        return self._session.async_client._ws

    def _ask(self, request: Callable[[], Any]) -> Any:
        """None, if the server finds that an action does not fit its schema."""
        try:
            return request()
        except ConnectionError as error:
            raise PassingFault(f"No OpenEnv server answers at {self._url}.") from error
        except RuntimeError as error:
            if "CAPACITY_REACHED" in str(error):
                advice = "Raise its max_concurrent_envs to Batching.slots, or lower that."
                raise UserError(f"The OpenEnv server at {self._url} has no session left. {advice}") from error
            if "VALIDATION_ERROR" not in str(error):
                raise
        # With a wrong field, every action would do nothing.
        if self._action_field and self._action_field not in (fields := self._action_fields):
            raise UserError(f"This server's actions have no {self._action_field!r}. Set Env.action_field: {fields}.")
        return None

    @functools.cached_property
    def _action_fields(self) -> set[str]:
        import httpx

        return httpx.get(f"{self._url.rstrip('/')}/schema").json()["action"]["properties"].keys() - {"metadata"}

    def _text(self, result: Any) -> str:
        fields = {name: value for name, value in result.observation.items() if name != "metadata"}
        if self._text_field and self._text_field not in fields:
            raise UserError(f"Env.text_field must be one of this server's: {', '.join(fields)}.")
        shown = fields[self._text_field] if self._text_field else fields
        return shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)


build = OpenEnv
