"""Every setting is documented with its true default, and some code reads it."""

import ast
import dataclasses
import functools
import re

import pytest

from comap_jax.errors import UserError
from comap_jax.experiment import configuration
from comap_jax.experiment.settings import Experiment
from tests.manual import PAGES, ROOT

SECTIONS = {field.name: field.type for field in dataclasses.fields(Experiment) if dataclasses.is_dataclass(field.type)}


def last_name(node):
    return getattr(node, "attr", None) or getattr(node, "id", None)


def reads_in(source):
    """The (section, setting) pairs that a module reads, other than to validate them.

    A value is taken to be a section if it has the section's name, is annotated as one, or was assigned from one.
    """
    tree, kinds = ast.parse(source), {name: {kind.__name__} for name, kind in SECTIONS.items()}
    for node in ast.walk(tree):
        if isinstance(node, ast.arg | ast.AnnAssign):
            name = node.arg if isinstance(node, ast.arg) else last_name(node.target)
            kinds.setdefault(name, set()).add(last_name(node.annotation))
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Assign)):
        sides = (getattr(side, "elts", [side]) for side in (node.targets[0], node.value))
        for target, value in zip(*sides, strict=False):
            kinds.setdefault(last_name(target), set()).update(kinds.get(last_name(value) or "", ()))

    def visit(node, owner):
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            receiver = last_name(node.value)
            owners = {owner} if receiver == "self" else kinds.get(receiver or "", ())
            yield from ((kind, node.attr) for kind in owners)
        if isinstance(node, ast.Subscript) and last_name(node.value) == "phrase":
            yield "Prompting", getattr(node.slice, "value", None)
        for child in ast.iter_child_nodes(node):
            if getattr(child, "name", "") != "__post_init__":
                yield from visit(child, owner)

    return set(visit(tree, None))


@functools.cache
def reads():
    return set().union(*(reads_in(path.read_text()) for path in (ROOT / "comap_jax").rglob("*.py")))


def test_validating_a_setting_or_reading_its_namesake_is_not_reading_it():
    source = """
class Rounds:
    def __post_init__(self):
        assert self.epochs > 0

def work(experiment):
    settings = experiment.rounds
    return experiment.warmup.epochs, settings.count
"""
    found = reads_in(source)
    assert {("Warmup", "epochs"), ("Rounds", "count")} <= found and ("Rounds", "epochs") not in found


@pytest.mark.parametrize("section", SECTIONS.values(), ids=lambda kind: kind.__name__)
def test_every_setting_is_read_and_documented_with_its_default(section):
    (row,) = re.findall(rf"^\| `{section.__name__}`†? \|(.*)", PAGES[ROOT / "docs/configuration.md"], re.MULTILINE)
    documented = dict(re.findall(r'`(\w+)`†?(?: ("\w+"|-?\d[\d.e-]*|None|True|False))?', row))
    for field in dataclasses.fields(section):
        assert (section.__name__, field.name) in reads(), field.name
        if field.name != "options":
            stated = documented[field.name]
            assert ast.literal_eval(stated) == field.default if stated else not isinstance(field.default, int | float)


@pytest.mark.parametrize("baseline", ["grpo_only", "gigpo"])
def test_a_baseline_has_a_policy_gradient_and_groups_or_is_refused(baseline):
    for broken in ("PolicyGradient.weight = 0.0", "Rounds.group_size = 1"):
        with pytest.raises(UserError, match=broken.split()[0]):
            configuration.load(["quickstart", f"ablations/{baseline}"], [broken])[0].check_trainable()
    (tuned := configuration.load(["sokoban_tiny", f"sokoban/{baseline}"], [])[0]).check_trainable()
    assert (tuned.decoding.temperature, tuned.advantages.step_weight) == (2.5, baseline == "gigpo")


def test_the_action_gate_is_lifted_only_after_the_warm_up():
    full, ungated = (configuration.load(["quickstart", *own], [])[0] for own in ([], ["ablations/no_action_gate"]))
    assert ungated.agent_of(0) == full.agent_of(0) == full.agent_of(1)
    assert dataclasses.astuple(ungated.agent_of(1)) == (0, 0, 0)
