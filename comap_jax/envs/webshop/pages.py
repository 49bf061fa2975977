"""Pages as text, character for character what the original extracts from its HTML."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

from comap_jax.envs.webshop.visit import BACK, BUY, DETAILS, NEXT, PREVIOUS, Visit

SEPARATOR = " [SEP] "
THANKS = "Thank you for shopping with us!"
SCORE = "Your score (min 0.0, max 1.0)"
_HTML_SPACES = " \n\t\f\r"
_HTML_SAFE = {ord(mark): f"\\u{ord(mark):04x}" for mark in "<>&'"}


class _Cell(NamedTuple):
    text: str
    kind: Literal["text", "button", "product", "value"] = "text"
    clicked: bool = False


def plain(visit: Visit, score: float) -> str:
    return SEPARATOR.join(cell.text.strip() for cell in _visible(visit, score))


def rich(visit: Visit, score: float) -> str:
    """Marks what can be clicked, and what has been."""
    notices, lines = list[str](), []
    for text, kind, clicked in _visible(visit, score):
        mark, indent = "clicked button" if clicked else "button", {"product": "\n", "value": "  "}.get(kind, "")
        lines.append(text if kind == "text" else f"{indent}[{mark}] {text} [{mark}_]")
        if clicked and kind == "value":
            notices.insert(0, f"You have clicked {text}.")
    return "".join(f"{line}\n" for line in (*notices, *lines))


#: By the original's names for them. The score shows on the receipt alone.
MODES: Mapping[str, Callable[[Visit, float], str]] = {"text_rich": rich, "text": plain}


def _visible(visit: Visit, score: float) -> Iterator[_Cell]:
    """Of a blank cell, an HTML parser leaves one space, or nothing if it is empty or spans lines."""
    for cell in _receipt(visit, score) if visit.page == "receipt" else _cells(visit):
        if cell.text.strip(_HTML_SPACES):
            yield cell
        elif cell.text and "\n" not in cell.text:
            yield cell._replace(text=" ")


def _cells(visit: Visit) -> Iterator[_Cell]:
    if visit.page == "search":
        yield from (_Cell("WebShop"), _Cell("Instruction: "), _Cell(visit.instruction), _Cell("Search", "button"))
        return
    yield from (_Cell("Instruction:"), _Cell(visit.instruction), _Cell(BACK, "button"))
    if visit.page == "results":
        yield from _results(visit)
        return
    yield _Cell(PREVIOUS, "button")
    if visit.page == "item":
        yield from _item(visit)
    elif visit.page == "description":
        yield _Cell(visit.product.description)
    elif visit.page == "features":
        yield from (_Cell(f" {feature}") for feature in visit.product.features)
    # The original loads no reviews, so their page is empty.


def _results(visit: Visit) -> Iterator[_Cell]:
    yield _Cell(f"Page {visit.page_number} (Total results: {len(visit.results)})")
    if visit.page_number > 1:
        yield _Cell(PREVIOUS, "button")
    yield _Cell(NEXT, "button")
    for product in visit.listed:
        yield _Cell(product.asin, "product", product.asin in visit.opened)
        yield from (_Cell(product.title), _Cell(product.price_tag))


def _item(visit: Visit) -> Iterator[_Cell]:
    product = visit.product
    # The original looks for a value in the page's address, and so never marks one that JSON escapes.
    address = f"{visit.query.replace(' ', '+')}/{json.dumps(visit.chosen)}"
    for name, values in product.options.items():
        yield _Cell(name)
        yield from (_Cell(value, "value", f'"{value}"' in address) for value in values)
    yield from (_Cell(product.title), _Cell(f"Price: {product.price_tag}"), _Cell("Rating: N.A."))
    yield from (_Cell(label, "button") for label in (*DETAILS, BUY))


def _receipt(visit: Visit, score: float) -> Iterator[_Cell]:
    """The original's text environment leaves most of this form unfilled, and misspells one label."""
    options = json.dumps(visit.chosen, sort_keys=True).translate(_HTML_SAFE)
    lines = (
        (THANKS, "Your code: ", "None", " (Paste it in your MTurk interface.)"),
        ("Purchased", "asin", visit.product.asin, "options", options),
        ("attrs", "None", "category", "None", "query", "None", "product category", "None"),
        ("Target", "asin", "options", "attrs", "price upper", "instuction text"),
        ("category", "product category", "query", "Goal ", "None"),
        ("Reward", SCORE, str(score), "Reward Details ", "None"),
    )
    return (_Cell(text) for line in lines for text in line)
