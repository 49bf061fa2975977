import dataclasses

import pytest
import transformers

from comap_jax.errors import UserError
from comap_jax.sampling.local import LocalModel
from comap_jax.settable import fixing
from tests.parts import made

torch = pytest.importorskip("torch", reason="transformers, the oracle, needs torch")


def dialogue(*texts):
    roles = ("system", *("user", "assistant") * len(texts))
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    return transformers.AutoTokenizer.from_pretrained(smollm2)


@pytest.fixture(scope="module")
def small(smollm2, tokenizer, tmp_path_factory):
    """SmolLM2's layout and tokenizer, with weights so large that every token of a prompt sways the reply."""
    sizes = {"num_hidden_layers": 2, "hidden_size": 72, "head_dim": 8, "intermediate_size": 32}
    settings = transformers.AutoConfig.from_pretrained(smollm2, initializer_range=0.3, **sizes)
    torch.manual_seed(0)
    oracle = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.float32).eval()
    oracle.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    tokenizer.save_pretrained(folder)
    return LocalModel(str(folder), max_tokens=8, context_length=96), oracle


def rendered(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]


def greedy(oracle, prompt, count):
    return oracle.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count)[0, len(prompt) :].tolist()


@pytest.mark.slow
def test_interleaved_conversations_get_transformers_greedy_replies(small, tokenizer):
    model, oracle = small
    talks = [
        dialogue("Be brief.", "Hi"),
        dialogue("Be kind. " * 12, "Hi"),
        dialogue("Be brief.", "Hi", "Yes?", "Bye"),
    ]
    expected = [tokenizer.decode(greedy(oracle, rendered(tokenizer, talk), 8)).strip() for talk in talks]
    assert len(set(expected)) == 3
    assert [model.reply(talk) for talk in talks * 2] == expected * 2


@pytest.mark.slow
def test_a_long_conversation_is_read_whole_unless_a_length_is_set(small, tokenizer):
    model, oracle = small
    talk = dialogue("Count.", " ".join(map(str, range(100))))
    prompt = rendered(tokenizer, talk)
    whole = dataclasses.replace(model, context_length=None).reply(talk)
    assert whole == tokenizer.decode(greedy(oracle, prompt, 8)).strip()
    with pytest.warns(UserWarning, match="reads 88 tokens"):
        assert model.reply(talk) == tokenizer.decode(greedy(oracle, prompt[:44] + prompt[-44:], 8)).strip()


@pytest.mark.slow
def test_the_seed_decides_a_sampled_reply(small):
    model = fixing(small[0], temperature=1.0)
    first, other, again = (model.reply(dialogue("Be brief.", "Hi"), seed) for seed in (1, 2, 1))
    assert first == again != other


@pytest.mark.slow
def test_smollm2_stops_where_transformers_does(smollm2, tokenizer):
    talk = dialogue("Answer in one short sentence.", "What is the capital of France?")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    *written, last = greedy(oracle, rendered(tokenizer, talk), 24)
    assert last == tokenizer.eos_token_id
    assert LocalModel(str(smollm2), max_tokens=24, context_length=64).reply(talk) == tokenizer.decode(written)


def test_bad_settings_are_refused(tmp_path):
    for wrong in ({"max_tokens": 0}, {"context_length": 300}):
        with pytest.raises(UserError, match=next(iter(wrong))):
            made(LocalModel, **wrong)
    with pytest.raises(UserError, match="does not exist"):
        LocalModel(str(tmp_path / "absent")).reply(dialogue("Be brief.", "Hi"))
