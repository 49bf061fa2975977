"""An agent and its world model as two chat models. A conversation is the whole of a game so far."""

import collections
import copy
import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from comap_jax.api.inference import Game, Loaded
from comap_jax.api.trained import Trained
from comap_jax.data.actions import split_reply
from comap_jax.data.conversations import briefed
from comap_jax.data.episode import UNKNOWN, Step, Text
from comap_jax.errors import UserError
from comap_jax.rollout.dispatcher import Dispatcher
from comap_jax.rollout.scheduler import Slot
from comap_jax.rollout.transcript import Transcript

_KEPT_GAMES_A_SLOT = 16


class Reply(NamedTuple):
    text: str
    #: How it came about.
    details: dict[str, Any]
    #: It ran out of the run's own token budget.
    cut: bool
    thought: str = ""


class Conversations(Loaded):
    """Its coroutines are jobs for its `dispatcher`. `texts` are an opening, and then actions and replies in turn."""

    def __init__(self, trained: Trained) -> None:
        if trained.experiment.sees_the_future:
            raise UserError("This agent tries actions in the real game, so it runs only under `comap eval`.")
        super().__init__(trained, slots := trained.experiment.batching.slots)
        self.dispatcher, self.tokenizer = Dispatcher(self._samplers, slots), trained.tokenizer
        #: The agent's own games as each decision left them, since its plan and thoughts are in no message.
        self._kept, self._most_kept = collections.OrderedDict[bytes, Game](), _KEPT_GAMES_A_SLOT * slots
        self._own_system = trained.experiment.prompting.phrases(trained.language.instructions)["policy_system"]

    async def act(self, slot: Slot, texts: Sequence[str], task: str, system: str = "", **decoding: float) -> Reply:
        """The reply depends on the request alone: a game that is no longer kept is decided again from its start."""
        system = "" if system.strip() == self._own_system.strip() else system
        digest, keys = hashlib.sha256(json.dumps([task, system, decoding], sort_keys=True).encode()), []
        for text in texts:
            digest.update(json.dumps(text).encode())
            keys.append(digest.digest())
        # Each even place in `texts` is an observation, on which a decision follows.
        at = next((at for at in range(len(texts) - 3, -1, -2) if keys[at] in self._kept), None)
        if at is None:
            at, game = 0, self._replayed(texts[:1], task, system)
            await self._decide(slot, game, **decoding)
        else:
            game = self._kept[keys[at]]
        while True:
            self._keep(keys[at], game)
            if at + 1 == len(texts) or not game.last or game.last.action.text != texts[at + 1]:
                break
            (game := self._copied(game)).observe(texts[(at := at + 2)])
            await self._decide(slot, game, **decoding)
        if at + 1 < len(texts):  # Some of these actions are not its own, so it had no plan or thought for them.
            await self._decide(slot, game := self._replayed(texts, task, system), **decoding)
        step = game.last
        assert step
        written = {name: getattr(step, name).text for name in ("draft", "prediction", "reflection", "refined")}
        gate = {"p": None if step.p == UNKNOWN else step.p, "revised": bool(step.revised)}
        cut = self._is_cut((step.revised and step.refined) or step.draft or step.action)
        return Reply(step.action.text, written | gate, cut, split_reply(step.draft.text).thought)

    async def predict(self, slot: Slot, texts: Sequence[str]) -> Reply:
        asked = slot, self._replayed(texts[:-1], "").transcript.history, self._actor.prompts.action(texts[-1])
        ending = await self._actor.predict_ending(*asked, outcome := await self._actor.predict(*asked))
        return Reply(outcome.text, ending._asdict(), self._is_cut(outcome))

    def _is_cut(self, written: Text) -> bool:
        return self.tokenizer.stops.isdisjoint(written.ids[-1:])

    def _keep(self, key: bytes, game: Game) -> None:
        self._kept[key] = game
        self._kept.move_to_end(key)
        if len(self._kept) > self._most_kept:
            self._kept.popitem(last=False)

    def _copied(self, game: Game) -> Game:
        """Several clients may go on from one game."""
        other, shared = copy.copy(game), (self._actor.prompts, game.transcript.language, self._actor.language)
        other.transcript = game.transcript.fork()
        other.transcript.scratch = copy.deepcopy(game.transcript.scratch, {id(it): it for it in shared})
        return other

    def _replayed(self, texts: Sequence[str], task: str, system: str = "") -> Game:
        prompts, language = self._actor.prompts, self._actor.language
        try:
            opening = briefed(system, language.opening(texts[0]))
            transcript = Transcript(prompts, language, task, opening, prepared=True)
            for action, reply in zip(texts[1::2], texts[2::2], strict=True):
                transcript.record(Step(prompts.action(action)), reply)
            if language.judges_success and not self._actor.predicts_endings:
                language.solved(opening, transcript.beliefs.known)
        except Exception as error:  # A user's language may fail in any way on text that its game never writes.
            raise UserError(f"The game's language cannot read this opening or its replies ({error!r}).") from error
        return Game(transcript)
