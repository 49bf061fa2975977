"""The household's vocabulary, and the PDDL domain and grammar that all its games share."""

import json
from pathlib import Path
from typing import NamedTuple


class Treatment(NamedTuple):
    """What a kind of task asks to be done to an item before it is delivered."""

    appliance: str
    result: str


TREATMENTS = {"wash": Treatment("sink", "clean"), "warm": Treatment("stove", "hot")}
KINDS = ("deliver", *TREATMENTS)
APPLIANCES = tuple(treatment.appliance for treatment in TREATMENTS.values())
DOORS = ("fridge", "cupboard", "drawer", "pantry")
STORAGE = ("table", "shelf", "counter", "basket", *DOORS)

#: Each item's usual places, the likeliest first.
HAUNTS = {
    "apple": ("basket", "fridge", "table"),
    "bowl": ("cupboard", "shelf", "table"),
    "bread": ("pantry", "counter", "basket"),
    "carrot": ("fridge", "basket", "counter"),
    "cup": ("shelf", "cupboard", "table"),
    "egg": ("fridge", "pantry", "counter"),
    "fork": ("drawer", "table", "counter"),
    "jar": ("pantry", "shelf", "fridge"),
    "kettle": ("counter", "cupboard", "shelf"),
    "lemon": ("basket", "table", "fridge"),
    "mug": ("table", "shelf", "cupboard"),
    "onion": ("pantry", "basket", "counter"),
    "pan": ("cupboard", "counter", "drawer"),
    "plate": ("table", "cupboard", "shelf"),
    "pot": ("counter", "shelf", "cupboard"),
    "spoon": ("drawer", "counter", "table"),
}


def search_order(item: str, places: tuple[str, ...]) -> list[str]:
    """The storage among `places`, from the likeliest to hold `item` to the least likely."""
    return [place for place in dict.fromkeys(HAUNTS[item] + STORAGE) if place in places]


DOMAIN = Path(__file__).with_name("domain.pddl").read_text(encoding="utf-8")

_ACTIONS = {
    "go": ("go {p}", "At {p}. #view#"),
    "open": ("open {p}", "Opened {p}. #view#"),
    "take": ("take {i}", "Took {i} from {p}."),
    "put": ("put {i}", "Put {i} in {p}."),
    "wash": ("wash {i}", "The {i} is clean."),
    "warm": ("warm {i}", "The {i} is hot."),
}
_RULES = {
    "intro": [{"rhs": "Places: [{p | listed(p:place)}].\nTask: #task#"}],
    "view": [
        {"condition": "shut(p:place)", "rhs": "It is shut."},
        {"rhs": "You see [{i | in(i:item, p:place)}]."},
    ],
    "list_empty": [{"rhs": "nothing"}],
    "list_separator": [{"rhs": ", "}],
    "list_last_separator": [{"rhs": ", "}],
}


def grammar_block(rules: dict[str, list[dict[str, str]]]) -> str:
    return f'grammar :: """{json.dumps(rules)}""";\n'


#: Complete but for the rule `task`, which each game adds.
GRAMMAR = grammar_block(_RULES) + "".join(
    f'action {name} {{ template :: "{template}"; feedback :: "{feedback}"; }}\n'
    for name, (template, feedback) in _ACTIONS.items()
)
