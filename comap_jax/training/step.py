"""The train step: one jitted, donated, sharded program that updates the policy, the world model and the teachers."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, Float

from comap_jax import compilation
from comap_jax.data.rows import Batch, Rows
from comap_jax.distributed import sharding
from comap_jax.models.qwen3 import Qwen3, Variables
from comap_jax.models.roles import POLICY, WORLD_MODEL, Weights, of_role, weights_of
from comap_jax.objectives.chunks import summed
from comap_jax.objectives.objective import Objective, summed_losses

Metrics = dict[str, Float[Array, ""]]
#: One for both roles, or one for each. The frozen backbone and the shapes of weights are given likewise.
Models = Qwen3 | dict[str, Qwen3]


@struct.dataclass
class TrainState:
    """Everything that training changes, in float32. The frozen backbone is not part of it."""

    weights: Weights
    #: A moving average of a role's weights for each distillation term, by the term's name.
    teachers: dict[str, Variables]
    optimizer: dict[str, optax.OptState]


def train_step(
    model: Models,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    state: TrainState,
    backbone: Variables,
    batch: Batch,
    learning_rate: Float[Array, ""],
    dropout_seed: Array,
) -> tuple[TrainState, Metrics]:
    gradients, metrics = gradients_of(model, objective, state, backbone, batch, jax.random.key(dropout_seed))
    weights, teachers, moments = dict(state.weights), dict(state.teachers), dict(state.optimizer)
    finite = jnp.isfinite(metrics["loss"] + optax.tree.norm(gradients))
    # Weights that had no rows stay put, or momentum and decay would move them.
    moves = {learner: finite & (_passes(rows) > 0) for learner, rows in batch.items()}

    for learner, gradient in gradients.items():
        old = weights[learner], moments[learner]
        direction, moment = optimizer.update(gradient, moments[learner], weights[learner])
        rate = learning_rate * (objective.world_rate_scale if learner == WORLD_MODEL else 1.0)
        new = optax.tree.add_scale(weights[learner], rate, direction), moment
        weights[learner], moments[learner] = optax.tree.where(moves[learner], new, old)
        metrics[f"gradient_norm/{learner}"] = optax.tree.norm(gradient)

    for learner, term in objective.teachers:
        average = optax.incremental_update(weights[learner], teachers[term.name], 1 - term.decay)
        teachers[term.name] = optax.tree.where(moves[learner], average, teachers[term.name])

    return TrainState(weights, teachers, moments), metrics | {"skipped": 1.0 - finite}


def gradients_of(
    model: Models, objective: Objective, state: TrainState, backbone: Variables, batch: Batch, key: Array
) -> tuple[Weights, Metrics]:
    """The gradient of L_policy + lambda * L_world, each term a mean over the whole batch's targets."""
    gradients, metrics = {}, {"loss": jnp.zeros(())}
    for index, learner in enumerate(batch):
        module, frozen = of_role(learner, model), of_role(learner, backbone)
        gradients[learner], own = _accumulate(
            module, objective, learner, state, frozen, batch[learner], jax.random.fold_in(key, index)
        )
        metrics = metrics | own | {"loss": metrics["loss"] + own["loss"]}
    for learner, penalty in objective.penalised:
        value, pull = jax.value_and_grad(penalty.loss)(state.weights[learner], state.teachers)
        gradients[learner] = optax.tree.add_scale(gradients[learner], penalty.weight, pull)
        metrics |= {penalty.name: value, "loss": metrics["loss"] + penalty.weight * value}
    return gradients, metrics


def _accumulate(
    model: Qwen3, objective: Objective, learner: str, state: TrainState, backbone: Variables, rows: Rows, key: Array
) -> tuple[Variables, Metrics]:
    terms, weights = objective.learners[learner], state.weights[learner]
    counts = {name: jnp.sum(targets.tally) for name, targets in rows.targets.items()}

    @functools.partial(jax.grad, has_aux=True)
    def one_pass(weights: Variables, index: Array) -> tuple[Array, Metrics]:
        micro_batch = jax.tree.map(lambda x: x[index], rows)
        sums = summed_losses(
            model, terms, backbone, weights, state.teachers, micro_batch, jax.random.fold_in(key, index)
        )
        metrics = {"loss": jnp.zeros(())}
        for term in terms:
            (total, statistics), count = sums[term.name], jnp.where(counts[term.name] > 0, counts[term.name], 1)
            metrics["loss"] += objective.coefficient(term) * (total if term.is_a_sum else total / count)
            metrics |= {f"{name}/{term.name}": value / count for name, value in {"loss": total, **statistics}.items()}
        return metrics["loss"], metrics

    with jax.named_scope(f"passes.{learner}"):
        gradient, metrics = summed(functools.partial(one_pass, weights), _passes(rows))
    return gradient, metrics | {f"targets/{name}": count for name, count in counts.items()}


def _passes(rows: Rows) -> Array:
    """How many micro-batches hold anything. The empty ones come last, and are never run."""
    return jnp.stack([jnp.any(targets.weight > 0, axis=(1, 2)) for targets in rows.targets.values()]).any(0).sum()


class Trainer:
    """The train step of one objective, compiled for the model's mesh."""

    def __init__(self, model: Models, objective: Objective, optimizer: optax.GradientTransformation) -> None:
        self._execution = of_role(POLICY, model).execution
        self.model, self.objective, self.optimizer, self.mesh = model, objective, optimizer, self._execution.mesh
        self._step: Any = None
        self._fresh: Any = None

    def start(
        self, weights: Weights, teachers: dict[str, Variables], moments: dict[str, optax.OptState] | None = None
    ) -> TrainState:
        """A state of its own. A role with no weights yet copies the policy's, with their `moments` in the optimiser.
        A term with no teacher yet copies its role's weights."""
        self._fresh = self._fresh or jax.jit(
            self._copied, out_shardings=sharding.of_weights(self.state_shapes(weights), self.mesh)
        )
        kept = {role: (moments or {}).get(role if role in weights else POLICY) for role in self.objective.learners}
        return self._fresh(*self._filled(weights, teachers), kept)

    def state_shapes(self, shapes: Variables) -> TrainState:
        """What `start` would give, from the shapes of a role's variables."""
        weights = {role: of_role(role, shapes) for role in self.objective.roles}
        return sharding.abstract(jax.eval_shape(self._copied, *self._filled(weights, {}), {}), self.mesh)

    def _filled(self, weights: Weights, teachers: dict[str, Variables]) -> tuple[Weights, dict[str, Variables]]:
        weights = {role: weights_of(role, weights) for role in self.objective.roles}
        return weights, {name: teachers.get(name, weights[role]) for name, role in self.objective.copies.items()}

    def _copied(self, weights: Weights, teachers: dict[str, Variables], kept: dict[str, Any]) -> TrainState:
        moments = {role: kept.get(role) or self.optimizer.init(weights[role]) for role in self.objective.learners}
        return jax.tree.map(jnp.copy, TrainState(weights, teachers, moments))

    def step(
        self, state: TrainState, backbone: Variables, batch: Batch, learning_rate: float, seed: int
    ) -> tuple[TrainState, Metrics]:
        """Consumes `state`."""
        return self._jitted(state)(state, backbone, self.placed(batch), np.float32(learning_rate), np.uint32(seed))

    def gradients(
        self, objective: Objective, state: TrainState, backbone: Variables, batches: Iterable[Batch]
    ) -> Iterator[Variables]:
        """Those of another objective, which trains one set of weights, on each batch."""
        (learner,), compute = objective.learners, jax.jit(functools.partial(gradients_of, self.model, objective))
        return (compute(state, backbone, self.placed(batch), jax.random.key(0))[0][learner] for batch in batches)

    def placed(self, batch: Batch) -> Batch:
        """Every host passes the whole batch, and keeps the rows of its own devices."""
        return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, self._split(x), x.__getitem__), batch)

    def lower(self, state: TrainState, backbone: Variables, batch: Batch) -> jax.stages.Lowered:
        """The same program, from shapes and shardings alone."""
        program, arguments = self.call(state, backbone, batch)
        return program.lower(*arguments)

    def call(self, state: TrainState, backbone: Variables, batch: Batch) -> tuple[Any, tuple[Any, ...]]:
        """The program with its arguments, to lower or export without running."""
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._split(x)), batch)
        return self._jitted(state), (state, backbone, shapes, np.float32(0), np.uint32(0))

    def _split(self, array: np.ndarray) -> jax.sharding.NamedSharding:
        return sharding.named("batch", array.shape, self.mesh)

    def _jitted(self, state: TrainState) -> Any:
        self._step = self._step or compilation.jit(
            functools.partial(train_step, self.model, self.objective, self.optimizer),
            self._execution.platform,
            out_shardings=(sharding.of_weights(state, self.mesh), sharding.named("metrics", (), self.mesh)),
            donate_argnums=0,
        )
        return self._step
