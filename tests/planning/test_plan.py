"""Plans, on the real TPU compiler."""

import functools
import json
import math

import jax
import jax.numpy as jnp
import pytest

from comap_jax.data.rows import CHUNK
from comap_jax.models.kernels import pallas
from comap_jax.planning import text, work
from comap_jax.planning.hlo import Program
from comap_jax.planning.topologies import Topology, load_compiler
from tests.cli.running import finish, start
from tests.manual import command
from tests.planning.conftest import SHAPE

pytestmark = pytest.mark.xdist_group("plans")


@pytest.fixture(scope="module", autouse=True)
def chips():
    if not load_compiler():
        pytest.skip("There is no TPU compiler. Run scripts/install_tpu_compiler.sh.")
    devices = Topology.named("v5e-4").devices()
    jax.config.update("jax_enable_compilation_cache", False)
    yield devices
    jax.config.update("jax_enable_compilation_cache", True)


@pytest.fixture(scope="module")
def scanned(planner):
    made = planner()
    made.step = functools.cache(made.step)
    return made


def tally(planner):
    compiled, _, batches, _ = planner.step(planner.experiment.round_objective)
    return work.tally(compiled.program, planner.backbone.model, batches)


def test_the_count_of_flops_equals_xlas_own_where_there_is_no_loop(chips):
    def product(x, weight):
        return jnp.einsum("bij,bjk->bik", x, weight).astype(x.dtype), None

    def compiled(unroll):
        where = jax.sharding.SingleDeviceSharding(chips[0])
        shapes = (jax.ShapeDtypeStruct(s, jnp.bfloat16, sharding=where) for s in ((3, 128, 512), (5, 3, 512, 512)))
        return jax.jit(functools.partial(jax.lax.scan, product, unroll=unroll)).lower(*shapes).compile()

    looped, unrolled = compiled(False), compiled(True)
    counts = [Program(each.as_text()).tally(lambda _: None, lambda _: 0).flops for each in (looped, unrolled)]
    assert counts == [5 * 3 * 2 * 128 * 512 * 512] * 2
    assert unrolled.cost_analysis()["flops"] == pytest.approx(counts[0], rel=0.02)
    assert looped.cost_analysis()["flops"] < counts[0] / 4


@pytest.mark.slow
def test_a_scanned_step_counts_as_the_unrolled_one_does(planner, scanned):
    assert tally(scanned).flops == pytest.approx(tally(planner(scan=False)).flops, rel=0.05)


@pytest.mark.slow
def test_logits_exist_for_one_chunk_of_targets_at_most(scanned):
    compiled, *_ = scanned.step(scanned.experiment.round_objective)
    widths = {SHAPE.vocabulary, SHAPE.vocabulary // 2}
    arrays = (sizes for each in compiled.program.instructions() for _, sizes in each.arrays if widths & set(sizes))
    others = {math.prod(size for size in sizes if size not in widths) for sizes in arrays}
    # Nothing is larger than the table of embeddings itself, which is an eighth of a row's logits.
    assert CHUNK in others
    assert max(others) == SHAPE.width


@pytest.mark.slow
def test_a_plan_lists_kernels_collectives_and_a_labelled_estimate(scanned):
    plan = scanned.plan()
    assert plan["fits"]
    assert plan["step"]["kernels"] == list(pallas.PRODUCTS)
    # Two roles, keys and values, 65,536 tokens, two bytes each, and one head to a chip.
    assert plan["memory"]["sampling"]["caches"] == 2 * 2 * SHAPE.layers * 65536 * SHAPE.head_dim * 2
    assert plan["memory"]["sampling"]["scratch"] < plan["memory"]["sampling"]["caches"] / 8  # Neither is copied.
    assert plan["step"]["collectives"]["all-gather"]["bytes"] > 0
    assert all(words in text.describe(plan) for words in ("Fits", "all-gather", "Roofline estimate"))


def test_what_cannot_fit_is_reported_with_what_to_change(planner):
    plan = planner(
        "Batching.cache_tokens = 16777216", "Packing.micro_batch_rows = 2048", "Rounds.terms = [@NextState()]"
    ).plan()
    assert not plan["fits"]
    report = text.describe(plan)
    for words in ("Does not fit", "Set Batching.cache_tokens = ", "micro_batch_rows = 1"):
        assert words in report


@pytest.mark.slow
def test_qwen3_4b_fits_v5e_16_with_little_wasted_work():
    process = start(*command("plan --config alfworld_qwen3_4b --config pod --topology v5e-16"), "--json")
    plan = json.loads(finish(process, seconds=1200)[0])
    assert plan["fits"]
    assert plan["step"]["kernels"] == list(pallas.PRODUCTS)
    assert 1 < plan["step"]["flops_ratio"] <= 1.8
