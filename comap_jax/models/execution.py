"""How a model is computed. None of it changes the result, beyond rounding."""

import dataclasses

import jax

from comap_jax.distributed import sharding
from comap_jax.models.kernels import COSTLY

#: What the backward pass computes again, rather than keeps.
REMATERIALISATION = {
    "nothing": None,
    "elementwise": jax.checkpoint_policies.save_only_these_names(COSTLY),
    "layers": jax.checkpoint_policies.nothing_saveable,
}


@dataclasses.dataclass(frozen=True)
class Execution:
    #: The layers are one loop, which compiles quickly. On CPU they run faster unrolled.
    scan: bool = False
    rematerialise: str = "nothing"
    #: A module of `kernels`.
    attention: str = "blocks"
    mesh: jax.sharding.Mesh | None = None

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform if self.mesh else jax.default_backend()

    @property
    def native(self) -> bool:
        """Whether the layers and the logits go through `kernels.cpu`. Then `scan` has no effect."""
        return self.attention == "cpu"

    def constrain(self, array: jax.Array, name: str) -> jax.Array:
        return sharding.constrain(array, name, self.mesh)
