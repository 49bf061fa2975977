"""The shape of a decoder, and the table of presets."""

import dataclasses
import re
from typing import Annotated

from ml_collections import FrozenConfigDict

from comap_jax.errors import UserError
from comap_jax.models.rope import Scaling
from comap_jax.settable import Count, Within


@dataclasses.dataclass(frozen=True)
class Lora:
    """Low-rank adapters on the attention and MLP projections."""

    rank: Count = 8
    alpha: float = 16.0
    dropout: Annotated[float, Within(0, 0.99)] = 0.05


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A Qwen3 decoder. Without `qk_norm` it is Llama; with `qkv_bias` too, Qwen2."""

    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int = 151_936
    tied_embeddings: bool = True
    qk_norm: bool = True
    qkv_bias: bool = False
    rope_theta: float = 1e6
    norm_epsilon: float = 1e-6
    rope_scaling: Scaling | None = None
    #: With any, each layer's MLP is a mixture of this many, each `mlp_width` wide.
    experts: int = 0
    experts_per_token: int = 1
    #: The chosen experts' shares are scaled to a sum of 1.
    normalise_shares: bool = True


def _row(*sizes: int, **rest: float) -> dict[str, float]:
    return dict(zip(("layers", "width", "mlp_width", "heads", "kv_heads", "head_dim"), sizes, strict=True)) | rest


PRESETS = FrozenConfigDict(
    {
        "micro": _row(1, 32, 64, 2, 1, 16),
        "mini": _row(3, 64, 128, 4, 2, 16),
        # RoPE turns fast enough here to tell a grid's cells apart.
        "grid": _row(3, 64, 128, 4, 2, 16, rope_theta=100.0),
        "tiny": _row(4, 96, 192, 4, 2, 24),
        # Its heads are wide and RoPE is slow, so that one head can tell many words apart at any distance.
        "reader": _row(3, 96, 192, 4, 2, 48, rope_theta=1e10),
        "small": _row(6, 192, 512, 6, 2, 32),
        "qwen3_0_6b": _row(28, 1024, 3072, 16, 8, 128),
        "qwen3_1_7b": _row(28, 2048, 6144, 16, 8, 128),
        "qwen3_4b": _row(36, 2560, 9728, 32, 8, 128),
        "qwen3_8b": _row(36, 4096, 12288, 32, 8, 128, tied_embeddings=False),
        "qwen3_14b": _row(40, 5120, 17408, 40, 8, 128, tied_embeddings=False),
        "qwen3_32b": _row(64, 5120, 25600, 64, 8, 128, tied_embeddings=False),
        "qwen3_30b_a3b": _row(48, 2048, 768, 32, 4, 128, tied_embeddings=False, experts=128, experts_per_token=8),
    }
)

#: Hub models whose shape is a preset's.
HUB_PRESETS = {
    f"Qwen/Qwen3-{size}": "qwen3_" + re.sub("[.-]", "_", size.lower())
    for size in ("0.6B", "1.7B", "4B", "8B", "14B", "32B", "30B-A3B")
}


def preset(name: str) -> Architecture:
    if name not in PRESETS:
        raise UserError(f"There is no model preset {name!r}. Choose one of: {', '.join(PRESETS)}.")
    return Architecture(**PRESETS[name].to_dict())
