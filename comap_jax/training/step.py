"""The train step: one jitted, donated, sharded program that updates the policy, the world model and the teachers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Float

from comap_jax import compilation
from comap_jax.data.rows import Batch, Rows
from comap_jax.models.qwen3 import Qwen3, Variables
from comap_jax.models.roles import Weights, weights_of
from comap_jax.objectives.objective import Objective, summed_losses
from comap_jax.training import sharding

Metrics = dict[str, Float[Array, ""]]


@struct.dataclass
class TrainState:
    """Everything that training changes, in float32. The frozen backbone is not part of it."""

    weights: Weights
    #: A moving average of a role's weights for each distillation term, by the term's name.
    teachers: dict[str, Variables]
    optimizer: dict[str, optax.OptState]


def train_step(
    model: Qwen3,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    state: TrainState,
    backbone: Variables,
    batch: Batch,
    learning_rate: Float[Array, ""],
    key: Array,
) -> tuple[TrainState, Metrics]:
    gradients, metrics = gradients_of(model, objective, state, backbone, batch, key)
    weights, teachers, moments = dict(state.weights), dict(state.teachers), dict(state.optimizer)
    finite = jnp.isfinite(metrics["loss"] + optax.tree.norm(gradients))
    # Weights that had no rows stay put, or momentum and decay would move them.
    moves = {learner: finite & (_passes(rows) > 0) for learner, rows in batch.items()}

    for learner, gradient in gradients.items():
        old = weights[learner], moments[learner]
        direction, moment = optimizer.update(gradient, moments[learner], weights[learner])
        new = optax.tree.add_scale(weights[learner], learning_rate, direction), moment
        weights[learner], moments[learner] = optax.tree.where(moves[learner], new, old)
        metrics[f"gradient_norm/{learner}"] = optax.tree.norm(gradient)

    for learner, term in objective.teachers:
        average = optax.incremental_update(weights[learner], teachers[term.name], 1 - term.decay)
        teachers[term.name] = optax.tree.where(moves[learner], average, teachers[term.name])

    return TrainState(weights, teachers, moments), metrics | {"skipped": 1.0 - finite}


def gradients_of(
    model: Qwen3, objective: Objective, state: TrainState, backbone: Variables, batch: Batch, key: Array
) -> tuple[Weights, Metrics]:
    """The gradient of L_policy + lambda * L_world, each term a mean over the whole batch's targets."""
    gradients, metrics = {}, {"loss": jnp.zeros(())}
    for index, learner in enumerate(batch):
        gradients[learner], own = _accumulate(
            model, objective, learner, state, backbone, batch[learner], jax.random.fold_in(key, index)
        )
        metrics = metrics | own | {"loss": metrics["loss"] + own["loss"]}
    return gradients, metrics


def _accumulate(
    model: Qwen3, objective: Objective, learner: str, state: TrainState, backbone: Variables, rows: Rows, key: Array
) -> tuple[Variables, Metrics]:
    terms, weights = objective.learners[learner], state.weights[learner]
    counts = {name: jnp.sum(targets.weight) for name, targets in rows.targets.items()}

    def loss(weights: Variables, index: Array) -> tuple[Array, Metrics]:
        micro_batch = jax.tree.map(lambda x: x[index], rows)
        sums = summed_losses(
            model, terms, backbone, weights, state.teachers, micro_batch, jax.random.fold_in(key, index)
        )
        means = {name: total / jnp.where(counts[name] > 0, counts[name], 1) for name, total in sums.items()}
        total = jnp.sum(jnp.stack([objective.coefficient(term) * means[term.name] for term in terms]))
        return total, {"loss": total} | {f"loss/{name}": mean for name, mean in means.items()}

    def add(index: Array, sums: Any) -> Any:
        return optax.tree.add(sums, jax.grad(loss, has_aux=True)(weights, index))

    nothing = dict.fromkeys(["loss", *(f"loss/{name}" for name in counts)], jnp.zeros(()))
    gradient, metrics = jax.lax.fori_loop(0, _passes(rows), add, (optax.tree.zeros_like(weights), nothing))
    return gradient, metrics | {f"targets/{name}": count for name, count in counts.items()}


def _passes(rows: Rows) -> Array:
    """How many micro-batches hold anything. The empty ones come last, and are never run."""
    return jnp.stack([jnp.any(targets.weight > 0, axis=(1, 2)) for targets in rows.targets.values()]).any(0).sum()


class Trainer:
    """The train step of one objective, compiled for one mesh."""

    def __init__(
        self, model: Qwen3, objective: Objective, optimizer: optax.GradientTransformation, mesh: jax.sharding.Mesh
    ) -> None:
        self.model, self.objective, self.optimizer, self.mesh = model, objective, optimizer, mesh
        self._step: Callable[..., tuple[TrainState, Metrics]] | None = None

    def start(self, weights: Weights, teachers: dict[str, Variables]) -> TrainState:
        """A state of its own, with a fresh optimiser. A role with no weights yet copies the policy's, and a term
        with no teacher yet copies its role's."""
        weights = {role: weights_of(role, weights) for role in self.objective.roles}
        teachers = {term.name: teachers.get(term.name, weights[learner]) for learner, term in self.objective.teachers}
        shardings = sharding.weight_shardings(jax.eval_shape(self._start, weights, teachers), self.mesh)
        return jax.jit(self._start, out_shardings=shardings)(weights, teachers)

    def _start(self, weights: Weights, teachers: dict[str, Variables]) -> TrainState:
        moments = {learner: self.optimizer.init(weights[learner]) for learner in self.objective.learners}
        return jax.tree.map(jnp.copy, TrainState(weights, teachers, moments))

    def step(
        self, state: TrainState, backbone: Variables, batch: Batch, learning_rate: float, key: Array
    ) -> tuple[TrainState, Metrics]:
        """Consumes `state`."""
        if self._step is None:
            of_state, of_backbone = sharding.weight_shardings((state, backbone), self.mesh)
            self._step = compilation.jit(
                functools.partial(train_step, self.model, self.objective, self.optimizer),
                in_shardings=(of_state, of_backbone, sharding.batch_sharding(self.mesh), None, None),
                out_shardings=(of_state, None),
                donate_argnums=0,
            )
        return self._step(state, backbone, batch, learning_rate, key)
