import copy
import json
import random
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
import torch
import transformers
from etils import epath

from comap_jax import models
from comap_jax.backbones.revisions import check_base
from comap_jax.backbones.settings import Model
from comap_jax.errors import UserError
from comap_jax.models import config, hub, qwen3
from comap_jax.models.tokenizer import Tokenizer
from comap_jax.sampling.requests import Request
from comap_jax.sampling.sampler import Batching, Sampler
from comap_jax.storage.tokenizer_files import save_tokenizer, saved_tokenizer
from tests.bench import THINKING_TEMPLATE

SIZES = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5000.0},
}
TOKENS = np.random.default_rng(0).integers(0, 97, (2, 150))


def save_random(folder, layout="qwen3", tied=True, changes=None, **saving):
    torch.manual_seed(0)
    extra = ({"head_dim": 16} if layout.startswith("qwen3") else {}) | copy.deepcopy(changes or {})
    settings = transformers.AutoConfig.for_model(layout, **(SIZES | extra), tie_word_embeddings=tied)
    oracle = transformers.AutoModelForCausalLM.from_config(settings).eval()
    with torch.no_grad():
        for weight in oracle.parameters():
            weight += 0.1 * torch.randn_like(weight)
        oracle.save_pretrained(folder, **saving)
        return oracle(torch.tensor(TOKENS)).logits.numpy()


def our_logits(folder, tokens=TOKENS):
    model, variables = models.load_pretrained(folder, dtype="float32")
    return jax.jit(lambda variables: model.apply(variables, tokens, method="logits"))(variables)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(("layout", "tied"), [("qwen3", True), ("qwen3", False), ("qwen2", True), ("llama", False)])
def test_logits_match_transformers(tmp_path, layout, tied):
    expected = save_random(tmp_path, layout, tied)
    np.testing.assert_allclose(our_logits(tmp_path), expected, atol=1e-4)


def test_sharded_weights_and_the_older_rope_layout(tmp_path):
    expected = save_random(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    edit_config(tmp_path, rope_parameters=None, rope_theta=5000.0)
    np.testing.assert_allclose(our_logits(tmp_path), expected, atol=1e-4)


@pytest.mark.parametrize("layout", ["qwen3", "qwen2", "llama"])
def test_an_entry_that_a_config_leaves_out_has_transformers_default(tmp_path, layout):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": layout, "num_attention_heads": 64}))
    ours, theirs = hub.read_architecture(tmp_path), transformers.AutoConfig.from_pretrained(tmp_path)
    assert (ours.kv_heads, ours.rope_theta) == (theirs.num_key_value_heads, theirs.rope_parameters["rope_theta"])


def test_a_tied_model_loads_with_its_head_and_an_untied_one_needs_it(tmp_path):
    expected = save_random(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=False)
    with pytest.raises(UserError, match=r"lack lm_head\.weight"):
        models.load_pretrained(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    with_head = tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    safetensors.numpy.save_file(with_head, tmp_path / "model.safetensors")
    np.testing.assert_allclose(our_logits(tmp_path), expected, atol=1e-4)


def add_tokenizer(folder, rng):
    """Bytes, three special tokens, and perhaps ordinary added words among them."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens(["<|endoftext|>"])
    backend.add_tokens(rng.sample(["countertop", "sink", " mug"], rng.randint(0, 3)))
    backend.add_special_tokens(["<|start|>", "<|end|>"])
    settings = {"eos_token": "<|end|>", "pad_token": "<|endoftext|>", "chat_template": THINKING_TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings).save_pretrained(folder)


def with_tensors(folder, change):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(path)), path, metadata={"format": "pt"})


#: Each changes a folder, and has the words of the refusal that it may cause.
ODDITIES = {
    "not its embeddings": lambda folder: with_tensors(
        folder, lambda it: it | {"lm_head.weight": -it["model.embed_tokens.weight"]}
    ),
    "Quantised": lambda folder: with_tensors(
        folder, lambda it: {name: x.astype(ml_dtypes.float8_e4m3fn) if "up_" in name else x for name, x in it.items()}
    ),
    "PEFT adapter": lambda folder: (folder / "adapter_config.json").write_text("{}"),
    "LFS pointer": lambda folder: (folder / "tokenizer.json").write_text("version 1\noid sha256:00\nsize 1\n"),
    "own choice": lambda folder: edit_config(folder, transformers_weights="other.safetensors"),
}


@pytest.mark.parametrize("seed", range(14))
def test_a_folder_of_mixed_options_is_read_as_transformers_reads_it_or_refused(tmp_path, seed):
    rng, text = random.Random(seed), "A mug, by the sink on the countertop 12."
    save_random(tmp_path, rng.choice(["qwen3", "qwen2", "llama"]), tied=(tied := seed == 0 or rng.random() < 0.5))
    add_tokenizer(tmp_path, rng)
    ends, generation = rng.choice([256, [256, 7], None]), tmp_path / "generation_config.json"
    edit_config(tmp_path, eos_token_id=rng.choice([5, [5, 6], None]))
    generation.write_text(json.dumps({"eos_token_id": ends})) if rng.random() < 0.6 else generation.unlink()
    if cause := list(ODDITIES)[seed] if seed < len(ODDITIES) else "":
        ODDITIES[cause](tmp_path)
        with pytest.raises(UserError, match=cause):
            Tokenizer.load(tmp_path), models.load_pretrained(tmp_path)
        return
    if not tied and rng.random() < 0.5:
        ODDITIES["not its embeddings"](tmp_path)

    ours, oracle = Tokenizer.load(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert list(ours.encode(text)) == transformers.AutoTokenizer.from_pretrained(tmp_path)(text)["input_ids"]
    expected = {*np.ravel(oracle.generation_config.eos_token_id or []).tolist(), ours.end_of_turn}
    assert ours.stops == expected and not ours.stops & set(ours.encode("<|end|><|endoftext|>"))
    save_tokenizer(ours, epath.Path(tmp_path / "kept"))
    assert saved_tokenizer(epath.Path(tmp_path / "kept")).stops == expected
    with torch.no_grad():
        logits = oracle(torch.tensor(TOKENS[:, :8])).logits
    np.testing.assert_allclose(our_logits(tmp_path, TOKENS[:, :8]), logits, atol=1e-4)


def test_other_base_weights_of_the_same_shape_are_noticed(tmp_path):
    save_random(tmp_path)
    settings, digest = Model(pretrained=str(tmp_path), lora=config.Lora()), hub.weights_digest(str(tmp_path))
    assert check_base(settings, digest) == digest
    with_tensors(tmp_path, lambda it: it | {"model.norm.weight": -it["model.norm.weight"]})
    with pytest.raises(UserError, match="not those that these adapters were trained over"):
        check_base(settings, digest)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_parameters": {"rope_type": "yarn"}}, "factor"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "dense layers among its experts"),
        ({"rope_parameters": {"type": "linear", "factor": 2.0}}, "linear RoPE scaling"),
        ({"rope_scaling": {"type": "yarn", "factor": 2.0}}, "drops the rope_theta"),
        ({"rope_parameters": {"rope_theta": float("nan")}}, "rope_theta .* must be a number"),
        ({"is_causal": False}, "not causal"),
        ({"model_type": "gpt2"}, "'gpt2' model"),
        ({"use_sliding_window": True}, "sliding-window"),
        ({"intermediate_size": 64}, "does not match"),
    ],
)
def test_unsupported_models_are_refused(tmp_path, change, message):
    save_random(tmp_path)
    edit_config(tmp_path, **change)
    with pytest.raises(UserError, match=message):
        models.load_pretrained(tmp_path)


def test_a_truncated_file_is_named(tmp_path):
    save_random(tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        models.load_pretrained(tmp_path)


def test_bfloat16_files_load_without_torch(smollm2):
    script = (
        "import sys; sys.modules['torch'] = None; from comap_jax import models; "
        f"print(models.load_pretrained({str(smollm2)!r}, 'bfloat16')[1]['params']['embedding'].dtype)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "bfloat16"


@pytest.mark.slow
def test_real_weights_give_the_same_logits_and_greedy_text(real_model):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    tokenizer = Tokenizer.load(real_model)
    chat = [{"role": "user", "content": "Name three things in a kitchen."}]
    prompt = tokenizer.wrapped.apply_chat_template(chat, add_generation_prompt=True, enable_thinking=False)["input_ids"]
    with torch.no_grad():
        expected = oracle.generate(torch.tensor([prompt]), max_new_tokens=16, min_new_tokens=16, do_sample=False)
        np.testing.assert_allclose(our_logits(real_model, expected.numpy()), oracle(expected).logits, atol=1e-3)

    model, variables = models.load_pretrained(real_model)
    sampler = Sampler(model, variables | {"head": qwen3.initial_head(model.shape)}, Batching(1, 1, 64, 1), 128)
    sampler.submit(Request(0, tuple(prompt), 16))
    while not (finished := sampler.advance()):
        pass
    assert finished[0][1].tokens == tuple(expected[0, len(prompt) :].tolist())


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("qwen3_0_6b", 596_049_920),
        ("qwen3_1_7b", 1_720_574_976),
        ("qwen3_4b", 4_022_468_096),
        ("qwen3_8b", 8_190_735_360),
        ("qwen3_14b", 14_768_307_200),
        ("qwen3_32b", 32_762_123_264),
        ("qwen3_30b_a3b", 30_532_122_624),
    ],
)
def test_presets_have_the_published_sizes(name, count):
    model = qwen3.Qwen3(config.preset(name))
    shapes = jax.eval_shape(lambda: qwen3.initial_variables(model, jax.random.key(0)))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])) == count
