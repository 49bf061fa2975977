"""The recipe for pretrained models, with LoRA over a small frozen backbone, on a game with no demonstrations."""

import json
import signal

import pytest

import comap_jax
from comap_jax import envs
from comap_jax.experiment import configuration
from comap_jax.models.vocabulary import train_tokenizer
from tests.bench import assert_trees_close
from tests.cli.running import MAIN, comap, finish, start, untimed, wait_until, weights
from tests.manual import ROOT
from tests.run.test_learning import FLIPPED, assert_it_learns
from tests.wires import COLOURS, CUTS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("online")]

SETTINGS = """
include "helpdesk_smollm2"
Env.name = "tests.wires:Unaided"
Env.cuts = 1
Rounds.count = 2
Rounds.steps = 20
Rounds.tasks = 6
Rounds.group_size = 4
Rounds.reflect_every = 8
Rounds.learning_rate = 1e-3
Prompting.context_length = 256
Prompting.draft_tokens = 8
Prompting.refined_tokens = 8
Prompting.prediction_tokens = 8
Packing.row_length = 256
Packing.batch_decisions = 24
Evaluation.test_tasks = 30
Batching.slots = 12
"""
#: With no foresight to explore for it, a policy gradient needs a gentler rate, or it settles on one action.
ALONE = "Experiment.agent = @React()\nRounds.terms = [@PolicyGradient()]\nRounds.learning_rate = 3e-4\n"
#: The recipe is tested as an accelerator runs it, and the policy gradient alone as a CPU does.
ROUNDED = "Model.dtype = 'bfloat16'\n"
OPTIONS = {"environment": {"PYTHONPATH": str(ROOT)}}


def job(folder, model, settings=""):
    (folder / "game.gin").write_text(f"{SETTINGS}Model.pretrained = '{model}'\n{settings}")
    return "train", "--config", folder / "game.gin", "--workdir", folder / "run"


def trained(folder, model, settings="", script=MAIN):
    comap(*job(folder, model, settings), script=script, **OPTIONS)
    return comap_jax.summary(folder / "run")


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """Two random layers, with a token for each of the game's words."""
    import torch
    import transformers

    texts = [*CUTS, *COLOURS, "All quiet.", "The alarm rings.", "won 1", "lost", envs.Language.instructions]
    texts += configuration.load([], ["Model.pretrained = 'any'"])[0].prompting.phrases("{instructions}").values()
    tokenizer, folder = train_tokenizer(texts * 4), tmp_path_factory.mktemp("backbone")
    tokenizer.save(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    shape = transformers.Qwen3Config(vocab_size=tokenizer.size, num_hidden_layers=2, head_dim=32, **sizes)
    transformers.set_seed(0)
    model = transformers.Qwen3ForCausalLM(shape)
    torch.nn.init.normal_(model.lm_head.weight, std=0.2)  # No adapter can sharpen it.
    model.generation_config.eos_token_id = tokenizer.end_of_turn
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def whole(tmp_path_factory, backbone):
    folder = tmp_path_factory.mktemp("online")
    return folder / "run", finish(start(*job(folder, backbone, ROUNDED), **OPTIONS))[1]


def test_the_recipe_learns_with_no_expert_and_shows_each_step(whole):
    run, said = whole
    assert_it_learns(rounds := comap_jax.summary(run))
    assert [scores["step"] for scores in rounds] == [0, 20, 40] and rounds[-1]["success_rate"] > 0.9
    steps = [line for line in untimed(run) if line["event"] == "step"]
    assert [line["step"] for line in steps] == list(range(1, 41))
    assert steps[-1]["reward"] > steps[0]["reward"] and steps[-1]["world_model_loss"] < steps[0]["world_model_loss"]
    assert all(word in said for word in ("step 40/40: reward", "advantage", "invalid 0%", "entropy", "KL", "model's"))
    assert "Reward in training" in (run / "report.html").read_text()
    assert set(weights(run, "round_2")["policy"]) == {"lora", "head"}
    gaps = {line["step"]: gap for line in untimed(run) if (gap := line.get("sampler_gap/policy_gradient"))}
    assert 0 < gaps[1] < 0.1 < max(gaps.values())  # The first step's is from rounding alone, and the others lag.


def test_episodes_are_stamped_and_one_optimiser_and_schedule_span_the_rounds(whole):
    run, _ = whole
    stamps = [it.weights_step for split in ("round_1", "round_2") for it in comap_jax.episodes(run, split)]
    assert stamps == [step - bool(step % 20) for step in range(40) for _ in range(24)]
    updates = [line for line in untimed(run) if line["event"] == "train"]
    rates = [line["learning_rate"] for line in updates[3:]]
    assert rates == sorted(rates, reverse=True)
    adam = weights(run, "round_2", items=("optimizer",))["optimizer"]["policy"][1][0]
    assert adam["count"] >= 40


def test_a_run_that_is_killed_within_a_round_ends_bit_for_bit_the_same(whole, backbone, tmp_path):
    """Its game is slow at first, so that it then has a worker for each slot, and learns while it waits."""
    arguments, run = (*job(tmp_path, backbone, ROUNDED), "--set", "Run.checkpoint_seconds = 1"), tmp_path / "run"
    for shard, how, seconds in (
        ("round_1.tfrecord-00006", signal.SIGKILL, "0.1"),
        ("round_2.tfrecord-00003", signal.SIGTERM, "0"),
    ):
        process = start(*arguments, environment=OPTIONS["environment"] | {"SECONDS_A_CUT": seconds})
        wait_until(lambda: list(run.glob(f"trajectories/*-{shard}*")), process)  # noqa: B023
        process.send_signal(how)
        finish(process, -how if how == signal.SIGKILL else 143)
    assert list(run.glob("checkpoints/step_*"))
    comap(*arguments, **OPTIONS)
    assert_trees_close(weights(run, "round_2"), weights(whole[0], "round_2"), 0)
    for shard in (whole[0] / "trajectories").iterdir():
        assert (run / "trajectories" / shard.name).read_bytes() == shard.read_bytes()
    assert json.loads((run / "summary.json").read_text()) == json.loads((whole[0] / "summary.json").read_text())


def test_the_policy_gradient_alone_learns_and_fails_with_the_advantages_sign_flipped(tmp_path_factory, backbone):
    assert_it_learns(trained(folder := tmp_path_factory.mktemp("alone"), backbone, ALONE))
    first = next(line for line in untimed(folder / "run") if line["event"] == "train")
    assert first["ratio/policy_gradient"] == pytest.approx(1, abs=1e-4)
    with pytest.raises(AssertionError, match="Success went from"):
        assert_it_learns(trained(tmp_path_factory.mktemp("flipped"), backbone, ALONE, FLIPPED))


def test_a_run_with_nothing_to_learn_from_stops_and_says_why(tmp_path, backbone):
    arguments = job(tmp_path, backbone, f"{ALONE}Env.cuts = 9\nRun.patience = 3\n")
    _, said = finish(start(*arguments, **OPTIONS), status=2)
    assert "For 3 steps" in said and "nothing to learn from" in said and "step 4/" not in said
