import dataclasses
import json

import pytest

from comap_jax.experiment import configuration
from comap_jax.models.config import Architecture
from comap_jax.planning.plan import Estimator
from comap_jax.planning.topologies import Topology
from comap_jax.planning.workload import Workload
from comap_jax.settable import fixing

SHAPE = Architecture(2, 256, 768, 4, 2, 128, vocabulary=4864)


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    """For a small model that is only a config.json, with one term that has a teacher."""
    folder = tmp_path_factory.mktemp("model")
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    config = dict(zip((*names, "head_dim", "vocab_size"), dataclasses.astuple(SHAPE), strict=False))
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "qwen3", "tie_word_embeddings": True}))
    small = [f"Model.pretrained = '{folder}'", "Mesh.tensor = 2", "Packing.row_length = 2048"]
    small += ["Warmup.terms = [@NextState()]", "Rounds.terms = [@NextState(), @SelfDistillation()]"]

    def build(*bindings, scan=None):
        experiment, _ = configuration.load(["alfworld_qwen3_4b"], [*small, *bindings], default="")
        experiment = dataclasses.replace(experiment, model=fixing(experiment.model, scan=scan))
        return Estimator(experiment, Topology.named("v5e-4"), Workload())

    return build
