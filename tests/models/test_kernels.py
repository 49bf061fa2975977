import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from comap_jax.models.config import preset
from comap_jax.models.kernels import blocks, cpu, cudnn, pallas
from tests.bench import assert_trees_close
from tests.conftest import CPU_KERNELS, needs_a_compiler


def random_forest(rng, length):
    """Where each token's descendants end, and a mask of its ancestors found by following parents."""
    path, ancestors = [], np.eye(length, dtype=bool)
    for token in range(length):
        if rng.random() < 0.05:
            path = path[: rng.integers(len(path) + 1) * (rng.random() < 0.8)]
        ancestors[token, path] = True
        path.append(token)
    return length - ancestors[::-1].argmax(axis=0), ancestors


KERNELS = {
    "blocks": blocks.tree_attention,
    "cpu": cpu.tree_attention,
    "pallas": functools.partial(pallas.tree_attention, block=128),
    # Small blocks make several spans, the last one short.
    "pallas in spans": lambda *arrays: pallas.tree_attention(*arrays, block=arrays[-1].shape[1] // 12),
    # cuDNN needs a GPU. Its mask and layout are checked through the same call's other implementation.
    "cudnn": functools.partial(cudnn.tree_attention, implementation="xla"),
}


@pytest.mark.parametrize("length", [50, pytest.param(320, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kernel", [CPU_KERNELS if name == "cpu" else name for name in KERNELS])
def test_a_kernel_equals_dense_attention_in_values_and_gradients(kernel, length):
    rng = np.random.default_rng(length)
    ends, masks = map(np.stack, zip(*(random_forest(rng, length) for _ in range(3)), strict=True))
    queries, direction = rng.standard_normal((2, 3, 2, length * 2, 8), np.float32)
    keys, values = rng.standard_normal((2, 3, 2, length, 8), np.float32)

    def dense(q, k, v):
        return jax.nn.softmax(q @ k.swapaxes(2, 3), where=masks.repeat(2, axis=1)[:, None]) @ v

    def ours(q, k, v):
        return KERNELS[kernel](q, k, v, jnp.array(ends))

    def with_gradients(attend):
        output, pull_back = jax.vjp(attend, queries, keys, values)
        return output, pull_back(direction)

    assert_trees_close(jax.jit(lambda: with_gradients(ours))(), jax.jit(lambda: with_gradients(dense))(), 1e-4)


@pytest.mark.parametrize("kernel", ["blocks", CPU_KERNELS, "pallas"])
def test_a_block_that_no_query_sees_is_never_read(kernel):
    """Masking would not do: a NaN in a value survives its zero weight."""
    ends, ones = jnp.repeat(jnp.array([[128, 256]]), 128, axis=1), jnp.ones((1, 1, 256, 8))
    output = KERNELS[kernel](ones, ones, ones.at[:, :, :128].set(jnp.nan), ends)
    first = 144 if kernel == "cpu" else 128  # Its blocks hold 24 queries, and one straddles the two trees.
    np.testing.assert_allclose(output[:, :, first:], 1, atol=1e-6)


def test_the_trial_of_a_kernel_passes_a_right_one_and_fails_a_causal_one():
    def causal(queries, keys, values, ends):
        return blocks.tree_attention(queries, keys, values, jnp.full_like(ends, ends.shape[1]))

    right, wrong = (blocks.disagreement(k, preset("micro"), jnp.bfloat16, 256) for k in (KERNELS["pallas"], causal))
    assert right < blocks.HALF_PRECISION_TOLERANCE < wrong
    assert not cudnn.works(preset("micro"), jnp.bfloat16)


@needs_a_compiler
@pytest.mark.parametrize("sizes", [(1, 1, 1), (7, 33, 21), (16, 64, 200), (100, 1601, 40), (1000, 8, 50), (9, 900, 1)])
def test_the_cpus_product_and_its_gradients_equal_numpys(sizes):
    (count, inputs, outputs), rng = sizes, np.random.default_rng(0)
    rows, weight, direction = (rng.standard_normal(it) for it in ((count, inputs), (outputs, inputs), (count, outputs)))
    output, pull_back = jax.vjp(cpu.linear, rows.astype(np.float32), weight.astype(np.float32))
    expected = rows @ weight.T, direction @ weight, direction.T @ rows
    for ours, right in zip((output, *pull_back(direction.astype(np.float32))), expected, strict=True):
        np.testing.assert_allclose(ours, right, atol=5e-4)
