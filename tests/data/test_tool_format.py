"""Prompts with tools. The oracle is transformers, with Qwen3's published templates."""

import json

import pytest
import tokenizers
import transformers

from comap_jax.data.episode import Step, Text
from comap_jax.data.history import History, command
from comap_jax.data.prompts import Prompting, Prompts, flatten
from comap_jax.envs.shared.messages import Asked
from comap_jax.envs.shared.tools import ToolLanguage, tool
from comap_jax.models.tokenizer import Tokenizer
from tests.conftest import qwen3_template

TOOLS = [
    tool("track", "Where is <it>, s'il vous plaît?", {"type": "object", "properties": {"parcel": {"type": "string"}}}),
    tool("wait"),
]
SETTINGS = Prompting(policy_system="{instructions}", context_length=4096, draft_tokens=256)
#: How Qwen's tokenizers cut a text. It joins a line break to the punctuation before it.
QWEN_WORDS = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def calling(*calls):
    functions = ({"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)} for name, arguments in calls)
    made = [{"id": str(index), "type": "function", "function": it} for index, it in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": made}


CHAT = [
    {"role": "user", "content": "Where is my parcel?"},
    calling(("track", {"fast": True, "parcel": "é 7"})),
    {"role": "tool", "tool_call_id": "0", "content": '{"depot": "Leeds"}'},
    {"role": "assistant", "content": "In Leeds.\nAnything else?"},
    {"role": "user", "content": "Two more."},
    calling(("track", {"parcel": "8"}), ("wait", {})),
    {"role": "tool", "tool_call_id": "0", "content": 'Lost.\n"Sorry"'},
    {"role": "tool", "tool_call_id": "1", "content": "[1, 2]"},
]


@pytest.fixture(scope="module", params=["qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507"])
def qwen3(request):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    words = tokenizers.pre_tokenizers.Split(tokenizers.Regex(QWEN_WORDS), "isolated")
    letters = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([words, letters])
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=letters.alphabet(), show_progress=False)
    backend.train_from_iterator([f"{it['content']}\n" for it in CHAT] + ["}}\n", "}\n\n"], trainer)
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.add_tokens([f"<{end}{name}>" for name in ("think", "tool_call", "tool_response") for end in ("", "/")])
    template = qwen3_template(request.param)
    return Tokenizer(
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template)
    )


def history_of(prompts, texts):
    history = History.of(prompts, prompts.opening(texts[0]))
    for action, reply in zip(texts[1::2], texts[2::2], strict=True):
        history = history.after(Step(prompts.action(action), observation=prompts.observation(reply)))
    return history


@pytest.mark.parametrize("system", ["", "Be brief."])
def test_prompts_with_tools_are_transformers_token_for_token(qwen3, system):
    prompts = Prompts(SETTINGS, qwen3, ToolLanguage(system, TOOLS))
    for length in (1, 3, 5, 8):
        messages = [{"role": "system", "content": system}] * bool(system) + CHAT[:length]
        ours = flatten(history_of(prompts, Asked.of({"messages": messages}).texts).drafting())
        options = {"tools": TOOLS, "add_generation_prompt": True, "enable_thinking": False}
        theirs = qwen3.wrapped.apply_chat_template(messages, **options)["input_ids"]
        if qwen3.decode(theirs).endswith("<think>\n"):  # A template that always thinks is given an empty thought.
            theirs = qwen3.wrapped.encode(qwen3.decode(theirs) + "\n</think>\n\n")
        assert list(ours) == theirs


def test_calls_are_read_in_the_models_own_format_and_have_one_spelling(qwen3):
    history = history_of(prompts := Prompts(SETTINGS, qwen3, ToolLanguage("", TOOLS)), ["Go."])
    one, native = (
        'track({"a": 1, "b": "é"})',
        '<tool_call>\n{"name": "track", "arguments": {"a": 1, "b": "é"}}\n</tool_call>',
    )
    assert qwen3.decode(prompts.action(one).ids) == f"{native}<|im_end|>"
    assert command(history, Text(native, (1, 2))) == Text(one, (1, 2))
    for written in ('track({"b":"\\u00e9","a":1})', f"I will look.\n{native}", f"<think>wait()</think>Action: {one}"):
        assert command(history, Text(written, (1,))) == prompts.action(one)
    assert prompts.action('track({"b":"é","a":1})') == prompts.action(one)
    assert (
        command(history, Text(f'{native}\n<tool_call>{{"name": "wait", "arguments": {{}}}}</tool_call>', (1,))).text
        == f"{one}\nwait()"
    )
    for text in ("It is here.\nGoodbye.", "<tool_call>{broken</tool_call>"):
        assert command(history, Text(text, (1,))).text == text


def test_a_template_with_no_tools_is_told_them_plainly(smollm2):
    tokenizer = Tokenizer.load(smollm2)
    prompts = Prompts(SETTINGS, tokenizer, ToolLanguage("Be brief.", TOOLS))
    read = tokenizer.decode(flatten(history_of(prompts, Asked.of({"messages": CHAT}).texts).drafting()))
    assert "- track: Where is <it>" in read and "- wait:" in read and "tool_call" not in read
    assert 'assistant\ntrack({"parcel": "8"})\nwait()<|im_end|>' in read
