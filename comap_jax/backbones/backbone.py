"""Builds an experiment's model: its module, its frozen backbone, and the weights that start to train."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import multihost_utils

from comap_jax.backbones.settings import Model
from comap_jax.distributed import sharding
from comap_jax.distributed.mesh import sampling_mesh
from comap_jax.errors import UserError
from comap_jax.models import hub, pretrained, qwen3, reading, trials
from comap_jax.models.config import Architecture, Lora, preset
from comap_jax.models.execution import Execution
from comap_jax.models.qwen3 import Qwen3, Variables
from comap_jax.models.roles import POLICY, ROLES, WORLD_MODEL, Weights, of_role, weights_of
from comap_jax.models.tokenizer import Tokenizer
from comap_jax.models.vocabulary import parts_of_names
from comap_jax.sampling.remote import RemoteSampler
from comap_jax.sampling.sampler import Batching, Sampler

#: An unrolled train step of more layers takes a CPU minutes to compile.
_MOST_UNROLLED_LAYERS = 8


def architecture(settings: Model, tokenizer: Tokenizer) -> Architecture:
    if settings.pretrained is None:
        return dataclasses.replace(preset(settings.preset), vocabulary=-(-tokenizer.size // 64) * 64)
    shape = hub.read_architecture(hub.locate(settings.pretrained))
    if tokenizer.size > shape.vocabulary:
        raise UserError(f"The tokenizer of {settings.pretrained} has more tokens than the model has embeddings.")
    return shape


class Backbone:
    """Nothing is loaded until it is asked for. `local_devices` are those that this host samples on."""

    def __init__(
        self,
        settings: Model,
        tokenizer: Tokenizer,
        mesh: jax.sharding.Mesh,
        shape: Architecture | None = None,
        local_devices: Sequence[Any] | None = None,
        sampled_on: jax.sharding.Mesh | None = None,
    ) -> None:
        shape, platform = shape or architecture(settings, tokenizer), mesh.devices.flat[0].platform
        native = "float32" if platform == "cpu" else "bfloat16"
        dtype = jnp.dtype(native if settings.dtype == "auto" else settings.dtype)
        attention, paged = (trials.chosen(settings.attention, use, platform, shape, dtype) for use in trials.USES)
        if attention == "cpu" and mesh.size > 1:  # XLA cannot share that kernel out among devices.
            attention = "blocks"
        scan = platform != "cpu" if settings.scan is None else settings.scan
        deep = settings.scan is None and shape.layers > _MOST_UNROLLED_LAYERS
        execution = Execution(scan or deep, settings.rematerialise, attention, mesh)

        self._source, self.mesh = settings.pretrained, mesh
        self._names = parts_of_names(tokenizer) if settings.whole_names and not settings.pretrained else {}
        self._matches = settings.matching_heads and not settings.pretrained
        self.model = Qwen3(shape, dtype, settings.lora, tokenizer.size, execution)
        self.sampling_mesh = sampled_on or sampling_mesh(shape.kv_heads, local_devices or jax.local_devices())
        self._trained = ("lora" if settings.lora else "params", "head")
        shapes = jax.eval_shape(lambda: qwen3.initial_variables(self.model, jax.random.key(0)))
        #: The shapes of one role's trainable variables, and of the backbone that the roles share.
        self.shapes: Variables = {name: shapes[name] for name in self._trained}
        self.frozen_shapes: Variables = self._narrowed({"params": shapes["params"]} if settings.lora else {})
        #: The trainable variables as a sampler holds them.
        self.sampling_shapes = self._narrowed(self.shapes)

        self.sampling_model = self.model.clone(
            execution=Execution(scan or paged == "cpu", attention=paged, mesh=self.sampling_mesh)
        )

    def of(self, role: str) -> "Backbone":
        return self

    @property
    def models(self) -> Qwen3 | dict[str, Qwen3]:
        """As `of_role` reads them."""
        return self.model

    @functools.cached_property
    def frozen(self) -> Variables:
        return self._load(self.model.dtype, self.mesh) if self.model.lora else {}

    @property
    def samples_from_a_copy(self) -> bool:
        """Whether the frozen backbone is held twice, since sampling lays it out otherwise than training."""
        return self.sampling_mesh.shape != self.mesh.shape

    @functools.cached_property
    def _frozen_for_sampling(self) -> Variables:
        if self.model.lora and self.samples_from_a_copy:
            return self._load(self.model.dtype, self.sampling_mesh)
        return self.frozen

    def initial_weights(self, seed: int, mesh: jax.sharding.Mesh | None = None) -> Weights:
        mesh = mesh or self.mesh
        loaded = self._load(jnp.float32, mesh) if self._source and not self.model.lora else {}
        drawn = {name: shapes for name, shapes in self.shapes.items() if name not in loaded}

        def draw(seed: jax.Array) -> Variables:
            variables = qwen3.initial_variables(self.model, jax.random.key(seed))
            if self._names:
                variables["params"] = reading.names_as_sums(variables["params"], self._names)
            if self._matches:
                variables["params"] = reading.matching_heads(variables["params"], self.model.shape)
            return {name: variables[name] for name in drawn}

        return {POLICY: loaded | jax.jit(draw, out_shardings=sharding.of_weights(drawn, mesh))(seed)}

    def on_this_host(self, weights: Weights) -> Weights:
        """The weights being trained, as a sampler holds them. Every host must ask, and they move an array at a time."""

        def moved(array: jax.Array, wanted: jax.ShapeDtypeStruct) -> jax.Array:
            array = array.astype(wanted.dtype)
            whole = array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True)
            return jax.device_put(whole, wanted.sharding, may_alias=False)  # Training donates its own.

        shapes = sharding.abstract({role: of_role(role, self.sampling_shapes) for role in weights}, self.sampling_mesh)
        return jax.tree.map(moved, weights, shapes)

    def samplers(self, weights: Weights, batching: Batching, length: int) -> Mapping[str, Sampler | RemoteSampler]:
        """Roles that share a backbone share a sampler, and so its batches."""
        roles = self.for_sampling(weights)
        if self.sampling_model.lora or len(weights) == 1:
            return dict.fromkeys(roles, self.sampler(roles, batching, length))
        return {role: Sampler(self.sampling_model, variables, batching, length) for role, variables in roles.items()}

    def sampler(self, roles: Mapping[str, Variables], batching: Batching, length: int) -> Sampler:
        """One for all these roles, which differ in their adapters at most. They may be shapes alone."""
        model, variables = self.sampling_model, roles[POLICY]
        if model.lora:
            join, adapters = jax.jit(qwen3.side_by_side), [own["lora"] for own in roles.values()]
            abstract = isinstance(variables["head"]["bias"], jax.ShapeDtypeStruct)
            variables = variables | {"lora": join.eval_shape(adapters) if abstract else join(adapters)}
            model = model.clone(lora=Lora(model.lora.rank * len(roles), model.lora.alpha * len(roles)))
        return Sampler(model, variables, batching, length, tuple(roles))

    def for_sampling(self, weights: Weights) -> dict[str, Variables]:
        """Each role's variables for `sampling_model`, from weights that this host holds whole."""

        def laid_out(variables: Variables) -> Variables:
            if self.sampling_model.execution.scan or "params" not in variables:
                return variables
            params = variables["params"]
            return variables | {"params": params | {"layers": jax.jit(qwen3.unstacked)(params["layers"])}}

        frozen, weights = laid_out(self._frozen_for_sampling), sharding.place(weights, self.sampling_mesh)
        roles = {role: frozen | laid_out(own) for role, own in weights.items()}
        return {role: weights_of(role, roles) for role in (*ROLES, *roles)}

    def _narrowed(self, shapes: Variables) -> Variables:
        """Adapters and the head stay in float32."""
        return {
            name: jax.tree.map(lambda x: x.update(dtype=self.model.dtype), tree) if name == "params" else tree
            for name, tree in shapes.items()
        }

    def _load(self, dtype: jax.typing.DTypeLike, mesh: jax.sharding.Mesh) -> Variables:
        assert self._source is not None
        shardings = functools.partial(sharding.of_weights, mesh=mesh)
        return {"params": pretrained.load_params(self._source, self.model, dtype, shardings)}


class _Served(Backbone):
    """An endpoint. It keeps a micro model's weights, which nothing reads, so that its rounds are saved as any are."""

    def __init__(self, settings: Model, tokenizer: Tokenizer, mesh: jax.sharding.Mesh) -> None:
        super().__init__(Model(), tokenizer, mesh, dataclasses.replace(preset("micro"), vocabulary=64))
        assert settings.endpoint
        self._endpoint, self._tokenizer = settings.endpoint, tokenizer

    def samplers(self, weights: Weights, batching: Batching, length: int) -> Mapping[str, Sampler | RemoteSampler]:
        return {role: RemoteSampler(self._endpoint, self._tokenizer, batching.lanes) for role in ROLES}


class _Pair(Backbone):
    """Two different models. Shapes and frozen weights are by role, and `model` is the policy's."""

    def __init__(self, policy: Backbone, world: Backbone) -> None:
        self._policy, self._world = policy, world
        self.model, self.mesh, self.sampling_mesh = policy.model, policy.mesh, policy.sampling_mesh
        self.shapes, self.frozen_shapes, self.sampling_shapes = (
            {role: getattr(self.of(role), name) for role in ROLES}
            for name in ("shapes", "frozen_shapes", "sampling_shapes")
        )

    def of(self, role: str) -> Backbone:
        return self._policy if role == POLICY else self._world

    @property
    def models(self) -> dict[str, Qwen3]:
        return {role: self.of(role).model for role in ROLES}

    @functools.cached_property
    def frozen(self) -> Variables:
        return {role: self.of(role).frozen for role in ROLES}

    def initial_weights(self, seed: int, mesh: jax.sharding.Mesh | None = None) -> Weights:
        return {role: self.of(role).initial_weights(seed, mesh)[POLICY] for role in ROLES}

    def samplers(self, weights: Weights, batching: Batching, length: int) -> Mapping[str, Sampler | RemoteSampler]:
        def alone(own: Backbone, variables: Variables) -> Sampler:
            return own.sampler({POLICY: own.for_sampling({POLICY: variables})[POLICY]}, batching, length)

        return {role: alone(self.of(role), variables) for role, variables in weights.items()}


def backbone_of(
    settings: Model,
    tokenizer: Tokenizer,
    mesh: jax.sharding.Mesh,
    shape_of: Callable[[Model, Tokenizer], Architecture] = architecture,
    local_devices: Sequence[Any] | None = None,
) -> Backbone:
    if settings.endpoint:
        return _Served(settings, tokenizer, mesh)
    of_policy, of_world = settings.of(POLICY), settings.of(WORLD_MODEL)
    policy = Backbone(of_policy, tokenizer, mesh, shape_of(of_policy, tokenizer), local_devices)
    if not settings.are_two:
        return policy
    world = Backbone(of_world, tokenizer, mesh, shape_of(of_world, tokenizer), sampled_on=policy.sampling_mesh)
    return _Pair(policy, world)
