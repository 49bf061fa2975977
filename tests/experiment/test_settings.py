"""Every setting is documented with its true default, and some code reads it."""

import ast
import dataclasses
import functools
import re

import pytest

from benchmarks.settings import settings_table
from comap_jax.errors import UserError
from comap_jax.experiment import configuration
from comap_jax.experiment.parts import CLASSES, SECTIONS
from tests.manual import PAGES, ROOT

GAME_MODEL_OR_BUDGET = re.compile(
    r"(Env|Model|small/LocalModel)\..+|Prompting\.(context_length|grids|(draft|refined|prediction)_tokens)"
    r"|Warmup\.(split|demonstrations|reflection_episodes|epochs|replay)|Evaluation\.\w+_(tasks|episodes)"
    r"|Rounds\.(count|tasks|group_size|real_steps|max_steps|epochs|replay|world_replay|interim_tasks)"
    r"|Imagination\.openings|Planner\.budget"
)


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
            if receiver == "settings" and last_name(getattr(node.value, "value", None)) == "prompts":
                yield "Prompting", node.attr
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
def test_every_setting_is_read(section):
    assert not {(section.__name__, field.name) for field in dataclasses.fields(section)} - reads()


def test_the_manual_lists_every_setting_with_its_value_in_both_recipes():
    assert settings_table() in PAGES[ROOT / "docs/configuration.md"]


def test_there_are_few_settings():
    assert sum(len(dataclasses.fields(kind)) for kind in CLASSES.values()) - len(SECTIONS) <= 180


@pytest.mark.parametrize("name", ["quickstart", *(it for it in configuration.packaged() if it.endswith("_tiny"))])
def test_a_small_config_changes_little_beyond_its_game_model_and_budget(name):
    def bindings(config):
        return set(re.findall(r"^[\w/.]+ = .+", configuration.load([config], [])[1], re.MULTILINE))

    changed = {line.partition(" ")[0] for line in bindings(name) - bindings("base/from_scratch")}
    assert len([setting for setting in changed if not GAME_MODEL_OR_BUDGET.fullmatch(setting)]) <= 15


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
    assert dataclasses.astuple(ungated.agent_of(1)) == (0, 0, 0, 0)
