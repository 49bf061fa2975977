"""Compiles the train step for a mesh, and makes the state that it consumes."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from comap_jax import compilation
from comap_jax.data.rows import Batch
from comap_jax.distributed import sharding
from comap_jax.models.qwen3 import Variables
from comap_jax.models.roles import POLICY, Weights, of_role, weights_of
from comap_jax.objectives.objective import Objective
from comap_jax.training.step import Metrics, Models, TrainState, gradients_of, train_step


class Trainer:
    """The train step of one objective, compiled for the model's mesh. If the run `lags`, episodes are a step stale."""

    def __init__(
        self, model: Models, objective: Objective, optimizer: optax.GradientTransformation, lags: bool = False
    ) -> None:
        self._execution = of_role(POLICY, model).execution
        self.model, self.objective, self.optimizer, self.mesh = model, objective, optimizer, self._execution.mesh
        # In bfloat16 the sampler's log-probabilities are further from the trainer's than GSPO's clip allows.
        rounded = (it for it in objective.learners if of_role(it, model).dtype != jnp.float32)
        rescored = [it for it in rounded if any(t.needs_exact_probabilities for t in objective.learners[it])]
        self._remembered = objective.roles if lags else rescored
        self._step: Any = None
        self._fresh: Any = None

    def start(
        self, weights: Weights, teachers: dict[str, Variables], moments: dict[str, optax.OptState] | None = None
    ) -> TrainState:
        """A state of its own. A role with no weights yet copies the policy's, with their `moments` in the optimiser.
        A term with no teacher yet copies its role's weights."""
        self._fresh = self._fresh or jax.jit(
            self._copied, out_shardings=sharding.of_weights(self.state_shapes(weights).ended(), self.mesh)
        )
        kept = {role: (moments or {}).get(role if role in weights else POLICY) for role in self.objective.learners}
        return self._fresh(*self._filled(weights, teachers), kept)

    def state_shapes(self, shapes: Variables) -> TrainState:
        """What `step` would give, from the shapes of a role's variables."""
        weights = {role: of_role(role, shapes) for role in self.objective.roles}
        state = jax.eval_shape(lambda *own: self.begun(self._copied(*own)), *self._filled(weights, {}), {})
        return sharding.abstract(state, self.mesh)

    def begun(self, state: TrainState) -> TrainState:
        """With a copy of the weights that it begins a step with, where they are needed later."""
        own = state.behaviour or jax.tree.map(jnp.copy, {role: state.weights[role] for role in self._remembered})
        return dataclasses.replace(state, behaviour=own)

    def _filled(self, weights: Weights, teachers: dict[str, Variables]) -> tuple[Weights, dict[str, Variables]]:
        weights = {role: weights_of(role, weights) for role in self.objective.roles}
        return weights, {name: teachers.get(name, weights[role]) for name, role in self.objective.copies.items()}

    def _copied(self, weights: Weights, teachers: dict[str, Variables], kept: dict[str, Any]) -> TrainState:
        moments = {role: kept.get(role) or self.optimizer.init(weights[role]) for role in self.objective.learners}
        return jax.tree.map(jnp.copy, TrainState(weights, teachers, moments))

    def step(
        self, state: TrainState, backbone: Variables, batch: Batch, learning_rate: float, seed: int
    ) -> tuple[TrainState, Metrics]:
        """Consumes `state`. Ratios are to the weights as they were when it last `ended`."""
        state = self.begun(state)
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
