"""The packed objective against NumPy formulas on one plain causal row per example."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from scipy.special import entr, log_softmax, rel_entr, softmax

from comap_jax.data.prompts import flatten
from comap_jax.data.rows import Example
from comap_jax.errors import UserError
from comap_jax.objectives import formulas
from comap_jax.objectives.chunks import sum_over_chunks
from comap_jax.objectives.objective import Objective
from comap_jax.objectives.policy import PolicyGradient, Revise
from comap_jax.objectives.world import NextState, SelfDistillation
from comap_jax.training.step import TrainState, gradients_of
from tests.bench import EVERY_TERM, randomised
from tests.objectives.reference import read
from tests.parts import made


def kl(p, q):
    return rel_entr(p, q).sum(-1)


def by_formula(bench, term, example, weights, teacher):
    logits, p = read(bench, weights, example.prompt, example.tokens)
    chosen = range(len(logits)), example.tokens
    if term.name == "revise":
        return -np.log([p if example.value else 1 - p])
    if term.name == "policy_gradient":
        ratio = np.exp(log_softmax(logits / 0.7, axis=-1)[chosen] - example.log_probs)
        return -np.minimum(ratio * example.value, np.clip(ratio, 0.8, 1.2) * example.value)
    if example.teacher_prompt is None:
        return -log_softmax(logits, axis=-1)[chosen]
    student = softmax(logits, axis=-1)
    taught = softmax(read(bench, teacher, example.teacher_prompt, example.tokens)[0], axis=-1)
    mean = (student + taught) / 2
    return {
        "self_distillation": kl(taught, student),
        "reference_penalty": kl(student, taught),
        "feedback_distillation": (kl(student, mean) + kl(taught, mean)) / 2,
    }[term.name]


def test_every_term_and_their_sum_match_numpy(bench, gradients):
    objective = Objective(EVERY_TERM)
    # Moved from the weights that sampled, so that the policy gradient's clip comes into play.
    weights = randomised(bench.weights, 5, scale=0.03)
    _, metrics = gradients(bench.batch(), weights)

    total = 0
    for term in EVERY_TERM:
        examples = [
            e for episode in bench.examples(objective) for step in episode for name, e in step if name == term.name
        ]
        losses = [by_formula(bench, term, e, weights[term.role], bench.teachers.get(term.name)) for e in examples]
        shares = [[e.weight] * len(e.tokens) for e in examples]
        expected = np.average(np.concatenate(losses), weights=np.concatenate(shares))
        assert abs(expected) > 1e-3
        assert metrics[f"loss/{term.name}"] == pytest.approx(expected, abs=1e-4), term.name
        total += term.weight * expected * (sum(map(sum, shares)) if term.name == "policy_gradient" else 1)
    assert metrics["loss"] == pytest.approx(total, abs=1e-3)


def test_the_policy_gradients_statistics_match_numpy(bench, gradients):
    weights, columns, shares = randomised(bench.weights, 5, scale=0.03), [], []
    for episode in bench.examples(Objective((PolicyGradient(),))):
        for _, example in (pair for step in episode for pair in step):
            log_probs = log_softmax(read(bench, weights["policy"], example.prompt, example.tokens)[0] / 0.7, axis=-1)
            ratio = np.exp(log_probs[range(len(log_probs)), example.tokens] - example.log_probs)
            clipped = np.clip(ratio, 0.8, 1.2) * example.value < ratio * example.value
            columns.append([ratio, clipped, entr(np.exp(log_probs)).sum(-1), ratio - 1 - np.log(ratio)])
            shares += [example.weight] * len(ratio)
    expected, metrics = np.average(np.hstack(columns), axis=1, weights=shares), gradients(bench.batch(), weights)[1]
    logged = [metrics[f"{name}/policy_gradient"] for name in ("ratio", "clipped_share", "entropy", "kl")]
    assert logged == pytest.approx(expected, abs=1e-4)
    assert 0 < expected[1] < 1


def test_the_trainer_agrees_with_the_sampler_on_log_probabilities_and_p(bench, gradients):
    """With every advantage 1, the loss is minus the mean ratio; with every label 1, it is the mean of -log p."""
    episodes = bench.episodes[:2]
    ungated = [
        dataclasses.replace(e, steps=tuple(dataclasses.replace(s, state_gated=False) for s in e.steps))
        for e in episodes
    ]
    played = [step for episode in episodes for step in episode.steps]
    examples = [
        step for episode in bench.examples(Objective((PolicyGradient(), Revise())), ungated) for step in episode
    ]
    for step, own in zip(played, examples, strict=True):
        assert [e.tokens for name, e in own if name == "policy_gradient"] == [step.draft.ids, step.refined.ids]
        _, metrics = gradients(bench.batch(examples=[[[(name, dataclasses.replace(e, value=1.0)) for name, e in own]]]))
        assert metrics["loss/policy_gradient"] == pytest.approx(-1, abs=1e-4)
        assert np.exp(-metrics["loss/revise"]) == pytest.approx(step.p, abs=1e-5)


def test_the_world_model_learns_executed_actions_and_only_its_teacher_sees_the_outcome(bench):
    episode = bench.episodes[0]
    assert any(step.revised for step in episode.steps)
    (examples,) = bench.examples(Objective((made(NextState, probes=False), SelfDistillation())), [episode])
    for step, ((_, real), (_, distilled)) in zip(episode.steps, examples, strict=True):
        assert bench.tokenizer.decode(flatten(real.prompt)).endswith(
            f"{bench.tokenizer.decode(bench.prompts.body(step.action))}<|end|>"
        )
        assert (real.tokens, distilled.tokens) == (step.observation.ids[:6], step.action_prediction.ids)
        assert distilled.prompt == real.prompt
        assert bench.tokenizer.decode(flatten(distilled.teacher_prompt)).endswith(
            f" Hint{step.observation.text}.<|end|>"
        )


def test_a_term_of_weight_zero_has_no_rows_and_no_teacher():
    assert Objective((Revise(), NextState(), SelfDistillation(weight=0))).teachers == []
    assert Objective((Revise(), NextState()), world_weight=0).layout == {"policy": {"revise": False}}


def test_chunked_gradients_equal_dense_ones_in_a_fraction_of_the_memory():
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((32, 64, 16), np.float32), rng.standard_normal((16, 4096), np.float32)
    tokens = rng.integers(0, 4096, (32, 64))

    def loss(inputs, tokens, index):
        return formulas.cross_entropy(inputs[0][index] @ inputs[1], tokens[index]).sum(), {}

    chunked = jax.jit(jax.value_and_grad(lambda x, n: sum_over_chunks(loss, x, jax.numpy.array(tokens), n)[0] / 7))
    dense = jax.jit(jax.value_and_grad(lambda x: loss(x, tokens, slice(30))[0] / 7))
    for ours, theirs in zip(jax.tree.leaves(chunked(inputs, 30)), jax.tree.leaves(dense(inputs)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    assert chunked.lower(inputs, 30).compile().memory_analysis().temp_size_in_bytes < tokens.size * 4096 * 4 / 4


@pytest.mark.parametrize(
    ("method", "wrong"),
    [
        ("examples", lambda self, decision: None),
        ("examples", lambda self, decision: [("prompt", "text")]),
        ("examples", lambda self, decision: [Example(decision.history.drafting(), "text")]),
        ("loss", lambda self, scores: scores.logits.mean()),
    ],
)
def test_a_term_that_returns_the_wrong_thing_is_named(bench, method, wrong):
    objective = Objective((type("Mine", (NextState,), {method: wrong})(),))
    with pytest.raises(UserError, match=f"Mine.{method} must"):
        batch, state = bench.batch(objective), TrainState(bench.weights, {}, {})
        jax.eval_shape(functools.partial(gradients_of, bench.model, objective), state, {}, batch, jax.random.key(0))
