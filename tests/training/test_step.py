import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from comap_jax.data.prompts import flatten
from comap_jax.distributed import sharding
from comap_jax.distributed.mesh import Mesh
from comap_jax.models.config import Lora
from comap_jax.models.execution import Execution
from comap_jax.models.qwen3 import initial_variables
from comap_jax.objectives.objective import Objective
from comap_jax.objectives.policy import ExpertAction, PolicyGradient, RefinedAction, Revise
from comap_jax.objectives.world import NextState, SelfDistillation
from comap_jax.storage.checkpoints import Checkpoints
from comap_jax.training.step import TrainState, gradients_of
from comap_jax.training.trainer import Trainer
from tests.bench import EVERY_TERM, assert_trees_close, randomised

KEY = jax.random.key(0)
SOME_TERMS = Objective((ExpertAction(), PolicyGradient(), Revise(), NextState(), SelfDistillation(decay=0.9)))


def mesh(*sizes):
    return Mesh(*sizes[1:]).build(jax.devices()[: np.prod(sizes)])


@pytest.fixture(scope="module")
def trainer(bench):
    # Adam would blow up the rounding noise of a gradient that is nearly zero.
    return Trainer(bench.model.clone(execution=Execution(mesh=mesh(1, 1, 1))), SOME_TERMS, optax.sgd(1.0, momentum=0.9))


def test_packed_gradients_equal_those_of_one_row_per_example(bench, gradients):
    """The oracle has no tree, no chunks and no accumulation: plain rows, and `jax.grad` of their mean loss."""
    terms = (ExpertAction(), RefinedAction(), NextState())
    examples = bench.examples(Objective(terms))

    def loss(weights):
        total = 0
        for term in terms:
            own = [e for episode in examples for step in episode for name, e in step if name == term.name]
            rows, scored = np.zeros((2, len(own), 128), int)
            for index, example in enumerate(own):
                row = flatten(example.prompt) + example.tokens
                rows[index, : len(row)], scored[index, len(row) - len(example.tokens) : len(row)] = row, 1
            logits = bench.model.apply(weights[term.role], rows, method="logits")
            losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], rows[:, 1:])
            total += term.weight * jnp.sum(losses * scored[:, 1:]) / scored.sum()
        return total

    expected_loss, expected = jax.jit(jax.value_and_grad(loss))(bench.weights)
    packed, metrics = gradients(bench.batch(examples=examples))
    assert metrics["loss"] == pytest.approx(float(expected_loss), abs=1e-4)
    assert_trees_close(packed, expected, 1e-4)


def test_every_term_gives_the_same_gradient_packed_or_a_step_at_a_time(bench, gradients):
    steps = [step for episode in bench.examples(Objective(EVERY_TERM)) for step in episode]
    packed, metrics = gradients(bench.batch())
    # One step's batch holds term means, so each term is weighed back by its share of the targets.
    # A term that is a sum is added as it is.
    sums = {term.name for term in EVERY_TERM if term.is_a_sum}
    expected = jax.tree.map(np.zeros_like, packed)
    for step in steps:
        for term in {name for name, _ in step}:
            part, own = gradients(bench.batch(examples=[[[pair for pair in step if pair[0] == term]]]))
            share = 1 if term in sums else own[f"targets/{term}"] / metrics[f"targets/{term}"]
            expected = optax.tree.add_scale(expected, share, part)
    assert_trees_close(packed, expected, 1e-4)


@pytest.mark.slow
def test_one_device_and_eight_take_the_same_step(bench, trainer):
    """The eight also take the TPU's path (scanned, rematerialised, Pallas), and one micro-batch against several."""
    one_by_one, at_once = bench.batch(SOME_TERMS), bench.batch(SOME_TERMS, devices=4)
    assert one_by_one["world_model"].trees.tokens[1].any()
    sharded = Trainer(
        bench.model.clone(execution=Execution(True, "layers", "pallas", mesh(2, 2, 2))), SOME_TERMS, trainer.optimizer
    )
    expected = trainer.step(trainer.start(bench.weights, bench.teachers), {}, one_by_one, 0.1, 0)
    state, metrics = sharded.step(sharded.start(bench.weights, bench.teachers), {}, at_once, 0.1, 0)
    assert state.weights["policy"]["params"]["layers"]["up"]["kernel"].addressable_shards[0].data.shape == (2, 32, 16)
    assert_trees_close((state, metrics), expected, 1e-4)


@pytest.mark.slow
def test_a_step_is_donated_keeps_dtypes_and_never_recompiles_even_after_a_restore(bench, trainer, tmp_path):
    state, batch = trainer.start(bench.weights, {}), bench.batch(SOME_TERMS)
    shapes, first = jax.eval_shape(lambda: state), state
    state, before = trainer.step(state, {}, batch, 0.01, 0)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(first))

    checkpoints, compiled = Checkpoints(tmp_path), trainer._step._cache_size()
    state, _ = trainer.step(state, {}, bench.batch(SOME_TERMS, examples=bench.examples(SOME_TERMS)[:2]), 0.02, 0)
    checkpoints.save("round_1", state)
    checkpoints.wait()
    state, after = trainer.step(checkpoints.state("round_1", shapes.weights, shapes, trainer.mesh), {}, batch, 0.01, 0)
    assert trainer._step._cache_size() == compiled
    assert jax.tree.map(lambda leaf: leaf.dtype, state) == jax.tree.map(lambda leaf: leaf.dtype, shapes)
    assert after["loss"] < before["loss"]


def test_a_checkpoint_saved_on_eight_devices_restores_on_two_and_on_one(bench, trainer, tmp_path):
    state = trainer.start(bench.weights, bench.teachers)
    (checkpoints := Checkpoints(tmp_path)).save("round_1", sharding.place(state, mesh(2, 2, 2)))
    checkpoints.wait()
    for smaller in (mesh(1, 2, 1), mesh(1, 1, 1)):
        restored = Checkpoints(tmp_path).state("round_1", state.weights, jax.eval_shape(lambda: state), smaller)
        assert_trees_close(restored, state, 0)
        assert {len(leaf.devices()) for leaf in jax.tree.leaves(restored)} == {smaller.size}


@pytest.mark.slow
def test_training_on_during_a_save_does_not_change_it_and_the_older_one_outlives_it(bench, trainer, tmp_path):
    state, batch, checkpoints = trainer.start(bench.weights, {}), bench.batch(SOME_TERMS), Checkpoints(tmp_path)
    shapes = trainer.state_shapes(bench.weights["policy"])
    for step in (1, 2):
        saved = jax.tree.map(np.array, state)
        checkpoints.save(f"step_2_update_{step}", state)
        state, _ = trainer.step(state, {}, batch, 0.1, 0)
    assert checkpoints.has("step_2_update_1")
    checkpoints.wait()
    assert [path.name for path in tmp_path.iterdir()] == ["step_2_update_2"]
    assert_trees_close(checkpoints.state("step_2_update_2", shapes.weights, shapes, trainer.mesh), saved, 0)


def test_the_teacher_is_the_moving_average_of_the_student(bench, trainer):
    state, batch = trainer.start(bench.weights, bench.teachers), bench.batch(SOME_TERMS)
    for _ in range(20):
        state, _ = trainer.step(state, {}, batch, 0.0, 0)
    student, start = bench.weights["world_model"], bench.teachers["self_distillation"]
    expected = jax.tree.map(lambda s, t: s + 0.9**20 * (t - s), student, start)
    assert_trees_close(state.teachers["self_distillation"], expected, 1e-5)


def test_a_non_finite_step_changes_nothing_and_neither_does_a_role_without_rows(bench, trainer):
    state, batch = trainer.start(bench.weights, bench.teachers), bench.batch(SOME_TERMS)
    state, _ = trainer.step(state, {}, batch, 0.1, 0)
    before = jax.tree.map(np.array, state)
    batch["policy"].targets["revise"].value[0, 0, 0] = np.nan
    state, metrics = trainer.step(state, {}, batch, 0.1, 0)
    assert metrics["skipped"] == 1
    assert_trees_close(state, before, 0)

    only_policy = bench.examples(Objective((ExpertAction(),)))
    state, _ = trainer.step(state, {}, bench.batch(SOME_TERMS, examples=only_policy), 0.1, 0)
    assert_trees_close(
        (state.weights["world_model"], state.teachers), (before.weights["world_model"], before.teachers), 0
    )
    assert optax.tree.norm(optax.tree.sub(state.weights["policy"], before.weights["policy"])) > 0


@pytest.mark.slow
def test_lora_in_bfloat16_trains_float32_adapters_with_dropout_off_for_the_policy_gradient(bench):
    model = bench.model.clone(
        lora=Lora(dropout=0.5), dtype=jnp.bfloat16, execution=Execution(True, "elementwise", mesh=mesh(1, 1, 1))
    )
    initial = randomised(jax.jit(functools.partial(initial_variables, model))(KEY), 0)
    backbone = {"params": jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), initial.pop("params"))}
    trainer = Trainer(model, SOME_TERMS, optax.adamw(1.0))
    (state, one), (_, other) = (
        trainer.step(trainer.start({"policy": initial}, {}), backbone, bench.batch(SOME_TERMS), 1e-3, seed)
        for seed in (0, 1)
    )
    assert one["loss/policy_gradient"] == other["loss/policy_gradient"]
    assert one["loss/next_state"] != other["loss/next_state"]
    assert {leaf.dtype.name for leaf in jax.tree.leaves((state.weights, state.teachers))} == {"float32"}
    for role in ("policy", "world_model"):
        moved = jax.tree.map(lambda new, old: bool((new != old).any()), state.weights[role]["lora"], initial["lora"])
        assert all(jax.tree.leaves(moved))


def test_shared_weights_get_the_sum_of_both_roles_gradients(bench, gradients):
    terms, same = (ExpertAction(), NextState()), dict.fromkeys(bench.weights, bench.weights["policy"])
    apart, _ = gradients(bench.batch(examples=bench.examples(Objective(terms))), same)
    objective, state = (Objective(terms, world_weight=0.5, shared=True), TrainState({"policy": same["policy"]}, {}, {}))
    together, _ = jax.jit(functools.partial(gradients_of, bench.model, objective))(
        state, {}, bench.batch(objective), KEY
    )
    assert_trees_close(together, {"policy": optax.tree.add_scale(apart["policy"], 0.5, apart["world_model"])}, 1e-4)


@pytest.mark.slow
def test_the_world_rate_scale_moves_the_world_model_further_and_the_policy_the_same(bench, trainer):
    def change(trainer):
        state, _ = trainer.step(trainer.start(bench.weights, {}), {}, bench.batch(SOME_TERMS), 0.1, 0)
        return optax.tree.sub(jax.device_get(state.weights), bench.weights)

    plain = change(trainer)
    scaled = change(Trainer(trainer.model, dataclasses.replace(SOME_TERMS, world_rate_scale=3.0), trainer.optimizer))
    assert_trees_close(scaled, plain | {"world_model": optax.tree.scale(3.0, plain["world_model"])}, 1e-5)
