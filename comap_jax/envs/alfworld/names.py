"""How ALFWorld turns PDDL ids such as `mug_bar__plus_01_dot_25` into names such as `mug 2`."""

import collections
from collections.abc import Iterable

_SEPARATOR = "_bar_"


def kind_of_id(entity: str) -> str:
    """A basin's id starts with its sink or bathtub and only ends in `basin`."""
    return entity.partition(_SEPARATOR)[0] + ("basin" if "basin" in entity else "")


def kind_of(name: str) -> str:
    return name.partition(" ")[0]


def number_entities(entities: Iterable[str]) -> dict[str, str]:
    """Names by id. Within a kind, the last id in sorted order is number 1."""
    counts: dict[str, int] = collections.defaultdict(int)
    names = {}
    for entity in sorted(entities, reverse=True):
        if _SEPARATOR in entity:
            kind = kind_of_id(entity)
            counts[kind] += 1
            names[entity] = f"{kind} {counts[kind]}"
        else:
            names[entity] = f"{entity} "  # The benchmark keeps the space before the missing number.
    return names
