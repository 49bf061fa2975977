import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from comap_jax.models import trials
from comap_jax.models.config import preset
from comap_jax.models.execution import Execution
from comap_jax.models.kernels import blocks, cudnn, pallas
from comap_jax.models.qwen3 import Qwen3, initial_variables
from comap_jax.sampling.sampler import Sampler
from tests.bench import BATCHING, assert_trees_close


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
    "pallas": functools.partial(pallas.tree_attention, block=128),
    # Small blocks make several spans, the last one short.
    "pallas in spans": lambda *arrays: pallas.tree_attention(*arrays, block=arrays[-1].shape[1] // 12),
    # cuDNN needs a GPU. Its mask and layout are checked through the same call's other implementation.
    "cudnn": functools.partial(cudnn.tree_attention, implementation="xla"),
}


@pytest.mark.parametrize("length", [50, pytest.param(320, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kernel", KERNELS)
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


@pytest.mark.parametrize("kernel", ["blocks", "pallas"])
def test_a_block_that_no_query_sees_is_never_read(kernel):
    """Masking would not do: a NaN in a value survives its zero weight."""
    ends, ones = jnp.repeat(jnp.array([[128, 256]]), 128, axis=1), jnp.ones((1, 1, 256, 8))
    output = KERNELS[kernel](ones, ones, ones.at[:, :, :128].set(jnp.nan), ends)
    np.testing.assert_allclose(output[:, :, 128:], 1, atol=1e-6)


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("kernel", [blocks, pallas], ids=["blocks", "pallas"])
def test_a_paged_kernel_equals_dense_attention_and_reads_no_page_beyond_its_lanes(kernel, length):
    rng, last = np.random.default_rng(length), np.array([[7], [8], [23], [4], [-1]])
    pages, reach = rng.integers(0, 9, (5, 4)), np.maximum(last - np.arange(length).repeat(3)[::-1], -1)
    queries, (keys, values) = rng.standard_normal((5, 2, length * 3, 4)), rng.standard_normal((2, 10, 8, 2 * 4))
    own_keys, own_values = (x[pages].reshape(5, 32, 2, 4).swapaxes(1, 2) for x in (keys, values))
    visible = np.arange(32) <= reach[:, None, :, None]
    dense = scipy.special.softmax(np.where(visible, queries @ own_keys.mT, -1e30), -1) @ own_values
    # Plain XLA reads as far as the longest of a group of lanes, which is one lane here.
    values[9], pages[np.arange(4) > last.clip(0) // 8] = np.nan, 9
    arrays = (x.astype(np.float32) for x in (queries, keys, values))
    ours = jax.jit(kernel.paged_attention)(*arrays, pages, reach[:, :1] if length == 1 else reach)
    np.testing.assert_allclose(ours[:4], dense[:4], atol=1e-5)
    assert np.isfinite(ours).all()


@pytest.mark.parametrize("use", trials.USES)
def test_a_kernel_that_is_wrong_or_does_not_run_gives_way_to_plain_xla_with_a_line(use, monkeypatch, caplog):
    def chosen(platform):
        monkeypatch.setattr(jax, "default_backend", lambda: platform)
        return trials.chosen("auto", use, platform, preset("micro"), jnp.bfloat16)

    monkeypatch.setattr(trials, "_tried", trials._tried.__wrapped__)
    assert chosen("tpu") == "pallas" and not caplog.text  # It is interpreted.
    assert chosen("gpu") == "blocks" and f"Plain XLA takes the place of cudnn's {use}" in caplog.text
    right = getattr(blocks, use)
    monkeypatch.setattr(pallas, use, lambda *arrays: right(*arrays[:-1], jnp.full_like(arrays[-1], 256)))
    assert chosen("tpu") == "blocks" and "it is off by" in caplog.text


@pytest.fixture
def lowered_for_a_gpu(monkeypatch):
    """JAX asks the driver for versions, and no more."""
    monkeypatch.setattr(cudnn.fused, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn.fused, "check_is_flash_attention", lambda *_, **__: None)
    return lambda program, *arguments: program.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def test_cudnn_is_not_asked_for_the_gradient_of_its_mask(lowered_for_a_gpu):
    arrays = *[jnp.ones((1, 2, 256, 64), jnp.bfloat16)] * 3, jnp.full((1, 256), 256)
    text = lowered_for_a_gpu(jax.jit(jax.grad(lambda *it: cudnn.tree_attention(*it).sum())), *arrays)
    (results,) = re.findall(r"fmha\w*Backward.* -> (.*)", text)
    assert "x256x64x" in results and "x256x256x" not in results


@pytest.mark.parametrize(("attention", "kernel"), [("pallas", "tpu_custom_call"), ("cudnn", "fmha"), ("blocks", "")])
def test_only_plain_xla_loops_over_pages_when_it_reads_and_decodes(bench, lowered_for_a_gpu, attention, kernel):
    shape = dataclasses.replace(bench.model.shape, head_dim=128)
    model = Qwen3(shape, jnp.bfloat16, execution=Execution(scan=True, attention=attention))
    variables = jax.eval_shape(functools.partial(initial_variables, model), jax.random.key(0))
    # Of these, the layers and the search for top_p's cut-off are loops of a fixed length.
    for (program, arguments), fixed in zip(Sampler(model, variables, BATCHING, 512).calls()[1], (1, 2), strict=True):
        plain = jax.jit(program.__wrapped__)
        if attention == "pallas":
            text = jax.export.export(plain, platforms=["tpu"])(*arguments).mlir_module()
        else:
            text = lowered_for_a_gpu(plain, *arguments)
        assert kernel in text and (text.count("stablehlo.while") == fixed) == bool(kernel)
