import functools

import jax
import numpy as np
import pytest
import transformers

from comap_jax.backbones.backbone import Backbone
from comap_jax.backbones.settings import Model
from comap_jax.distributed.mesh import Mesh
from comap_jax.errors import UserError
from comap_jax.models.config import Lora
from comap_jax.models.execution import Execution
from comap_jax.models.flops import useful_flops
from comap_jax.models.kernels.cpu import library
from comap_jax.objectives.objective import Objective
from comap_jax.training.step import TrainState, gradients_of
from tests.bench import EVERY_TERM, assert_trees_close, randomised
from tests.conftest import needs_a_compiler


def test_each_role_samples_from_the_model_that_it_trains(bench, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings = transformers.Qwen3Config(**sizes, head_dim=8, num_hidden_layers=2, vocab_size=512)
    transformers.Qwen3ForCausalLM(settings).save_pretrained(tmp_path)
    backbone = Backbone(Model(str(tmp_path), lora=Lora()), bench.tokenizer, Mesh(2, 2).build())
    assert backbone.frozen["params"]["layers"]["up"]["kernel"].addressable_shards[0].data.shape == (2, 24, 16)
    initial = backbone.initial_weights(0)["policy"]
    weights = {"policy": randomised(initial, 0), "world_model": randomised(initial, 1)}

    def logits(model, variables):
        return jax.jit(functools.partial(model.apply, method="logits"))(variables, np.arange(20)[None])

    model, roles = backbone.sampling_model, backbone.for_sampling(weights)
    for role, own in weights.items():
        np.testing.assert_allclose(logits(model, roles[role]), logits(backbone.model, backbone.frozen | own), atol=1e-4)


def test_flops_are_six_for_each_weight_and_token_when_all_are_trained(bench):
    params = bench.weights["policy"]["params"]
    matrices = params["embedding"].size + sum(leaf.size for leaf in jax.tree.leaves(params) if leaf.ndim == 3)
    assert useful_flops(bench.model.shape, tokens=10, keys=0, targets=10, trains="params") == 60 * matrices


@needs_a_compiler
def test_with_no_compiler_a_cpu_uses_xla_and_asking_for_the_kernels_says_why_not(bench, monkeypatch):
    def attention(wanted):
        mesh = Mesh(1, 1).build(jax.devices()[:1])
        return Backbone(Model(attention=wanted), bench.tokenizer, mesh, bench.model.shape).model.execution.attention

    assert attention("auto") == "cpu"
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(library, "_library", library._library.__wrapped__)
    monkeypatch.setattr(library, "fault", library.fault.__wrapped__)
    assert attention("auto") == "blocks"
    with pytest.raises(UserError, match="no-such-compiler"):
        attention("cpu")


@needs_a_compiler
def test_the_cpus_kernels_give_xlas_gradients_for_every_term(bench, gradients):
    model, batch = bench.model.clone(execution=Execution(attention="cpu")), bench.batch()
    state = TrainState(bench.weights, bench.teachers, {})
    ours = jax.jit(functools.partial(gradients_of, model, Objective(EVERY_TERM)))(state, {}, batch, jax.random.key(0))
    assert_trees_close(ours, gradients(batch), 1e-3)
