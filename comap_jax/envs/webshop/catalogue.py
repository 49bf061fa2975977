"""Products, goals and search, read from the cache as they are needed."""

import functools
import json
import sqlite3
from pathlib import Path

from comap_jax.envs.webshop import search
from comap_jax.envs.webshop.cache import DATABASE, INDEX
from comap_jax.envs.webshop.goals import Goal
from comap_jax.envs.webshop.products import Product
from comap_jax.errors import UserError


class Catalogue:
    """Reads a `prepared` folder, a row at a time as it is needed."""

    def __init__(self, folder: Path) -> None:
        address = f"{(folder / DATABASE).as_uri()}?immutable=1"
        self._database = sqlite3.connect(address, uri=True, check_same_thread=False)
        self._index = search.Index(folder / INDEX)
        # Probes and the expert repeat an episode's search at every step.
        self.search = functools.lru_cache(maxsize=128)(self._search)

    def tasks(self, split: str) -> list[str]:
        rows = self._database.execute("SELECT task FROM goals WHERE split = ? ORDER BY number", (split,))
        return [task for (task,) in rows]

    def goal(self, task: str) -> tuple[Goal, Product]:
        """A task's goal, and the product that it was written for."""
        row = self._database.execute("SELECT goal, product FROM goals WHERE task = ?", (task,)).fetchone()
        if row is None:
            raise UserError(f"webshop has no task {task!r}. Take one from tasks(split).")
        return Goal(*json.loads(row[0])), self.product(row[1])

    def product(self, number: int) -> Product:
        (fields,) = self._database.execute("SELECT product FROM products WHERE number = ?", (number,)).fetchone()
        return Product(*json.loads(fields))

    def _search(self, text: str) -> tuple[Product, ...]:
        return tuple(map(self.product, self._index.search(text)))


@functools.cache
def shared(folder: Path) -> Catalogue:
    """The one catalogue that this process's environments read from `folder`."""
    return Catalogue(folder)
