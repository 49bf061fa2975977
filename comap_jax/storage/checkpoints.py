"""Orbax checkpoints: one at the end of each round, and the latest from within the current one."""

import functools
import glob
import os
import pathlib
import re
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from comap_jax import migrations
from comap_jax.distributed import sharding
from comap_jax.errors import UserError
from comap_jax.files import locate
from comap_jax.models.qwen3 import Variables
from comap_jax.models.roles import ROLES, Weights, of_role
from comap_jax.storage.checksums import damaged, seal
from comap_jax.training.step import TrainState

_DOOMED = ".removing"
_WITHIN = r"step_(\d+)_update_(\d+)"


def within(steps: int, updates: int) -> str:
    """The name of a checkpoint that has learnt that many steps, and that many updates of the next."""
    return f"step_{steps}_update_{updates}"


class Checkpoints:
    """Each role's weights are an item of their own, so they load without knowing how they were trained."""

    def __init__(self, folder: os.PathLike[str]) -> None:
        self.folder = locate(folder)
        self._saving: tuple[Any, epath.Path, list[str]] | None = None
        self._sound: set[str] = set()

    @functools.cached_property
    def _for_orbax(self) -> epath.Path:
        """Orbax reads a path as a pattern, so a folder such as `lr[1e-3]` is reached through a plainly named link."""
        if glob.escape(str(self.folder)) == str(self.folder):
            return self.folder
        # Every host must name a checkpoint alike.
        if "://" in str(self.folder) or jax.process_count() > 1:
            raise UserError(f"In a bucket or on several hosts, a workdir's path cannot hold [, * or ?: {self.folder}")
        scratch = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, scratch)
        (link := pathlib.Path(scratch, "checkpoints")).symlink_to(self.folder)
        return epath.Path(link)

    def check_path(self) -> None:
        _ = self._for_orbax

    def has(self, name: str) -> bool:
        path = self.folder / name
        if "://" in str(path):  # Orbax would ask `is_dir`, which says no when a bucket does not answer.
            return (path / "commit_success.txt").exists()
        return path.exists() and ocp.utils.is_checkpoint_finalized(path)

    def rounds(self) -> list[int]:
        return sorted(int(match[1]) for _, match in self._matching(r"round_(\d+)"))

    def latest(self, ends: Mapping[str, int]) -> tuple[str | None, int, int]:
        """Its name, and the steps and further updates that it has learnt. `ends` gives those of the named ones."""
        found = {name: (int(it[1]), int(it[2]), 0) for name, it in self._matching(_WITHIN)}
        found |= {name: (ends[name], 0, 1) for name, _ in self._matching(r"\w+") if name in ends}
        name = max(found, key=found.__getitem__, default=None)
        return (name, *found[name][:2]) if name else (None, 0, 0)

    def save(self, name: str, state: TrainState) -> None:
        """Begins to save. `state` may be donated on return."""
        self.wait()
        earlier = [old for old, _ in self._matching(_WITHIN) if old != name] if jax.process_index() == 0 else []
        items = state.weights | {"teachers": state.teachers, "optimizer": state.optimizer, "behaviour": state.behaviour}
        arguments = {key: ocp.args.StandardSave(item) for key, item in items.items() if jax.tree.leaves(item)}
        self.folder.mkdir(parents=True, exist_ok=True)
        checkpointer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        checkpointer.save(self._for_orbax / name, args=ocp.args.Composite(**arguments), force=True)
        self._saving = checkpointer, self.folder / name, earlier

    def wait(self) -> None:
        """Returns once the last save is complete. Only then are the earlier checkpoints of its round deleted."""
        if self._saving:
            (checkpointer, saved, superseded), self._saving = self._saving, None
            checkpointer.close()
            if jax.process_index() == 0:
                seal(saved)
            for name in superseded:
                self.remove(name)

    def remove(self, name: str) -> None:
        """A local one is renamed first, so that being killed leaves no half of it under its name."""
        path = self.folder / name
        if "://" not in str(path):
            (self.folder / _DOOMED).rmtree(missing_ok=True)
            path = path.rename(self.folder / _DOOMED)
        path.rmtree()

    def set_aside_if_damaged(self, name: str) -> str:
        """Renames a checkpoint that fails its checksums, and says so."""
        path = self.folder / name
        if not (file := damaged(path)):
            return ""
        aside = self.folder / f"damaged-{path.name}"
        aside.rmtree(missing_ok=True)
        path.rename(aside)
        return f"{path / file} is damaged. Its checkpoint is now {aside.name}, and the run goes on from the one before."

    def weights(self, name: str, shapes: Variables, mesh: jax.sharding.Mesh) -> Weights:
        """`shapes` are those of a role's trainable variables, in the dtypes wanted. `mesh` may be one host's."""
        return self.state(name, shapes, TrainState({}, {}, {}), mesh).weights

    def state(self, name: str, shapes: Variables, rest: TrainState, mesh: jax.sharding.Mesh) -> TrainState:
        """The weights, and whichever it holds of the state's other parts, whose shapes are `rest`'s."""
        wanted = {role: of_role(role, shapes) for role in ROLES}
        wanted |= {"teachers": rest.teachers, "optimizer": rest.optimizer, "behaviour": rest.behaviour}
        held = {key: item for key, item in wanted.items() if (self.folder / name / key).exists()}
        items = self._restore(name, held, mesh)
        weights = {role: items[role] for role in ROLES if role in items}
        return TrainState(weights, *(items.get(key, {}) for key in ("teachers", "optimizer", "behaviour")))

    def _restore(self, name: str, shapes: dict[str, Any], mesh: jax.sharding.Mesh) -> dict[str, Any]:
        if name not in self._sound and (file := damaged(self.folder / name)):
            raise UserError(f"{self.folder / name / file} is damaged. Restore it from a copy, or use another round.")
        self._sound.add(name)
        targets = sharding.abstract(shapes, mesh)
        arguments = {key: ocp.args.StandardRestore(item) for key, item in targets.items() if jax.tree.leaves(item)}
        if not arguments:  # Asked for nothing, Orbax would try everything.
            return shapes
        try:
            with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
                restored = checkpointer.restore(self._for_orbax / name, args=ocp.args.Composite(**arguments))
        except (OSError, ValueError, KeyError) as error:
            raise UserError(
                f"The checkpoint {self.folder / name} is damaged, or is of another model: {str(error)[:300]}"
            ) from error
        return shapes | {key: restored[key] for key in arguments}

    def _matching(self, pattern: str) -> list[tuple[str, re.Match[str]]]:
        names = [path.name for path in self.folder.iterdir()] if self.folder.exists() else []
        matches = ((name, re.fullmatch(pattern, migrations.checkpoint_name(name))) for name in names)
        return [(name, match) for name, match in matches if match and self.has(name)]
