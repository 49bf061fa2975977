"""A single-player game of TextArena (arXiv 2504.11442) as an `Environment`."""

from collections.abc import Mapping, Sequence
from typing import Any

from comap_jax.envs.protocol import NOTHING_HAPPENS, Language, Observation
from comap_jax.envs.shared import needs
from comap_jax.envs.shared.seeded import OwnRandomness, Seeded
from comap_jax.errors import UserError


class TextArenaLanguage(Language):
    move = r"\[[^\[\]]+\]"

    def refuses(self, text: str) -> bool:
        return super().refuses(text) or "attempted an invalid move" in text or "Invalid Move:" in text


class TextArena(Seeded):
    def __init__(
        self,
        id: str,
        arguments: Mapping[str, Any] | None = None,
        actions: Sequence[str] = (),
        instructions: str = Language.instructions,
        train_tasks: int = 10_000,
        test_tasks: int = 200,
    ) -> None:
        needs.packages("textarena", "textarena")
        import textarena

        super().__init__(TextArenaLanguage(), instructions, train_tasks, test_tasks, actions)
        try:
            with OwnRandomness(0)():
                self._game = self._inner = textarena.make(id, **(arguments or {}))
                self._game.reset(num_players=1, seed=0)
        except (ValueError, TypeError, ImportError, AssertionError) as error:
            raise UserError(f"TextArena cannot make {id!r} for one player: {error}") from error
        # Its observation wrappers repeat the whole history, which our prompts hold already.
        while isinstance(self._inner, textarena.Wrapper):
            self._inner = self._inner.env
        # An invalid move takes no turn, and two in a row end the game.
        self.step_limit = 2 * (self._inner.state.max_turns or self.step_limit)

    def reset(self, task: str) -> Observation:
        self._randomness = OwnRandomness(seed := self._begin(task))
        with self._randomness():
            self._game.reset(num_players=1, seed=seed)
        return Observation(self._news(), self._actions)

    def step(self, action: str) -> Observation:
        with self._randomness():
            done, _ = self._game.step(action)
        if not done:
            return Observation(self._news() or NOTHING_HAPPENS, self._actions)
        rewards, info = self._game.close()
        return self._reply(f"{self._news()}\n{info[0].get('reason') or ''}".strip(), float(rewards[0]), True, 1.0)

    def _news(self) -> str:
        return "\n".join(text for _, text, kind in self._inner.get_observation()[1] if kind.name != "PLAYER_ACTION")


build = TextArena
