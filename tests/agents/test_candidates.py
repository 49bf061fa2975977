"""COMAP's test of what replaces a draft, with a policy that prefers the red wire even when it has reflected."""

import collections
import dataclasses
import functools

import pytest

from comap_jax.agents.comap import Comap
from comap_jax.envs.pool import Pool
from comap_jax.experiment import configuration
from comap_jax.rollout.scheduler import Scheduler
from tests.agents.test_planner import ACTOR, TASK, TOKENIZER, Stubborn, believing
from tests.scripted import Script
from tests.wires import Wires


class Wary(Stubborn):
    """Its head gives p = 1 if it is shown the alarm, and otherwise 0."""

    def advance(self):
        alarmed = "alarm" in TOKENIZER.decode(self.waiting[-1].prompt)
        return [(slot, dataclasses.replace(answer, p=float(alarmed))) for slot, answer in super().advance()]


def played(agent, world):
    samplers, calls = {"policy": Wary(TOKENIZER, None), "world_model": Script(TOKENIZER, world)}, collections.Counter()
    with Pool(functools.partial(Wires, calls=calls), 0) as pool:
        job = functools.partial(dataclasses.replace(ACTOR, agent=agent).play, task=TASK, seed="")
        (episode,) = Scheduler(samplers, pool, 1).run([job])
    assert calls == {"step": len(episode.steps)}
    return [(step.refined.text, step.action.text, step.revised) for step in episode.steps]


def test_a_refined_action_that_fails_the_drafts_test_gives_way_to_the_likeliest_that_passes():
    assert played(Comap(candidates=3), believing(TASK)) == [
        ("cut red", "cut blue", True),
        ("cut red", "cut green", True),
    ]


def test_no_more_drafts_are_tested_than_its_candidates():
    assert played(Comap(candidates=2), believing(TASK))[1] == ("cut red", "cut red", False)


@pytest.mark.parametrize(
    ("agent", "world"),
    [
        (Comap(), believing(TASK)),
        (Comap(candidates=3).collector, believing(TASK)),
        (Comap(candidates=3), lambda *_: "The alarm rings."),
    ],
)
def test_the_gate_decides_alone_with_no_candidates_while_collecting_and_if_none_passes(agent, world):
    assert played(agent, world) == [("cut red", "cut red", False)]


@pytest.mark.parametrize(
    ("configs", "candidates"),
    [(["quickstart"], 8), (["helpdesk_smollm2"], 8), (["paper"], 0), (["alfworld_qwen3_4b", "authors"], 0)],
)
def test_both_recipes_test_candidates_and_the_published_ones_do_not(configs, candidates):
    experiment = configuration.load(configs, [])[0]
    assert (experiment.agent.candidates, experiment.collector_of(1).candidates) == (candidates, 0)
