"""A trained agent and its world model, outside training."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TypeVar

from comap_jax.api.runs import Place
from comap_jax.api.trained import Trained, load
from comap_jax.data.episode import Step
from comap_jax.envs.pool import Pool
from comap_jax.envs.protocol import Environment, Language, Observation
from comap_jax.errors import UserError
from comap_jax.rollout.episodes import Actor
from comap_jax.rollout.scheduler import Job, Scheduler, Slot
from comap_jax.rollout.transcript import Transcript
from comap_jax.run.context import actor_of

T = TypeVar("T")


def load_agent(
    source: Place, round: int | str | None = None, bindings: Sequence[str] = (), language: Language | None = None
) -> "Agent":
    """From a run or an export. `round` is a number, "best" or "latest", and `bindings` are gin's."""
    return Agent(load(source, round, bindings, language))


def load_batched_agent(
    source: Place, round: int | str | None = None, bindings: Sequence[str] = (), language: Language | None = None
) -> "BatchedAgent":
    """With the same arguments as `load_agent`. `Batching.slots` games are decided at a time."""
    trained = load(source, round, bindings, language)
    return BatchedAgent(trained, trained.experiment.batching.slots)


def load_world_model(
    source: Place, round: int | str | None = None, bindings: Sequence[str] = (), language: Language | None = None
) -> "WorldModel":
    """With the same arguments as `load_agent`."""
    return WorldModel(load(source, round, bindings, language))


class Game:
    """An episode that an agent is playing."""

    def __init__(self, transcript: Transcript) -> None:
        self.transcript, self.awaits_reply = transcript, False
        #: The latest decision, with its draft, prediction, p, refined action and whether that was chosen.
        self.last: Step | None = None

    def observe(self, observation: Observation | str) -> None:
        """Takes the reply to the last action."""
        if not (self.last and self.awaits_reply):
            raise UserError("A game takes one observation after each action.")
        self.transcript.record(self.last, _seen(observation).text)
        self.transcript.offer(_seen(observation).admissible)
        self.awaits_reply = False


def _seen(observation: Observation | str) -> Observation:
    """A whole observation holds the agent to the actions that it lists, if that is how it was trained."""
    return Observation(observation) if isinstance(observation, str) else observation


class Loaded:
    """A round's actor and its samplers, and the jobs that they do without an environment."""

    def __init__(self, trained: Trained, slots: int = 1) -> None:
        experiment, self._seed = trained.experiment, trained.experiment.run.seed
        self._actor = actor_of(experiment, trained.round or 0, trained.prompts, trained.language, 1, trained.memories)
        batching = dataclasses.replace(experiment.batching, slots=slots)
        self._samplers = trained.backbone.samplers(trained.weights, batching, experiment.prompting.sampling_length)
        self._scheduler = Scheduler(self._samplers, Pool(_no_environment, workers=0), slots)

    def _run(self, job: Job[T]) -> T:
        return self._scheduler.run([job])[0]

    def _begin(self, opening: Observation | str, task: str = "", turns: Sequence[tuple[str, str]] = ()) -> Game:
        transcript = Transcript(self._actor.prompts, self._actor.language, task, _seen(opening).text)
        transcript.offer(_seen(opening).admissible)
        for past, reply in turns:
            transcript.record(Step(self._actor.prompts.action(past)), reply)
        return Game(transcript)

    async def _decide(self, slot: Slot, game: Game, actor: Actor | None = None, **decoding: float) -> Step:
        actor = dataclasses.replace(
            actor or self._actor, decoding=dataclasses.replace(self._actor.decoding, **decoding)
        )
        game.last = await actor.decide(slot, game.transcript, f"{self._seed}/evaluation/{game.transcript.task}")
        game.awaits_reply = True
        return game.last


def _no_environment() -> Environment:
    raise UserError("This agent tries actions in the real game, so it runs only under `comap eval`.")


class Agent(Loaded):
    """It plays as it does in evaluation."""

    _game: Game | None = None
    #: The latest decision.
    last: Step | None = None

    def reset(self, observation: Observation | str, task: str = "") -> None:
        """Begins an episode. `task` names its random numbers: a run's evaluation uses the task's id."""
        self._game, self.last = self._begin(observation, task), None

    def act(self, observation: Observation | str | None = None) -> str:
        """The next action, given the reply to the last one. An episode's first call takes no observation."""
        if (game := self._game) is None:
            raise UserError("Call reset with the first observation before act.")
        if (observation is None) != (self.last is None):
            raise UserError("After reset, call act() with nothing, and from then on with the reply to its last action.")
        if observation is not None:
            game.observe(observation)
        self.last = step = self._run(functools.partial(self._decide, game=game))
        return step.action.text


class BatchedAgent(Loaded):
    """It plays many games at once, each as `Agent` would."""

    def begin(self, observation: Observation | str, task: str = "") -> Game:
        return self._begin(observation, task)

    def act(self, games: Sequence[Game]) -> list[str]:
        """The next action in each."""
        if any(game.awaits_reply for game in games) or len(set(games)) < len(games):
            raise UserError("Give each game once, and call game.observe with the reply to its last action first.")
        steps = self._scheduler.run([functools.partial(self._decide, game=game) for game in games])
        return [step.action.text for step in steps]


@dataclasses.dataclass(frozen=True)
class Forecast(Observation):
    #: The geometric mean of the probabilities of its text's tokens.
    confidence: float = dataclasses.field(default=1.0, compare=False)


class WorldModel(Loaded):
    def predict(self, opening: str, action: str, turns: Sequence[tuple[str, str]] = ()) -> str:
        """The outcome of `action`, in an episode that began with `opening` and has had these actions and replies."""
        return self.step(opening, action, turns).text

    def step(self, opening: str, action: str, turns: Sequence[tuple[str, str]] = ()) -> Forecast:
        """That outcome, with the reward and the end that are foreseen."""
        history, played = self._begin(opening, turns=turns).transcript.history, self._actor.prompts.action(action)
        outcome = self._run(lambda slot: self._actor.predict(slot, history, played))
        ending = self._run(lambda slot: self._actor.predict_ending(slot, history, played, outcome))
        return Forecast(outcome.text, (), *ending, confidence=outcome.confidence)
