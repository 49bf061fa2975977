import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from comap_jax.models.attention import TreeAttention
from comap_jax.models.config import Lora
from comap_jax.models.qwen3 import initial_variables
from tests.bench import assert_trees_close, randomised

TOKENS = np.arange(40).reshape(2, 20)


def random_forest(rng, length):
    """Where each token's descendants end, and a mask of its ancestors found by following parents."""
    path, ancestors = [], np.eye(length, dtype=bool)
    for token in range(length):
        if rng.random() < 0.05:
            path = path[: rng.integers(len(path) + 1) * (rng.random() < 0.8)]
        ancestors[token, path] = True
        path.append(token)
    return length - ancestors[::-1].argmax(axis=0), ancestors


@pytest.mark.parametrize("length", [50, 448])
def test_tree_attention_equals_dense_attention_in_values_and_gradients(length):
    rng = np.random.default_rng(length)
    ends, masks = map(np.stack, zip(*(random_forest(rng, length) for _ in range(3)), strict=True))
    queries, direction = rng.standard_normal((2, 3, 2, length * 2, 8), np.float32)
    keys, values = rng.standard_normal((2, 3, 2, length, 8), np.float32)

    def dense(q, k, v):
        return jax.nn.softmax(q @ k.swapaxes(2, 3), where=masks.repeat(2, axis=1)[:, None]) @ v

    def ours(q, k, v):
        return TreeAttention(jnp.zeros_like(ends), jnp.array(ends))(q, k, v, None)[0]

    def with_gradients(attend):
        output, pull_back = jax.vjp(attend, queries, keys, values)
        return output, pull_back(direction)

    assert_trees_close(jax.jit(lambda: with_gradients(ours))(), jax.jit(lambda: with_gradients(dense))(), 1e-4)


def test_lora_starts_as_the_backbone_and_then_equals_merged_weights(bench):
    plain, adapted = bench.model, bench.model.clone(lora=Lora(rank=4, alpha=12, dropout=0.5))
    variables = jax.jit(functools.partial(initial_variables, adapted))(jax.random.key(1))
    of_plain, of_adapted = (jax.jit(functools.partial(m.apply, method="logits")) for m in (plain, adapted))
    np.testing.assert_allclose(of_adapted(variables, TOKENS), of_plain(variables, TOKENS), atol=1e-5)

    variables["lora"] = randomised(variables["lora"], 0)
    merged = jax.tree.map(np.array, variables["params"])
    for layer, projections in variables["lora"].items():
        assert set(projections) == {"q", "k", "v", "o", "gate", "up", "down"}
        for name, adapter in projections.items():
            merged[layer][name]["kernel"] += 3 * (adapter["a"] @ adapter["b"]).T
    logits = of_adapted(variables, TOKENS)
    np.testing.assert_allclose(logits, of_plain({"params": merged}, TOKENS), atol=1e-4)
    assert np.abs(of_adapted(variables, TOKENS, rngs={"dropout": jax.random.key(0)}) - logits).max() > 0.1
