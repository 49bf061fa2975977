import dataclasses
import random

import pytest

from comap_jax.agents.react import React
from comap_jax.agents.search import as_note
from comap_jax.data import schema
from comap_jax.data.history import History
from comap_jax.envs.shared.calls import CallLanguage
from comap_jax.envs.tau2.language import Tau2Language, say
from comap_jax.objectives import advantages
from comap_jax.objectives.policy import OwnAction, PolicyGradient
from comap_jax.objectives.world import NextState, PredictionGradient
from comap_jax.rollout.postprocessing.prediction_samples import PredictionSamples
from comap_jax.rollout.postprocessing.protocol import Setting
from comap_jax.rollout.postprocessing.selection import Selection
from comap_jax.rollout.postprocessing.synthesis import Synthesis
from tests.parts import made
from tests.scripted import SOLUTION, Stage, in_turn, played, truthful


def processed(stage, postprocessor, episode, number=1, terms=("prediction_gradient",)):
    def job(slot):
        return postprocessor.process(Setting(slot, stage.actor, "seed", number, frozenset(terms)), episode)

    return stage.run(job)


def examples(stage, term, episodes):
    rules, prompts = advantages.Advantages(), stage.actor.prompts
    pairs = zip(episodes, advantages.estimate(episodes, rules), strict=True)
    decisions = (it for pair in pairs for it in advantages.decisions(*pair, prompts, rules, random.Random(0)))
    return [example for decision in decisions for example in term.examples(decision)]


def test_a_failed_task_is_solved_in_imagination_and_only_the_policy_imitates_that(bench):
    stage, failed = Stage(bench, in_turn(*SOLUTION), agent=React()), played(bench, "dance")
    real, imagined = both = processed(stage, Synthesis(), failed)
    assert (real, imagined.imagined, imagined.success, len(stage.world.heard)) == (failed, True, True, 5)
    assert [bench.tokenizer.decode(it.tokens[:-1]) for it in examples(stage, OwnAction(), both)] == list(SOLUTION)
    assert len(examples(stage, NextState(), both)) == 1
    assert examples(stage, PolicyGradient(), both) == []


@pytest.mark.parametrize("imagined", [False, True])
def test_the_steps_of_a_success_that_did_nothing_are_not_imitated_but_are_still_predicted(bench, imagined):
    actions = (SOLUTION[0], "dance", *SOLUTION[1:])
    stage = Stage(bench, in_turn(*actions), agent=React())
    episodes = processed(stage, Synthesis(), played(bench, *(["dance"] if imagined else actions)))
    assert [bench.tokenizer.decode(it.tokens[:-1]) for it in examples(stage, OwnAction(), episodes)] == list(SOLUTION)
    assert len(examples(stage, NextState(), episodes)) == (1 if imagined else 6)


def test_nothing_is_synthesised_for_a_solved_task_or_kept_of_a_failed_dream(bench):
    stage = Stage(bench, in_turn(*SOLUTION), agent=React())
    for postprocessor, episode in (
        (Synthesis(), played(bench, *SOLUTION)),
        (made(Synthesis, steps=4), played(bench, "dance")),
    ):
        assert processed(stage, postprocessor, episode) == [episode]


@pytest.mark.parametrize(("mark", "kept"), [("9", 2), ("3", 1)])
def test_the_policy_judges_a_dream_where_the_language_cannot(bench, mark, kept):
    stage = Stage(bench, in_turn("go sink", mark), agent=React(), language=CallLanguage())
    assert len(processed(stage, made(Synthesis, steps=1), played(bench, "dance"))) == kept


def test_guesses_near_in_meaning_are_pushed_up_and_the_rest_down(bench, embedder):
    guesses = ("It will be closed. Outcome: At the pantry. It is shut!", "A dragon appears.")
    stage, hard = Stage(bench, None, in_turn(*guesses)), played(bench, "go pantry", world=in_turn("Boom."))
    (episode,) = processed(stage, made(PredictionSamples, group_size=2), hard)
    assert schema.decode(schema.encode(episode), "").steps[0].guess_rewards == (1, 0)
    found = examples(stage, PredictionGradient(), [episode])
    assert [(bench.tokenizer.decode(it.tokens[:-1]), round(it.value)) for it in found] == [
        (guesses[0], 1),
        (guesses[1], -1),
    ]
    assert processed(stage, PredictionSamples(), hard, terms=()) == [hard]


@pytest.mark.parametrize(("keep_easy", "guessed"), [(0.0, 0), (1.0, 5)])
def test_transitions_that_are_already_predicted_are_filtered_out(bench, embedder, keep_easy, guessed):
    (episode,) = processed(
        Stage(bench), made(PredictionSamples, group_size=2, keep_easy=keep_easy), played(bench, *SOLUTION)
    )
    assert sum(bool(step.guesses) for step in episode.steps) == guessed


def test_a_tools_reply_is_rewarded_by_rounded_rouge():
    assert PredictionSamples().reward(CallLanguage(), '{"id": 7, "paid": true}', '{"id": 8, "paid": true}') == 0.8


def test_a_customers_reply_is_rewarded_by_its_meaning(bench, embedder):
    real, guesses = "Yes, please cancel my order.", ("Go ahead and cancel the purchase.", "Yes, my dog is brown.")

    def rewards(action):
        episode = played(bench, "dance", world=in_turn("Boom."))
        stage = Stage(bench, None, in_turn(*guesses), language=Tau2Language())
        prompts = stage.actor.prompts
        step = dataclasses.replace(
            episode.steps[0], action=prompts.action(action), observation=prompts.observation(real)
        )
        (episode,) = processed(
            stage, made(PredictionSamples, group_size=2), dataclasses.replace(episode, steps=(step,))
        )
        return episode.steps[0].guess_rewards

    assert rewards(say("Shall I cancel it?")) == (1, 0)
    assert rewards("get_order()") == (0.2, 0.4)


@pytest.mark.parametrize(
    ("subtask", "second", "kept"),
    [
        ("Put the onion in the basket.", "open pantry", True),
        ("Book a flight to Oslo.", "open pantry", False),
        ("Put the onion in the basket.", "dance", False),
    ],
)
def test_selection_prefers_a_subtask_that_bears_on_the_task_and_wastes_no_step(bench, embedder, subtask, second, kept):
    def world(messages, request):
        return ("Boom.", -3.0) if len(messages) == 2 else truthful(messages, request)

    stage, episode = Stage(bench, None, world), played(bench, "go pantry", second, world=world)
    note = as_note(next(History.along(stage.actor.prompts, episode))[0], subtask)
    episode = dataclasses.replace(episode, steps=tuple(dataclasses.replace(it, note=note) for it in episode.steps))
    (episode,) = processed(stage, made(Selection, threshold=0.5, decay=0), episode)
    assert bool(episode.steps[0].priority) == kept


def test_selection_keeps_surprising_transitions_of_useful_subtasks_and_relaxes(bench, embedder):
    def world(messages, request):
        return ("Boom.", -3.0) if messages[-1] == "open pantry" else truthful(messages, request)

    stage = Stage(bench, None, world)

    def priorities(episode, number):
        (episode,) = processed(stage, made(Selection, threshold=0.7, decay=0.1), episode, number)
        kept = [step.priority for step in episode.steps if step.priority]
        assert [example.weight for example in examples(stage, NextState(), [episode])] == kept
        return [round(step.priority, 2) for step in episode.steps]

    won = played(bench, *SOLUTION, world=world)
    assert priorities(won, 1) == [0, 0.98, 0, 0, 0]
    lost = dataclasses.replace(won, steps=won.steps[:4], success=False)
    assert priorities(lost, 1) == [0] * 4
    assert priorities(lost, 10) == [0, 0.98, 0, 0]
