"""How a layer's queries reach keys: within a row when training, through a cache when sampling."""

import importlib
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from comap_jax.distributed import sharding
from comap_jax.models import kernels
from comap_jax.models.execution import Execution
from comap_jax.models.kernels import Ends, Keys, Queries, cpu


class Attention(Protocol):
    @property
    def positions(self) -> Int[Array, "batch length"]: ...

    @property
    def ranks(self) -> Float[Array, "batch rank"] | None:
        """Which of the adapters' ranks each row uses, if not all."""
        ...

    def __call__(
        self, queries: Queries, keys: Keys, values: Keys, cache: Any, layer: Array, execution: Execution
    ) -> tuple[Queries, Any]: ...

    def through(self, stack: cpu.Stack, x: Array, cache: Any, execution: Execution) -> tuple[Array, Any]:
        """The result of a CPU's kernel for all the layers."""
        ...


def kernel(name: str) -> Any:
    """Imported when asked for, since Pallas is slow to load."""
    return importlib.import_module(f"{kernels.__name__}.{name}")


@struct.dataclass
class TreeAttention:
    """Each token attends to its ancestors and itself."""

    positions: Int[Array, "batch length"]
    ends: Ends
    ranks: None = None

    @classmethod
    def causal(cls, batch: int, length: int) -> "TreeAttention":
        return cls(jnp.broadcast_to(jnp.arange(length), (batch, length)), jnp.full((batch, length), length))

    def __call__(
        self, queries: Queries, keys: Keys, values: Keys, cache: None, layer: Array, execution: Execution
    ) -> tuple[Queries, None]:
        attend, mesh = kernel(execution.attention).tree_attention, execution.mesh
        if mesh and mesh.size > 1:  # Each device attends within its own rows and heads, and skips its own blocks.
            heads, rows = sharding.named("heads", keys.shape, mesh), sharding.named("rows", self.ends.shape, mesh)
            specs = (heads.spec, heads.spec, heads.spec, rows.spec)
            attend = jax.shard_map(attend, mesh=mesh, in_specs=specs, out_specs=heads.spec, check_vma=False)
        return attend(queries, keys, values, self.ends), None

    def through(self, stack: cpu.Stack, x: Array, cache: None, execution: Execution) -> tuple[Array, None]:
        return stack.over_trees(x, self.ends, keeps=execution.rematerialise != "layers"), None
