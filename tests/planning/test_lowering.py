"""Lowers Qwen3-4B for a v5e-16 with `jax.export`, which needs neither chips nor the TPU compiler."""

import functools
import itertools
import re

import jax
import pytest

from comap_jax.experiment import configuration
from comap_jax.models.kernels import pallas
from comap_jax.planning import plan, text, topologies
from comap_jax.planning.plan import Estimator
from comap_jax.planning.topologies import Topology
from comap_jax.planning.workload import Workload

pytestmark = pytest.mark.slow


@pytest.fixture
def qwen3_4b(monkeypatch):
    def build(*bindings, topology="v5e-16"):
        experiment, _ = configuration.load(["alfworld_qwen3_4b", "pod"], bindings)
        return Estimator(experiment, Topology.named(topology), Workload())

    for module in (topologies, plan):
        monkeypatch.setattr(module, "load_compiler", lambda: False)
    return build


def exported(program, arguments):
    return jax.export.export(program, platforms=["tpu"])(*arguments)


def exported_step(planner):
    return exported(*planner.step_call(planner.experiment.round_objective)[0])


@pytest.mark.parametrize(("topology", "chips"), [("v5e-16", 16), ("v6e-8", 8)])
def test_the_online_step_lowers_with_its_kernels_and_samples_on_the_four_chips_of_a_host(qwen3_4b, topology, chips):
    step = exported_step(planner := qwen3_4b(topology=topology))
    assert step.nr_devices == chips
    assert set(re.findall(r'kernel_name = "(\w+)"', step.mlir_module())) == set(pallas.PRODUCTS)
    assert sum(it.size for it in step.in_avals if it.dtype == "bfloat16") == 4_022_468_096

    *_, cache, calls = planner.sampling_calls()
    assert cache.keys.sharding.shard_shape(cache.keys.shape) == (36, 1024, 128, 2 * 128)
    assert [(it.nr_devices, pallas.PAGED in it.mlir_module()) for it in itertools.starmap(exported, calls)] == [
        (4, True)
    ] * 2


def test_without_a_compiler_a_plan_holds_what_the_shapes_say_and_a_cache_too_large_does_not_fit(qwen3_4b):
    made = qwen3_4b().plan()
    assert (made["fits"], made["compiled"]) == (True, False) and "rough estimates" in text.describe(made)
    # Training splits the backbone's bytes over 16 chips, and sampling over four. Only norms are not split.
    held = made["memory"]["sampling"]
    assert [held["backbone"] * 16, held["sampler_copy"] * 4] == pytest.approx([2 * 4_022_468_096] * 2, rel=0.01)
    assert made["roofline_estimate"]["step_seconds"] > made["step"]["useful_flops"] / 16 / 197e12

    made = qwen3_4b("Batching.cache_tokens = 400000").plan()
    assert not made["fits"] and "Set Batching.cache_tokens" in text.describe(made)


def test_a_kernel_with_an_illegal_block_does_not_lower(qwen3_4b, monkeypatch):
    monkeypatch.setattr(pallas, "tree_attention", functools.partial(pallas.tree_attention, block=500))
    small = ("Rounds.terms = [@NextState()]", "Packing.batch_decisions = 8", "Packing.row_length = 2048")
    with pytest.raises(ValueError, match="divisible by 8 and 128"):
        exported_step(qwen3_4b(*small))


def test_the_mixture_of_experts_lowers_with_its_experts_sharded(qwen3_4b):
    planner = qwen3_4b('Model.pretrained = "Qwen/Qwen3-30B-A3B"', "Rounds.terms = [@NextState()]")
    step = exported_step(planner)
    assert step.nr_devices == 16 and "ragged_dot" in step.mlir_module()
    _, frozen, _, calls = planner.sampling_calls()
    experts = frozen["params"]["layers"]["experts"]["up"]
    assert experts.sharding.shard_shape(experts.shape) == (48, 32, 768, 2048)
    assert [exported(*call).nr_devices for call in calls] == [4, 4]


def test_a_small_world_model_lowers_in_one_step_with_a_large_policy(qwen3_4b):
    small = ('Model.world_pretrained = "Qwen/Qwen3-0.6B"', "Rounds.terms = [@ExpertAction(), @SelfDistillation()]")
    step = exported_step(qwen3_4b(*small))
    assert sum(it.size for it in step.in_avals if it.dtype == "bfloat16") == 4_022_468_096 + 596_049_920
