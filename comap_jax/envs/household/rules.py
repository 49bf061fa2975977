"""The household's vocabulary, and the PDDL domain and grammar that all its games share."""

import json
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


DOMAIN = """
(define (domain household)
  (:requirements :adl :typing)
  (:types place item)
  (:predicates
    (at ?p - place) (listed ?p - place) (shut ?p - place) (washes ?p - place) (warms ?p - place)
    (in ?i - item ?p - place) (held ?i - item) (clean ?i - item) (hot ?i - item) (busy))
  (:action go
    :parameters (?from - place ?p - place)
    :precondition (and (at ?from) (listed ?p))
    :effect (and (not (at ?from)) (at ?p)))
  (:action open
    :parameters (?p - place)
    :precondition (and (at ?p) (shut ?p))
    :effect (not (shut ?p)))
  (:action take
    :parameters (?i - item ?p - place)
    :precondition (and (at ?p) (in ?i ?p) (not (shut ?p)) (not (busy)))
    :effect (and (not (in ?i ?p)) (held ?i) (busy)))
  (:action put
    :parameters (?i - item ?p - place)
    :precondition (and (at ?p) (held ?i) (not (shut ?p)))
    :effect (and (in ?i ?p) (not (held ?i)) (not (busy))))
  (:action wash
    :parameters (?i - item ?p - place)
    :precondition (and (at ?p) (washes ?p) (held ?i) (not (clean ?i)))
    :effect (clean ?i))
  (:action warm
    :parameters (?i - item ?p - place)
    :precondition (and (at ?p) (warms ?p) (held ?i) (not (hot ?i)))
    :effect (hot ?i)))
"""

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
