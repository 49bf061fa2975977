"""MiniWoB++ as an `Environment`.

An episode is a seed and the actions so far, and each step plays it from its start. So slots can share a tab, a
snapshot copies nothing, and a page that has been reached before is remembered.
"""

import functools
import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from comap_jax.envs.miniwob import expert
from comap_jax.envs.miniwob.browser import Browser, Screen
from comap_jax.envs.miniwob.language import LOST, WON, Action, MiniwobLanguage, Page, parse
from comap_jax.envs.protocol import NOTHING_HAPPENS, Environment, Immutable, Observation
from comap_jax.envs.shared import checks, needs
from comap_jax.errors import UserError

_FIRST_TEST_SEED = 1_000_000


def build(kinds: Sequence[str] = expert.KINDS, train_seeds: int = 1000, test_seeds: int = 20) -> Environment:
    needs.packages("miniwob", "miniwob", "playwright")
    program = needs.program("chromium", "chromium-browser", "google-chrome", debian="chromium")
    kinds = (kinds,) if isinstance(kinds, str) else kinds
    if not (isinstance(kinds, list | tuple) and kinds):
        raise UserError(f"miniwob's kinds must list one type of task or more, not {kinds!r}.")
    for kind in kinds:
        checks.among("miniwob", "task", kind, all_kinds())
    checks.whole_number("miniwob's train_seeds", train_seeds, 1, _FIRST_TEST_SEED)
    checks.whole_number("miniwob's test_seeds", test_seeds, 1, _FIRST_TEST_SEED)
    seeds = {"train": range(train_seeds), "test": range(_FIRST_TEST_SEED, _FIRST_TEST_SEED + test_seeds)}
    return Miniwob(_shared_browser(program), tuple(dict.fromkeys(kinds)), seeds)


def pages_folder() -> Path:
    """Found without importing the package, which would load Gymnasium."""
    spec = importlib.util.find_spec("miniwob")
    assert spec and spec.origin
    return Path(spec.origin).parent / "html" / "miniwob"


@functools.cache
def all_kinds() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in pages_folder().glob("*.html")))


@functools.cache
def _shared_browser(program: str) -> Browser:
    return Browser(program, pages_folder())


@functools.lru_cache(maxsize=2**16)
def _screen(browser: Browser, kind: str, seed: int, actions: tuple[Action, ...]) -> Screen:
    # Some pages keep state between episodes. The expert's are tested not to, so they need not be loaded again.
    return browser.play(kind, seed, actions, reload=kind not in expert.KINDS)


class _Moment(NamedTuple):
    kind: str
    seed: int
    actions: tuple[Action, ...]
    screens: tuple[Screen, ...]


class Miniwob(Immutable[_Moment]):
    language = MiniwobLanguage()
    step_limit = 15

    def __init__(self, browser: Browser, kinds: Sequence[str], seeds: dict[str, range]) -> None:
        self._browser, self._kinds, self._seeds = browser, kinds, seeds

    def tasks(self, split: str) -> Sequence[str]:
        checks.among("miniwob", "split", split, self._seeds)
        return [f"{kind}/{seed}" for seed in self._seeds[split] for kind in self._kinds]

    def reset(self, task: str) -> Observation:
        self._moment = None  # A reset that fails must not leave the previous game running.
        kind, _, seed = task.partition("/")
        if kind not in self._kinds or not re.fullmatch(r"[0-9]{1,9}", seed):
            raise UserError(f"miniwob has no task {task!r}. An id is one of its kinds and a seed: {self._kinds[0]}/0.")
        screen = _screen(self._browser, kind, int(seed), ())
        self._moment = _Moment(kind, int(seed), (), (screen,))
        return Observation(f"Task: {screen.instruction}\n{screen.page}", _clicks(screen))

    def step(self, action: str) -> Observation:
        kind, seed, actions, screens = self._now
        if screens[-1].done:
            return Observation(NOTHING_HAPPENS, done=True, success=screens[-1].won)
        parsed = parse(action)
        if not parsed or not (screen := _screen(self._browser, kind, seed, (*actions, parsed))).played:
            return Observation(NOTHING_HAPPENS, _clicks(screens[-1]))
        self._moment = _Moment(kind, seed, (*actions, parsed), (*screens, screen))
        if screen.done:
            return Observation(WON if screen.won else LOST, reward=float(screen.won), done=True, success=screen.won)
        return Observation(screen.page, _clicks(screen))

    def expert(self) -> str:
        screens = self._now.screens
        page = Page(screens[-1].page, history="\n".join(screen.page for screen in screens))
        return expert.next_action(screens[0].instruction, page)

    def close(self) -> None:
        self._browser.close()


def _clicks(screen: Screen) -> tuple[str, ...]:
    return tuple(element.click for element in Page(screen.page).all() if "disabled" not in element.states)
