"""ProPlay and EvoAgent, with the real embedding model."""

import dataclasses
import json

import numpy as np
import pytest

from comap_jax.agents.evoagent import EvoAgent
from comap_jax.agents.proplay import ProPlay, reliability
from comap_jax.evaluation.report.page import Exhibit, render
from tests.evaluation.runs import result
from tests.parts import made
from tests.scripted import SOLUTION, Stage, in_turn, played

GOAL = "Task: put onion in basket."


@pytest.fixture
def graphed(bench, embedder):
    summaries = in_turn("1. Find the object\n2. Pick it up\n3. Deliver it", "- Locate the object\n- Pick it up")
    stage = Stage(bench, summaries, agent=ProPlay())
    stage.learn(played(bench, *SOLUTION), played(bench, "go sink", "dance"))
    stage.learn(played(bench, *SOLUTION))
    return stage


def test_procedures_are_induced_from_rewarded_episodes_and_merged_by_meaning(graphed, embedder):
    graph = json.loads(json.dumps(graphed.actor.memories["agent"]))
    assert graph["procedures"] == ["Find the object", "Pick it up", "Deliver it"]
    assert [(edge["from"], edge["to"], edge["uses"]) for edge in graph["edges"]] == [(0, 1, 2), (1, 2, 1)]
    assert graph["failures"] == [{"goal": GOAL, "actions": ["go sink"]}]
    edge, other = graph["edges"][0], "Book a flight to Oslo."
    np.testing.assert_allclose(edge["vector"], 2 * embedder(GOAL), atol=2e-4)
    assert reliability(edge, embedder(other)) == pytest.approx(max(0, embedder.cosine(GOAL, other)), abs=1e-3)
    assert reliability({"vector": [0.0]}, embedder(GOAL)) == 0.5


def test_an_episode_is_planned_once_from_the_graph_and_every_draft_reads_the_plan(graphed):
    def policy(messages, _):
        if "Find the object -> Pick it up (1.00)" in messages[-1] and "This failed" in messages[-1]:
            return "Search pantries"
        return "go pantry" if "Search pantries" in messages[-1] else "dance"

    graphed.policy.answer, graphed.actor = policy, dataclasses.replace(graphed.actor, max_steps=2)
    graphed.policy.heard.clear()
    assert [step.action.text for step in graphed.play().steps] == ["go pantry"] * 2
    assert len(graphed.policy.heard) == 3


def test_known_procedures_are_offered_for_reuse_and_two_stages_of_an_episode_never_merge(bench, embedder):
    assert embedder.cosine("Open the door", "Close the door") > ProPlay().merge_at
    stage = Stage(bench, in_turn("Close the door", "Open the door\nClose the door"), agent=ProPlay())
    graph = stage.learn(*[played(bench, *SOLUTION)] * 2)["agent"]
    assert ["Close the door" in heard for (heard,) in stage.policy.heard] == [False, True]
    assert graph["procedures"] == ["Close the door", "Open the door"]
    assert [(edge["from"], edge["to"]) for edge in graph["edges"]] == [(1, 0)]


def test_the_planner_reads_lone_procedures_the_most_used_edges_and_failures_of_like_tasks_alone(graphed):
    graph = graphed.actor.memories["agent"]
    graph["procedures"].append("Wash it")
    graph["edges"].reverse()
    graph["failures"].append({"goal": "Book a flight to Oslo.", "actions": ["pay"]})
    graphed.actor = dataclasses.replace(graphed.actor, agent=made(ProPlay, edges=1, failures=2))
    graphed.play()
    (request,) = graphed.policy.heard[-2]
    assert "Wash it" in request and "go sink" in request and "Oslo" not in request
    assert [line for line in request.splitlines() if "->" in line] == ["Find the object -> Pick it up (1.00)"]


def test_failures_alone_give_no_plan(bench, embedder):
    stage = Stage(bench, in_turn("go sink"), agent=ProPlay())
    stage.learn(played(bench, "dance"))
    assert not stage.play().steps[0].note and len(stage.policy.heard) == 1


def test_the_report_draws_the_graph(graphed):
    graph = graphed.actor.memories["agent"]
    graph["procedures"][2] = "<script>Deliver"
    page = render({"proplay": [Exhibit(result(0, "10"), [], {}, graph)]})
    assert page.count('class="edge"') == 2
    assert "Find the object" in page and "<script>" not in page


def planning(plans, drafts):
    return lambda messages, _: plans() if "into subtasks" in messages[-1] else drafts()


def test_the_controller_heads_for_each_subtask_and_a_time_out_or_the_plans_end_plans_again(bench, embedder):
    first = "At pantry. It is shut.\nOpened pantry. You see onion.\nA dragon appears.\nThe end."
    plans = in_turn(first, "At sink. You see nothing.", "A new plan.")
    policy = planning(plans, in_turn("go sink", "go pantry", "open pantry"))
    stage = Stage(bench, policy, agent=made(EvoAgent, depth=1, patience=2, reached_at=0.8), max_steps=6)
    steps = stage.play().steps
    assert [step.action.text for step in steps[:2]] == ["go pantry", "open pantry"]
    assert [step.note.text[:6] for step in steps] == ["At pan", "Opened", "A drag", "A drag", "At sin", "A new "]
    asked = [messages for messages in stage.policy.heard if "into subtasks" in messages[-1]]
    assert asked[1][1::2] == [step.action.text for step in steps[:4]]


def test_the_controller_prefers_reaching_a_subtask_sooner(bench, embedder):
    drafts = in_turn("go sink", "go pantry", "go pantry", "dance")  # Two candidates, and then what follows each.
    stage = Stage(bench, planning(in_turn("At pantry. It is shut."), drafts), agent=EvoAgent(candidates=2))
    assert stage.play().steps[0].action.text == "go pantry"


def test_the_controller_does_not_idle_first_to_reach_a_subtask_second(bench, embedder):
    drafts = in_turn("dance", "go sink", "go pantry", "dance")
    stage = Stage(bench, planning(in_turn("At pantry. It is shut."), drafts), agent=EvoAgent(candidates=2))
    assert stage.play().steps[0].action.text == "go sink"


@pytest.mark.parametrize("guided", [True, False])
def test_drafts_read_the_subtask_only_if_guided(bench, embedder, guided):
    stage = Stage(bench, planning(in_turn("A dragon appears."), in_turn("go sink")), agent=EvoAgent(guided=guided))
    assert stage.play().steps[0].note.text == "A dragon appears."
    assert any("dragon" in messages[-1] for messages in stage.policy.heard) == guided


def test_the_planner_reads_how_similar_tasks_were_solved(bench, embedder):
    stage = Stage(bench, in_turn("go sink"), agent=EvoAgent())
    memory = stage.learn(played(bench, *SOLUTION), played(bench, "dance"))["agent"]
    assert memory == [{"goal": GOAL, "subtasks": ["Took onion from pantry.", "Put onion in basket."]}]
    stage.play()
    assert f"{GOAL}\nTook onion from pantry.\nPut onion in basket." in stage.policy.heard[0][0]
