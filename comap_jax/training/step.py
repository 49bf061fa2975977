"""The train step: one jitted, donated, sharded program that updates the policy, the world model and the teachers."""

import functools

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Float

from comap_jax.data.rows import Batch, Rows
from comap_jax.models.qwen3 import Qwen3, Variables
from comap_jax.models.roles import WORLD_MODEL, Weights, of_role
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
    #: The weights that the step began with, if they have to score its episodes again or to play the next step's.
    behaviour: Weights = struct.field(default_factory=dict)

    def ended(self) -> "TrainState":
        """Once a step's episodes are learnt."""
        return TrainState(self.weights, self.teachers, self.optimizer)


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

    return TrainState(weights, teachers, moments, state.behaviour), metrics | {"skipped": 1.0 - finite}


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
        own_key, behaviour = jax.random.fold_in(key, index), state.behaviour.get(learner)
        sums = summed_losses(model, terms, backbone, weights, state.teachers, micro_batch, own_key, behaviour)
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
