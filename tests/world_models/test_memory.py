import dataclasses

import pytest

from comap_jax.agents.react import React
from comap_jax.world_models.memory import MemoryWorldModel
from tests.parts import made
from tests.scripted import PROMPTING, SOLUTION, Stage, in_turn, played


def copying(messages, _):
    """Repeats the latest reply in its prompt."""
    return messages[-2]


def remembering(bench, policy, **settings):
    return Stage(
        bench, policy, copying, agent=React(), world_model=made(MemoryWorldModel, **settings), predict_actions=True
    )


def test_the_likest_remembered_actions_are_shown_last(bench):
    stage = remembering(bench, in_turn("open pantry"), examples=2, rules=0)
    assert stage.play().steps[0].action_prediction.text.startswith("Places")
    assert stage.learn(played(bench, *SOLUTION))["world_model"]["rules"] == []
    assert stage.play().steps[0].action_prediction.text == "Opened pantry. You see onion."
    assert stage.world.heard[-1][1::2] == ["go pantry", "open pantry", "open pantry"]


def test_recall_reads_through_punctuation_and_leaves_out_what_shares_no_word():
    memory = {"transitions": [["", action, ""] for action in ("search[mug]", "click[back]", "click[buy now]")]}
    recalled = MemoryWorldModel().recall(memory, "", "click[buy]")
    assert [action for _, action, _ in recalled] == ["click[buy now]", "click[back]"]


@pytest.mark.parametrize(
    ("action", "predicted", "rules"),
    [("go pantry", "Well then. At pantry. It is shut.", 0), ("go pantry", "At pantry.", 1), ("dance", "You dance.", 1)],
)
def test_a_mismatch_is_one_of_facts_or_of_refusal_and_not_of_wording(bench, action, predicted, rules):
    memory = remembering(bench, in_turn("A rule.")).learn(played(bench, action, world=in_turn(predicted)))
    assert len(memory["world_model"]["rules"]) == rules


def test_a_rule_is_shown_whole_or_not_at_all(bench):
    stage = remembering(bench, in_turn("go sink"), examples=0)
    rules = [["Strong.", 3], ["Far too long. " * PROMPTING.note_tokens, 2], ["Weak.", 1]]
    stage.actor = dataclasses.replace(stage.actor, memories={"world_model": {"transitions": [], "rules": rules}})
    stage.play()
    assert stage.world.heard[-1][-1] == "Rule: Strong.\nRule: Weak.\ngo sink"


def test_without_retrieval_the_examples_ignore_the_action(bench):
    stage = remembering(bench, in_turn("put onion"), examples=1, rules=0, retrieve=False)
    stage.learn(played(bench, *SOLUTION))
    assert stage.play().steps[0].action_prediction.text == "At pantry. It is shut."


def test_memory_keeps_the_latest_distinct_transitions(bench):
    stage = remembering(bench, None, rules=0, capacity=3)
    memory = stage.learn(*[played(bench, *SOLUTION)] * 2)["world_model"]
    assert [action for _, action, _ in memory["transitions"]] == list(SOLUTION[2:])


def test_a_mismatch_writes_a_rule_whose_evidence_follows_later_predictions(bench):
    right, wrong = (played(bench, *SOLUTION[:2], **world) for world in ({}, {"world": in_turn("Boom.")}))
    stage = remembering(bench, in_turn("Doors are shut.\nMore.", "Opening shows things."), examples=0)

    def rules(*episodes):
        return dict(map(tuple, stage.learn(*episodes)["world_model"]["rules"]))

    assert rules(right) == {}
    assert rules(wrong) == {"Doors are shut.": 1, "Opening shows things.": 1}
    assert "You predicted: Boom.\nIt really gave: At pantry. It is shut." in stage.policy.heard[0][0]
    assert set(rules(right, right).values()) == {1 + 4 / 2}
    stage.play()
    assert "Rule: Doors are shut." in stage.world.heard[-1][-1] and len(stage.world.heard[-1]) == 2

    stage.actor = dataclasses.replace(stage.actor, world_model=made(MemoryWorldModel, new_rules=0))
    assert set(rules(wrong).values()) == {2}
    assert rules(wrong, wrong) == {}
