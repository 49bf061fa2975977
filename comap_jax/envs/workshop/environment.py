"""Each article needs two of eight treatments. A workshop has its own recipes, and only trying tells which."""

import dataclasses
import random
from collections.abc import Sequence
from typing import NamedTuple

from comap_jax.envs.protocol import NOTHING_HAPPENS, Environment, Immutable, Language, Observation
from comap_jax.envs.shared import checks
from comap_jax.errors import UserError

TREATMENTS = {
    "sand": "sanded",
    "paint": "painted",
    "glue": "glued",
    "drill": "drilled",
    "oil": "oiled",
    "carve": "carved",
    "steam": "steamed",
    "weigh": "weighed",
}
ARTICLES = (
    *("lamp", "stool", "flute", "kite", "clock", "ladder", "barrel", "mask"),
    *("sledge", "comb", "drum", "cradle", "oar", "wheel", "puppet", "tray"),
)
MATERIALS = ("oak", "pine", "birch", "cedar")
#: "train" and "test" are set in one workshop, and "elsewhere" in many others.
_SIZES = {"train": 2048, "test": 256, "elsewhere": 8192}
_TASKS_A_WORKSHOP = 64


def build(workshop: int = 0, materials: bool = False) -> Environment:
    if type(workshop) is not int:
        raise UserError(f"workshop must be a whole number, which draws its recipes, not {workshop!r}.")
    checks.flag("workshop's materials", materials)
    return Workshop(workshop, materials)


@dataclasses.dataclass(frozen=True)
class WorkshopLanguage(Language):
    instructions = (
        "You finish an article in a workshop. It needs two of the treatments listed, in either order, and the others "
        "do nothing. A command is a treatment and the article, such as: sand lamp."
    )


class _Moment(NamedTuple):
    article: str
    recipe: tuple[str, ...]
    applied: frozenset[str] = frozenset()


class Workshop(Immutable[_Moment]):
    language = WorkshopLanguage()
    step_limit = 4

    def __init__(self, number: int, materials: bool) -> None:
        self._number, self._materials = number, materials

    def tasks(self, split: str) -> Sequence[str]:
        return checks.numbered_tasks("workshop", split, _SIZES)

    def scene(self, task: str) -> str:
        split, index = checks.split_and_number("workshop", task, _SIZES)
        return f"elsewhere/{index // _TASKS_A_WORKSHOP}" if split == "elsewhere" else f"here/{self._number}"

    def reset(self, task: str) -> Observation:
        self._moment = None  # A reset that fails must not leave the previous game running.
        split, index = checks.split_and_number("workshop", task, _SIZES)
        article, scene = ARTICLES[index % len(ARTICLES)], self.scene(task)
        wanted, recipe = article, _shuffled(f"{scene}/{article}")[:2]
        if self._materials:  # Each article has a material that only the test asks for.
            material = MATERIALS[(index + (0 if split == "test" else 1 + index // len(ARTICLES) % 3)) % len(MATERIALS)]
            own = _shuffled(scene)  # Half are for materials, so that no recipe needs one treatment twice.
            wanted = f"{material} {article}"
            recipe = [own[MATERIALS.index(material)], random.Random(f"{scene}/{article}").choice(own[len(MATERIALS) :])]
        self._moment = _Moment(article, tuple(recipe))
        return self._seen(f"Treatments: {' '.join(_shuffled(task))}.\nTask: finish {wanted}.")

    def step(self, action: str) -> Observation:
        article, recipe, applied = self._now
        treatment, _, named = self.language.canonical(action).partition(" ")
        if named != article or treatment not in recipe or applied.issuperset(recipe):
            return self._seen(NOTHING_HAPPENS)
        self._moment = _Moment(article, recipe, applied | {treatment})
        seen = self._seen(f"The {article} is {TREATMENTS[treatment]}.")
        return dataclasses.replace(seen, reward=float(seen.success))

    def expert(self) -> str:
        """It knows its workshop's recipes, which the player does not."""
        article, recipe, applied = self._now
        return f"{min(recipe, key=applied.__contains__)} {article}"

    def _seen(self, text: str) -> Observation:
        """Every treatment is listed as admissible, or the list would give the recipe away."""
        article, recipe, applied = self._now
        finished = applied.issuperset(recipe)
        return Observation(text, tuple(f"{it} {article}" for it in TREATMENTS), done=finished, success=finished)


def _shuffled(seed: str) -> list[str]:
    return random.Random(seed).sample(list(TREATMENTS), len(TREATMENTS))
