"""Screening, with a policy that much prefers the red wire, in a game that refuses a wrong cut."""

import dataclasses
import functools
import math

import pytest

from comap_jax import envs
from comap_jax.agents.screen import Screen
from comap_jax.data.history import History
from comap_jax.envs.pool import Pool
from comap_jax.errors import UserError
from comap_jax.experiment import configuration
from comap_jax.objectives.policy import OwnAction
from comap_jax.objectives.term import Decision
from comap_jax.objectives.world import NEAR_MISSES
from comap_jax.rollout.scheduler import Scheduler
from comap_jax.run.context import RolloutContext
from tests.agents.test_planner import ACTOR, PROMPTS, TOKENIZER, Stubborn
from tests.scripted import Script
from tests.wires import CUTS, Wires

REFUSAL = "Nothing happens."


class Forgiving(Wires):
    def step(self, action):
        if action == f"cut {self.left[0]}":
            return super().step(action)
        self.calls["step"] += 1
        return envs.Observation(REFUSAL, CUTS)


def play(agent, world=None, task="green blue"):
    game = Forgiving()
    samplers = {"policy": Stubborn(TOKENIZER, None), "world_model": Script(TOKENIZER, world)}
    with Pool(lambda: game, 0) as pool:
        job = functools.partial(dataclasses.replace(ACTOR, agent=agent).play, task=task, seed="")
        return Scheduler(samplers, pool, 1).run([job])[0], game.calls["step"]


def knowing(chance):
    """A world model that knows the game, and gives a refusal this chance."""

    def answer(messages, _):
        (game := Forgiving()).reset("green blue")
        text = [game.step(action) for action in messages[1::2]][-1].text
        return text, math.log(chance) / (len(TOKENIZER.encode(text)) + 1)

    return answer


def test_drafts_that_are_foreseen_to_be_refused_are_passed_over_with_no_real_step():
    episode, steps = play(Screen(), knowing(0.9))
    assert [(it.draft.text, it.action.text, it.revised) for it in episode.steps] == [
        ("cut red", "cut green", True),
        ("cut red", "cut blue", True),
    ]
    assert episode.success and steps == 2 and episode.steps[0].prediction.text == REFUSAL


def test_a_doubted_refusal_is_tried_but_never_twice_from_the_same_beliefs():
    episode, _ = play(Screen(), knowing(0.7))
    assert [it.action.text.split()[1] for it in episode.steps] == ["red", "blue", "green", "red", "blue"]


def test_collecting_counts_its_probes_and_teaches_the_accepted_drafts_and_every_verdict():
    episode, steps = play(Screen().collector)
    assert episode.success and episode.real_steps == steps > 2
    decisions = [Decision(*pair, won=True) for pair in History.along(PROMPTS, episode)]
    taught = [TOKENIZER.decode(it.tokens[:-1]) for decision in decisions for it in OwnAction().examples(decision)]
    assert taught == ["cut green", "cut blue"] and all(step.overruled for step in episode.steps)
    refusal = PROMPTS.observation(REFUSAL).ids[0]
    verdicts = {TOKENIZER.decode(ids[:-1]): first == refusal for ids, first in episode.steps[0].extra(NEAR_MISSES)}
    assert verdicts == {"cut red": True, "cut blue": True, "cut green": False}


def test_a_game_with_no_snapshots_is_refused():
    class Bare(Wires):
        snapshot = envs.Environment.snapshot

    with pytest.raises(UserError, match="screening needs snapshots"):
        RolloutContext(configuration.load(["smoke", "screening"], [])[0], Bare)


@pytest.mark.parametrize("binding", ["Prompting.grids = True", 'Prompting.target = "delta"'])
def test_predictions_that_cannot_state_a_refusal_are_refused(binding):
    with pytest.raises(UserError, match=r"Screening reads a refusal.*Prompting\.grids"):
        configuration.load(["smoke", "screening"], [binding])
