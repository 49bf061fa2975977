"""Planning and practice, with a policy and a world model whose beliefs the test sets."""

import collections
import dataclasses
import functools
import math

import pytest

from comap_jax import envs
from comap_jax.agents.planner import Planner
from comap_jax.agents.policy import Decoding
from comap_jax.agents.react import React
from comap_jax.data.prompts import Prompting, Prompts
from comap_jax.envs.endings import Ending
from comap_jax.envs.pool import Pool
from comap_jax.envs.protocol import told
from comap_jax.evaluation.collected import collection_metrics
from comap_jax.models.vocabulary import train_tokenizer
from comap_jax.objectives.advantages import Advantages
from comap_jax.rollout.episodes import Actor
from comap_jax.rollout.imagination import Imagination
from comap_jax.rollout.scheduler import Scheduler
from comap_jax.sampling.requests import Completion
from tests.parts import made
from tests.scripted import Script
from tests.wires import CUTS, Wires

TASK = "blue green"
TOKENIZER = train_tokenizer(CUTS)
PROMPTS = Prompts(made(Prompting, policy_system="", world_system="", ask_ending="?"), TOKENIZER, told(""))
ACTOR = Actor(React(), PROMPTS, envs.Language(), Decoding(), 5, predict_actions=False, predicts_endings=True)


class Stubborn(Script):
    """A policy that much prefers the red wire, whatever the note says."""

    def advance(self):
        request = self.waiting.pop()
        odds = ({"cut": 1.0}, {" red": 0.9, " blue": 0.07, " green": 0.03})
        choices = [{TOKENIZER.encode(word)[0]: math.log(p) for word, p in own.items()} for own in odds]
        choices.append({TOKENIZER.end_of_turn: 0.0})
        tokens = (*request.forced, *(next(iter(own)) for own in choices[len(request.forced) :]))
        return [(request.slot, Completion(tokens, tuple(map(dict.get, choices, tokens)), 0.0, tuple(choices)))]


def believing(task, log_prob=-0.01):
    """A world model that takes the game to be this task."""

    def answer(messages, _):
        asks_ending, env = messages[-1] == "?", Wires()
        env.reset(task)
        seen = [env.step(action) for action in messages[1 : len(messages) - asks_ending : 2]][-1]
        return str(Ending.of(seen)) if asks_ending else (seen.text, log_prob)

    return answer


def run(job, world, calls=None, **terms):
    samplers = {"policy": Stubborn(TOKENIZER, None), "world_model": Script(TOKENIZER, world)}
    with Pool(functools.partial(Wires, calls=calls), 0) as pool:
        return Scheduler(samplers, pool, 1).run([lambda slot: job(slot, dataclasses.replace(ACTOR, **terms))])[0]


def play(world, calls=None, **settings):
    return run(lambda slot, actor: actor.play(slot, TASK, ""), world, calls, agent=made(Planner, React(), **settings))


def practise(world, calls=None, check=False):
    return run(lambda slot, actor: Imagination().practise(slot, actor, TASK, "", -1, check), world, calls)


def test_a_plan_wins_where_every_draft_loses_and_takes_no_other_real_step():
    episode = play(believing(TASK), calls := collections.Counter())
    assert [(step.draft.text, step.action.text, step.revised) for step in episode.steps] == [
        ("cut red", "cut blue", True),
        ("cut red", "cut green", True),
    ]
    assert episode.success and calls == {"step": 2}
    assert episode.steps[0].prediction.text == "The alarm rings."


def test_with_no_plan_it_still_avoids_an_action_that_is_foreseen_to_lose():
    assert play(believing(TASK), budget=1).success


def test_a_plan_is_dropped_when_a_reply_is_not_the_one_foreseen():
    def world(messages, request):
        """It guesses the second note wrongly, and knows better once it has read it."""
        read = any("says green" in text for text in messages)
        return believing(TASK if read else "blue red")(messages, request)

    assert [step.action.text for step in play(world).steps] == ["cut blue", "cut green"]


def test_no_line_is_followed_through_a_prediction_that_the_world_model_doubts():
    assert practise(believing(TASK, log_prob=math.log(0.4))) == []


def test_practice_takes_no_real_step_and_the_world_model_is_not_to_learn_from_it():
    (episode,) = practise(believing(TASK), calls := collections.Counter())
    assert (episode.imagined, episode.success, episode.real_steps, calls) == (True, True, 0, {})
    assert [(step.action.text, step.reward, step.priority) for step in episode.steps] == [
        ("cut blue", 0, 0),
        ("cut green", 1, 0),
    ]


def test_a_win_that_does_not_hold_up_is_not_learnt_and_its_replay_corrects_the_world_model():
    imagined, real = practise(believing("blue red"), check=True)
    assert (imagined.success, real.success, real.imagined, real.real_steps) == (False, False, False, 2)
    assert [step.observation.text for step in real.steps] == ["1 to go. The note says green.", "The alarm rings."]


@pytest.mark.parametrize(
    ("sound", "real_steps", "checked", "imagined"),
    [("111000000000", 0, 4, 12), ("110011110000", 99, 8, 12), ("110011001100", 99, 12, 12), ("110011001100", 9, 8, 8)],
)
def test_wins_are_checked_until_enough_have_held_up_or_the_real_steps_are_spent(sound, real_steps, checked, imagined):
    tasks = list(enumerate(TASK if it == "1" else "blue red" for it in sound))

    def run_all(jobs):
        return [run(lambda slot, _, job=job: job(slot), believing(TASK)) for job in jobs]

    stored = made(Imagination, checked=1 / 3, least_held_up=0.7).episodes(ACTOR, tasks, "", run_all, real_steps)
    logged = collection_metrics(stored, envs.Language(), Advantages())
    names = ("imagined_wins_checked", "imagined_wins_held_up", "imagined_episodes", "real_steps")
    assert [logged[name] for name in names] == [checked, sound[:checked].count("1"), imagined, 2 * checked]


def test_exploring_plays_unlikely_actions_and_gives_no_policy_gradient():
    collector = made(Planner, React(), exploration=1.0).collector
    steps = [
        run(lambda slot, it, n=n: it.play(slot, TASK, str(n)), believing(TASK), agent=collector).steps[0]
        for n in range(12)
    ]
    assert {step.action.text for step in steps} == set(CUTS) and all(step.overruled for step in steps)
