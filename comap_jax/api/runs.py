"""Trains a run, and reads what it leaves."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from comap_jax.api import runtime
from comap_jax.console import Console
from comap_jax.data.episode import Episode
from comap_jax.data.shards import Trajectories
from comap_jax.errors import UserError
from comap_jax.experiment import configuration
from comap_jax.experiment.plan import round_name
from comap_jax.run import loop
from comap_jax.run.opening import open_run
from comap_jax.storage.workdir import Workdir

Place = os.PathLike[str] | str


def train(
    config: Place | Sequence[Place] = "quickstart", *, workdir: Place, bindings: str | Sequence[str] = ()
) -> list[dict[str, Any]]:
    """What `comap train` does, resuming included. It returns each round's scores."""
    configs = [config] if isinstance(config, str | os.PathLike) else config
    settings = [bindings] if isinstance(bindings, str) else bindings
    folder = Workdir(workdir)
    experiment, operative = configuration.load(list(map(str, configs)), settings, resumed=folder.stored_config())
    runtime.start()
    with open_run(experiment, operative, folder, Console()) as run:
        loop.finish(run)
        return run.workdir.rounds()


def summary(workdir: Place) -> list[dict[str, Any]]:
    """Each finished round's scores, from the warm-up's on."""
    (run := Workdir(workdir)).manifest()
    return run.rounds()


def episodes(workdir: Place, split: str | None = None) -> Iterator[Episode]:
    """The episodes of a split, such as "imitation" or "round_1". By default, those of the latest test."""
    store = store_of(workdir)
    latest = f"test_{round_name(max(len(Workdir(workdir).rounds()) - 1, 0))}"
    split = split or (latest if Workdir(workdir).started else next(iter(store.splits())))
    if split not in (splits := store.splits()):
        raise UserError(f"{workdir} has no split {split!r}. It has: {', '.join(splits) or 'none yet'}.")
    return store.episodes(split)


def store_of(folder: Place) -> Trajectories:
    """The episodes of a run, or those that `comap eval --save` wrote."""
    if not (run := Workdir(folder)).started and (saved := Trajectories(folder)).splits():
        return saved
    run.manifest()
    return run.trajectories
