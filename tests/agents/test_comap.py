import asyncio
import dataclasses
import functools
import math

import pytest

from comap_jax.agents.agent import Turn
from comap_jax.agents.comap import Comap
from comap_jax.agents.policy import Decoding, Policy
from comap_jax.data.actions import parse_action
from comap_jax.data.history import History
from comap_jax.sampling.requests import Completion
from comap_jax.world_models.protocol import PredictionContext
from comap_jax.world_models.trained import TrainedWorldModel


def decide(bench, p, q, refined, explore=False, tau_c=0.0, listed=()):
    """One decision over models whose answers are set."""
    texts = iter(["go sink", "At sink.", "", refined])

    async def generate(**_):
        ids = (*bench.tokenizer.encode(next(texts)), bench.tokenizer.end_of_turn)
        return Completion(ids, (math.log(q),) * len(ids), p)

    models = (
        Policy(generate, Decoding(), "seed"),
        functools.partial(TrainedWorldModel().predict, PredictionContext(generate)),
    )
    history = History(bench.prompts, (1,)).listing(listed)
    return asyncio.run(Comap(0.5, 0.6, tau_c).decide(Turn(history, *models, bench.env.language, explore)))


@pytest.mark.parametrize(
    ("p", "q", "refined", "executed"),
    [
        (0.9, 0.9, "go stove", "go stove"),
        (0.5, 0.9, "go stove", "go sink"),
        (0.9, 0.55, "go stove", "go sink"),
        (0.9, 0.9, "Go  Sink", "go sink"),
    ],
)
def test_the_action_gate_needs_p_and_q_and_a_different_action(bench, p, q, refined, executed):
    step = decide(bench, p, q, refined, explore=True)
    assert (step.action.text, step.revised) == (executed, executed != "go sink")
    assert (step.p, step.q, step.refined.text) == (p, pytest.approx(q), refined)


@pytest.mark.parametrize(("chance", "executed"), [(0.4, "go sink"), (0.7, "go stove")])
def test_a_listed_action_is_as_sure_as_its_choice_however_it_is_spelt(bench, monkeypatch, chance, executed):
    async def choose(self, history, prompt, purpose):
        action = history.prompts.listed("go sink" if purpose == "draft" else "go stove")
        return dataclasses.replace(action, log_probs=(math.log(chance),) + (0.0,) * (len(action.ids) - 1))

    monkeypatch.setattr(Policy, "_choose", choose)
    step = decide(bench, 0.9, 0.9, "", listed=("go sink", "go stove"))
    assert (step.action.text, step.q) == (executed, pytest.approx(chance))


def test_nothing_is_generated_when_p_is_low(bench):
    assert not decide(bench, 0.2, 0.9, "go stove").refined


@pytest.mark.parametrize(
    "written",
    [
        "look",
        " look\nThen more.",
        "Thought: an action: maybe.\nAction: look",
        "<think>Action: no</think>\n`look`",
        "**Action:** look",
        "> look",
        "Thought: hm.\nAction:\n```\nlook\n```",
        "I will do this:\n```text\nlook\n```\nThat is all.",
        "```look```",
        "```\nThought: hm.\nAction: look\n```",
        "<think>Hm.</think><action>look</action>",
        "My action: wait.\n<ANSWER>\nlook\n</ANSWER>",
        "Thought 2: hm.\nAction 2: look",
        "So I play \\boxed{look}.",
    ],
)
def test_the_command_is_found_with_or_without_thinking(written):
    assert parse_action(written) == "look"


@pytest.mark.parametrize("command", ['say {"text": "use ```ls``` here"}', "answer \\boxed{3}"])
def test_what_a_command_quotes_is_not_unwrapped(command):
    assert parse_action(f"Action: {command}") == command


def test_an_unfinished_thought_is_no_command():
    assert parse_action("<think>go north") == parse_action("") == ""


@pytest.mark.parametrize(("tau_c", "executed"), [(0.85, "go stove"), (0.95, "go sink")])
def test_a_prediction_revises_only_if_it_is_confident(bench, tau_c, executed):
    assert decide(bench, 0.9, 0.9, "go stove", tau_c=tau_c).action.text == executed
