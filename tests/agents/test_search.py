"""Each agent's defining mechanism, on a real game with scripted models."""

import dataclasses

import pytest

from comap_jax.agents.lookahead import Foresight, Lookahead, Verifier
from comap_jax.agents.mcts import Lats, Mcts
from comap_jax.agents.react import React
from comap_jax.agents.search import ModelScorer
from comap_jax.agents.thoughts import ChainOfThought, SelfConsistency, TreeOfThoughts
from comap_jax.envs.endings import Ending
from comap_jax.errors import UserError
from comap_jax.evaluation.metrics import agent_metrics
from comap_jax.rollout.episodes import Actor
from tests.parts import made
from tests.scripted import PROMPTING, Stage, in_turn, truthful


def first_step(bench, agent, policy, **options):
    return Stage(bench, policy, agent=agent, **options).play().steps[0]


def two_roads(messages, request):
    """Both first moves lead somewhere new. Only at the pantry does the second move do anything."""
    return "open pantry" if len(messages) > 1 else "go shelf" if request.seed.endswith("draft") else "go pantry"


def test_react_asks_no_world_model(bench):
    stage = Stage(bench, in_turn("dance"), agent=React())
    assert (stage.play().steps[0].action.text, stage.world.heard) == ("dance", [])


def test_a_thought_is_written_first_and_the_draft_reads_it(bench):
    def policy(messages, _):
        return "go pantry" if "Onions live in pantries" in messages[-1] else "Onions live in pantries."

    step = first_step(bench, ChainOfThought(), policy)
    assert (step.note.text, step.action.text) == ("Onions live in pantries.", "go pantry")
    assert step.search_tokens == len(step.note.ids)


def test_the_commonest_of_independent_decisions_wins(bench):
    seeds, answers = set(), in_turn("go sink", "go shelf", "go pantry", "Go  pantry", "go stove")
    step = first_step(
        bench, made(SelfConsistency, agent=React()), lambda _, request: seeds.add(request.seed) or answers()
    )
    assert (step.action.text, len(seeds)) == ("go pantry", 5)


@pytest.mark.parametrize(("depth", "action"), [(1, "go shelf"), (2, "go pantry")])
def test_a_tree_of_thoughts_finds_a_plan_that_starts_poorly(bench, depth, action):
    marks = {("go shelf",): "6", ("go pantry",): "4/10", ("go pantry", "open pantry"): "I say 9."}

    def policy(messages, request):
        return marks.get(tuple(messages[1::2]), "1") if "0 to 10" in messages[-1] else two_roads(messages, request)

    stage = Stage(bench, policy, agent=made(TreeOfThoughts, candidates=2, depth=depth))
    step = stage.play().steps[0]
    assert (step.action.text, step.search_steps, stage.world.heard) == (action, 0, [])


@pytest.mark.parametrize("kind", [Lookahead, Mcts])
@pytest.mark.parametrize(("depth", "action"), [(1, "go shelf"), (2, "go pantry")])
def test_searching_a_world_model_sees_as_far_as_its_depth(bench, kind, depth, action):
    step = first_step(bench, made(kind, candidates=2, depth=depth), two_roads)
    assert (step.draft.text, step.action.text, step.revised) == ("go shelf", action, action != "go shelf")
    assert step.prediction.text.startswith("At shelf")
    assert step.search_steps == 0 < step.search_tokens


def test_a_search_believes_its_world_model_and_not_the_game(bench):
    def mistaken(messages, request):
        return "Nothing happens." if messages[-1] == "go shelf" else truthful(messages, request)

    assert first_step(bench, Lookahead(candidates=2, depth=1), two_roads, world=mistaken).action.text == "go pantry"


def test_a_models_scores_choose_among_imagined_lines(bench):
    def policy(messages, request):
        return str(9 * ("It is shut" in messages[-1])) if "0 to 10" in messages[-1] else two_roads(messages, request)

    assert first_step(bench, Lookahead(ModelScorer(), 2, 1), policy).action.text == "go pantry"


def test_uct_spends_its_simulations_on_the_better_branch(bench):
    turns = in_turn("dance", "go pantry")
    follow = {"At pantry. It is shut.": "open pantry", "Opened pantry. You see onion.": "take onion"}
    agent = made(Mcts, simulations=3, candidates=2, depth=4, exploration=0.1)
    stage = Stage(bench, lambda messages, _: follow.get(messages[-1]) or turns(), agent=agent)
    stage.play()
    tried = [messages[1::2] for messages in stage.world.heard]
    assert tried[2:] == [["go pantry", "open pantry"], ["go pantry", "open pantry", "take onion"]]


def test_lats_searches_the_real_game_counts_it_and_reflects_on_failure(bench):
    turns = in_turn("dance", "go pantry")

    def policy(messages, _):
        if "0 to 10" in messages[-1]:
            return "9" if "pantry." in messages[-1] else "1"
        if "got nowhere" in messages[-1]:
            return "No dancing."
        return "open pantry" if "After trying dance, you thought: No dancing." in messages[-1] else turns()

    stage = Stage(bench, policy, agent=made(Lats, simulations=2, candidates=2))
    episode = stage.play()
    assert episode.steps[0].observation.text == "At pantry. It is shut."
    assert stage.world.heard == []
    # Two first moves, and the two moves to the line that the reflection suggested.
    assert agent_metrics([episode], bench.env.language)["environment_steps"] == 1 + 2 + 2
    assert any("You see onion" in messages[-1] for messages in stage.policy.heard)


@pytest.mark.parametrize(
    ("agent", "answers", "action"),
    [
        (Verifier(), ("dance", "take onion", "go sink", "go stove"), "go sink"),
        (made(Verifier, attempts=2), ("dance", "take onion", "go sink"), "dance"),
        (Verifier("rewrite"), ("dance", "sing"), "sing"),
        (Verifier("rewrite"), ("go sink", "sing"), "go sink"),
    ],
)
def test_a_verifier_replaces_only_a_draft_that_is_foreseen_to_be_futile(bench, agent, answers, action):
    assert first_step(bench, agent, in_turn(*answers)).action.text == action


def test_a_verifier_replaces_a_draft_that_is_foreseen_to_lose_though_its_reply_is_news(bench, monkeypatch):
    async def ending(self, slot, history, action, outcome):
        return Ending(done=action.text == "go sink")

    monkeypatch.setattr(Actor, "predict_ending", ending)
    assert first_step(bench, Verifier("rewrite"), in_turn("go sink", "sing")).action.text == "sing"


@pytest.mark.parametrize(("log_prob", "action"), [(-0.05, "go sink"), (-0.2, "dance")])
def test_foresight_is_shown_only_when_it_is_confident(bench, log_prob, action):
    def policy(messages, _):
        return "go sink" if "Nothing happens." in messages[-1] else "dance"

    step = first_step(bench, Foresight(tau=0.9), policy, world=lambda *_: ("Nothing happens.", log_prob))
    assert step.action.text == action


def test_a_method_with_no_room_for_its_notes_says_how_to_give_it(bench):
    with pytest.raises(UserError, match=r"Prompting\.note_tokens"):
        first_step(bench, ChainOfThought(), in_turn("x"), prompting=dataclasses.replace(PROMPTING, note_tokens=0))
