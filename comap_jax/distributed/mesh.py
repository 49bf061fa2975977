"""The meshes: one over every host for training, and one on each host for sampling."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils

from comap_jax.distributed.sharding import AXES
from comap_jax.errors import UserError

#: Every TPU host has at least this many chips side by side, or fewer in all.
_TPU_TENSOR = 4


@dataclasses.dataclass(frozen=True)
class Mesh:
    """How many devices of a slice split the weights' width, and how many their heads. The rest only split rows.

    Further slices extend that data axis, which is the only one that crosses the slower network between them.
    """

    #: With -1, all that `tensor` leaves.
    fsdp: int = -1
    #: None is up to four on a TPU, and one elsewhere.
    tensor: int | None = None

    def build(self, devices: Sequence[Any] | None = None) -> jax.sharding.Mesh:
        devices = jax.devices() if devices is None else devices
        on_tpu = devices[0].platform == "tpu"
        slices = len({getattr(device, "slice_index", 0) for device in devices}) if on_tpu else 1
        count = len(devices) // slices
        tensor = self.tensor or (math.gcd(count, _TPU_TENSOR) if on_tpu else 1)
        fsdp = count // tensor if self.fsdp == -1 else self.fsdp
        sizes = count // max(1, fsdp * tensor), fsdp, tensor
        if min(sizes) < 1 or math.prod(sizes) != count:
            raise UserError(f"{self} does not fit {count} device(s). Change it, or set Mesh.fsdp = -1.")
        if slices > 1:
            grid = mesh_utils.create_hybrid_device_mesh(sizes, (slices, 1, 1), devices, allow_split_physical_axes=True)
        else:
            grid = mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
        return jax.sharding.Mesh(grid, AXES, axis_types=(jax.sharding.AxisType.Auto,) * len(AXES))


def sampling_mesh(kv_heads: int, devices: Sequence[Any]) -> jax.sharding.Mesh:
    """As many of a host's devices as can each hold whole key-value heads. A CPU's would only compete."""
    count = 1 if devices[0].platform == "cpu" else math.gcd(len(devices), kv_heads)
    grid = np.array(devices[:count]).reshape(1, 1, count)
    return jax.sharding.Mesh(grid, AXES, axis_types=(jax.sharding.AxisType.Auto,) * len(AXES))
