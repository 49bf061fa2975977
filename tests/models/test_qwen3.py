import dataclasses
import functools

import jax
import numpy as np

from comap_jax import compilation
from comap_jax.models import reading
from comap_jax.models.attention import TreeAttention
from comap_jax.models.config import Lora, preset
from comap_jax.models.execution import Execution
from comap_jax.models.qwen3 import Qwen3, initial_variables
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


def test_elementwise_rematerialisation_gives_the_same_gradient_with_no_product_made_twice():
    model = Qwen3(dataclasses.replace(preset("mini"), vocabulary=64), lora=Lora(dropout=0.0))
    variables = jax.jit(functools.partial(initial_variables, model))(jax.random.key(1))
    adapters, counts, gradients = randomised(variables["lora"], 0), {}, {}
    for name in ("nothing", "elementwise", "layers"):
        apply = functools.partial(model.clone(execution=Execution(True, name)).apply, method="logits")
        gradient = jax.jit(jax.grad(lambda own, apply=apply: apply(variables | {"lora": own}, TOKENS).var()))
        counts[name], gradients[name] = gradient.lower(adapters).as_text().count("dot_general"), gradient(adapters)
    assert counts["nothing"] + 2 == counts["elementwise"] < counts["layers"]  # But for attention's two.
    same = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-6)
    jax.tree.map(same, gradients["elementwise"], gradients["nothing"])


def test_an_unrolled_model_computes_ropes_cosines_once(bench):
    def hidden(variables, positions):
        return bench.model.apply(variables, TOKENS, TreeAttention(positions, np.full(TOKENS.shape, 20)))[0]

    assert (
        compilation.jit(hidden, "cpu").lower(bench.weights["policy"], TOKENS).compile().as_text().count(" cosine(") == 1
    )


def test_matching_heads_find_a_far_name_by_its_word_before_any_training():
    """A word's output changes more when a name made of it is replaced than when any other earlier token is."""
    shape = dataclasses.replace(preset("reader"), layers=1, vocabulary=128)
    model, rng = Qwen3(shape), np.random.default_rng(0)
    plain = jax.jit(functools.partial(initial_variables, model))(jax.random.key(0))["params"]
    plain = reading.names_as_sums(plain, {64 + word: (word, 32) for word in range(32)})
    read = jax.jit(lambda params, rows: model.apply({"params": params}, rows, method="logits")[:, -1])

    def found(params):
        for word in range(32):
            rows = np.tile([*(64 + (names := rng.permutation(32))), *[40] * 30, word], (33, 1))
            rows[np.arange(32), np.arange(32)] = 41
            logits = read(params, rows)
            yield names[np.linalg.norm(logits[:32] - logits[32], axis=1).argmax()] == word

    assert sum(found(plain)) < 8 and sum(found(reading.matching_heads(plain, shape))) > 16
