"""Where arrays live: the meshes, and one table of rules for every weight and its optimiser state."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from comap_jax.errors import UserError

AXES = ("data", "fsdp", "tensor")

# The first pattern found in an array's path gives its axes. Anything else is small, and replicated.
_RULES = {
    r"/(un)?embedding$": ("tensor", "fsdp"),
    r"/(q|k|v|gate|up)/kernel$": ("tensor", "fsdp"),
    r"/(o|down)/kernel$": ("fsdp", "tensor"),
}


@dataclasses.dataclass(frozen=True)
class Mesh:
    """How many devices lie along each axis. One may be -1, and takes the rest."""

    data: int = 1
    fsdp: int = -1
    tensor: int = 1
    #: On CPU, the command line splits the host into this many devices. A small model's operations are too
    #: small to share among cores, but its rows are not.
    cpu_devices: int = 1

    def build(self, devices: Sequence[Any] | None = None) -> jax.sharding.Mesh:
        if jax.process_count() > 1:
            raise UserError("Runs on several hosts are not supported. Use a slice with one host, such as v5litepod-8.")
        devices = jax.devices() if devices is None else devices
        sizes: tuple[int, ...] = self.data, self.fsdp, self.tensor
        rest = len(devices) // max(1, math.prod(size for size in sizes if size != -1))
        sizes = tuple(rest if size == -1 else size for size in sizes)
        if min(sizes) < 1 or math.prod(sizes) != len(devices):
            raise UserError(f"{self} does not fit {len(devices)} device(s). Change it, or set one axis to -1.")
        return jax.make_mesh(sizes, AXES, (jax.sharding.AxisType.Auto,) * len(AXES), devices=devices)


def sampling_mesh(kv_heads: int) -> jax.sharding.Mesh:
    """This host's devices, as many as can each hold whole key-value heads. A CPU's would only compete."""
    count = 1 if jax.default_backend() == "cpu" else math.gcd(jax.local_device_count(), kv_heads)
    return Mesh(1, 1, count).build(jax.local_devices()[:count])


def weight_shardings(tree: Any, mesh: jax.sharding.Mesh) -> Any:
    """A sharding for each array of `tree`. An axis that does not divide an array is left out."""

    def sharding(path: Any, array: Any) -> NamedSharding:
        name = "/" + jax.tree_util.keystr(path, simple=True, separator="/")
        axes = next((axes for pattern, axes in _RULES.items() if re.search(pattern, name)), ())
        fitting = (
            axis if size % mesh.shape[axis] == 0 else None for axis, size in zip(axes, np.shape(array), strict=False)
        )
        return NamedSharding(mesh, PartitionSpec(*fitting))

    return jax.tree.map_with_path(sharding, tree)


def place(tree: Any, mesh: jax.sharding.Mesh) -> Any:
    return jax.device_put(tree, weight_shardings(tree, mesh))


def batch_sharding(mesh: jax.sharding.Mesh) -> NamedSharding:
    """Splits the rows of each micro-batch."""
    return NamedSharding(mesh, PartitionSpec(None, ("data", "fsdp")))


def batch_devices(mesh: jax.sharding.Mesh) -> int:
    return mesh.shape["data"] * mesh.shape["fsdp"]


def cache_sharding(mesh: jax.sharding.Mesh) -> NamedSharding:
    """Splits the key-value heads."""
    return NamedSharding(mesh, PartitionSpec(None, None, "tensor"))
