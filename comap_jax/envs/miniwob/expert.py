"""An expert that reads what the agent reads. The instruction's wording picks a recipe, and the page the next step."""

import contextlib
import operator
import re
from collections.abc import Callable

from comap_jax.envs.miniwob.language import Page

#: The types of task that the recipes cover.
_KINDS = """
    choose-list click-button click-button-sequence click-checkboxes click-checkboxes-large click-collapsible
    click-collapsible-2 click-dialog click-dialog-2 click-link click-option click-scroll-list click-tab click-tab-2
    click-widget enter-password enter-text enter-text-2 focus-text-2 generate-number guess-number login-user
    login-user-popup navigate-tree odd-or-even read-table search-engine simple-algebra simple-arithmetic
    use-autocomplete
"""
KINDS = tuple(_KINDS.split())
_OPERATORS = {"+": operator.add, "-": operator.sub, "x": operator.mul}
_RESULTS_A_PAGE = 3


def next_action(instruction: str, page: Page) -> str:
    """On a page that no recipe fits, it clicks the last element."""
    for wording, recipe in _RECIPES.items():
        if match := re.match(wording, instruction):
            with contextlib.suppress(IndexError):
                return recipe(page, *match.groups())
    return elements[-1].click if (elements := page.all()) else "click 1"


def _fill(page: Page, *texts: str) -> str:
    for field, text in zip(page.fields, texts, strict=False):
        if not field.holds(text):
            return field.type(text)
    return page.submit


def _log_in(page: Page, user: str, password: str) -> str:
    return popup[0].click if (popup := page.all("button", "Cancel")) else _fill(page, user, password)


def _select(page: Page, listed: str) -> str:
    wanted, choices = {listed, *listed.split(", ")}, page.all("checkbox|radio|option")
    missing = [one for one in choices if one.text in wanted and "selected" not in one.states]
    extra = [one for one in choices if one.text not in wanted and "selected" in one.states]
    return wrong[0].click if (wrong := missing + extra) else page.submit


def _press_in_turn(page: Page, first: str, second: str) -> str:
    return page.first("button", second if "focused" in page.first("button", first).states else first).click


def _expand(page: Page) -> str:
    return page.submit if "open" in page.first("h3").states else page.first("h3").click


def _find_link(page: Page, text: str) -> str:
    if links := page.all("link", text):
        return links[0].click
    panels = [one for one in page.all("link|h3") if re.fullmatch(r"(Tab|Section) #\d+", one.text)]
    current = next((i for i, panel in enumerate(panels) if re.search("open|selected", panel.states)), -1)
    return [*panels, panels[0]][current + 1].click


def _find_file(page: Page, name: str) -> str:
    shut = [handle for handle in page.all("hitarea") if "open" not in handle.states]
    return (page.all("file|folder", name) or shut)[0].click


def _search(page: Page, query: str, position: str) -> str:
    box, links = page.first("input"), page.all("link")
    if not box.holds(query):
        return box.type(query)
    if not links or "focused" in box.states:
        return page.submit
    sheet, row = divmod(int(position) - 1, _RESULTS_A_PAGE)
    turn = page.first("link", str(sheet + 1))
    return links[row].click if "selected" in turn.states else turn.click


def _complete(page: Page, start: str, end: str | None) -> str:
    def fits(text: str) -> bool:
        return text.startswith(start) and text.endswith(end or "")

    box = page.first("input")
    if fits(box.text.strip('"')):
        return page.submit
    return offers[0].click if (offers := [one for one in page.all("div") if fits(one.text)]) else box.type(start)


def _look_up(page: Page, key: str) -> str:
    cells = [cell.text for cell in page.all("td")]
    return _fill(page, dict(zip(cells[::2], cells[1::2], strict=False))[key])


def _calculate(page: Page) -> str:
    left, sign, right, _ = page.first("math-problem").text.split()
    return _fill(page, str(_OPERATORS[sign](int(left), int(right))))


def _solve(page: Page) -> str:
    left, sign, right, _, total = page.first("math-problem").text.split()
    if left == "x":
        return _fill(page, str(int(total) - _OPERATORS[sign](0, int(right))))
    return _fill(page, str(_OPERATORS[sign](0, int(total) - int(left))))


def _generate(page: Page, fits: Callable[[int], bool]) -> str:
    shown = page.first("display-number").text
    return page.submit if shown.isdigit() and fits(int(shown)) else page.first("button", "Generate").click


def _guess(page: Page) -> str:
    low = max([-1, *map(int, re.findall(r"higher than\s+\S+ span (\d+)", page.history))])
    high = min([10, *map(int, re.findall(r"lower than\s+\S+ span (\d+)", page.history))])
    return _fill(page, str((low + high) // 2))


def _mark_parity(page: Page) -> str:
    for row, number in enumerate(page.all("display-number")):
        button = page.all("button", "Odd" if int(number.text) % 2 else "Even")[row]
        if "selected" not in button.states:
            return button.click
    return page.submit


_RECIPES: dict[str, Callable[..., str]] = {
    r'Click on the "(.*)" button': lambda page, text: page.first("button", text).click,
    r"Click button (\w+), then click button (\w+)": _press_in_turn,
    r'Click on a "(\w+)" widget': lambda page, kind: page.first("input" if kind == "text" else kind).click,
    r"Click on (Tab #\d+)": lambda page, text: page.first("link", text).click,
    r'.*lick on the link "(.*)"': _find_link,
    r'.*dialog box.* "(\w+)"': lambda page, text: page.first("button", "Close" if text == "x" else text).click,
    r"Expand the section below": _expand,
    r"Focus into the (\d)": lambda page, position: page.fields[int(position) - 1].click,
    r"Select (.*?)(?: from the (?:scroll )?list)? and click Submit": _select,
    r'Enter "(.*)" into the text field': _fill,
    r'Type "(.*)" in all lower': lambda page, text: _fill(page, text.lower()),
    r'Type "(.*)" in all upper': lambda page, text: _fill(page, text.upper()),
    r'Enter the password "(.*)" into both': lambda page, text: _fill(page, text, text),
    r'Enter the username "(.*)" and the password "(.*)"': _log_in,
    r'Enter an item that starts with "(.*?)"(?: and ends with "(.*)")?': _complete,
    r"Enter the value of (.*) into the text field": _look_up,
    r'Navigate through the file tree.* named "(.*)"': _find_file,
    r'Use the textbox to enter "(.*?)".* the (\d+)\w\w search result': _search,
    r"Solve the math problem": _calculate,
    r"Solve for x": _solve,
    r"Generate a number less than (\d+)": lambda page, limit: _generate(page, lambda number: number < int(limit)),
    r"Generate a number greater than (\d+)": lambda page, limit: _generate(page, lambda number: number > int(limit)),
    r"Generate an (odd|even)": lambda page, parity: _generate(page, lambda number: number % 2 == (parity == "odd")),
    r"Guess the number": _guess,
    r"Mark the numbers below as odd or even": _mark_parity,
}
