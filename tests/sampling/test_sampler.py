import dataclasses
import functools
import random

import hypothesis
import jax
import numpy as np
import pytest
import scipy.special

from comap_jax.backbones.backbone import Backbone
from comap_jax.backbones.settings import Model
from comap_jax.distributed import sharding
from comap_jax.distributed.mesh import Mesh
from comap_jax.models.attention import TreeAttention
from comap_jax.models.config import Lora
from comap_jax.models.execution import Execution
from comap_jax.models.qwen3 import initial_variables
from comap_jax.models.roles import ROLES
from comap_jax.sampling.choice import choose
from comap_jax.sampling.requests import Request
from comap_jax.sampling.sampler import Sampler
from tests.bench import BATCHING, randomised
from tests.conftest import CPU_KERNELS

#: A stop token that never comes, so that a greedy request is not answered from memory.
ANOTHER_QUESTION = frozenset({-1})


@pytest.fixture
def sampler(bench):
    return Sampler(bench.model, bench.weights["policy"], BATCHING, 192)


def complete(sampler, *requests):
    for request in requests:
        sampler.submit(request)
    finished = {}
    while sampler.load:
        finished.update(sampler.advance())
    return [finished[request.slot] for request in requests]


@functools.partial(jax.jit, static_argnums=0)
def uncached(model, variables, tokens):
    hidden, _ = model.apply(variables, tokens[None], TreeAttention.causal(1, len(tokens)))
    return model.apply(variables, tokens[None], method="logits")[0], hidden[0]


def check(model, variables, request, completion):
    tokens = request.prompt + completion.tokens
    logits, hidden = map(np.asarray, uncached(model, variables, np.pad(tokens, (0, 192 - len(tokens)))))
    logits = logits[len(request.prompt) - 1 : len(tokens) - 1]
    log_probs = scipy.special.log_softmax(logits / (request.temperature or 1), axis=-1)
    np.testing.assert_allclose(completion.log_probs, log_probs[range(len(logits)), completion.tokens], atol=1e-4)
    p = scipy.special.expit(hidden[len(request.prompt) - 1] @ variables["head"]["weight"] + variables["head"]["bias"])
    assert completion.p == pytest.approx(p, abs=1e-5)
    if request.temperature == 0 and not request.forced:
        assert completion.tokens == tuple(logits.argmax(-1))


@pytest.mark.parametrize(("as_on_a_tpu", "burst"), [("", 1), ("blocks", 1), ("pallas", 3)])
def test_cached_equals_uncached_through_branches_rewinds_and_new_episodes(bench, sampler, as_on_a_tpu, burst):
    if as_on_a_tpu:
        mesh = Mesh(1, 2).build(jax.devices()[:2])
        model = bench.model.clone(execution=Execution(scan=True, attention=as_on_a_tpu, mesh=mesh))
        batching = dataclasses.replace(BATCHING, burst=burst)
        sampler = Sampler(model, sharding.place(bench.weights["policy"], mesh), batching, 192)
    rng = np.random.default_rng(0)
    trunks = [()] * 4
    for turn in range(8):
        requests = []
        for slot in range(4):
            kept = trunks[slot][: rng.integers(len(trunks[slot]) + 1)] if turn % 3 == 2 else trunks[slot]
            prompt = (kept + tuple(rng.integers(0, 300, rng.integers(1, 60)).tolist()))[:180]
            requests.append(Request(slot, prompt, int(rng.integers(1, 9)), temperature=0.7 * (slot % 2), top_p=0.9))
        for request, completion in zip(requests, complete(sampler, *requests), strict=True):
            check(bench.model, bench.weights["policy"], request, completion)
            trunks[request.slot] = request.prompt + completion.tokens * (turn % 2)


@pytest.fixture(scope="module", params=["blocks", CPU_KERNELS])
def adapted(bench, request):
    """A backbone whose roles differ in their adapters, and each role's variables."""
    backbone = Backbone(Model(), bench.tokenizer, Mesh(1, 1).build(jax.devices()[:1]), bench.model.shape)
    model = bench.model.clone(lora=Lora(2, dropout=0.0), execution=Execution(attention=request.param))
    backbone.sampling_model = model
    adapters = jax.jit(functools.partial(initial_variables, model))(jax.random.key(0))["lora"]
    return backbone, {role: bench.weights["policy"] | {"lora": randomised(adapters, i)} for i, role in enumerate(ROLES)}


@hypothesis.settings(max_examples=12, deadline=None, derandomize=True, database=None)
@hypothesis.given(seed=hypothesis.strategies.integers(0, 2**32), burst=hypothesis.strategies.sampled_from([1, 6]))
def test_shared_and_evicted_tokens_are_those_of_the_training_pass(adapted, seed, burst):
    (backbone, roles), rng, texts = adapted, random.Random(seed), [()]
    # Room for two whole contexts, so that requests evict pages and wait for them.
    sampler = backbone.sampler(roles, dataclasses.replace(BATCHING, cache_tokens=192, burst=burst), 192)

    def noise(most):
        return tuple(rng.choices(range(300), k=rng.randint(1, most)))

    def request(slot):
        """It goes on from an earlier text, or from the middle of one, which others may be reading too."""
        text = rng.choice(texts[-6:])
        prompt = (text[: rng.choice([len(text), rng.randint(0, len(text)), 64, 128])] + noise(70))[:180]
        texts.append(prompt)
        forced, heat = rng.choice([(), (), noise(5)]), rng.choice([0.0, 0.7])
        return Request(
            slot,
            prompt,
            rng.randint(1, 12),
            temperature=heat,
            seed=str(rng.random()),
            forced=forced,
            role=rng.choice(ROLES),
        )

    for _ in range(5):
        requests = list(map(request, range(4)))
        plain = complete(sampler, *requests)
        again = complete(sampler, *(dataclasses.replace(own, stops=ANOTHER_QUESTION) for own in requests))
        for own, first, second in zip(requests, plain, again, strict=True):
            assert first.tokens == second.tokens
            for completion in (first, second):
                check(backbone.sampling_model, roles[own.role], own, completion)
            texts.append(own.prompt + first.tokens)


@pytest.mark.parametrize("stops", [0, 1, 3])
def test_a_burst_writes_what_single_steps_do_in_fewer_calls(adapted, stops):
    (backbone, roles), rng = adapted, random.Random(stops)
    plain, bursting = (backbone.sampler(roles, dataclasses.replace(BATCHING, burst=n), 192) for n in (1, 6))
    prompts = [tuple(rng.choices(range(300), k=length)) for length in (3, 60, 61, 170)]
    requests = [
        Request(slot, prompt, 22 - slot, temperature=slot % 2, top_p=0.9, forced=(7, 8)[:slot], role=ROLES[slot // 2])
        for slot, prompt in enumerate(prompts)
    ]
    free = complete(plain, *requests)
    requests = [
        dataclasses.replace(request, stops=frozenset(own.tokens[9 + request.slot :][:stops]))
        for request, own in zip(requests, free, strict=True)
    ]
    for request in requests:
        bursting.submit(request)
    advances = [bursting.advance() for _ in iter(lambda: bursting.load, 0)]
    found, written = dict(pair for finished in advances for pair in finished), 0
    for request, expected in zip(requests, complete(plain, *requests), strict=True):
        assert found[request.slot].tokens == expected.tokens
        check(backbone.sampling_model, roles[request.role], request, found[request.slot])
        written += len(expected.tokens)
    assert bursting.tokens_written == written <= bursting.counts["busy_lanes"] <= bursting.counts["lanes"]
    if not stops:
        reading = -(-sum(-(-len(prompt) // BATCHING.prefill_length) for prompt in prompts) // BATCHING.prefill_lanes)
        assert len(advances) - reading < bursting.counts["passes"] / 2


def test_a_group_reads_its_opening_once(sampler):
    opening = tuple(range(97))
    first, *_ = complete(sampler, *(Request(slot, opening, 17 - slot) for slot in range(3)))
    assert (sampler.tokens_read, sampler.counts["passes"]) == (96, 17)
    assert complete(sampler, Request(0, opening, 17, ANOTHER_QUESTION))[0].tokens == first.tokens
    assert (sampler.tokens_read, sampler.counts["passes"]) == (96, 17 + 17)


def test_a_greedy_request_is_answered_once_for_each_role_and_a_sampled_one_every_time(adapted):
    backbone, roles = adapted
    sampler, prompt = backbone.sampler(roles, BATCHING, 192), tuple(range(20))
    requests = [Request(slot, prompt, 5, role=ROLES[slot % 2]) for slot in range(4)]
    for _ in range(2):
        for request, completion in zip(requests, complete(sampler, *requests), strict=True):
            check(backbone.sampling_model, roles[request.role], request, completion)
        assert sampler.tokens_written == 2 * 5
    complete(sampler, *(dataclasses.replace(request, temperature=1.0) for request in requests))
    assert sampler.tokens_written == 6 * 5


def test_a_trunk_is_read_once(sampler):
    trunk = tuple(range(100))
    for branch in ((200, 201, 202), (210, 211), (220, 221, 222, 223)):
        complete(sampler, Request(0, trunk + branch, 5))
    assert sampler.tokens_read == 100 + 2 + 1 + 3


def test_a_sample_depends_on_its_seed_and_not_on_its_slot_or_neighbours(sampler):
    def request(slot, seed):
        return Request(slot, (5, 6, 7), 12, temperature=1.0, seed=seed)

    (alone,) = complete(sampler, request(0, "a"))
    other, _, together = complete(sampler, request(1, "b"), Request(2, tuple(range(90)), 3), request(3, "a"))
    assert alone.tokens == together.tokens != other.tokens


def test_generation_stops_at_a_stop_token_and_keeps_it(sampler):
    (free,) = complete(sampler, Request(0, (1, 2), 8, temperature=2.0))
    (stopped,) = complete(sampler, Request(0, (1, 2), 8, frozenset({free.tokens[3]}), temperature=2.0))
    assert stopped.tokens == free.tokens[:4]


def test_padding_rows_of_the_embedding_are_never_sampled(bench, sampler):
    assert bench.tokenizer.size < 0.8 * bench.model.shape.vocabulary
    (completion,) = complete(sampler, Request(0, (1,), 150, temperature=50.0))
    assert 0.9 * bench.tokenizer.size < max(completion.tokens) < bench.tokenizer.size


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.7, 0.9), (1.5, 0.5), (1.0, 1e-6)])
def test_draws_follow_the_truncated_distribution(temperature, top_p):
    draws, logits = 4000, 2 * np.random.default_rng(0).standard_normal(300, np.float32)
    probs = scipy.special.softmax(logits / temperature)
    order = np.argsort(-probs)
    nucleus = order[np.cumsum(probs[order]) - probs[order] < top_p]
    expected = np.zeros(300)
    expected[nucleus] = probs[nucleus] / probs[nucleus].sum()

    evenly = (np.arange(draws) + 0.5) / draws
    tokens, log_probs = jax.jit(choose)(
        np.tile(logits, (draws, 1)), np.full(draws, temperature), np.full(draws, top_p), evenly
    )
    np.testing.assert_allclose(np.bincount(tokens, minlength=300) / draws, expected, atol=1.01 / draws)
    np.testing.assert_allclose(log_probs, np.log(probs[tokens]), atol=1e-5)
    assert set(tokens.tolist()) <= set(nucleus)


def test_a_forced_text_is_scored_as_the_uncached_model_scores_it(bench, sampler):
    request = Request(0, (5, 6, 7), max_tokens=4, temperature=1.0, forced=(9, 3, 9, 2))
    (completion,) = complete(sampler, request)
    assert completion.tokens == request.forced
    check(bench.model, bench.weights["policy"], request, completion)
