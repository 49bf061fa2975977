"""What an episode weighs in the policy gradient, measured on the gradient itself."""

import dataclasses
import functools

import jax
import optax
import pytest

from comap_jax.agents.react import React
from comap_jax.data.packing import Packing, pack
from comap_jax.data.shards import Trajectories
from comap_jax.experiment.plan import RunStep
from comap_jax.objectives.advantages import Advantages
from comap_jax.objectives.objective import Objective
from comap_jax.objectives.policy import PolicyGradient
from comap_jax.run.dataset import Dataset
from comap_jax.training.step import TrainState, gradients_of
from tests.bench import assert_trees_close

OBJECTIVE = Objective((PolicyGradient(1.0),))


@pytest.fixture(scope="module")
def epoch(bench, tmp_path_factory):
    """Of a round whose wins take one step and whose losses take six: the mean of its batches' losses and gradients."""
    episodes = []
    for group, task in enumerate(bench.tasks[:3]):
        won, lost = (bench.play([task], agent=React(), max_steps=steps, predict_actions=False)[0] for steps in (1, 6))
        won = dataclasses.replace(won, steps=(dataclasses.replace(won.steps[0], reward=1.0),), success=True)
        episodes += (dataclasses.replace(episode, group=group) for episode in (won, lost))
    (store := Trajectories(tmp_path_factory.mktemp("round"))).keep("round_1", episodes)
    learnt = RunStep(1, "round_1", 1, OBJECTIVE, 3, 2, 1, 0.0, advantages=Advantages())
    step = jax.jit(functools.partial(gradients_of, bench.model, OBJECTIVE))

    @functools.cache
    def run(batch_decisions):
        dataset = Dataset(learnt, store, 1, bench.prompts, "", batch_decisions)
        batches = pack(dataset, OBJECTIVE.layout, Packing(192, batch_decisions, row_multiple=4))
        steps = [step(TrainState(bench.weights, {}, {}), {}, batch, jax.random.key(0)) for batch in batches]
        total = functools.reduce(optax.tree.add, [(gradient, metrics["loss"]) for gradient, metrics in steps])
        return optax.tree.scale(batch_decisions / 21, total), [float(metrics["loss"]) for _, metrics in steps]

    return run


def test_a_short_win_and_a_long_loss_cancel_however_they_are_batched(epoch):
    """The ratios are 1, so the loss is minus the sum of the episodes' advantages, each times its weight."""
    for size in (2, 5, 21):
        assert epoch(size)[0][1] == pytest.approx(0, abs=1e-4)
    assert max(map(abs, epoch(2)[1])) > 0.5


def test_a_rounds_gradient_does_not_depend_on_how_it_is_cut_into_batches(epoch):
    whole = epoch(21)[0][0]
    assert optax.tree.norm(whole) > 0.1 and len(epoch(2)[1]) > 5 * len(epoch(21)[1])
    for size in (2, 5):
        assert_trees_close(epoch(size)[0][0], whole, 1e-4)
