"""DAPO, Dr. GRPO and GSPO, through the real dataset, packer and step, against their papers' formulas in NumPy."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest
from scipy.special import log_softmax

from comap_jax.agents.react import React
from comap_jax.data.history import History
from comap_jax.data.packing import Packing, pack
from comap_jax.data.shards import Trajectories
from comap_jax.distributed.mesh import Mesh
from comap_jax.experiment import configuration
from comap_jax.experiment.plan import RunStep
from comap_jax.models.execution import Execution
from comap_jax.objectives.advantages import Advantages
from comap_jax.objectives.objective import Objective
from comap_jax.objectives.policy import PolicyGradient
from comap_jax.run.dataset import Dataset
from comap_jax.training.step import TrainState, gradients_of
from comap_jax.training.trainer import Trainer
from tests.bench import randomised
from tests.objectives.reference import read

#: The last group is flat.
REWARDS = np.array([[1.0, 0, 0, 0.25], [0.5, 1, 1, 0], [1, 1, 1, 1]])


@pytest.fixture(scope="module")
def played(bench, tmp_path_factory):
    """Single-turn episodes, as in the papers, whose drafts differ in length."""
    tasks = [task for task in bench.tasks[: len(REWARDS)] for _ in range(4)]
    episodes = []
    for index, episode in enumerate(bench.play(tasks, agent=React(), max_steps=1, predict_actions=False)):
        (step,), kept = episode.steps, slice(1 + index % 3)
        draft = dataclasses.replace(step.draft, ids=step.draft.ids[kept], log_probs=step.draft.log_probs[kept])
        step = dataclasses.replace(step, draft=draft, reward=REWARDS.flat[index])
        episodes.append(dataclasses.replace(episode, steps=(step,), group=index // 4))
    (store := Trajectories(tmp_path_factory.mktemp("round"))).keep("round_1", episodes)
    return store, episodes


def ours(bench, store, overlay, *bindings):
    """The loss and its gradient, as a function of the policy's weights."""
    plain = ["PolicyGradient.weight = 1.0", "Advantages.step_weight = 0.0"]
    experiment = configuration.load(["alfworld_qwen3_4b", overlay], [*plain, *bindings])[0]
    objective = Objective(tuple(term for term in experiment.rounds.terms if isinstance(term, PolicyGradient)))
    learnt = RunStep(1, "round_1", 1, objective, 3, 4, 1, 0.0, advantages=experiment.advantages)
    (batch,) = pack(Dataset(learnt, store, 1, bench.prompts, "", 12), objective.layout, Packing(192, 1000))
    step = jax.jit(functools.partial(gradients_of, bench.model, objective))

    def of(weights):
        gradients, metrics = step(TrainState({"policy": weights}, {}, {}), {}, batch, jax.random.key(0))
        return float(metrics["loss"]), gradients["policy"]

    return of


def log_ratios(bench, weights, episodes):
    for episode in episodes:
        ((history, step),) = History.along(bench.prompts, episode)
        logits = read(bench, weights, history.drafting(), step.draft.ids)[0] / episode.temperature
        yield log_softmax(logits, -1)[np.arange(len(logits)), step.draft.ids] - step.draft.log_probs


def surrogate(ratio, advantage, low, high):
    return np.minimum(ratio * advantage, np.clip(ratio, 1 - low, 1 + high) * advantage)


CENTRED = REWARDS - REWARDS.mean(1, keepdims=True)
STANDARDISED = (CENTRED / (REWARDS.std(1, keepdims=True) + 1e-6)).ravel()


def dapo(logs):
    kept = list(zip(logs, STANDARDISED, strict=True))[:8]
    return sum(surrogate(np.exp(x), a, 0.2, 0.28).sum() for x, a in kept) / sum(len(x) for x, _ in kept)


def dr_grpo(logs):
    """The paper leaves the constant open. Ours is the mean length in the groups that have an advantage."""
    sums = [surrogate(np.exp(x), a, 0.2, 0.2).sum() for x, a in zip(logs, CENTRED.ravel(), strict=True)]
    return np.mean(sums) / np.mean([len(x) for x in logs[:8]])


def gspo(logs):
    return np.mean([surrogate(np.exp(x.mean()), a, 3e-4, 4e-4) for x, a in zip(logs, STANDARDISED, strict=True)])


@pytest.mark.parametrize("formula", [dapo, dr_grpo, gspo])
def test_the_loss_and_its_slope_are_the_papers(bench, played, formula):
    store, episodes = played
    moved = randomised(bench.weights["policy"], 5, 0.02)
    ratios = np.exp(np.concatenate(list(log_ratios(bench, moved, episodes))))
    assert ratios.min() < 0.8 and ratios.max() > 1.28

    def expected(weights):
        return -formula(list(log_ratios(bench, weights, episodes)))

    loss, gradient = ours(bench, store, f"rl/{formula.__name__}")(moved)
    assert loss == pytest.approx(expected(moved), abs=1e-5) and abs(loss) > 1e-3
    norm, distance = float(optax.tree.norm(gradient)), 1e-3
    ahead, behind = (expected(optax.tree.add_scale(moved, sign * distance / norm, gradient)) for sign in (1, -1))
    assert (ahead - behind) / (2 * distance) == pytest.approx(norm, rel=0.01)


@pytest.mark.parametrize("term", [PolicyGradient(), PolicyGradient(1.0, 3e-4, 4e-4, True)], ids=["grpo", "gspo"])
def test_in_bfloat16_nothing_is_clipped_before_the_first_update_and_the_gap_is_corrected(bench, played, term):
    """The episodes were sampled in float32, which is as far from this trainer as its own sampler would be."""
    (store, _), objective = played, Objective((term,))
    learnt = RunStep(1, "round_1", 1, objective, 3, 4, 1, 0.0, advantages=Advantages())
    (batch,) = pack(Dataset(learnt, store, 1, bench.prompts, "", 12), objective.layout, Packing(192, 1000))
    mesh, name = Mesh(1, 1).build(jax.devices()[:1]), "/policy_gradient"
    trainer = Trainer(bench.model.clone(dtype="bfloat16", execution=Execution(mesh=mesh)), objective, optax.sgd(1.0))

    state, first = trainer.step(trainer.start(bench.weights, {}), {}, batch, 0.1, 0)
    assert first["clipped_share" + name] == 0 and first["ratio" + name] == pytest.approx(1, abs=1e-6)
    assert 4e-4 < first["sampler_gap" + name] < 0.1
    state, second = trainer.step(state, {}, batch, 0.0, 0)
    assert second["kl" + name] > 0 and second["sampler_gap" + name] < 0.1
    assert trainer.step(state.ended(), {}, batch, 0.0, 0)[1]["ratio" + name] == pytest.approx(1, abs=1e-6)

    # Had the sampler found every token less likely by a factor, each would weigh that much more, up to twice.
    def norm(factor):
        targets = (rows := batch["policy"]).targets[term.name]
        shifted = rows._replace(
            targets={term.name: targets._replace(log_prob=targets.log_prob - np.float32(np.log(factor)))}
        )
        return trainer.step(trainer.start(bench.weights, {}), {}, {"policy": shifted}, 0.0, 0)[1][
            "gradient_norm/policy"
        ]

    assert [norm(it) / norm(1) for it in (0.5, 1.5, 10)] == pytest.approx([0.5, 1.5, 2], rel=0.05)
