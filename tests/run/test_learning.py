"""Whole runs, which fail if the agent does not learn. The game's expert guesses, so the warm-up teaches no skill."""

import json

import pytest

import comap_jax
from tests.cli.running import MAIN, SMOKE, comap
from tests.manual import ROOT

pytestmark = pytest.mark.slow

SETTINGS = """
Env.name = "tests.wires:Misled"
Env.cuts = 1
Env.workers = 0
Experiment.agent = @React()
Warmup.terms = [@warmup/ExpertAction(), @warmup/NextState(), @warmup/RewardAndEnd()]
Warmup.demonstrations = 256
Warmup.mistake_rate = 0.0
Warmup.epochs = 12
Warmup.reflection_learning_rate = 0.0
Prompting.context_length = 128
Packing.row_length = 128
Packing.batch_decisions = 16
Rounds.terms = [@PolicyGradient()]
Rounds.count = 4
Rounds.real_steps = 480
Rounds.group_size = 8
Rounds.learning_rate = 2e-3
Evaluation.dev_tasks = 60
Evaluation.test_tasks = 60
Evaluation.audit_episodes = 0
"""
FLIPPED = f"""
from comap_jax.objectives import advantages
standardise = advantages.standardise
advantages.standardise = lambda values, divide: [-value for value in standardise(values, divide)]
{MAIN}"""


def trained(folder, settings, script=MAIN):
    (folder / "game.gin").write_text(SETTINGS + settings)
    arguments = ("train", *SMOKE, "--config", folder / "game.gin", "--workdir", folder / "run")
    comap(*arguments, script=script, environment={"PYTHONPATH": str(ROOT)})
    return comap_jax.summary(folder / "run")


def assert_it_learns(rounds):
    first, *_, last = (scores.get("without_reflection", scores)["success_rate"] for scores in rounds)
    assert first < 0.6 and last > 0.9, f"Success went from {first} to {last}."


def test_the_policy_gradient_teaches_the_game_within_its_budget_of_real_steps(tmp_path):
    assert_it_learns(rounds := trained(tmp_path, ""))
    assert rounds[2]["real_steps"] - rounds[1]["real_steps"] == pytest.approx(480, abs=16)
    lines = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    entropies = [line["entropy/policy_gradient"] for line in lines if "entropy/policy_gradient" in line]
    assert entropies[0] > entropies[-1]


def test_that_fails_with_the_advantages_sign_flipped_and_the_run_says_so(tmp_path):
    rounds = trained(tmp_path, "", FLIPPED)
    with pytest.raises(AssertionError, match="Success went from"):
        assert_it_learns(rounds)
    assert "The policy has collapsed" in (tmp_path / "run" / "report.html").read_text()


def test_practice_inside_the_world_model_teaches_the_game_with_no_policy_gradient(tmp_path):
    settings = """
include "imagination.gin"
Planner.fallback = @React()
Planner.budget = 6
Rounds.terms = [@ImaginedAction(), @NextState(), @RewardAndEnd()]
Rounds.count = 2
Rounds.learning_rate = 5e-3
Rounds.world_rate_scale = 0.1
Rounds.world_replay = 128
Imagination.openings = 384
"""
    assert_it_learns(rounds := trained(tmp_path, settings))
    assert rounds[-1]["imagination"]["wins_held_up"] == rounds[-1]["imagination"]["wins_checked"] > 0
    assert rounds[-1]["world_model"]["end_f1"] == 1

    # The world model is now a game of its own, with no hand-written judge of success.
    imagined = comap_jax.ImaginedEnvironment(tmp_path / "run")
    colour = imagined.reset("test/0").text
    seen = imagined.step(f"cut {colour}")
    assert (seen.text, seen.reward, seen.done, seen.success) == ("All quiet.", 1, True, True)
