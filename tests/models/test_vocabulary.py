import hypothesis
import hypothesis.strategies as st
import numpy as np

from comap_jax.backbones.backbone import Backbone
from comap_jax.backbones.settings import Model
from comap_jax.distributed.mesh import Mesh
from comap_jax.models.vocabulary import train_tokenizer
from comap_jax.storage.tokenizer_files import save_tokenizer, saved_tokenizer


@hypothesis.settings(derandomize=True, max_examples=100, deadline=None)
@hypothesis.given(text=st.text() | st.sampled_from(["<|end|>", "go  sink\n<|end|> You see"]))
def test_any_text_survives_and_none_spells_a_control_token(bench, text):
    ids = bench.tokenizer.encode(text)
    assert bench.tokenizer.decode(ids) == text
    assert not bench.tokenizer.stops & set(ids)


def test_names_are_one_token_and_set_phrases_too(bench):
    def pieces(text):
        return [bench.tokenizer.decode((i,)) for i in bench.tokenizer.encode(text)]

    assert pieces("wash apple") == ["wash", " apple"]
    assert pieces("Nothing happens.") == ["Nothing happens."]


def test_a_saved_tokenizer_is_the_same(bench, tmp_path):
    save_tokenizer(bench.tokenizer, tmp_path)
    loaded, text = saved_tokenizer(tmp_path), bench.demonstrations[0].opening + " Ünseen"
    assert (loaded.encode(text), loaded.template) == (bench.tokenizer.encode(text), bench.tokenizer.template)


def test_a_whole_name_is_one_token_that_starts_as_the_sum_of_its_parts():
    texts = [f"You see a {kind} {n}, and a desk 12." for kind in ("mug", "pen") for n in (1, 2)] * 8
    tokenizer = train_tokenizer(texts, names=True)

    def pieces(text):
        return [tokenizer.decode((i,)) for i in tokenizer.encode(text)]

    assert pieces(" mug 2 desk 12 mug 12 desk 1 pen") == [" mug 2", " desk 12", " mug", " 12", " desk", " 1", " pen"]
    backbone = Backbone(Model(preset="micro", whole_names=True), tokenizer, Mesh().build())
    table = np.asarray(backbone.initial_weights(0)["policy"]["params"]["embedding"])
    name, kind, number = (table[tokenizer.encode(text)] for text in (" mug 2", " mug", " 2"))
    np.testing.assert_allclose(name, (kind + number) / 2**0.5, atol=1e-6)
