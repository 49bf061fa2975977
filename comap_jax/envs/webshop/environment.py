"""WebShop as an `Environment`."""

import functools
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from comap_jax.envs.protocol import NOTHING_HAPPENS, Environment, Immutable, Observation
from comap_jax.envs.shared import checks, needs
from comap_jax.envs.webshop import expert, pages, reward
from comap_jax.envs.webshop.goals import EDITIONS, Edition, Goal
from comap_jax.envs.webshop.language import ShopLanguage
from comap_jax.envs.webshop.products import Product
from comap_jax.envs.webshop.visit import Visit, click
from comap_jax.errors import UserError

if TYPE_CHECKING:
    from comap_jax.envs.webshop.catalogue import Catalogue

#: Each official file's id on Google Drive.
_DRIVE_IDS = {
    "items_shuffle_1000.json": "1EgHdxQ_YxqIQlvvq5iKlCrkEKR6-j0Ib",
    "items_ins_v2_1000.json": "1IduG0xl544V_A_jv3tHXC0kyFi7PnyBu",
    "items_shuffle.json": "1A2whVgOO0euk5O13n2iYDM0bQRkkRduB",
    "items_ins_v2.json": "1s2j6NgHljiZzQNL3veZaAiyW_qDEgBNi",
    "items_human_ins.json": "14Kb5SPBk_jfdLZ_CDBNitW98QLDlKR5O",
}


def build(
    data_dir: str | None = None,
    catalogue: str = "small",
    observation_mode: str = "text_rich",
    announce_refusals: bool = False,
    cache_dir: str | None = None,
) -> Environment:
    for name, value, allowed in (
        ("catalogue", catalogue, tuple(EDITIONS)),
        ("observation_mode", observation_mode, tuple(pages.MODES)),
        ("announce_refusals", announce_refusals, (False, True)),
    ):
        if value not in allowed:
            raise UserError(f"webshop's {name} must be {' or '.join(map(repr, allowed))}, not {value!r}.")
    needs.packages("webshop", "spacy", "tantivy")
    if importlib.util.find_spec(reward.TAGGER) is None:
        raise UserError(f"WebShop's reward needs {reward.TAGGER}. Run: python -m spacy download {reward.TAGGER}")
    edition = EDITIONS[catalogue]
    cache = Path(cache_dir or os.environ.get("WEBSHOP_CACHE") or "~/.cache/comap/webshop").expanduser().absolute()
    return WebShop(_data_folder(data_dir, edition), edition, cache, observation_mode, announce_refusals)


def _data_folder(given: str | None, edition: Edition) -> Path:
    """The folder with the edition's files. An official checkout keeps them in `data`."""
    folder = Path(given or os.environ.get("WEBSHOP_DATA") or "~/.cache/webshop").expanduser()
    folder = folder / "data" if (folder / "data").is_dir() and not (folder / edition.products_file).exists() else folder
    missing = [name for name in edition.files if not (folder / name).exists()]
    downloads = "".join(f" && gdown {_DRIVE_IDS[name]} -O {name}" for name in missing)
    fix = f"To download what is missing, run in that folder: pip install gdown{downloads}"
    return needs.folder(folder, "WEBSHOP_DATA", "", (missing or edition.files)[0], fix)


class _Moment(NamedTuple):
    goal: Goal
    target: Product
    visit: Visit
    score: float = 0.0


class WebShop(Immutable[_Moment]):
    language = ShopLanguage()
    step_limit = 15

    def __init__(self, data: Path, edition: Edition, cache: Path, mode: str, announce_refusals: bool) -> None:
        self._data, self._edition, self._cache = data, edition, cache
        self._render, self._announce_refusals = pages.MODES[mode], announce_refusals

    @functools.cached_property
    def catalogue(self) -> "Catalogue":
        from comap_jax.envs.webshop import cache, catalogue

        return catalogue.shared(cache.prepared(self._data, self._edition, self._cache))

    def tasks(self, split: str) -> Sequence[str]:
        checks.among("This webshop", "split", split, self._edition.splits)
        return self.catalogue.tasks(split)

    def reset(self, task: str) -> Observation:
        self._moment = None  # A reset that fails must not leave the previous game running.
        goal, target = self.catalogue.goal(task)
        self._moment = _Moment(goal, target, Visit(goal.instruction))
        return self._observe()

    def step(self, action: str) -> Observation:
        goal, target, before, _ = self._now
        if (visit := before.after(action, self.catalogue.search)) is None:
            return self._observe(text=NOTHING_HAPPENS if self._announce_refusals else None)
        score = reward.score(goal, target, visit.product, visit.chosen) if visit.page == "receipt" else 0.0
        self._moment = _Moment(goal, target, visit, score)
        return self._observe(earned=score)

    def expert(self) -> str:
        return expert.next_action(self._now.visit, self.catalogue.search)

    def _observe(self, text: str | None = None, earned: float = 0.0) -> Observation:
        _, _, visit, score = self._now
        admissible = [expert.first_search(visit.instruction)] if visit.page == "search" else map(click, visit.links())
        text = text or self._render(visit, score)
        return Observation(text, tuple(admissible), earned, done=visit.page == "receipt", success=score == 1)
