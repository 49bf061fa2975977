import jax
import numpy as np
import optax
import pytest

from comap_jax.distributed.mesh import Mesh
from comap_jax.models.execution import Execution
from comap_jax.objectives.objective import Objective
from comap_jax.objectives.penalties import FisherPenalty
from comap_jax.objectives.world import NextState
from comap_jax.training.trainer import Trainer
from tests.bench import assert_trees_close, randomised

PLAIN, PENALTY = Objective((NextState(),)), FisherPenalty(0.5)


@pytest.mark.slow
def test_a_weight_is_pulled_back_by_its_squared_gradient_on_the_past(bench):
    model = bench.model.clone(execution=Execution(mesh=Mesh(1, 1).build(jax.devices()[:1])))
    plain, held = (Trainer(model, Objective(PLAIN.terms, penalties=own), optax.sgd(1.0)) for own in ((), (PENALTY,)))

    def descent(trainer, state):
        before = jax.device_get(state.weights["world_model"])
        return optax.tree.sub(before, trainer.step(state, {}, bench.batch(PLAIN), 1.0, 0)[0].weights["world_model"])

    start = held.start(bench.weights, {})
    past = held.gradients(PLAIN, start, {}, [bench.batch(PLAIN)])
    kept = jax.device_get(PENALTY.start(start.weights["world_model"], lambda _: past))
    squared = jax.tree.map(np.square, descent(plain, plain.start(bench.weights, {})))
    information = optax.tree.scale(optax.tree.size(squared) / optax.tree.sum(squared), squared)
    assert_trees_close(kept, {"anchor": bench.weights["world_model"], "fisher": information}, 1e-2)

    moved = randomised(bench.weights, 3, scale=0.01)
    pull = optax.tree.sub(descent(held, held.start(moved, kept)), descent(plain, plain.start(moved, {})))
    expected = jax.tree.map(
        lambda f, x, anchor: 0.5 * f * (x - anchor), kept["fisher"], moved["world_model"], kept["anchor"]
    )
    assert_trees_close(pull, expected, 1e-4)
