"""Attention kernels. Each module has one for training and one for sampling, and `cpu` has them inside whole layers.

`tree_attention` reads rows that list trees of tokens depth first, so a token's descendants follow it in one run.
`ends[k]` is where that run stops, and query q sees key k exactly when k <= q < ends[k]. A causal row has ends = length.

`paged_attention` reads the KV cache. A lane's queries see the tokens in its pages, each as far as its `reach`.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

# Queries come scaled, and grouped under their key-value head with the group folded into the query axis: both
# products are then plain batched matrix products.
Queries = Float[Array, "batch kv_heads queries*group head_dim"]
Keys = Float[Array, "batch kv_heads keys head_dim"]
Ends = Int[Array, "batch keys"]
#: Every layer's pages, end to end.
Pool = Float[Array, "pages page kv_heads*head_dim"]
PageTable = Int[Array, "lanes most_pages"]
#: The last position that each query sees, or -1 for padding. One column serves all of a lane's queries.
Reach = Int[Array, "lanes #queries*group"]

#: Names the results that take a product to compute, which "elementwise" rematerialisation keeps.
COSTLY = "costly"

HIDDEN = -1e30  # Finite, so that a block with no visible key gives no NaN.


def pad(queries: Queries, keys: Keys, values: Keys, ends: Ends, block: int) -> tuple[Queries, Keys, Keys, Ends]:
    """Whole blocks. Each added token sees itself alone."""
    batch, length = ends.shape
    added = jnp.arange(length, -(-length // block) * block)

    def longer(x: Array) -> Array:
        return jnp.pad(x, ((0, 0), (0, 0), (0, len(added) * x.shape[2] // length), (0, 0)))

    ends = jnp.concatenate([ends, jnp.broadcast_to(added + 1, (batch, len(added)))], axis=1)
    return longer(queries), longer(keys), longer(values), ends
