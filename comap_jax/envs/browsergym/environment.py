"""BrowserGym's tasks as an `Environment`. A page is its accessibility tree."""

import functools
import importlib
import os
import re
import types
import zlib
from collections.abc import Sequence
from concurrent import futures
from typing import Any

from comap_jax.envs.miniwob import browser
from comap_jax.envs.miniwob.environment import pages_folder
from comap_jax.envs.protocol import NOTHING_HAPPENS, Environment, Language, Observation
from comap_jax.envs.shared import checks, needs
from comap_jax.errors import UserError

#: Each command, and BrowserGym's function for it. Whatever a model writes reaches that only as a quoted string.
_COMMANDS = {
    r"click (\w+)": "click",
    r"type (\w+) ?(.*)": "fill",
    r"select (\w+) (.+)": "select_option",
    r"press (\w+) (\S+)": "press",
    r"back": "go_back",
    r"answer (.+)": "send_msg_to_user",
}
# Playwright keeps an event loop running in its thread, and BrowserGym keeps one Playwright for a process.
_THREAD = futures.ThreadPoolExecutor(1)


def build(suite: str = "miniwob", names: Sequence[str] | None = None, seeds: int = 1) -> Environment:
    needs.packages("browsergym", "browsergym")
    program = needs.program("chromium", "chromium-browser", "google-chrome", debian="chromium")
    checks.whole_number("browsergym's seeds", seeds, 1)
    if suite == "miniwob":
        needs.packages("browsergym", "miniwob")
        os.environ.setdefault("MINIWOB_URL", f"{pages_folder().as_uri()}/")
    try:
        importlib.import_module(f"browsergym.{suite}")
    except ImportError as error:
        raise needs.Missing(f"BrowserGym has no suite {suite!r} here. Run: pip install browsergym-{suite}") from error
    prefix, registry = f"browsergym/{suite}.", importlib.import_module("gymnasium").registry
    known = [name.removeprefix(prefix) for name in registry if name.startswith(prefix)]
    if unknown := [name for name in names or () if name not in known]:
        raise UserError(f"{suite} has no task {unknown[0]!r}. Its names look like {known[0]!r}.")
    offline = suite == "miniwob"
    _THREAD.submit(_use, program, tuple(flag for flag in browser.FLAGS if offline or "resolver" not in flag)).result()
    return BrowserGym(prefix, [f"{name}/{seed}" for seed in range(seeds) for name in names or known])


@functools.cache
def _playwright() -> Any:
    return importlib.import_module("playwright.sync_api").sync_playwright().start()


def _use(program: str, flags: Sequence[str]) -> None:
    """BrowserGym's chat window takes no options, so its browsers are chosen here."""

    def launch(args: Sequence[str] | None = None, **options: Any) -> Any:
        return _playwright().chromium.launch(executable_path=program, args=[*(args or ()), *flags], **options)

    chosen = types.SimpleNamespace(chromium=types.SimpleNamespace(launch=launch), selectors=_playwright().selectors)
    importlib.import_module("browsergym.core")._set_global_playwright(chosen)


class _PageLanguage(Language):
    instructions = (
        "You do a task in a web browser. An element's id is in brackets. The commands are: click ID, type ID TEXT, "
        "select ID OPTION, press ID KEY, back, and answer TEXT, which replies to whoever asked."
    )

    def canonical(self, action: str) -> str:
        return action.strip()

    def task_type(self, task: str) -> str:
        return task.rpartition("/")[0]


class BrowserGym(Environment):
    language = _PageLanguage()
    step_limit = 30

    def __init__(self, prefix: str, tasks: Sequence[str]) -> None:
        tested = [task for task in tasks if zlib.crc32(task.encode()) % 3 == 0]
        self._prefix, self._splits = prefix, {"train": sorted({*tasks} - {*tested}), "test": tested, "all": tasks}
        self._game: Any = None

    def tasks(self, split: str) -> Sequence[str]:
        checks.among("browsergym", "split", split, self._splits)
        return self._splits[split]

    def reset(self, task: str) -> Observation:
        if task not in self._splits["all"]:
            raise UserError(f"browsergym has no task {task!r}. Its ids look like {self._splits['all'][0]!r}.")
        self.close()
        name, _, seed = task.rpartition("/")
        self._game = importlib.import_module("gymnasium").make(self._prefix + name, disable_env_checker=True)
        seen, _ = _THREAD.submit(self._game.reset, seed=int(seed)).result()
        return Observation(f"Task: {seen['goal']}\n{_page(seen)}")

    def step(self, action: str) -> Observation:
        matches = ((re.fullmatch(pattern, action.strip()), function) for pattern, function in _COMMANDS.items())
        calls = [f"{function}({', '.join(map(repr, match.groups()))})" for match, function in matches if match]
        if not calls:
            return Observation(NOTHING_HAPPENS)
        seen, reward, terminated, truncated, _ = _THREAD.submit(self._game.step, calls[0]).result()
        done = bool(terminated or truncated)
        text = NOTHING_HAPPENS if seen["last_action_error"] else _page(seen)
        return Observation(text, reward=float(reward), done=done, success=done and reward >= 1)

    def close(self) -> None:
        game, self._game = self._game, None
        if game:
            _THREAD.submit(game.close).result()


def _page(seen: dict[str, Any]) -> str:
    from browsergym.utils.obs import flatten_axtree_to_str

    tree = flatten_axtree_to_str(seen["axtree_object"], ignored_roles=("LineBreak", "InlineTextBox"))
    return re.sub(r", url='file:[^']*'|\t", "", tree)
