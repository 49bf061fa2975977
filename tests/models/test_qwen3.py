import functools

import jax
import numpy as np

from comap_jax.models.config import Lora
from comap_jax.models.qwen3 import initial_variables
from tests.bench import randomised

TOKENS = np.arange(40).reshape(2, 20)


def test_lora_starts_as_the_backbone_and_then_equals_merged_weights(bench):
    plain, adapted = bench.model, bench.model.clone(lora=Lora(rank=4, alpha=12, dropout=0.5))
    variables = jax.jit(functools.partial(initial_variables, adapted))(jax.random.key(1))
    of_plain, of_adapted = (jax.jit(functools.partial(m.apply, method="logits")) for m in (plain, adapted))
    np.testing.assert_allclose(of_adapted(variables, TOKENS), of_plain(variables, TOKENS), atol=1e-5)

    variables["lora"] = randomised(variables["lora"], 0)
    merged = jax.tree.map(np.array, variables["params"])
    assert set(variables["lora"]["layers"]) == {"q", "k", "v", "o", "gate", "up", "down"}
    for name, adapter in variables["lora"]["layers"].items():
        merged["layers"][name]["kernel"] += 3 * np.einsum("lir,lro->loi", adapter["a"], adapter["b"])
    logits = of_adapted(variables, TOKENS)
    np.testing.assert_allclose(logits, of_plain({"params": merged}, TOKENS), atol=1e-4)
    assert np.abs(of_adapted(variables, TOKENS, rngs={"dropout": jax.random.key(0)}) - logits).max() > 0.1
