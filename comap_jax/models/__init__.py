"""Qwen3 in Flax Linen, and its import from Hugging Face."""

from comap_jax.models.pretrained import load_pretrained

__all__ = ["load_pretrained"]
