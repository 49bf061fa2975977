"""The shop's pages as a model reads them, in either observation mode."""

import dataclasses
import re
from collections.abc import Sequence

from comap_jax.envs.protocol import Facts, TypeFirstLanguage
from comap_jax.envs.webshop.pages import SCORE, SEPARATOR, THANKS
from comap_jax.envs.webshop.visit import BACK, PREVIOUS, parse

_BREAK = re.compile(rf"\n|{re.escape(SEPARATOR.strip())}")
_MARK = re.compile(r"\[(?:clicked )?button_?\]")
_CLICKED = re.compile(r"\[clicked button\] (.+?) \[clicked button_\]")
_HEADING = re.compile(r"Page (\d+) \(Total results")
_ASIN = re.compile(r"[A-Z0-9]{10}")


@dataclasses.dataclass(frozen=True)
class ShopLanguage(TypeFirstLanguage):
    instructions = (
        "You are in an online shop, to buy the one product that best meets the instruction. The commands are "
        "search[WORDS] and click[LABEL], where LABEL is a button on the page: a product's code, a value of an option, "
        "Description, Features, Next >, < Prev, Back to Search or Buy Now. Click each option that the instruction "
        "asks for before Buy Now, which ends the visit. A command that does not apply changes nothing."
    )
    lists_every_action = False

    def canonical(self, action: str) -> str:
        verb, argument = parse(action)
        return f"{verb}[{' '.join(argument.split()) if verb == 'search' else argument}]" if verb else action

    def facts(self, known: Facts, text: str) -> Facts:
        """What the page shows. Text that is no page says nothing."""
        cells = [cell for part in _BREAK.split(text) if (cell := " ".join(_MARK.sub("", part).split()))]
        clicked = _CLICKED.findall(text)
        if THANKS in cells:
            bought, score = _after(cells, "asin")[:1], _after(cells, SCORE)[:1]
            return frozenset({"on the receipt", *_each("bought", bought), *_each("scored", score)})
        if cells[:1] == ["WebShop"]:
            return frozenset({"on the search page"})
        if not (body := _after(cells, BACK)):
            return known
        if heading := _HEADING.match(body[0]):
            listed = [cell for cell in body if _ASIN.fullmatch(cell)]
            return frozenset({f"on results page {heading[1]}", *_each("lists", listed), *_each("opened", clicked)})
        body = _after(body, PREVIOUS)
        price = next((at for at, cell in enumerate(body) if at and cell.startswith("Price: $")), None)
        if price is not None:
            *offers, title = body[:price]
            return frozenset({f"viewing {title}", body[price], *_each("offers", offers), *_each("chose", clicked)})
        # A description, features or reviews. The product and its chosen options stay as they were.
        kept = {fact for fact in known if not fact.startswith("reading ")}
        return frozenset(kept | _each("reading", body or ["nothing"]))


def _after(cells: list[str], label: str) -> list[str]:
    return cells[cells.index(label) + 1 :] if label in cells else []


def _each(verb: str, things: Sequence[str]) -> set[str]:
    return {f"{verb} {thing}" for thing in things}
