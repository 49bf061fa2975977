import dataclasses

import pytest

from comap_jax.data.history import History
from comap_jax.evaluation.metrics import world_model_metrics
from comap_jax.objectives.term import Decision
from comap_jax.objectives.world import NextState
from comap_jax.world_models.agreement import rouge_l
from tests.scripted import PROMPTING, SOLUTION, Stage, in_turn, played

OPENED = {
    "delta": "[delta]\n+ onion in pantry\n+ pantry is open\n- pantry is shut",
    "facts": "[facts]\nat pantry\nonion in pantry\npantry is open",
}


@pytest.mark.parametrize("target", OPENED)
def test_a_structured_target_is_what_is_trained_and_scored(bench, target):
    prompting = dataclasses.replace(PROMPTING, target=target)
    episode = played(bench, *SOLUTION[:2], prompting=prompting, world=in_turn(f"[{target}]", OPENED[target]))
    _, (history, step) = History.along(Stage(bench, prompting=prompting).actor.prompts, episode)
    (example,) = NextState().examples(Decision(history, step))
    assert bench.tokenizer.decode(example.tokens[:-1]) == OPENED[target]
    assert step.observation.text == "Opened pantry. You see onion."
    scores = world_model_metrics([episode], bench.env.language)
    assert (scores["exact_match"], scores["delta_f1"]) == (0.5, 0.5)


def test_rouge_l_by_hand():
    assert rouge_l("a b c d", "b x d a y z") == pytest.approx(2 * 2 / 10)
    assert (rouge_l("", ""), rouge_l("a", "")) == (1, 0)
