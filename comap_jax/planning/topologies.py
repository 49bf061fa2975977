"""TPU slices by name, and devices that can be compiled for without being there."""

import dataclasses
import importlib.util
import itertools
import math
import os
import pathlib
import sys
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from ml_collections import FrozenConfigDict

from comap_jax.errors import UserError
from comap_jax.models.flops import TPU_FLOPS

_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_SOLID = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8")


def _chip(kind: str, hbm_gib: float, hbm_rate: float, link_rate: float, shapes: tuple[str, ...]) -> dict[str, Any]:
    rates = {"flops": TPU_FLOPS[kind], "hbm_bytes_per_second": hbm_rate, "link_bytes_per_second": link_rate}
    return rates | {"kind": kind, "hbm_bytes": int(hbm_gib * 2**30), "shapes": shapes}


#: Memory is what the compiler lets a program use. Rates are published ones, a link's in one direction.
CHIPS = FrozenConfigDict(
    {
        "v4": _chip("TPU v4", 30.75, 1200e9, 45e9, _SOLID),
        "v5e": _chip("TPU v5 lite", 15.75, 819e9, 45e9, _FLAT),
        "v5p": _chip("TPU v5", 95.74, 2765e9, 90e9, _SOLID),
        "v6e": _chip("TPU v6 lite", 31.25, 1640e9, 90e9, _FLAT),
    }
)

#: libtpu apart from the installed packages, where no other command's JAX will find it and look for chips.
_COMPILER = pathlib.Path(sys.prefix, "tpu-compiler", "libtpu", "libtpu.so")


@dataclasses.dataclass(frozen=True)
class Topology:
    generation: str
    shape: str
    slices: int = 1

    @classmethod
    def named(cls, name: str, slices: int = 1) -> "Topology":
        generation, _, _ = (wanted := name.lower().replace("v5litepod", "v5e")).partition("-")
        if generation not in CHIPS:
            raise UserError(f"Unknown topology {name!r}. Write it as v5e-16, with one of: {', '.join(CHIPS)}.")
        known = {(one := cls(generation, shape, slices)).name: one for shape in CHIPS[generation].shapes}
        if wanted not in known:
            raise UserError(f"Unknown topology {name!r}. Choose from: {', '.join(known)}.")
        return known[wanted]

    @property
    def chip(self) -> Any:
        return CHIPS[self.generation]

    @property
    def chips(self) -> int:
        """In one slice."""
        return math.prod(map(int, self.shape.split("x")))

    @property
    def name(self) -> str:
        """The number counts chips, or their two cores each on v4 and v5p."""
        return f"{self.generation}-{self.chips * (2 if self.shape in _SOLID else 1)}"

    @property
    def chips_per_host(self) -> int:
        """Cloud TPU may put eight on one host, and GKE never does. What fits on four fits on both."""
        return min(self.chips, 4)

    @property
    def hosts(self) -> int:
        return self.slices * self.chips // self.chips_per_host

    @property
    def host(self) -> "Topology":
        """One host's chips, as a slice of their own. Without real chips, a part of a slice cannot be compiled for."""
        alike = (Topology(self.generation, shape) for shape in self.chip.shapes)
        return next(each for each in alike if each.chips == self.chips_per_host)

    def devices(self) -> list[Any]:
        """Every chip, a host at a time. Without the TPU compiler they can be lowered for, and no more."""
        if not load_compiler():
            places = itertools.product(range(self.slices), np.ndindex(*map(int, f"{self.shape}x1".split("x")[:3])))
            return [_Chip(index, *place, self.chip.kind) for index, place in enumerate(places)]
        options: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if self.chips == 1 else {}
        if self.generation == "v4":  # As on Cloud TPU, a chip's two cores are one device.
            options["chip_config_name"] = "megacore"
        described = topologies.get_topology_desc(
            f"{self.generation}:{self.shape}", "tpu", num_slices=self.slices, **options
        )
        return sorted(described.devices, key=lambda device: (getattr(device, "slice_index", 0), device.process_index))


@dataclasses.dataclass(frozen=True)
class _Chip:
    """As much of a TPU device as meshes and lowering read."""

    id: int
    slice_index: int
    coords: tuple[int, ...]
    device_kind: str
    platform, num_cores, core_on_chip, process_index = "tpu", 1, 0, 0

    def __getattr__(self, name: str) -> Any:
        if name in ("client", "default_memory", "addressable_memories", "memory"):
            return getattr(jax.devices()[0], name)
        raise AttributeError(name)


def load_compiler() -> bool:
    """Whether there is one."""
    if "TPU_LIBRARY_PATH" not in os.environ and not importlib.util.find_spec("libtpu"):
        if not _COMPILER.exists():
            return False
        os.environ["TPU_LIBRARY_PATH"] = str(_COMPILER)
    # Without these, libtpu asks the cloud's metadata server where it is, and takes the lock on the host's chips.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )
    return True
