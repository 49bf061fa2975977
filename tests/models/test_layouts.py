"""Mixtures of experts and stretched RoPE, against transformers and on eight devices."""

import functools
import json

import jax
import numpy as np
import optax
import pytest
import torch
import transformers

from comap_jax import models
from comap_jax.distributed import sharding
from comap_jax.distributed.mesh import Mesh
from comap_jax.models import export, hub, pretrained
from comap_jax.models.execution import Execution
from comap_jax.models.qwen3 import initial_head
from comap_jax.sampling.requests import Request
from comap_jax.sampling.sampler import Batching, Sampler
from comap_jax.training.optimizer import Optimizer
from tests.bench import assert_trees_close
from tests.models.test_pretrained import TOKENS, edit_config, our_logits, save_random

MIXTURE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


def stretched(kind, **settings):
    rope = {"rope_type": kind, "rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 64}
    return {"rope_parameters": rope | settings, "max_position_embeddings": 256}


LAYOUTS = {
    "mixture": ("qwen3_moe", MIXTURE | {"norm_topk_prob": True}),
    "raw shares": ("qwen3_moe", MIXTURE | {"norm_topk_prob": False, "num_experts": 5}),
    "yarn": ("qwen3", stretched("yarn")),
    "tuned yarn": ("qwen3", stretched("yarn", beta_fast=4.0, beta_slow=0.5, attention_factor=1.3, truncate=False)),
    "llama3": ("llama", stretched("llama3", low_freq_factor=1.0, high_freq_factor=4.0)),
}


@pytest.fixture(scope="module", params=LAYOUTS)
def saved(request, tmp_path_factory):
    (layout, changes), folder = LAYOUTS[request.param], tmp_path_factory.mktemp("model")
    return folder, save_random(folder, layout, False, changes)


def test_logits_match_transformers(saved):
    np.testing.assert_allclose(our_logits(saved[0]), saved[1], atol=1e-4)


def test_fused_experts_are_read_into_their_shards(tmp_path):
    sizes = MIXTURE | {"num_experts": 4, "moe_intermediate_size": 32}  # Square, so that a transposed read would fit.
    save_random(tmp_path / "apart", "qwen3_moe", False, sizes)
    save_random(tmp_path / "fused", "qwen3_moe", False, sizes, save_original_format=False)
    assert any("gate_up_proj" in name for name in export.read(tmp_path / "fused/model.safetensors"))
    model, variables = models.load_pretrained(tmp_path / "apart")
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")

    def by_rows(shapes):
        return jax.tree.map(lambda it: jax.NamedSharding(mesh, jax.P(*[None, None, "x"] * (it.ndim == 4))), shapes)

    fused = pretrained.load_params(tmp_path / "fused", model, "float32", by_rows)
    jax.tree.map(np.testing.assert_array_equal, fused, variables["params"])


def test_transformers_reads_an_export_as_the_model_that_it_saved(saved, tmp_path):
    model, variables = models.load_pretrained(saved[0])
    shape = model.shape
    config = export.model_config(shape, 256) if shape.experts else hub.read_json(saved[0] / "config.json")
    export.write(tmp_path / "model.safetensors", export.model_tensors(variables["params"], shape.vocabulary))
    (tmp_path / "config.json").write_text(json.dumps(config))
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor(TOKENS)).logits
    np.testing.assert_allclose(logits, saved[1], atol=1e-5)
    assert hub.read_architecture(tmp_path) == shape


@pytest.mark.slow
def test_eight_devices_give_the_gradients_of_one(saved):
    model, variables = models.load_pretrained(saved[0])
    mesh, rows = Mesh(2, 2).build(jax.devices()), TOKENS[:, :128].reshape(4, 64)
    sharded = model.clone(execution=Execution(True, "layers", mesh=mesh))
    placed = pretrained.load_params(saved[0], sharded, "float32", functools.partial(sharding.of_weights, mesh=mesh))
    if model.shape.experts == 6:
        assert placed["layers"]["experts"]["up"].addressable_shards[0].data.shape == (2, 3, 24, 16)

    def loss(model, params):
        logits = model.apply({"params": params}, rows, method="logits")
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], rows[:, 1:]).mean()

    gradient = jax.jit(jax.grad(loss, 1), static_argnums=0)
    expected = gradient(model, variables["params"])
    assert all(np.abs(leaf).max() > 1e-3 for leaf in jax.tree.leaves(expected))
    assert_trees_close(gradient(sharded, placed), expected, 1e-5)


@pytest.mark.slow
def test_the_sampler_agrees_with_transformers(saved):
    model, variables = models.load_pretrained(saved[0])
    sampler = Sampler(model, variables | {"head": initial_head(model.shape)}, Batching(2, 2, 64, 1), 160)
    row = tuple(TOKENS[0].tolist())
    sampler.submit(Request(0, row[:140], 10, forced=row[140:]))
    while not (finished := sampler.advance()):
        pass
    expected = jax.nn.log_softmax(saved[1][0])[np.arange(139, 149), TOKENS[0, 140:]]
    np.testing.assert_allclose(finished[0][1].log_probs, expected, atol=1e-4)


def test_yarn_is_read_as_qwens_model_cards_write_it(tmp_path):
    expected = save_random(tmp_path, changes=stretched("yarn"))
    edit_config(tmp_path, rope_parameters=None, rope_theta=5000.0)
    assert np.abs(our_logits(tmp_path) - expected).max() > 0.01
    edit_config(tmp_path, rope_scaling={"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64})
    np.testing.assert_allclose(our_logits(tmp_path), expected, atol=1e-4)


def test_muon_treats_each_expert_as_a_matrix():
    experts = np.random.default_rng(0).standard_normal((2, 3, 8, 4)).astype(np.float32) / 100
    rule = Optimizer("muon").build()
    together, alone = (
        rule.update({"up": x}, rule.init({"up": x}), {"up": x})[0]["up"] for x in (experts, experts[:, 1])
    )
    np.testing.assert_allclose(together[:, 1], alone, atol=1e-5)
