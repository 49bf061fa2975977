import dataclasses
import hashlib
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from comap_jax.models.attention import TreeAttention
from comap_jax.models.config import Architecture, Lora
from comap_jax.models.execution import Execution
from comap_jax.models.kernels import cpu
from comap_jax.models.qwen3 import Qwen3, initial_variables
from comap_jax.sampling.cache import CachedAttention, empty_cache
from tests.conftest import needs_a_compiler
from tests.models.test_kernels import random_forest

pytestmark = needs_a_compiler
SHAPE = Architecture(layers=2, width=56, mlp_width=200, heads=4, kv_heads=2, head_dim=24, vocabulary=64)
LLAMA, QWEN2 = (dataclasses.replace(SHAPE, qk_norm=False, qkv_bias=bias) for bias in (False, True))
# Its products are cut in depth, and are large enough for idle threads to join.
WIDE = dataclasses.replace(LLAMA, width=208, mlp_width=1544, heads=3, kv_heads=1, head_dim=64)


def random_variables(model):
    rng, shapes = np.random.default_rng(0), jax.eval_shape(lambda: initial_variables(model, jax.random.key(0)))
    return jax.tree.map(lambda x: rng.normal(0, 0.15, x.shape).astype(np.float32), shapes)


def results(model, trained, lengths):
    """The gradients of the collections that are `trained`, and some of the hidden states of padded trees."""
    rng, variables, length = np.random.default_rng(0), random_variables(model), max(lengths) + 3
    positions = np.tile(np.arange(length), (len(lengths), 1))
    live = positions < np.array(lengths)[:, None]
    tokens, direction = np.where(live, rng.integers(0, 64, live.shape), -1), rng.normal(size=model.shape.width)
    attention = TreeAttention(positions, np.stack([random_forest(rng, length)[0] for _ in lengths]))
    wanted = live & (positions % 90 < 40) & (positions % 7 != 3)

    def loss(own):
        hidden, _ = model.apply(variables | own, tokens, attention, None, wanted, rngs={"dropout": jax.random.key(1)})
        return (hidden[wanted] ** 2 @ direction).sum(), hidden[wanted]

    return jax.jit(jax.grad(loss, has_aux=True))({name: variables[name] for name in trained})


@pytest.mark.parametrize(
    ("shape", "lora", "trained", "lengths", "rematerialise"),
    [
        (dataclasses.replace(SHAPE, layers=1), None, ["params"], [2], "layers"),
        (SHAPE, None, ["params"], [230, 0, 187], "nothing"),
        (QWEN2, Lora(3, 5.0, 0.3), ["params", "lora"], [21, 50], "elementwise"),
        (LLAMA, Lora(17, 5.0, 0.3), ["lora"], [70, 9], "layers"),
        (WIDE, Lora(dropout=0.0), ["params", "lora"], [100], "nothing"),
    ],
)
def test_the_layers_equal_plain_jax_in_values_and_gradients(shape, lora, trained, lengths, rematerialise):
    models = (Qwen3(shape, lora=lora, execution=Execution(True, rematerialise, it)) for it in ("cpu", "blocks"))
    ours, plain = (jax.tree.leaves_with_path(results(model, trained, lengths)) for model in models)
    for (path, own), (_, right) in zip(ours, plain, strict=True):
        np.testing.assert_allclose(own, right, atol=1e-4 * np.abs(right).max() + 1e-6, err_msg=str(path))


def digest(rematerialise="nothing"):
    model = Qwen3(WIDE, lora=Lora(), execution=Execution(rematerialise=rematerialise, attention="cpu"))
    return hashlib.sha256(np.concatenate(jax.tree.leaves(results(model, ["lora"], [500])), None)).hexdigest()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="It chooses a process's cores")
def test_neither_the_count_of_cores_nor_rematerialising_changes_a_bit():
    script = f"import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); from {__name__} import digest"
    alone = subprocess.check_output([sys.executable, "-c", f"{script}; print(digest())"], text=True)
    assert alone.strip() == digest() == digest("layers")


def test_a_tree_that_no_query_sees_is_never_read():
    """Masking would not do: a NaN in a value survives its zero weight."""
    model = Qwen3(dataclasses.replace(SHAPE, layers=1), execution=Execution(attention="cpu"))
    variables, tree = random_variables(model), np.arange(192)[None] // 96
    variables["params"]["embedding"][0] = np.nan
    hidden, _ = model.apply(variables, tree, TreeAttention(np.arange(192)[None], 96 * tree + 96))
    assert np.isnan(hidden[:, :96]).all() and np.isfinite(hidden[:, 96:]).all()


def test_rematerialising_keeps_only_each_layers_input():
    def memory(rematerialise):
        model = Qwen3(dataclasses.replace(SHAPE, layers=12), execution=Execution(False, rematerialise, "cpu"))
        gradient = jax.jit(jax.grad(lambda it: model.apply(it, np.zeros((1, 512), int), method="logits").sum()))
        return gradient.lower(random_variables(model)).compile().memory_analysis().temp_size_in_bytes

    assert 5 * memory("layers") < memory("elementwise")


def test_what_a_cache_held_before_it_was_written_is_never_used():
    model = Qwen3(SHAPE, execution=Execution(attention="cpu"))
    variables, tokens = random_variables(model), np.random.default_rng(0).integers(0, 64, (1, 100))
    expected, _ = Qwen3(SHAPE).apply(variables, tokens, TreeAttention.causal(1, 100))
    cache = jax.tree.map(lambda x: np.full(x.shape, np.nan, x.dtype), empty_cache(model, 3))
    for positions in (np.arange(99).reshape(3, 33), np.array([[99]])):
        attention = CachedAttention(np.tile([2, 0], (len(positions), 1)), positions)
        hidden, cache = model.apply(variables, tokens[0, positions], attention, cache)
        np.testing.assert_allclose(hidden, expected[0, positions], atol=1e-5)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (7, 33, 21), (16, 64, 200), (100, 1601, 40), (1000, 8, 50), (9, 900, 1)])
def test_the_product_and_its_gradients_equal_numpys(sizes):
    (count, inputs, outputs), rng = sizes, np.random.default_rng(0)
    rows, weight, direction = (rng.standard_normal(it) for it in ((count, inputs), (outputs, inputs), (count, outputs)))
    output, pull_back = jax.vjp(cpu.linear, rows.astype(np.float32), weight.astype(np.float32))
    expected = rows @ weight.T, direction @ weight, direction.T @ rows
    for ours, right in zip((output, *pull_back(direction.astype(np.float32))), expected, strict=True):
        np.testing.assert_allclose(ours, right, atol=5e-4)
