"""The steps of a run: where each one's episodes come from, and what learns from them."""

import dataclasses

from comap_jax.experiment.settings import Experiment
from comap_jax.models.roles import WORLD_MODEL
from comap_jax.objectives.advantages import Advantages
from comap_jax.objectives.objective import Objective
from comap_jax.objectives.policy import ImaginedAction

IMITATION = "imitation"
#: What a round's evaluation keeps, as the splits NAME_round_N. "drafted" is the test tasks without reflection.
EVALUATED = ("dev", "test", "drafted")
_NO_REWARDS = Advantages(use_rewards=False)


def round_name(number: int) -> str:
    return f"round_{number}"


@dataclasses.dataclass(frozen=True)
class RunStep:
    """One batch of episodes, and the updates that learn from it."""

    #: Counted from 1 through the whole run.
    number: int
    #: Where its episodes are stored: "imitation", or its round's name.
    split: str
    #: The warm-up's second step is round 0, and its first is in no round.
    round: int | None
    objective: Objective
    tasks: int
    group_size: int
    epochs: int
    learning_rate: float
    #: Its place among the steps of its split, and their count.
    index: int = 0
    of: int = 1
    #: The part of the learning rate's schedule that it covers.
    span: tuple[float, float] = (0.0, 1.0)
    #: Its episodes are played while the step before is learnt, by the weights that that step began with.
    lags: bool = False
    #: Its episodes are the expert's, or a file's.
    imitates: bool = False
    #: The warm-up's labels are all the expert's, so it reads no reward.
    advantages: Advantages = _NO_REWARDS
    #: If set, it plays groups until it has taken this many real steps, however many `tasks` that is.
    real_steps: int | None = None
    #: How many labelled episodes are replayed, and the pools of splits that take turns to supply them.
    replay: int = 0
    replay_from: tuple[tuple[str, ...], ...] = ()
    #: The splits before its own, and how many episodes so far are replayed: real ones for the world model alone,
    #: and imagined wins for the policy.
    earlier: tuple[str, ...] = ()
    world_replay: int = 0
    imagined_replay: int = 0

    @property
    def ends_split(self) -> bool:
        return self.index == self.of - 1

    def seed(self, run_seed: int) -> str:
        return f"{run_seed}/{self.split}" + f"+{self.index}" * (self.index > 0)


def plan(experiment: Experiment, warms_up: bool = True) -> list[RunStep]:
    """With nothing to imitate there is no warm-up, and round 0 is the model as it came."""
    warmup, rounds, steps = experiment.warmup, experiment.rounds, list[RunStep]()
    if experiment.of_logs:  # One step learns the whole file.
        sizes = 0, 1, warmup.epochs, warmup.learning_rate
        return [RunStep(1, round_name(0), 0, experiment.warmup_objective, *sizes, imitates=True)]
    if warms_up:
        sizes = warmup.demonstrations, 1, warmup.epochs, warmup.learning_rate
        steps.append(RunStep(1, IMITATION, None, objective := experiment.warmup_objective, *sizes, imitates=True))
        sizes = warmup.reflection_episodes, 1, warmup.reflection_epochs, warmup.reflection_learning_rate
        steps.append(RunStep(2, round_name(0), 0, objective, *sizes, replay=warmup.replay, replay_from=((IMITATION,),)))
    warmed = tuple(step.split for step in steps)

    for number in range(1, rounds.count + 1):
        objective, played = experiment.objective_of(number), tuple(map(round_name, range(1, number)))
        labelled = (*warmed[1:], *(played if experiment.labeling.dagger else ()))
        pools = (warmed,) if rounds.imitate else (warmed[:1], labelled)
        first = RunStep(
            len(steps) + 1,
            round_name(number),
            number,
            objective,
            rounds.tasks,
            rounds.group_size,
            rounds.epochs,
            warmup.learning_rate if rounds.imitate else rounds.learning_rate,
            of=rounds.steps,
            imitates=rounds.imitate,
            advantages=experiment.advantages,
            real_steps=None if rounds.imitate else rounds.real_steps,
            replay=rounds.replay if any(pools) else 0,
            replay_from=tuple(filter(None, pools)),
            earlier=(*(() if warmup.split else warmed), *played),
            world_replay=rounds.world_replay if any(term.role == WORLD_MODEL for term in objective.in_force) else 0,
            imagined_replay=experiment.imagination.replay if objective.has(ImaginedAction) else 0,
        )
        before, length = (0, 1) if experiment.optimizer.restarts else (number - 1, rounds.count)
        for index in range(rounds.steps):
            start, stop = ((before + (index + end) / rounds.steps) / length for end in (0, 1))
            lags = experiment.lags and index > 0 and bool(objective.learners)
            steps.append(
                dataclasses.replace(first, number=first.number + index, index=index, span=(start, stop), lags=lags)
            )
    return steps
