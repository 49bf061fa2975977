"""What can be planned with simulated CPU devices in place of a slice's chips."""

import jax
import pytest

from comap_jax.planning import plan
from comap_jax.planning.topologies import Topology
from tests.planning.conftest import SHAPE


@pytest.mark.slow
def test_one_sampler_compiles_for_both_roles_from_shapes_alone(planner, monkeypatch):
    monkeypatch.setattr(Topology, "devices", lambda self: jax.devices()[: self.chips])
    monkeypatch.setattr(plan, "load_compiler", lambda: True)
    memory = planner("Model.dtype = 'bfloat16'", "Batching.cache_tokens = 4096", scan=True).sampling_memory()
    # Two roles, keys and values, and two bytes each.
    assert memory["caches"] == 2 * 2 * SHAPE.layers * 4096 * SHAPE.kv_heads * SHAPE.head_dim * 2
    assert memory["scratch"] > 0
