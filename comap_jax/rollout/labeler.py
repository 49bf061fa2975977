"""Probes and labels decisions while collecting. Nothing else probes an environment, and evaluation has no labeler."""

import dataclasses
import random
from collections.abc import Awaitable, Callable
from typing import ClassVar, NamedTuple

from comap_jax.data.episode import UNKNOWN, Step, Text
from comap_jax.data.history import History, command
from comap_jax.envs.endings import Ending
from comap_jax.envs.protocol import Observation
from comap_jax.objectives.world import TRIED
from comap_jax.rollout import labels, moves
from comap_jax.rollout.foresight import Option, Outlooks
from comap_jax.rollout.labels import End
from comap_jax.rollout.scheduler import Slot
from comap_jax.rollout.transcript import Transcript
from comap_jax.settable import Amount, Share
from comap_jax.world_models.agreement import delta_f1


@dataclasses.dataclass(frozen=True)
class Labeling:
    #: The world-state gate replaces a prediction whose Delta-F1 is below this.
    tau_wm: Share = 0.6
    #: Ask the expert after the warm-up too.
    dagger: bool = False
    #: How many times in an episode the policy plays out a draft and a different refined action, to label them.
    branches: Amount = 1
    #: How many of the `candidates` are tried for real, by a snapshot or else a replay. The rest are predicted.
    probes: Amount = 8

    #: How many of a state's listed actions foresight compares, for `RefinedDraft`.
    candidates: ClassVar[int] = 8
    #: Without snapshots, a probe plays the episode again up to its state. So only this many states are probed.
    replayed_states: ClassVar[int] = 8
    #: The share of decisions that reflect whatever p is, so that the head cannot settle on never revising.
    exploration: ClassVar[float] = 0.05
    #: The agent itself reflects on gated states. Episodes in which it did give no policy gradient.
    act_on_gated_states: ClassVar[bool] = False
    #: What the world-state gate compares a prediction with: the real "outcome", or the "teacher"'s prediction.
    gate_against: ClassVar[str] = "outcome"
    #: Who plays out the two branches of an expert's label: the "expert", or the "policy". With the policy, the
    #: expert's action is always the one played, and a draft is kept unless its branch ends worse.
    continuation: ClassVar[str] = "expert"

    @property
    def expert_takeover(self) -> float:
        """How often the expert's better action is the one played. DAgger wants the states that the agent reaches."""
        return 0.0 if self.dagger else 0.5


@dataclasses.dataclass(frozen=True)
class Supervision:
    """What a labeler may use."""

    settings: Labeling
    snapshots: bool
    expert: bool
    rewards: bool
    max_steps: int
    #: The teacher has a sampler.
    teacher: bool = False
    #: Ask for the expert's thought even if drafts have none.
    thoughts: bool = False
    #: What a group has foreseen of its listed actions, if the run learns from that.
    outlooks: Outlooks | None = None

    def probing_steps(self, length: int) -> int:
        """The most real steps that foresight takes for an episode of this length."""
        each = length if self.snapshots else sum(range(min(length, self.settings.replayed_states) + 1))
        return each * min(self.settings.probes, self.settings.candidates)


class _Comparison(NamedTuple):
    """The listed actions that foresight compares after `transcript`, those to probe, and the real replies so far."""

    transcript: Transcript
    actions: list[str]
    probed: list[str]
    outcomes: dict[str, Observation]


@dataclasses.dataclass
class Labeler:
    """Plays one episode's decisions, and gives each the label that it alone can settle."""

    supervision: Supervision
    slot: Slot
    transcript: Transcript
    rng: random.Random
    #: Plays an action, and then the policy's drafts to the episode's end.
    play_out: Callable[[Text], Awaitable[list[Ending]]]
    #: The teacher's prediction for an action, given its real outcome.
    ask_teacher: Callable[[Text, Text], Awaitable[Text]]
    #: The reply that the world model expects to an action, and the policy's chance of drafting a listed one.
    predict: Callable[[History, Text], Awaitable[Observation]]
    chance: Callable[[History, str], Awaitable[float]]
    #: Names the episode.
    seed: str
    expert_queries: int = 0
    #: Real steps that were taken back.
    extra_steps: int = 0
    _branched: int = 0
    #: What is known of the present decision's actions: their real replies, and the world-state gate's verdict.
    _outcomes: dict[str, Observation] = dataclasses.field(default_factory=dict)
    _agreement: float = UNKNOWN
    #: The actions played and their replies, and the comparisons that wait for the episode's end.
    _path: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    _waiting: list[_Comparison] = dataclasses.field(default_factory=list)

    @property
    def gates_before_acting(self) -> bool:
        return self.supervision.snapshots and self.supervision.settings.act_on_gated_states

    def explores(self) -> bool:
        return self.rng.random() < self.supervision.settings.exploration

    async def gate_state(self, action: Text, prediction: Text) -> Text:
        """The world-state gate, before acting: the prediction, or the real outcome if they disagree."""
        if action.text not in self._outcomes:
            (self._outcomes[action.text],) = await self.slot.call(moves.probe, [action.text])
            self.extra_steps += 1
        gated = await self._gate(Step(action, prediction=prediction), action)
        return gated.draft_outcome if gated.state_gated else prediction

    async def play(self, step: Step) -> tuple[Step, Observation]:
        history, language, supervision = self.transcript.history, self.transcript.language, self.supervision
        drafted = command(history, step.draft)
        refined = command(history, step.refined) if step.refined else drafted
        differs = language.canonical(refined.text) != language.canonical(drafted.text)
        if supervision.expert:
            step = await self._ask_expert(step, drafted)
        elif (
            differs and supervision.snapshots and supervision.rewards and self._branched < supervision.settings.branches
        ):
            self._branched += 1
            step = labels.by_branches(step, drafted, refined, await self._end(drafted), await self._end(refined))

        comparison = self._comparison(step)
        wanted = {drafted.text, refined.text, *(comparison.probed if comparison else ())}
        seen = await self._step(step.action.text, wanted if supervision.snapshots else set())
        if of_draft := self._outcomes.get(drafted.text):
            step = await self._gate(step, drafted)
            if step.revise_label == UNKNOWN and not supervision.expert:
                of_refined = self._outcomes.get(refined.text) if differs else None
                if not supervision.rewards:
                    of_draft, of_refined = Observation(of_draft.text), None
                step = labels.by_outcomes(step, refined, of_draft, of_refined, language)
        if comparison and comparison.probed and not supervision.snapshots:
            self._waiting.append(comparison)
        elif comparison:
            step = await self._look_ahead(step, comparison)
        self._path.append((step.action.text, seen.text))
        self._outcomes, self._agreement = {}, UNKNOWN
        return step, seen

    async def finish(self, opening: str) -> None:
        """Probes a game that has no snapshots. The episode is over, so a replay that goes otherwise loses nothing."""
        steps, repeats = self.transcript.steps, True
        for comparison in self._waiting:
            path = self._path[: (at := len(comparison.transcript.steps))]
            for action in comparison.probed:
                if repeats:
                    replay = moves.probe_by_replay, self.transcript.task, opening, path, action
                    seen, cost = await self.slot.call(*replay, steps=at + 1)
                    comparison.outcomes.update({action: seen} if seen else {})
                    self.extra_steps, repeats = self.extra_steps + cost, seen is not None
            steps[at] = await self._look_ahead(steps[at], comparison)

    def _comparison(self, step: Step) -> _Comparison | None:
        """Of a group's episodes that come to one state, the first compares its actions for all."""
        history, supervision, settings = self.transcript.history, self.supervision, self.supervision.settings
        if not (step.listed and supervision.outlooks and supervision.outlooks.claim(history, self.seed)):
            return None
        others = [action for action in history.listed if action != step.action.text]
        drawn = self.rng.sample(others, min(len(others), settings.candidates - 1))
        probed = drawn[: settings.probes] if supervision.snapshots or len(self._path) < settings.replayed_states else []
        actions = [action for action in history.listed if action in drawn or action == step.action.text]
        return _Comparison(self.transcript.fork(), actions, probed, self._outcomes)

    async def _look_ahead(self, step: Step, comparison: _Comparison) -> Step:
        """A real outcome takes the place of a prediction wherever one is known. The world model learns one of them
        too, or it would stop meeting mistakes as the policy stops making them."""
        transcript, actions, _, outcomes = comparison
        history, prompts, options = transcript.history, transcript.history.prompts, {}
        for action in actions:
            seen = outcomes.get(action) or await self.predict(history, prompts.listed(action))
            options[action] = Option(
                await self.chance(history, action), seen.text, Ending.of(seen), action not in outcomes
            )
        assert self.supervision.outlooks
        self.supervision.outlooks.add(history, options)
        if not (others := sorted(outcomes.keys() - {step.action.text, step.draft.text})):
            return step
        seen = outcomes[other := self.rng.choice(others)]
        ending = Ending.of(seen)
        learnt = prompts.action(other), transcript.as_foreseen(seen.text, ending), prompts.ending(ending)
        return step.with_extra(TRIED, [[text.ids for text in learnt]])

    async def _step(self, action: str, probed: set[str]) -> Observation:
        untried = sorted(probed - self._outcomes.keys() - {action})
        replies = await self.slot.call(moves.probe_and_step, untried, action, steps=len(untried) + 1)
        self._outcomes |= zip([*untried, action], replies, strict=True)
        self.extra_steps += len(untried)
        return replies[-1]

    async def _gate(self, step: Step, drafted: Text) -> Step:
        transcript, seen = self.transcript, self._outcomes[drafted.text]
        ending = Ending.of(seen)
        real = transcript.as_foreseen(seen.text, ending)
        step = dataclasses.replace(step, draft_outcome=real, draft_ending=transcript.history.prompts.ending(ending))
        if not step.prediction:
            return step
        if self._agreement == UNKNOWN:
            reference = (await self.ask_teacher(drafted, real) if self.supervision.teacher else real).text
            self._agreement = delta_f1(transcript.language, transcript.beliefs.known, step.prediction.text, reference)
        gated = self._agreement < self.supervision.settings.tau_wm
        return dataclasses.replace(step, agreement=self._agreement, state_gated=gated)

    async def _end(self, action: Text, by_expert: bool = False) -> End:
        """Plays a branch out, and goes back."""
        if by_expert:
            endings = await self.slot.call(moves.expert_plays_out, action.text, self.supervision.max_steps)
            self.expert_queries += len(endings) - 1
        else:
            await self.slot.call(moves.mark)
            endings = await self.play_out(action)
            await self.slot.call(moves.go_back)
        self.extra_steps += len(endings)
        return End.after(endings)

    async def _ask_expert(self, step: Step, drafted: Text) -> Step:
        """The two-branch label. Without snapshots, any draft but the expert's action is to be revised."""
        language, settings = self.transcript.language, self.supervision.settings
        expert = self.transcript.history.prompts.action(await self.slot.call(moves.ask_expert))
        self.expert_queries += 1
        if self.supervision.thoughts or self.transcript.history.prompts.thinking.budget:
            step = dataclasses.replace(step, expert_thought=await self.slot.call(moves.ask_thought))
        differs = language.canonical(expert.text) != language.canonical(drafted.text)
        by_expert = settings.continuation == "expert"
        if differs and self.supervision.snapshots:
            ends = await self._end(drafted, by_expert), await self._end(expert, by_expert)
            step = step if by_expert else labels.labelled(step, False, drafted)
            step = labels.by_branches(step, drafted, expert, *ends)
        else:
            step = labels.labelled(step, differs, expert if differs else drafted)
        takes_over = step.revise_label == 1 and self.rng.random() < settings.expert_takeover if by_expert else differs
        action = expert if takes_over else step.action
        return dataclasses.replace(step, action=action, expert=expert, overruled=takes_over)
