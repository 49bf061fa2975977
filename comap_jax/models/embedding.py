"""Sentence embeddings from a BERT encoder with mean pooling, such as all-MiniLM-L6-v2.

It runs in NumPy on the host, since texts come one at a time and in every length.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar

import numpy as np
import safetensors.numpy
import scipy.special
import tokenizers
from jaxtyping import Float

from comap_jax.errors import UserError
from comap_jax.models import hub

Vector = Float[np.ndarray, " width"]
_MOST_TOKENS = 256


@dataclasses.dataclass(frozen=True)
class Embedder:
    #: A hub name or a folder.
    name: ClassVar[str] = "sentence-transformers/all-MiniLM-L6-v2"

    def __call__(self, text: str) -> Vector:
        """A unit vector."""
        return _encoder(self.name)(text)

    def cosine(self, first: str, second: str) -> float:
        return float(self(first) @ self(second))


@functools.cache
def _encoder(name: str) -> Callable[[str], Vector]:
    folder = hub.locate(name, ("config.json", "tokenizer.json", "model.safetensors"))
    config = hub.read_json(folder / "config.json")
    if (config.get("model_type"), config.get("hidden_act")) != ("bert", "gelu"):
        raise UserError(f"An embedder must be a BERT encoder, as all-MiniLM-L6-v2 is, and {name} is not.")
    stored = safetensors.numpy.load_file(folder / "model.safetensors")
    weights = {key.removeprefix("bert."): value.astype(np.float32) for key, value in stored.items()}
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(_MOST_TOKENS)

    def dense(x: np.ndarray, name: str) -> np.ndarray:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + config["layer_norm_eps"])
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    def layer(x: np.ndarray, name: str) -> np.ndarray:
        parts = (dense(x, f"{name}.attention.self.{part}") for part in ("query", "key", "value"))
        q, k, v = (y.reshape(len(x), config["num_attention_heads"], -1).swapaxes(0, 1) for y in parts)
        y = scipy.special.softmax(q @ k.swapaxes(1, 2) * q.shape[-1] ** -0.5, -1) @ v
        y = dense(y.swapaxes(0, 1).reshape(x.shape), f"{name}.attention.output.dense")
        x = norm(x + y, f"{name}.attention.output")
        y = dense(x, f"{name}.intermediate.dense")
        return norm(x + dense(y * scipy.special.ndtr(y), f"{name}.output.dense"), f"{name}.output")

    @functools.lru_cache(maxsize=2**14)
    def encode(text: str) -> Vector:
        ids = tokenizer.encode(text).ids
        places = {"word": ids, "position": range(len(ids)), "token_type": [0]}
        word, position, segment = (weights[f"embeddings.{kind}_embeddings.weight"][at] for kind, at in places.items())
        x = norm(word + position + segment, "embeddings")
        for index in range(config["num_hidden_layers"]):
            x = layer(x, f"encoder.layer.{index}")
        return x.mean(0) / np.linalg.norm(x.mean(0))

    return encode
