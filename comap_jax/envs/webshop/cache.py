"""Turns the official files into a database and a search index, once for all the processes of a host."""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import json
import logging
import random
import shutil
import sqlite3
import sys
from collections.abc import Iterator
from pathlib import Path

from comap_jax.envs.webshop import goals, search, stream
from comap_jax.envs.webshop.goals import Edition
from comap_jax.envs.webshop.products import Product
from comap_jax.errors import UserError

DATABASE, INDEX = "shop.sqlite", "index"
#: Raise it whenever the same files would give another database or index.
_FORMAT = 1
#: The original leaves prices and budgets to chance. These are the ones that it draws after `random.seed(0)`.
_PRICE_SEED = 0
_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE products (number INTEGER PRIMARY KEY, product TEXT);
    CREATE TABLE goals (number INTEGER PRIMARY KEY, task TEXT UNIQUE, split TEXT, product INTEGER, goal TEXT);
"""


def prepared(data: Path, edition: Edition, cache: Path) -> Path:
    """The folder in `cache` that was built from these files. It appears whole or not at all."""
    files = [(data / name).resolve() for name in edition.files]
    versions = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    key = repr([_FORMAT, importlib.metadata.version("tantivy"), versions])
    folder = cache / hashlib.sha256(key.encode()).hexdigest()[:16]
    if folder.exists():
        return folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                logging.getLogger(__name__).warning("Indexing %s in %s. This is done once.", files[0], folder)
                partial = folder.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)  # A build that failed or was killed leaves it.
                partial.mkdir()
                _build(data, edition, partial)
                partial.rename(folder)
    except (OSError, sqlite3.OperationalError) as error:
        raise UserError(f"Cannot index {data} in {cache}: {error}. Set WEBSHOP_CACHE or Env.cache_dir.") from error
    return folder


def _build(data: Path, edition: Edition, folder: Path) -> None:
    rng, requests = random.Random(_PRICE_SEED), dict(stream.members(data / edition.requests_file))
    wanted: dict[str, tuple[int, Product]] = {}
    with contextlib.closing(sqlite3.connect(folder / DATABASE)) as database, database:
        database.executescript(_TABLES)
        with search.indexing(folder / INDEX) as index:
            for number, product in enumerate(_products(data, edition, rng)):
                database.execute("INSERT INTO products VALUES (?, ?)", (number, json.dumps(product)))
                index(number, product.searchable_text)
                if product.asin in requests:
                    wanted[product.asin] = number, product
        with _reading(data / edition.requests_file):
            made = [
                goal for asin, (_, item) in wanted.items() for goal in edition.make_goals(item, requests[asin], rng)
            ]
        for number, goal in enumerate(goals.in_official_order(made)):
            product_number, product = wanted[goal.asin]
            task, split = f"{product.department}/{number}", edition.split_of(number, goal)
            row = number, task, split, product_number, json.dumps(goal)
            database.execute("INSERT INTO goals VALUES (?, ?, ?, ?, ?)", row)


def _products(data: Path, edition: Edition, rng: random.Random) -> Iterator[Product]:
    """The products in the order of their file, but for those whose ASIN is malformed or has come before."""
    with _reading(data / edition.attributes_file):
        entries = stream.members(data / edition.attributes_file)
        attributes = {asin: tuple(map(sys.intern, entry.get("attributes", ()))) for asin, entry in entries}
    taken = {"nan"}
    with _reading(data / edition.products_file):
        for record in stream.elements(data / edition.products_file):
            if len(asin := record["asin"]) <= 10 and asin not in taken:
                taken.add(asin)
                yield Product.of(record, attributes.get(asin, ()), rng)


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UserError(f"{file} has an entry unlike WebShop's ({error!r}). Use the official file.") from error
