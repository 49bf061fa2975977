"""Builds an experiment's model: its module, its frozen backbone, and the weights that start to train."""

import dataclasses
import functools
import hashlib

import jax
import jax.numpy as jnp

from comap_jax.errors import UserError
from comap_jax.models import hub, pretrained
from comap_jax.models.config import preset
from comap_jax.models.qwen3 import Qwen3, Variables, initial_variables, merged_layers
from comap_jax.models.roles import POLICY, ROLES, Weights, weights_of
from comap_jax.models.tokenizer import Tokenizer
from comap_jax.training import sharding
from comap_jax.training.experiment import Model


def check_model(settings: Model) -> Tokenizer | None:
    """Refuses an unsupported model before its weights are fetched. Returns its tokenizer, if it has one."""
    if settings.pretrained is None:
        preset(settings.preset)
        return None
    folder = hub.locate(settings.pretrained)
    hub.read_architecture(folder)
    return Tokenizer.load(folder)


def weights_revision(settings: Model) -> str | None:
    """A hub model's commit. For a folder, a digest of its config and its weight files' names and sizes."""
    if settings.pretrained is None:
        return None
    folder = hub.locate(settings.pretrained)
    if folder.parent.name == "snapshots":
        return folder.name
    sizes = sorted((path.name, path.stat().st_size) for path in folder.glob("*.safetensors"))
    return hashlib.sha256((folder / "config.json").read_bytes() + repr(sizes).encode()).hexdigest()[:16]


class Backbone:
    def __init__(self, settings: Model, tokenizer: Tokenizer, mesh: jax.sharding.Mesh) -> None:
        self._source, self._mesh = settings.pretrained, mesh
        if self._source is None:
            shape = dataclasses.replace(preset(settings.preset), vocabulary=-(-tokenizer.size // 64) * 64)
        else:
            shape = hub.read_architecture(hub.locate(self._source))
        if tokenizer.size > shape.vocabulary:
            raise UserError(f"The tokenizer of {self._source} has more tokens than the model has embeddings.")
        native = "float32" if jax.default_backend() == "cpu" else "bfloat16"
        dtype = jnp.dtype(native if settings.dtype == "auto" else settings.dtype)
        self.model = Qwen3(shape, dtype, settings.lora, settings.rematerialise, tokenizer.size)
        self._trained = ("lora" if settings.lora else "params", "head")
        #: The shapes of one role's trainable variables.
        self.shapes: Variables = jax.eval_shape(lambda: self._draw(jax.random.key(0), self._trained))
        self.frozen: Variables = self._load(dtype) if settings.lora else {}

    def initial_weights(self, seed: int) -> Weights:
        loaded = self._load(jnp.float32) if self._source and not self.model.lora else {}
        drawn = tuple(name for name in self._trained if name not in loaded)
        shardings = sharding.weight_shardings({name: self.shapes[name] for name in drawn}, self._mesh)
        draw = jax.jit(functools.partial(self._draw, collections=drawn), out_shardings=shardings)
        return {POLICY: loaded | draw(jax.random.key(seed))}

    def for_sampling(self, weights: Weights, mesh: jax.sharding.Mesh) -> tuple[Qwen3, dict[str, Variables]]:
        """The model to sample from, and each role's variables on `mesh`."""
        model, (frozen, weights) = self.model, sharding.place((self.frozen, weights), mesh)
        roles = {role: frozen | weights_of(role, weights) for role in ROLES}
        if model.lora is None or model.dtype != jnp.float32 or jax.default_backend() != "cpu":
            return model, roles
        # On CPU the adapters' small products are slow, and memory is cheap.
        for variables in roles.values():
            variables["params"] = frozen["params"] | merged_layers(frozen["params"], variables.pop("lora"), model.lora)
        return model.clone(lora=None), roles

    def _draw(self, key: jax.Array, collections: tuple[str, ...]) -> Variables:
        variables = initial_variables(self.model, key)
        return {name: variables[name] for name in collections}

    def _load(self, dtype: jax.typing.DTypeLike) -> Variables:
        assert self._source is not None
        shardings = functools.partial(sharding.weight_shardings, mesh=self._mesh)
        return {"params": pretrained.load_params(self._source, self.model, dtype, shardings)}
