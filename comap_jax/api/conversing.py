"""An agent and its world model as two chat models. A conversation is the whole of a game so far."""

import collections
import copy
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from comap_jax.api.inference import Game, Loaded
from comap_jax.api.trained import Trained
from comap_jax.data.actions import split_reply
from comap_jax.data.conversations import briefed
from comap_jax.data.episode import UNKNOWN, Step, Text
from comap_jax.data.history import command
from comap_jax.data.prompts import Prompts, flatten
from comap_jax.envs.shared.messages import Asked
from comap_jax.envs.shared.tools import ToolLanguage
from comap_jax.errors import UserError
from comap_jax.rollout.dispatcher import Dispatcher
from comap_jax.rollout.episodes import Actor
from comap_jax.rollout.scheduler import Slot
from comap_jax.rollout.transcript import Transcript
from comap_jax.world_models.trained import TrainedWorldModel

_KEPT_GAMES_A_SLOT = 16


class Reply(NamedTuple):
    text: str
    #: How it came about.
    details: dict[str, Any]
    #: It ran out of the run's own token budget.
    cut: bool
    #: How many tokens the conversation took.
    prompt_tokens: int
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
        own = trained.language.instructions
        self._own_systems = {own.strip(), trained.experiment.prompting.phrases(own)["policy_system"].strip()}
        self._with_tools = functools.lru_cache(maxsize=64)(self._told)

    async def act(self, slot: Slot, asked: Asked, task: str, **decoding: float) -> Reply:
        """The reply depends on the request alone: a game that is no longer kept is decided again from its start."""
        actor, (system, texts, tools, *_), listed = self._actor, asked, asked.listed
        digest, keys = hashlib.sha256(json.dumps([task, system, tools, listed, decoding]).encode()), []
        if any(it not in (actor.language.tools or ()) for it in tools):
            actor, system = self._with_tools(system, json.dumps(tools)), ""
        system = "" if system.strip() in self._own_systems else system

        async def decided(game: Game) -> Game:
            game.transcript.history = game.transcript.history.listing(listed)
            await self._decide(slot, game, actor, **decoding)
            return game

        for text in texts:
            digest.update(json.dumps(text).encode())
            keys.append(digest.digest())
        # Each even place in `texts` is an observation, on which a decision follows.
        at = next((at for at in range(len(texts) - 3, -1, -2) if keys[at] in self._kept), None)
        if at is None:
            at, game = 0, await decided(_replayed(actor, texts[:1], task, system))
        else:
            game = self._kept[keys[at]]
        while True:
            self._keep(keys[at], game)
            if at + 1 == len(texts) or not game.last or game.last.action.text != texts[at + 1]:
                break
            (game := self._copied(game)).observe(texts[(at := at + 2)])
            await decided(game)
        if at + 1 < len(texts):  # Some of these actions are not its own, so it had no plan or thought for them.
            game = await decided(_replayed(actor, texts, task, system))
        step = game.last
        assert step
        written = {name: getattr(step, name).text for name in ("draft", "prediction", "reflection", "refined")}
        gate = {"p": None if step.p == UNKNOWN else step.p, "revised": bool(step.revised)}
        history = game.transcript.history
        sources = (it for it in (step.draft, step.refined) if it and command(history, it).text == step.action.text)
        cut, read = self._is_cut(next(sources, step.action)), len(flatten(history.drafting()))
        return Reply(step.action.text, written | gate, cut, read, split_reply(step.draft.text).thought)

    async def predict(self, slot: Slot, texts: Sequence[str], watch: Callable[[str], None] | None = None) -> Reply:
        """`watch` is shown the outcome so far, as it is written."""
        actor, prompts = self._actor, self._actor.prompts
        history, action = _replayed(actor, texts[:-1], "").transcript.history, prompts.action(texts[-1])
        watched = dataclasses.replace(slot, watch=lambda ids: watch(prompts.sampled(ids, ()).text)) if watch else slot
        # Another kind of world model may write more than its outcome.
        outcome = await actor.predict(watched if actor.world_model == TrainedWorldModel() else slot, history, action)
        ending = await actor.predict_ending(slot, history, action, outcome)
        verdict = {"confidence": outcome.confidence, "fails": ending.lost or actor.language.refuses(outcome.text)}
        read = len(flatten(history.predicting(action)))
        return Reply(outcome.text, ending._asdict() | verdict, self._is_cut(outcome), read)

    def _told(self, system: str, tools: str) -> Actor:
        """The agent, given other tools than its run's."""
        language = ToolLanguage(system, json.loads(tools))
        prompts = Prompts(self._actor.prompts.settings, self.tokenizer, language)
        return dataclasses.replace(self._actor, prompts=prompts, language=language)

    def _is_cut(self, written: Text) -> bool:
        return self.tokenizer.stops.isdisjoint(written.ids[-1:])

    def _keep(self, key: bytes, game: Game) -> None:
        self._kept[key] = game
        self._kept.move_to_end(key)
        if len(self._kept) > self._most_kept:
            self._kept.popitem(last=False)

    def _copied(self, game: Game) -> Game:
        """Several clients may go on from one game."""
        other, own = copy.copy(game), game.transcript
        shared = own.history.prompts, own.language, self._actor.language
        other.transcript = game.transcript.fork()
        other.transcript.scratch = copy.deepcopy(game.transcript.scratch, {id(it): it for it in shared})
        return other


def _replayed(actor: Actor, texts: Sequence[str], task: str, system: str = "") -> Game:
    prompts, language = actor.prompts, actor.language
    try:
        opening = briefed(system, language.opening(texts[0]))
        transcript = Transcript(prompts, language, task, opening, prepared=True)
        for action, reply in zip(texts[1::2], texts[2::2], strict=True):
            transcript.record(Step(prompts.action(action)), reply)
        if language.judges_success and not actor.predicts_endings:
            language.solved(opening, transcript.beliefs.known)
    except Exception as error:  # A user's language may fail in any way on text that its game never writes.
        raise UserError(f"The game's language cannot read this opening or its replies ({error!r}).") from error
    return Game(transcript)
