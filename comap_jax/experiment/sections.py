"""The sections of a gin file that describe a run as a whole. The others stand beside the code that reads them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from comap_jax.agents.agent import Agent
from comap_jax.agents.policy import TopP
from comap_jax.errors import UserError
from comap_jax.objectives.term import Term
from comap_jax.rollout.postprocessing.protocol import Postprocessor
from comap_jax.settable import Amount, Count, Scale, Share, Within

LOGS = "comap_jax:Logs"


@dataclasses.dataclass(frozen=True)
class Env:
    #: A packaged environment, or "module:Class".
    name: str = "household"
    #: Passed to the environment. In gin, bind them as `Env.data_dir = "..."`.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    train_split: str = "train"
    test_split: str = "test"
    #: With None, the environment's own `step_limit`.
    max_steps: Count | None = None
    #: The processes that step the game. With None there is one, or one for each episode in flight if steps wait.
    workers: Annotated[int, Within(0, 1024)] | None = None
    #: With False, a slow environment holds up only its own worker, and a run no longer repeats bit for bit.
    in_order: bool = True
    timeout: float = 300.0
    #: More splits on which every round's agent is scored.
    other_test_splits: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class Warmup:
    """Imitation of the expert or a file, then reflection learnt from two-branch labels on the learner's own drafts.

    A pretrained model has none if there is no file and the game has no expert, or `demonstrations` is 0.
    """

    terms: Sequence[Term] = ()
    demonstrations: Amount = 3072
    #: A file of conversations, in place of the expert. It is used whole, unless the user sets a count above 0.
    demonstrations_from: str | None = None
    mistake_rate: Share = 0.1
    #: The share of demonstrated steps that train reflection too, with the action played as the draft.
    rehearsal: Share = 0.0
    epochs: Amount = 3
    learning_rate: Scale = 2e-5
    reflection_episodes: Count = 512
    reflection_epochs: Amount = 3
    reflection_learning_rate: Scale = 2e-5
    #: Demonstrations mixed into each epoch of reflection.
    replay: Amount = 512
    #: At each demonstrated step, this many other actions are tried and taken back, for the world model to judge.
    near_misses: Annotated[int, Within(0, 32)] = 0
    #: The share of demonstrations that also teach what the method asks for: thoughts, plans, scores or memories.
    lessons: Share = 0.0
    #: Where the warm-up's tasks come from, if not from `Env.train_split`. The rounds then meet a new environment.
    split: str | None = None
    #: Warm up one set of weights, and copy it to both roles. From scratch, this stands in for pretraining.
    share_weights: ClassVar[bool | None] = None

    @property
    def minimal_pairs(self) -> int:
        """Beside `near_misses`, for each verb that is legal: this many valid actions, each with a twin one name off."""
        return self.near_misses // 2


@dataclasses.dataclass(frozen=True)
class Rounds:
    terms: Sequence[Term] = ()
    #: Lambda in L_policy + lambda * L_world.
    world_weight: Scale = 1.0
    #: A run has `count` rounds of `steps` steps, and is evaluated after each round.
    count: Annotated[int, Within(0, 2000)] = 3
    steps: Count = 1
    #: With 1, each step of a round is learnt while the next is played, whose episodes are so one step stale.
    lag: Annotated[int, Within(0, 1)] = 1
    #: Each step plays this many tasks, `group_size` times each, and learns from them `epochs` times over.
    tasks: Count = 256
    group_size: Annotated[int, Within(1, 4096)] = 4
    #: A step limit for collecting, if it is not the environment's. A lost episode's tail teaches little.
    max_steps: Count | None = None
    epochs: Amount = 3
    learning_rate: Scale = 2e-5
    #: The world model's learning rate, as a multiple of that. Its targets are less noisy than a policy gradient.
    world_rate_scale: Scale = 1.0
    #: Warm-up episodes mixed into each epoch. They are the expert term's only labels, unless DAgger is on.
    replay: Amount = 256
    #: Collect more demonstrations in place of the agent's episodes, and train at the warm-up's learning rate.
    imitate: bool = False
    #: The first `prelude_rounds` train on these terms instead.
    prelude_terms: Sequence[Term] = ()
    prelude_rounds: Amount = 0
    #: Plays while collecting, if the experiment's agent is only to be evaluated.
    collector: Agent | None = None
    #: Each episode that the agent collects passes through these.
    postprocessors: Sequence[Postprocessor] = ()
    #: Holds the world model near where the last round left it, by the diagonal Fisher information of its last step.
    fisher_weight: Scale = 0.0
    #: With this in place of `tasks`, a step plays groups until it has taken this many steps of the real environment.
    real_steps: Annotated[int, Within(1, 100_000_000)] | None = None
    #: Real episodes of every step so far that are mixed into each epoch, for the world model alone.
    #: A warm-up with a `split` of its own is left out, as being of another world.
    world_replay: Amount = 0
    #: With False, the refined action is always executed after the warm-up.
    action_gate: bool = True
    #: The rounds before the last are evaluated on at most this many development tasks, and as many test tasks.
    interim_tasks: Count | None = None
    #: How many times further tasks are played in place of the groups that had no advantage. Not with `real_steps`.
    refills: Amount = 0
    #: One episode in this many is played by the whole agent, and teaches reflection and the world model. The others
    #: play their drafts, which costs a fraction of the tokens.
    reflect_every: Count = 1

    def __post_init__(self) -> None:
        if self.refills and self.real_steps:
            raise UserError("Rounds.refills would overspend Rounds.real_steps. Set one of them alone.")
        if self.count * self.steps > 1_000_000:
            raise UserError("Rounds.count times Rounds.steps must be at most 1,000,000.")


@dataclasses.dataclass(frozen=True)
class Evaluation:
    #: Training tasks that are held out, to choose checkpoints and tune on.
    dev_tasks: Count = 128
    #: How many of the test split's tasks to play. None is all of them.
    test_tasks: Count | None = None
    temperature: Scale = 0.7
    top_p: TopP = 0.9
    #: Every world model is scored on the transitions of this many test episodes, which no model plays.
    fixed_episodes: Count = 128
    #: Test tasks for the costlier measures: play inside the world model, behaviour consistency, and revisions' worth.
    audit_episodes: Amount = 32
    #: Development tasks are set in rooms or maps that training never sees, if the environment says which those are.
    hold_out_scenes: ClassVar[bool] = True


@dataclasses.dataclass(frozen=True)
class Run:
    seed: Annotated[int, Within(0)] = 0
    shard_episodes: Count = 512
    log_steps: Count = 20
    #: How often to save within a round. The end of every round is saved too.
    checkpoint_seconds: float = 600.0
    #: The run stops after this many steps in a row with nothing for the policy to learn from. With None, it goes on.
    patience: Count | None = 25
    #: How many of the latest rounds keep their checkpoints. The warm-up's and the best round's always stay.
    keep_rounds: Count = 3
    #: A split, such as "round_1", three of whose updates are traced into the workdir's tensorboard folder.
    profile: str | None = None
    #: A Weights & Biases project, to which every line of metrics.jsonl is sent too.
    wandb: str | None = None
