"""Loads Hugging Face safetensors into our variables, one tensor at a time and without torch."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import safetensors
from jax.typing import DTypeLike

from comap_jax.errors import UserError
from comap_jax.models import hub
from comap_jax.models.qwen3 import Qwen3, Variables, initial_variables

_OUTSIDE_LAYERS = {"embedding": "model.embed_tokens", "unembedding": "lm_head", "final_norm": "model.norm"}
_IN_A_LAYER = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name}" for name in ("q_norm", "k_norm")},
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


def load_pretrained(name_or_folder: str | os.PathLike[str], dtype: DTypeLike = "float32") -> tuple[Qwen3, Variables]:
    """A Qwen3, Qwen2 or Llama model and its variables, from a hub name or a folder of safetensors."""
    model = Qwen3(hub.read_architecture(hub.locate(name_or_folder)), jnp.dtype(dtype))
    return model, {"params": load_params(name_or_folder, model, dtype)}


def load_params(
    name_or_folder: str | os.PathLike[str],
    model: Qwen3,
    dtype: DTypeLike,
    shardings: Callable[[Variables], Variables] | None = None,
) -> Variables:
    """The "params" collection. `shardings` maps a tree of shapes to where each array should live."""
    folder = hub.locate(name_or_folder, (*hub.SMALL_FILES, *hub.WEIGHT_FILES))
    shapes = jax.eval_shape(lambda: initial_variables(model, jax.random.key(0)))["params"]
    with contextlib.ExitStack() as stack:
        files = _open_tensors(folder, stack)

        def load(path: tuple[Any, ...], expected: jax.ShapeDtypeStruct, sharding: Any = None) -> jax.Array:
            name = _tensor_name([entry.key for entry in path])
            if name not in files:
                raise UserError(f"The weights in {folder} lack {name}, which its config.json calls for.")
            tensor = files[name].get_tensor(name)
            if tensor.shape != expected.shape:
                raise UserError(f"The shape of {name} in {folder} does not match its config.json.")
            return jax.device_put(tensor.astype(jnp.dtype(dtype)), sharding)

        return jax.tree.map_with_path(load, shapes, *([shardings(shapes)] if shardings else []))


def _tensor_name(keys: list[str]) -> str:
    if keys[0] in _OUTSIDE_LAYERS:
        return f"{_OUTSIDE_LAYERS[keys[0]]}.weight"
    layer, module, variable = keys
    kind = "bias" if variable == "bias" else "weight"
    return f"model.layers.{layer.removeprefix('layers_')}.{_IN_A_LAYER[module]}.{kind}"


def _open_tensors(folder: Path, stack: contextlib.ExitStack) -> dict[str, Any]:
    """Each tensor's name, and the open file that holds it."""
    index = folder / "model.safetensors.index.json"
    single = (folder / "model.safetensors").exists() or not index.exists()
    names = ["model.safetensors"] if single else sorted(set(hub.read_json(index).get("weight_map", {}).values()))
    files = {}
    for name in names:
        try:
            file = stack.enter_context(safetensors.safe_open(folder / name, framework="numpy"))
        except FileNotFoundError as error:
            raise UserError(f"{folder / name} is missing. Only safetensors weights are read.") from error
        except safetensors.SafetensorError as error:
            raise UserError(f"{folder / name} is damaged ({error}). Download it again.") from error
        files.update(dict.fromkeys(file.keys(), file))
    return files
