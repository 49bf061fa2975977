"""The oracle is transformers' tokenisation of the whole chat."""

import random

import pytest
import tokenizers
import transformers
from tokenizers import normalizers, pre_tokenizers

from comap_jax.data.episode import Step
from comap_jax.data.history import History
from comap_jax.data.prompts import Prompting, Prompts, flatten
from comap_jax.envs.protocol import told
from comap_jax.errors import UserError
from comap_jax.models.tokenizer import Tokenizer

WORDS = ["go", "to", "desk", "You", "see", "a", "mug.", "12", "(it)", "user", "assistant", "MESSAGE1", "Play"]
EACH = "{% for m in messages %}TURN{% endfor %}"
TEMPLATES = {
    "roles": EACH.replace("TURN", "<s>{{ m.role }}\n{{ m.content }}</s>\n") + "<s>assistant\n",
    "marks": EACH.replace("TURN", "<s>{{ m.content }}</s>") + "<s>",
}
KINDS = {
    "first": {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first")},
    "always": {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="always")},
    "legacy": {"normalizer": normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])},
    "bytes": {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=False)},
    "spaced bytes": {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
}


def trained(kind, template):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    for name, part in KINDS[kind].items():
        setattr(backend, name, part)
    letters = [*pre_tokenizers.ByteLevel.alphabet(), "\n"]
    trainer = tokenizers.trainers.BpeTrainer(
        initial_alphabet=letters, special_tokens=["<s>", "</s>"], show_progress=False
    )
    backend.train_from_iterator([f"{word} {word}" for word in WORDS], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_has_the_ids_of_the_whole_chat(kind, template):
    wrapped, rng = trained(kind, TEMPLATES[template]), random.Random(0)
    prompts = Prompts(Prompting(policy_system="Play"), tokenizer := Tokenizer(wrapped), told(""))
    for turns in range(6):
        said = [" ".join(rng.choices(WORDS, k=rng.randint(1, 4))) for _ in range(2 * turns + 1)]
        history = History.of(prompts, prompts.opening(said[0]))
        for action, reply in zip(said[1::2], said[2::2], strict=True):
            history = history.after(Step(prompts.action(action), observation=prompts.observation(reply)))
        chat = [{"role": "system", "content": "Play"}]
        chat += ({"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said))
        whole = wrapped.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert list(flatten(history.drafting())) == list(tokenizer.conversation(chat)) == whole


@pytest.mark.parametrize(
    "turn", ["<s>{{ m.role }}: {{ m.content }}</s>", "<s>{{ loop.index }}\n{{ m.content }}</s>"], ids=["space", "count"]
)
def test_a_template_whose_pieces_do_not_add_up_is_refused(turn):
    with pytest.raises(UserError, match="cannot be built a turn at a time"):
        Tokenizer(trained("bytes", EACH.replace("TURN", turn)))
