"""Loads Hugging Face safetensors into our variables, straight into their shards and without torch."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jax.typing import DTypeLike

from comap_jax.errors import UserError
from comap_jax.models import hub
from comap_jax.models.qwen3 import Qwen3, Variables, initial_variables

_FLOATS = ("BF16", "F16", "F32", "F64")
_OF_AN_EXPERT = re.compile(r"(.*\.experts\.)(\d+)\.(gate|up|down)_proj\.weight")
_OUTSIDE_LAYERS = {"embedding": "model.embed_tokens", "unembedding": "lm_head", "final_norm": "model.norm"}
IN_A_LAYER = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name}" for name in ("q_norm", "k_norm")},
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


def tensor_name(keys: Sequence[str], layer: int = 0, expert: int = 0) -> str:
    """transformers' name for the parameter at this path."""
    if keys[0] in _OUTSIDE_LAYERS:
        return f"{_OUTSIDE_LAYERS[keys[0]]}.weight"
    if keys[1] == "experts":
        part = "gate" if keys[2] == "router" else f"experts.{expert}.{keys[2]}_proj"
        return f"model.layers.{layer}.mlp.{part}.weight"
    return f"model.layers.{layer}.{IN_A_LAYER[keys[1]]}.{'bias' if keys[2] == 'bias' else 'weight'}"


def stacked_axes(keys: Sequence[str]) -> int:
    """How many leading axes of a parameter count transformers' tensors: its layers, and then its experts."""
    return 0 if keys[0] in _OUTSIDE_LAYERS else 2 if keys[1] == "experts" and keys[2] != "router" else 1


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

        if model.shape.tied_embeddings:
            _check_tied(folder, files)

        def read(name: str, shape: tuple[int, ...], index: tuple[Any, ...]) -> np.ndarray:
            if name not in files and (expert := _OF_AN_EXPERT.fullmatch(name)):
                # transformers also saves a layer's experts as two tensors, with each one's gate above its up.
                fused, halves = ("down_proj", 1) if expert[3] == "down" else ("gate_up_proj", 2)
                rows, skipped = range(shape[0])[index[0]], shape[0] * (expert[3] == "up")
                index = (int(expert[2]), slice(skipped + rows.start, skipped + rows.stop), index[1])
                name, shape = expert[1] + fused, (model.shape.experts, halves * shape[0], shape[1])
            if name not in files:
                raise UserError(f"The weights in {folder} lack {name}, which its config.json calls for.")
            tensor = files[name].get_slice(name)
            if tuple(tensor.get_shape()) != shape:
                raise UserError(f"The shape of {name} in {folder} does not match its config.json.")
            if (stored := tensor.get_dtype()) not in _FLOATS:
                raise UserError(f"{name} in {folder} is stored as {stored}. Quantised weights are not supported.")
            return tensor[index].astype(jnp.dtype(dtype), copy=False)

        def load(path: tuple[Any, ...], expected: jax.ShapeDtypeStruct, sharding: Any = None) -> jax.Array:
            keys, shape = [entry.key for entry in path], expected.shape

            def shard(index: Any, at: tuple[int, ...] = ()) -> np.ndarray:
                if (axis := len(at)) == stacked_axes(keys):
                    return read(tensor_name(keys, *at), shape[axis:], index[axis:])
                return np.stack([shard(index, (*at, i)) for i in range(shape[axis])[index[axis]]])

            if sharding is None:
                return jnp.asarray(shard((slice(None),) * len(shape)))
            return jax.make_array_from_callback(shape, sharding, shard)

        return jax.tree.map_with_path(load, shapes, *([shardings(shapes)] if shardings else []))


def _check_tied(folder: Path, files: dict[str, Any]) -> None:
    """transformers uses a stored head that differs from the embeddings, whatever the config says."""
    names = [tensor_name([name]) for name in ("embedding", "unembedding")]
    if not files.keys() >= set(names):
        return
    table, head = (files[name].get_slice(name) for name in names)
    rows = table.get_shape()[0]
    readable = table.get_shape() == head.get_shape() and {table.get_dtype(), head.get_dtype()} <= set(_FLOATS)
    blocks = (slice(first, min(first + 4096, rows)) for first in range(0, rows, 4096))
    if not (readable and all(np.array_equal(table[block], head[block]) for block in blocks)):
        raise UserError(
            f"{folder} stores an lm_head that is not its embeddings, and its config.json says that they are tied. "
            'Set "tie_word_embeddings" to false there.'
        )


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
