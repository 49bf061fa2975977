"""WebShop's `catalogue="full"`, on generated files with as many products and goals as the official ones.

    python -m benchmarks.webshop_catalogue

The products have short texts in made-up words. A field that the shop discards pads their file to gigabytes.
"""

import argparse
import json
import pathlib
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from benchmarks.machine import keep
from comap_jax import envs
from comap_jax.envs.pool import Call, Failure, Pool
from comap_jax.rollout.moves import demonstrate

PRODUCTS, GOALS = 1_181_436, 12_087
_WORDS = ["".join(letters) for letters in product(*["bdfgklmnprstvz", "aou"] * 3)]
_COLOURS = [{"value": colour} for colour in ("Red", "Green", "Blue")]


def records(count: int, padding: int = 0) -> Iterator[dict[str, Any]]:
    """Products of 24 words each, drawn by Zipf's law."""
    rng = np.random.default_rng(0)
    for number in range(count):
        words = [_WORDS[rank - 1] for rank in (len(_WORDS) ** rng.random(24)).astype(int).tolist()]
        yield {
            "asin": f"G{number:09}",
            "name": " ".join([*words[:6], "lamp"]),
            "full_description": " ".join(words[6:18]),
            "small_description": [" ".join(words[18:])],
            "pricing": f"${5 + number % 90}.99" + ("" if number % 4 else " - $120.00"),
            "customization_options": {"Color": _COLOURS} if number % 2 else "",
            "category": "garden",
            "query": words[0],
            "product_category": "Home",
            "product_information": "x" * padding,
        }


def request(record: dict[str, Any]) -> dict[str, Any]:
    """An entry of items_human_ins.json."""
    options = ["green"] if record["customization_options"] else []
    return {
        "instruction": " ".join(["i need a", *options, record["name"], "with", *record["small_description"]]) + ".",
        "instruction_attributes": record["small_description"],
        "instruction_options": options,
    }


def generate(folder: pathlib.Path, products: int, goals: int, padding: int = 0) -> None:
    requests = {}
    with (folder / "items_shuffle.json").open("w") as items, (folder / "items_ins_v2.json").open("w") as attributes:
        for number, record in enumerate(records(products, padding)):
            asin, entry = record["asin"], {"attributes": record["name"].split()[:3]}
            items.write(("," if number else "[") + json.dumps(record))
            attributes.write(("," if number else "{") + f'"{asin}": {json.dumps(entry)}')
            if number % (products // goals) == 0 and len(requests) < goals:
                requests[asin] = [request(record)]
        items.write("]")
        attributes.write("}")
    (folder / "items_human_ins.json").write_text(json.dumps(requests))


def measure(data: pathlib.Path, cache: pathlib.Path, workers: int, episodes: int) -> dict[str, Any]:
    """All the workers ask for the catalogue at once. Then new ones open it, and the expert plays test goals."""
    make = partial(envs.make, "webshop", data_dir=str(data), cache_dir=str(cache), catalogue="full")
    with Pool(make, workers, timeout=3600) as pool:
        first = _run(pool, [Call(slot, _open) for slot in range(workers)])
    env = make()
    tasks = env.tasks("test")[:episodes]
    with Pool(make, workers, timeout=3600) as pool:
        later = _run(pool, [Call(slot, _open) for slot in range(workers)])
        played = _run(pool, [Call(number % workers, _play, (task,)) for number, task in enumerate(tasks)])
    return {
        "goals": {split: len(env.tasks(split)) for split in ("test", "eval", "train")},
        "files_mb": _megabytes(data),
        "cache_mb": _megabytes(cache),
        "first_workers": first,
        "later_workers": later,
        "episodes": len(played),
        "successes": sum(success for success, _ in played),
        "median_episode_cpu_ms": round(1000 * statistics.median(seconds for _, seconds in played), 1),
    }


def _open(env: envs.Environment) -> dict[str, float]:
    """What it costs a worker to get as far as a page of results."""
    start = time.process_time()
    env.reset(env.tasks("test")[0])
    env.step(env.expert())
    status = dict(re.findall(r"(\w+):\s+(\d+) kB", pathlib.Path("/proc/self/status").read_text()))
    memory = {"peak_mb": int(status["VmHWM"]) // 1024, "private_mb": int(status["RssAnon"]) // 1024}
    return {"cpu_seconds": round(time.process_time() - start, 2)} | memory


def _play(env: envs.Environment, task: str) -> tuple[bool, float]:
    start = time.process_time()
    return demonstrate(env, task, env.step_limit, 0.0, task).success, time.process_time() - start


def _run(pool: Pool, calls: list[Call]) -> list[Any]:
    results = [result for replies in pool.submit(calls) for _, result in replies.result()]
    if failures := [result for result in results if isinstance(result, Failure)]:
        raise RuntimeError(failures[0].cause)
    return results


def _megabytes(folder: pathlib.Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*")) >> 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    workers = parser.parse_args().workers
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as cache:
        generate(pathlib.Path(data), PRODUCTS, GOALS, padding=2000)
        result = measure(pathlib.Path(data), pathlib.Path(cache), workers, episodes=500)
    keep("webshop_catalogue", {"products": PRODUCTS} | result)


if __name__ == "__main__":
    main()
