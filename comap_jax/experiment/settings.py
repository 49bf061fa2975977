"""An experiment, as plain frozen data. Each class is a section of a gin file."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from comap_jax.agents.agent import Agent
from comap_jax.agents.comap import Comap
from comap_jax.agents.planner import Planner
from comap_jax.agents.policy import Decoding
from comap_jax.data.lessons import Teaches, parts_within
from comap_jax.data.packing import Packing
from comap_jax.data.prompts import Prompting
from comap_jax.data.rows import CHUNK
from comap_jax.distributed.mesh import Mesh
from comap_jax.envs.shared import needs
from comap_jax.envs.shared.chat import Endpoint
from comap_jax.errors import UserError, at_least, at_most
from comap_jax.experiment.identity import identity_of
from comap_jax.models.attention import KERNELS
from comap_jax.models.config import Lora
from comap_jax.models.execution import REMATERIALISATION
from comap_jax.models.roles import POLICY, ROLES
from comap_jax.objectives.advantages import Advantages
from comap_jax.objectives.objective import Objective
from comap_jax.objectives.penalties import FisherPenalty
from comap_jax.objectives.policy import ExpertAction, PolicyGradient, ReferencePenalty
from comap_jax.objectives.term import Term
from comap_jax.objectives.world import RewardAndEnd
from comap_jax.rollout.imagination import Imagination
from comap_jax.rollout.labeler import Labeling
from comap_jax.rollout.postprocessing.protocol import Postprocessor
from comap_jax.sampling.sampler import Batching
from comap_jax.training.optimizer import Optimizer
from comap_jax.world_models.protocol import Remembers, WorldModel, sees_the_future
from comap_jax.world_models.trained import TrainedWorldModel

_MILLION = 1_000_000


@dataclasses.dataclass(frozen=True)
class Env:
    #: A packaged environment, or "module:Class".
    name: str = "household"
    #: Passed to the environment. In gin, bind them as `Env.data_dir = "..."`.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    train_split: str = "train"
    test_split: str = "test"
    #: With None, the environment's own `step_limit`.
    max_steps: int | None = None
    workers: int = 1
    #: With False, a slow environment holds up only its own worker, and a run no longer repeats bit for bit.
    in_order: bool = True
    timeout: float = 300.0
    #: A worker that holds more is replaced. With None, half of the host's memory.
    memory_gb: float | None = None
    #: More splits on which every round's agent is scored.
    other_test_splits: Sequence[str] = ()

    def __post_init__(self) -> None:
        at_least(self, max_steps=1, workers=0, memory_gb=0)
        at_most(self, workers=1024)


@dataclasses.dataclass(frozen=True)
class Model:
    #: A hub name or a folder. With None, `preset` is trained from scratch, with a tokenizer of its own.
    pretrained: str | None = None
    preset: str = "tiny"
    #: The most tokens in that tokenizer.
    vocabulary: int = 2048
    #: Serves both roles, and is never trained. `pretrained` then only lends its tokenizer, to measure text.
    endpoint: Endpoint | None = None
    #: With None, every weight is trained.
    lora: Lora | None = None
    #: One set of weights plays both roles.
    share_weights: bool = False
    #: Of the backbone and activations. "auto" is float32 on CPU and bfloat16 elsewhere.
    dtype: str = "auto"
    #: What the backward pass computes again, to save memory: "nothing", "elementwise" or whole "layers".
    rematerialise: str = "layers"
    #: Run the layers as one loop. With None, a CPU unrolls them to sample, and to train a shallow model.
    scan: bool | None = None
    #: The training kernel. "auto" is "pallas" on a TPU, "cudnn" on a GPU that has it, "cpu" on a CPU with a
    #: C++ compiler, and otherwise "blocks". "cpu" does the sampler's attention and the large products too.
    attention: str = "auto"
    #: In its own tokenizer, a word with its number, such as "mug 2", is one token.
    whole_names: bool = False
    #: From scratch, some attention heads start by finding and copying tokens like their own.
    matching_heads: bool = False
    #: The world model's checkpoint or preset, if it is not the policy's. The two must have one tokenizer.
    world_pretrained: str | None = None
    world_preset: str | None = None

    @property
    def are_two(self) -> bool:
        return bool(self.world_pretrained or self.world_preset)

    @property
    def roles(self) -> tuple[str, ...]:
        """One role for each different model."""
        return ROLES if self.are_two else (POLICY,)

    def of(self, role: str) -> "Model":
        """The settings of that role's model alone."""
        alone = dataclasses.replace(self, world_pretrained=None, world_preset=None)
        own: dict[str, Any] = {
            "pretrained": self.world_pretrained or self.pretrained,
            "preset": self.world_preset or self.preset,
        }
        return alone if role == POLICY else dataclasses.replace(alone, **own)

    def __post_init__(self) -> None:
        if self.world_preset if self.pretrained else self.world_pretrained:
            raise UserError("Model.world_pretrained goes with Model.pretrained, and world_preset with Model.preset.")
        if self.are_two and (self.share_weights or self.endpoint):
            raise UserError("A world model of its own rules out Model.share_weights and Model.endpoint.")
        at_least(self, vocabulary=257)
        choices = {
            "dtype": ("auto", "float32", "bfloat16"),
            "rematerialise": tuple(REMATERIALISATION),
            "attention": ("auto", *KERNELS),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise UserError(f"Model.{name} must be one of {', '.join(allowed)}, not {getattr(self, name)!r}.")
        if self.endpoint and not self.pretrained:
            raise UserError(
                "Model.endpoint needs Model.pretrained to name a chat model, whose tokenizer measures text."
            )
        if self.lora and not self.pretrained:
            raise UserError("LoRA needs a pretrained backbone. Set Model.pretrained, or Model.lora = None.")


@dataclasses.dataclass(frozen=True)
class Warmup:
    """Imitation of the expert or a file, then reflection learnt from two-branch labels on the learner's own drafts.

    A pretrained model has none if there is no file and the game has no expert, or `demonstrations` is 0.
    """

    terms: Sequence[Term] = ()
    demonstrations: int = 3072
    #: A file of conversations, in place of the expert. It is used whole, unless the user sets a count above 0.
    demonstrations_from: str | None = None
    mistake_rate: float = 0.1
    #: The share of demonstrated steps that train reflection too, with the action played as the draft.
    rehearsal: float = 0.0
    epochs: int = 3
    learning_rate: float = 2e-5
    reflection_episodes: int = 512
    reflection_epochs: int = 3
    reflection_learning_rate: float = 2e-5
    #: Demonstrations mixed into each epoch of reflection.
    replay: int = 512
    #: Warm up one set of weights, and copy it to both roles. From scratch, this stands in for pretraining.
    share_weights: bool = False
    #: At each demonstrated step, this many other actions are tried and taken back, for the world model to judge.
    near_misses: int = 0
    #: The share of demonstrations that also teach what the method asks for: thoughts, plans, scores or memories.
    lessons: float = 0.0
    #: Where the warm-up's tasks come from, if not from `Env.train_split`. The rounds then meet a new environment.
    split: str | None = None
    #: Beside `near_misses`, for each verb that is legal: this many valid actions, each with a twin one name off.
    minimal_pairs: int = 0

    def __post_init__(self) -> None:
        at_least(self, near_misses=0, minimal_pairs=0, lessons=0)
        at_most(self, near_misses=64, minimal_pairs=16, lessons=1)
        at_least(self, demonstrations=0, epochs=0, reflection_episodes=1, reflection_epochs=0, replay=0)
        at_least(self, mistake_rate=0, rehearsal=0, learning_rate=0, reflection_learning_rate=0)
        at_most(self, demonstrations=10 * _MILLION, reflection_episodes=10 * _MILLION, replay=10 * _MILLION)


@dataclasses.dataclass(frozen=True)
class Rounds:
    terms: Sequence[Term] = ()
    #: Lambda in L_policy + lambda * L_world.
    world_weight: float = 1.0
    #: A run has `count` rounds of `steps` steps, and is evaluated after each round.
    count: int = 3
    steps: int = 1
    #: Each step plays this many tasks, `group_size` times each, and learns from them `epochs` times over.
    tasks: int = 256
    group_size: int = 4
    #: A step limit for collecting, if it is not the environment's. A lost episode's tail teaches little.
    max_steps: int | None = None
    epochs: int = 3
    learning_rate: float = 2e-5
    #: The world model's learning rate, as a multiple of that. Its targets are less noisy than a policy gradient.
    world_rate_scale: float = 1.0
    #: Warm-up episodes mixed into each epoch. They are the expert term's only labels, unless DAgger is on.
    replay: int = 256
    #: Collect more demonstrations in place of the agent's episodes, and train at the warm-up's learning rate.
    imitate: bool = False
    #: The first `prelude_rounds` train on these terms instead.
    prelude_terms: Sequence[Term] = ()
    prelude_rounds: int = 0
    #: Plays while collecting, if the experiment's agent is only to be evaluated.
    collector: Agent | None = None
    #: Each episode that the agent collects passes through these.
    postprocessors: Sequence[Postprocessor] = ()
    #: Holds the world model near where the last round left it, by the diagonal Fisher information of its last step.
    fisher_weight: float = 0.0
    #: With this in place of `tasks`, a step plays groups until it has taken this many steps of the real environment.
    real_steps: int | None = None
    #: Real episodes of every step so far that are mixed into each epoch, for the world model alone.
    #: A warm-up with a `split` of its own is left out, as being of another world.
    world_replay: int = 0
    #: With False, the refined action is always executed after the warm-up.
    action_gate: bool = True
    #: The rounds before the last are evaluated on at most this many development tasks, and as many test tasks.
    interim_tasks: int | None = None
    #: How many times further tasks are played in place of the groups that had no advantage. Not with `real_steps`.
    refills: int = 0
    #: One episode in this many is played by the whole agent, and teaches reflection and the world model. The others
    #: play their drafts, which costs a fraction of the tokens.
    reflect_every: int = 1

    def __post_init__(self) -> None:
        if self.refills and self.real_steps:
            raise UserError("Rounds.refills would overspend Rounds.real_steps. Set one of them alone.")
        at_least(self, steps=1, reflect_every=1, refills=0, real_steps=1, world_replay=0, interim_tasks=1)
        at_most(self, count=2000, tasks=10 * _MILLION, group_size=4096, real_steps=100 * _MILLION)
        at_most(self, replay=10 * _MILLION, world_replay=10 * _MILLION, steps=_MILLION // max(self.count, 1))
        at_least(self, count=0, tasks=1, group_size=1, max_steps=1, epochs=0, replay=0)
        at_least(self, learning_rate=0, world_weight=0, world_rate_scale=0, prelude_rounds=0, fisher_weight=0)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    #: Training tasks that are held out, to choose checkpoints and tune on.
    dev_tasks: int = 128
    #: How many of the test split's tasks to play. None is all of them.
    test_tasks: int | None = None
    temperature: float = 0.7
    top_p: float = 0.9
    #: Every world model is scored on the transitions of this many test episodes, which no model plays.
    fixed_episodes: int = 128
    #: Test tasks for the costlier measures: play inside the world model, behaviour consistency, and revisions' worth.
    audit_episodes: int = 32
    #: Development tasks are set in rooms or maps that training never sees, if the environment says which those are.
    hold_out_scenes: bool = False

    def __post_init__(self) -> None:
        at_least(self, dev_tasks=1, test_tasks=1, fixed_episodes=1, audit_episodes=0)
        Decoding(self.temperature, self.top_p)


@dataclasses.dataclass(frozen=True)
class Run:
    seed: int = 0
    shard_episodes: int = 512
    log_steps: int = 20
    #: How often to save within a round, and to write the report. The end of every round is saved too.
    checkpoint_seconds: float = 600.0
    report_seconds: float = 120.0
    #: The run stops after this many steps in a row with nothing for the policy to learn from. With None, it goes on.
    patience: int | None = 25
    #: How many of the latest rounds keep their checkpoints. The warm-up's and the best round's always stay.
    keep_rounds: int = 3
    #: A split, such as "round_1", three of whose updates are traced into the workdir's tensorboard folder.
    profile: str | None = None
    #: A Weights & Biases project, to which every line of metrics.jsonl is sent too.
    wandb: str | None = None

    def __post_init__(self) -> None:
        at_least(self, seed=0, shard_episodes=1, log_steps=1, keep_rounds=1, patience=1)


@dataclasses.dataclass(frozen=True)
class Experiment:
    agent: Agent = dataclasses.field(default_factory=Comap)
    world_model: WorldModel = dataclasses.field(default_factory=TrainedWorldModel)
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
        if (self.labeling.dagger or self.rounds.imitate) and not self.advantages.use_rewards:
            raise UserError("A reward-free run never asks the expert. Turn off Labeling.dagger and Rounds.imitate.")
        if self.model.endpoint and self.prompting.thought_tokens:
            raise UserError("An endpoint's thought cannot be closed. Raise Prompting.draft_tokens, not thought_tokens.")
        if self.model.are_two and self.warmup.share_weights:
            raise UserError("Two different models cannot warm up as one. Set Warmup.share_weights = False.")
        if self.warmup.split in ("dev", self.env.test_split, *self.env.other_test_splits):
            raise UserError(f"Warmup.split = {self.warmup.split!r} would train on tasks that the run is scored on.")
        _ = self.warmup_objective, self.round_objective, self.objective_of(1)  # Each checks its terms.

    @property
    def sees_the_future(self) -> bool:
        return sees_the_future(self.agent) or sees_the_future(self.world_model)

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
        """The agent that plays with the weights of a round, or collects for it."""
        return self.agent if self.rounds.action_gate or not number else _ungated(self.agent)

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
            raise UserError("Labeling.gate_against = 'teacher' needs SelfDistillation among Rounds.terms.")
        if self.rounds.count and not (trains or self.remembers):
            raise UserError("The rounds would learn nothing. Give Rounds.terms a term whose weight is not zero.")
        listed = {type(term) for term in self.rounds.terms}
        is_a_baseline = self.rounds.count and listed - {ExpertAction, ReferencePenalty} == {PolicyGradient}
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
    def warmup_objective(self) -> Objective:
        return Objective(tuple(self.warmup.terms), shared=self.warmup.share_weights or self.model.share_weights)

    @property
    def round_objective(self) -> Objective:
        return self.objective_of(self.rounds.prelude_rounds + 1)

    def objective_of(self, number: int) -> Objective:
        """That of a round after the warm-up."""
        rounds, shared = self.rounds, self.model.share_weights
        terms = rounds.prelude_terms if number <= rounds.prelude_rounds else rounds.terms
        penalties = (FisherPenalty(rounds.fisher_weight),) if rounds.fisher_weight else ()
        return Objective(tuple(terms), rounds.world_weight, shared, rounds.world_rate_scale, penalties)

    def identity(self) -> dict[str, str]:
        """The settings that make this experiment what it is, by name. The rest may change when it resumes."""
        return identity_of(self) | ({"Lessons": repr(self.teachers)} if self.teachers else {})


def _ungated(agent: Agent) -> Agent:
    if isinstance(agent, Planner):
        return dataclasses.replace(agent, fallback=_ungated(agent.fallback))
    return Comap(tau_p=0.0, tau_q=0.0, tau_c=0.0) if isinstance(agent, Comap) else agent
