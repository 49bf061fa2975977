"""Finds a Hugging Face model's files, and reads its architecture."""

import copy
import functools
import hashlib
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub import constants, errors, utils

from comap_jax.errors import PassingFault, UserError, passing_fault
from comap_jax.models.config import Architecture
from comap_jax.models.rope import Scaling, Yarn

SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")
WEIGHT_FILES = ("model*.safetensors",)
_LAYOUTS = ("qwen3", "qwen3_moe", "qwen2", "llama")
_RETRIES = 5


def locate(name_or_folder: str | os.PathLike[str], patterns: Sequence[str] = SMALL_FILES) -> Path:
    """A local folder with the model's files that match `patterns`, downloaded if need be."""
    folder = Path(name_or_folder).expanduser()
    if folder.is_dir():
        return folder
    name = os.fspath(name_or_folder)
    if folder.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise UserError(f"The model folder {name} does not exist.")
    try:
        return _download(name, tuple(patterns))
    except Exception as error:
        if _may_pass(error):
            raise PassingFault(
                f"{name!r} is no folder, and the Hugging Face hub is busy or out of reach ({str(error)[:200]})."
            ) from error
        if not isinstance(error, OSError | ValueError):
            raise
        raise UserError(
            f"{name!r} is no folder, and the Hugging Face hub did not serve it ({type(error).__name__}). "
            "Check the name, HF_HUB_OFFLINE and, for a gated model, `hf auth login`."
        ) from error


@functools.cache
def _download(name: str, patterns: tuple[str, ...]) -> Path:
    """Once a process, so that a run keeps one revision."""
    snapshot = functools.partial(huggingface_hub.snapshot_download, name, allow_patterns=list(patterns))
    try:
        cached = snapshot(local_files_only=True)
    except errors.LocalEntryNotFoundError:
        cached = None
    # A snapshot's first request has no retry and no time limit. So the same one is made here first, with both.
    try:
        utils.http_backoff(
            "GET",
            f"{constants.ENDPOINT}/api/models/{name}/revision/main",
            headers=utils.build_hf_headers(),
            timeout=constants.HF_HUB_ETAG_TIMEOUT,
            max_retries=0 if cached else _RETRIES,
        )
    except Exception:
        if cached:
            return Path(cached)
        raise
    return Path(snapshot())


def _may_pass(error: BaseException | None) -> bool:
    """The hub's address is no user's typo, so a broken connection counts too."""
    if error is None or isinstance(error, errors.OfflineModeIsEnabled):
        return False
    broken = any(kind.__name__ in ("ConnectionError", "TransportError") for kind in type(error).__mro__)
    return broken or bool(passing_fault(error)) or _may_pass(error.__cause__)


def weights_digest(name_or_folder: str) -> str | None:
    """Of the contents of a local model's weight files. A hub model has its commit instead."""
    if not (folder := Path(name_or_folder).expanduser()).is_dir():
        return None
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return content


def read_architecture(folder: Path) -> Architecture:
    """The architecture in `folder`'s config.json. Whatever we would compute differently is refused."""
    path = folder / "config.json"
    if (folder / "adapter_config.json").exists():
        raise UserError(f"{folder} holds a PEFT adapter, which transformers would apply. Merge it, and use the result.")
    config = _resolved(path)
    layout, rope, kinds = config["model_type"], config["rope_parameters"], config.get("layer_types") or ()
    scaling = rope.get("rope_type")
    unsupported = {
        f"{scaling} RoPE scaling": scaling not in ("default", "yarn", "llama3"),
        "YaRN's mscale": rope.get("mscale") and rope.get("mscale_all_dim"),
        "dense layers among its experts": config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1,
        "partial RoPE": rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1,
        "sliding-window attention": config.get("use_sliding_window") or "sliding_attention" in kinds,
        "attention_bias": config.get("attention_bias") and layout != "qwen2",
        "attention that is not causal": config.get("is_causal") is False,
        "mlp_bias": config.get("mlp_bias"),
        f"the {config.get('hidden_act')} activation": config.get("hidden_act", "silu") != "silu",
        "weights in a file of its own choice": config.get("transformers_weights"),
        "quantised weights": config.get("quantization_config"),
    }
    for feature, used in unsupported.items():
        if used:
            raise UserError(f"{path} asks for {feature}, which is not supported. Use a model without it.")
    width, heads = config["hidden_size"], config["num_attention_heads"]
    return Architecture(
        layers=config["num_hidden_layers"],
        width=width,
        mlp_width=config["moe_intermediate_size" if layout == "qwen3_moe" else "intermediate_size"],
        heads=heads,
        kv_heads=config["num_key_value_heads"],
        head_dim=config.get("head_dim") or width // heads,
        vocabulary=config["vocab_size"],
        tied_embeddings=config["tie_word_embeddings"],
        qk_norm=layout.startswith("qwen3"),
        qkv_bias=layout == "qwen2",
        rope_theta=float(rope["rope_theta"]),
        norm_epsilon=config["rms_norm_eps"],
        rope_scaling=None if scaling == "default" else _scaling(scaling, rope, config),
        **(_mixture(config) if layout == "qwen3_moe" else {}),
    )


def _resolved(path: Path) -> dict[str, Any]:
    """A config as transformers reads it, with that library's defaults and in its present spelling."""
    given = read_json(path)
    if (layout := given.get("model_type")) not in _LAYOUTS:
        raise UserError(f"{path} describes a {layout!r} model. The supported types are {', '.join(_LAYOUTS)}.")
    try:
        config: dict[str, Any] = transformers.CONFIG_MAPPING[layout].from_dict(copy.deepcopy(given)).to_dict()
    except Exception as error:  # Its checks raise many kinds.
        raise UserError(f"transformers cannot read {path}: {' '.join(str(error).split())}") from error
    if not (isinstance(theta := config["rope_parameters"].get("rope_theta"), int | float) and 0 < theta < math.inf):
        raise UserError(f"The rope_theta in {path} must be a number above 0, not {theta!r}.")
    stated = [it["rope_theta"] for it in (given, given.get("rope_parameters") or {}) if it.get("rope_theta")]
    if stated and theta not in stated:
        raise UserError(
            f"{path} has a rope_scaling, for which transformers drops the rope_theta in its rope_parameters. "
            "Move the entries of rope_scaling into rope_parameters."
        )
    return config


def _mixture(config: dict[str, Any]) -> dict[str, Any]:
    return {
        "experts": config.get("num_local_experts") or config["num_experts"],
        "experts_per_token": config["num_experts_per_tok"],
        "normalise_shares": config["norm_topk_prob"],
    }


def _scaling(kind: str, rope: dict[str, Any], config: dict[str, Any]) -> Scaling:
    key = "original_max_position_embeddings"
    length = config.get(key) or rope.get(key) or config["max_position_embeddings"]
    factor = rope["factor"] or config["max_position_embeddings"] / length
    if kind == "llama3":
        return Scaling(factor, length, rope["low_freq_factor"], rope["high_freq_factor"])
    gain = rope.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
    return Yarn(
        factor, length, rope.get("beta_slow") or 1, rope.get("beta_fast") or 32, gain, rope.get("truncate", True)
    )
