import dataclasses
import json

import pytest

from comap_jax.agents.mcts import Mcts
from comap_jax.agents.react import React
from comap_jax.evaluation.metrics import world_model_metrics
from comap_jax.world_models.atoms import as_atom, as_text, things_in
from comap_jax.world_models.code import CodeWorldModel
from tests.parts import made
from tests.scripted import SOLUTION, Stage, in_turn, played

GO = "(:action go-x :parameters (?p) :effect (and (forall (?q) (when (at-x ?q) (not (at-x ?q)))) (at-x ?p)))"
CARELESS = "(:action take-x :parameters (?i) :effect (holding-x ?i))"
TAKE = """Here: ```(:action take-x :parameters (?i ?p) :precondition (and (at-x ?p) (x-in-x ?i ?p))
  :effect (and (holding-x ?i) (not (x-in-x ?i ?p))))``` (done)"""


def learnt(bench, writer, attempts=3):
    stage = Stage(
        bench, writer, None, agent=React(), world_model=made(CodeWorldModel, attempts=attempts), predict_actions=True
    )
    return stage, stage.learn(played(bench, "take onion", *SOLUTION))["world_model"]


def repairing(messages, _):
    if "Write (:action take-x" not in messages[0]:
        return GO if "Write (:action go-x" in messages[0] else "No idea."
    if "cannot be read: a '(' is never closed" in messages[0]:
        return CARELESS
    return TAKE if f"was: {CARELESS}" in messages[0] and "the result should be" in messages[0] else "(:action ("


@pytest.mark.parametrize("text", ["mug 2 in desk 1", "pantry is shut", "take onion from pantry", "look"])
def test_text_and_atoms_go_both_ways(text):
    assert as_text(as_atom(text, things_in(["take onion from pantry"]))) == text


@pytest.mark.parametrize("attempts", [1, 2, 3])
def test_errors_and_mismatches_drive_repair(bench, attempts):
    """The first attempt cannot be read, and the second does worse than predicting no change."""
    actions = learnt(bench, repairing, attempts)[1]["actions"]
    assert actions["go-x"] == GO and "open-x" not in actions
    assert ("take-x" in actions) == (attempts == 3)


def test_the_engine_runs_the_domain_with_no_model(bench):
    stage, domain = learnt(bench, repairing)
    stage.policy.answer = in_turn("take onion", *SOLUTION[:3])
    memories = {"world_model": json.loads(json.dumps(domain))}
    stage.actor = dataclasses.replace(stage.actor, max_steps=4, memories=memories)
    episode = stage.play()
    assert [step.action_prediction.text.splitlines()[1:] for step in episode.steps] == [
        *([], ["+ at pantry"], [], ["+ holding onion", "- onion in pantry"])
    ]
    assert world_model_metrics([episode], bench.env.language)["delta_f1"] == pytest.approx((1 + 2 / 3 + 0 + 1) / 4)


def test_tree_search_runs_over_it(bench):
    stage, _ = learnt(bench, repairing)
    stage.policy.answer = in_turn("take onion", "go pantry")
    stage.actor = dataclasses.replace(stage.actor, agent=made(Mcts, candidates=2))
    assert stage.play().steps[0].action.text == "go pantry"


@pytest.mark.parametrize(
    "written",
    [
        "__import__('os').system('false')",
        "(:action take-x :parameters (" + " ".join(f"?v{n}" for n in range(40)) + ") :effect (holding-x ?v0))",
        "(:action take-x :parameters (?a) :precondition " + "(not " * 2000 + "(at-x ?a)" + ")" * 2001,
        "(:action take-x :parameters (?a - (either x)) :effect (unknown ?a))",
    ],
    ids=["python", "too many variables", "too deep", "unsupported"],
)
def test_what_is_not_a_small_action_is_never_run(bench, written):
    assert learnt(bench, in_turn(written), 1)[1]["actions"] == {}
