import numpy as np
import pytest

from comap_jax.errors import UserError
from comap_jax.models.embedding import Embedder
from tests.parts import made


def test_embeddings_equal_transformers_mean_pooled(embedder):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokenizer, model = (
        kind.from_pretrained(embedder.name) for kind in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    for text in ("You open the fridge 1.", "", "é 漢 " + "mug " * 400):
        with torch.no_grad():
            hidden = model(**tokenizer(text, return_tensors="pt", truncation=True, max_length=256)).last_hidden_state
        np.testing.assert_allclose(embedder(text), torch.nn.functional.normalize(hidden.mean(1))[0], atol=1e-5)


def test_another_kind_of_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(UserError, match="BERT encoder"):
        made(Embedder, name=str(tmp_path))("text")
