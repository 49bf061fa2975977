import jax
import numpy as np
import optax
import pytest

from comap_jax.data.packing import Packing
from comap_jax.models.execution import Execution
from comap_jax.objectives.objective import ANCHOR, FISHER, Objective
from comap_jax.objectives.world import NextState
from comap_jax.training import fisher
from comap_jax.training.mesh import Mesh
from comap_jax.training.stages import Stage
from comap_jax.training.step import Trainer
from tests.bench import assert_trees_close, randomised

PLAIN = Objective((NextState(),))


class Past(list):
    stage = Stage("past", 0, PLAIN, 1, 1, 1, 0.0)


@pytest.mark.slow
def test_a_weight_is_pulled_back_by_its_squared_gradient_on_the_past(bench):
    model = bench.model.clone(execution=Execution(mesh=Mesh(1, 1, 1).build(jax.devices()[:1])))
    plain, held = (Trainer(model, Objective(PLAIN.terms, fisher_weight=w), optax.sgd(1.0)) for w in (0.0, 0.5))

    def descent(trainer, state):
        before = jax.device_get(state.weights["world_model"])
        return optax.tree.sub(before, trainer.step(state, {}, bench.batch(PLAIN), 1.0, 0)[0].weights["world_model"])

    past, packing = Past(bench.examples(PLAIN)), Packing(192, batch_decisions=1000)
    kept = jax.device_get(fisher.anchored(held, held.start(bench.weights, {}), {}, past, packing).teachers)
    squared = jax.tree.map(np.square, descent(plain, plain.start(bench.weights, {})))
    information = optax.tree.scale(optax.tree.size(squared) / optax.tree.sum(squared), squared)
    assert_trees_close(kept, {ANCHOR: bench.weights["world_model"], FISHER: information}, 1e-2)

    moved = randomised(bench.weights, 3, scale=0.01)
    pull = optax.tree.sub(descent(held, held.start(moved, kept)), descent(plain, plain.start(moved, {})))
    expected = jax.tree.map(
        lambda f, x, anchor: 0.5 * f * (x - anchor), kept[FISHER], moved["world_model"], kept[ANCHOR]
    )
    assert_trees_close(pull, expected, 1e-4)
