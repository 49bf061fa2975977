"""Batched generation over a KV cache. It knows tokens, not episodes."""
