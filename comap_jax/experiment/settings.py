"""An experiment, as plain frozen data, and the checks that its sections fit one another."""

import dataclasses
import functools
from typing import Any

from comap_jax.agents.agent import Agent, collector_of
from comap_jax.agents.comap import Comap
from comap_jax.agents.planner import Planner
from comap_jax.agents.policy import Decoding
from comap_jax.agents.screen import Screen
from comap_jax.backbones.settings import Model
from comap_jax.data.lessons import Teaches, parts_within
from comap_jax.data.packing import Packing
from comap_jax.data.prompts import Prompting
from comap_jax.data.rows import CHUNK
from comap_jax.distributed.mesh import Mesh
from comap_jax.envs.shared import needs
from comap_jax.errors import UserError
from comap_jax.experiment.identity import identity_of
from comap_jax.experiment.sections import LOGS, Env, Evaluation, Rounds, Run, Warmup
from comap_jax.objectives.advantages import Advantages
from comap_jax.objectives.objective import Objective
from comap_jax.objectives.paper import as_in_paper
from comap_jax.objectives.penalties import FisherPenalty
from comap_jax.objectives.policy import ExpertAction, PolicyGradient, ReferencePenalty
from comap_jax.objectives.world import RewardAndEnd
from comap_jax.rollout.imagination import Imagination
from comap_jax.rollout.labeler import Labeling
from comap_jax.sampling.sampler import Batching
from comap_jax.settable import fixing
from comap_jax.training.optimizer import Optimizer
from comap_jax.world_models.protocol import Remembers, WorldModel, sees_the_future
from comap_jax.world_models.trained import TrainedWorldModel


@dataclasses.dataclass(frozen=True)
class Experiment:
    agent: Agent = dataclasses.field(default_factory=Comap)
    world_model: WorldModel = dataclasses.field(default_factory=TrainedWorldModel)
    #: Take the labels, the world-state gate and the terms as the paper does.
    paper: bool = False
    run: Run = dataclasses.field(default_factory=Run)
    env: Env = dataclasses.field(default_factory=Env)
    model: Model = dataclasses.field(default_factory=Model)
    prompting: Prompting = dataclasses.field(default_factory=Prompting)
    decoding: Decoding = dataclasses.field(default_factory=Decoding)
    labeling: Labeling = dataclasses.field(default_factory=Labeling)
    advantages: Advantages = dataclasses.field(default_factory=Advantages)
    warmup: Warmup = dataclasses.field(default_factory=Warmup)
    rounds: Rounds = dataclasses.field(default_factory=Rounds)
    evaluation: Evaluation = dataclasses.field(default_factory=Evaluation)
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)
    packing: Packing = dataclasses.field(default_factory=Packing)
    batching: Batching = dataclasses.field(default_factory=Batching)
    mesh: Mesh = dataclasses.field(default_factory=Mesh)
    imagination: Imagination = dataclasses.field(default_factory=Imagination)

    def __post_init__(self) -> None:
        if self.paper:
            gate = {"gate_against": "teacher", "act_on_gated_states": True}
            vars(self)["labeling"] = fixing(self.labeling, **gate, continuation="policy", exploration=0.0)
        if (self.labeling.dagger or self.rounds.imitate) and not self.advantages.use_rewards:
            raise UserError("A reward-free run never asks the expert. Turn off Labeling.dagger and Rounds.imitate.")
        if self.model.endpoint and self.prompting.thought_tokens:
            raise UserError("An endpoint's thought cannot be closed. Raise Prompting.draft_tokens, not thought_tokens.")
        if self.warmup.split in ("dev", self.env.test_split, *self.env.other_test_splits):
            raise UserError(f"Warmup.split = {self.warmup.split!r} would train on tasks that the run is scored on.")
        if isinstance(self.agent, Screen) and (self.prompting.grids or self.prompting.target != "observation"):
            raise UserError("Screening reads a refusal in the game's words. Drop Prompting.grids and Prompting.target.")
        _ = self.warmup_objective, self.round_objective, self.objective_of(1)  # Each checks its terms.

    @property
    def sees_the_future(self) -> bool:
        return sees_the_future(self.agent) or sees_the_future(self.world_model)

    @property
    def of_logs(self) -> bool:
        return self.env.name == LOGS

    @property
    def lags(self) -> bool:
        """The paper's recipe is on-policy, and its teacher samples too."""
        return self.rounds.lag > 0 and self.rounds.steps > 1 and not (self.rounds.imitate or self.paper)

    @property
    def warmup_split(self) -> str:
        return self.warmup.split or self.env.train_split

    @property
    def remembers(self) -> bool:
        return isinstance(self.agent, Remembers) or isinstance(self.world_model, Remembers)

    @property
    def predicts_endings(self) -> bool:
        return self.warmup_objective.has(RewardAndEnd)

    @property
    def gates(self) -> bool:
        """Its agent may revise a draft, by the refinement head."""
        return isinstance(self.agent, Comap | Planner)

    def agent_of(self, number: int) -> Agent:
        """The agent that plays with the weights of a round."""
        return self.agent if self.rounds.action_gate or not number else _ungated(self.agent)

    def collector_of(self, number: int) -> Agent:
        return self.rounds.collector or collector_of(self.agent_of(number))

    @property
    def teachers(self) -> list[Teaches]:
        """The parts of the method that give the warm-up lessons."""
        return [part for part in self._parts if isinstance(part, Teaches)] if self.warmup.lessons else []

    @property
    def _parts(self) -> list[Any]:
        return [*parts_within(self.agent), *parts_within(self.world_model)]

    def caveats(self) -> dict[str, Any]:
        """What a table has to say beside this experiment's scores."""
        untaught = () if self.model.pretrained else (part for part in self._parts if part not in self.teachers)
        written = " or ".join(sorted({getattr(part, "writes", "") for part in untaught} - {""}))
        caveats = {"oracle": self.sees_the_future, "cannot_write": written, "mix": self.env.name == "mix"}
        return {name: value for name, value in caveats.items() if value}

    def check_trainable(self) -> None:
        """Refuses what would only fail once training had begun. Evaluation does not care."""
        if self.packing.row_length < self.prompting.context_length:
            raise UserError("Packing.row_length must be at least Prompting.context_length.")
        if self.of_logs and (self.rounds.count or self.warmup.demonstrations_from):
            raise UserError("Logs have no rounds and no other demonstrations. To learn more, raise Warmup.epochs.")
        if self.run.wandb:
            needs.packages("wandb", "wandb")
        warms_up, trains = bool(self.warmup_objective.learners), bool(self.round_objective.learners)
        if self.model.endpoint and (warms_up or (self.rounds.count and trains) or self.gates):
            raise UserError("An endpoint cannot be trained. Give `--config endpoint` after a method that only prompts.")
        if not (self.warmup.demonstrations or self.warmup.demonstrations_from or self.model.pretrained):
            raise UserError("A model from scratch needs a warm-up. Raise Warmup.demonstrations from 0.")
        if not (warms_up or self.model.pretrained):
            raise UserError("Warmup.terms needs a term whose weight is not zero.")
        if self.labeling.gate_against == "teacher" and self.rounds.count and not self.round_objective.world_teacher:
            raise UserError("Experiment.paper's gate needs SelfDistillation among Rounds.terms.")
        if self.rounds.count and not (trains or self.remembers):
            raise UserError("The rounds would learn nothing. Give Rounds.terms a term whose weight is not zero.")
        own = [term for term in self.rounds.terms if not isinstance(term, ExpertAction | ReferencePenalty)]
        is_a_baseline = self.rounds.count and own and all(isinstance(term, PolicyGradient) for term in own)
        if is_a_baseline and not (self.round_objective.has(PolicyGradient) and self.rounds.group_size > 1):
            raise UserError(
                "A policy-gradient baseline needs PolicyGradient.weight above 0 and Rounds.group_size above 1. "
                "Set them, or on sokoban_tiny use sokoban/grpo_only or sokoban/gigpo."
            )

    def in_effect(self) -> "Experiment":
        """The same experiment, without the terms that have no weight."""
        warmup = dataclasses.replace(self.warmup, terms=self.warmup_objective.in_force)
        rounds = dataclasses.replace(self.rounds, terms=self.round_objective.in_force)
        return dataclasses.replace(self, warmup=warmup, rounds=rounds)

    @property
    def rows(self) -> Packing:
        """`packing`, with rows long enough for a prompt that ends in a note."""
        longest = -(-self.prompting.sampling_length // CHUNK) * CHUNK if self.prompting.note_tokens else 0
        return dataclasses.replace(self.packing, row_length=max(self.packing.row_length, longest))

    @property
    def warms_up_as_one(self) -> bool:
        from_scratch = not (self.model.pretrained or self.model.are_two)
        return from_scratch if self.warmup.share_weights is None else self.warmup.share_weights

    @functools.cached_property
    def warmup_objective(self) -> Objective:
        terms = (as_in_paper(term, warming_up=True) if self.paper else term for term in self.warmup.terms)
        return Objective(tuple(terms), shared=self.warms_up_as_one or self.model.share_weights)

    @property
    def round_objective(self) -> Objective:
        return self.objective_of(self.rounds.prelude_rounds + 1)

    def objective_of(self, number: int) -> Objective:
        """That of a round after the warm-up."""
        rounds, shared = self.rounds, self.model.share_weights
        terms = rounds.prelude_terms if number <= rounds.prelude_rounds else rounds.terms
        terms = list(map(as_in_paper, terms)) if self.paper else terms
        penalties = (FisherPenalty(rounds.fisher_weight),) if rounds.fisher_weight else ()
        return Objective(tuple(terms), rounds.world_weight, shared, rounds.world_rate_scale, penalties)

    def identity(self) -> dict[str, str]:
        """The settings that make this experiment what it is, by name. The rest may change when it resumes."""
        return identity_of(self) | ({"Lessons": repr(self.teachers)} if self.teachers else {})


def _ungated(agent: Agent) -> Agent:
    if isinstance(agent, Planner):
        return dataclasses.replace(agent, fallback=_ungated(agent.fallback))
    return Comap(tau_p=0.0, tau_q=0.0, tau_c=0.0) if isinstance(agent, Comap) else agent
