"""A policy and a world model of different sizes."""

import json
import random
import shutil
import signal

import numpy as np
import peft
import pytest
import torch
import transformers

import comap_jax
from comap_jax.backbones.revisions import check_model
from comap_jax.cli.main import main
from comap_jax.experiment import configuration
from comap_jax.models.tokenizer import Tokenizer
from tests.bench import assert_trees_close
from tests.cli.running import SMOKE, comap, finish, start, wait_until, weights
from tests.models.test_layouts import MIXTURE
from tests.models.test_pretrained import add_tokenizer, save_random


def sets(*bindings):
    return [word for binding in bindings for word in ("--set", binding)]


def checkpoint(folder, layout, seed=0, **sizes):
    save_random(folder, layout, changes={"vocab_size": 320} | sizes)
    add_tokenizer(folder, random.Random(seed))
    ends = [*Tokenizer.load(folder).stops]  # PEFT stops only where its base does.
    transformers.GenerationConfig(eos_token_id=ends).save_pretrained(folder)
    return str(folder)


def predictions(source, episode):
    return comap_jax.load_world_model(source).predict(episode.opening.text, episode.steps[0].action.text)


@pytest.mark.slow
def test_two_presets_train_resume_and_export(tmp_path):
    whole, stopped, exported = (tmp_path / name for name in ("whole", "stopped", "exported"))
    arguments = ["train", *SMOKE, *sets('Model.preset = "mini"', 'Model.world_preset = "micro"')]
    comap(*arguments, "--workdir", whole)
    process = start(*arguments, *sets("Run.checkpoint_seconds = 0", "Run.log_steps = 1"), "--workdir", stopped)
    wait_until(lambda: any(stopped.glob("checkpoints/step_0_update_?")), process)
    process.send_signal(signal.SIGTERM)
    finish(process, 143)
    comap(*arguments, "--workdir", stopped)
    before, after = weights(whole, "round_0"), weights(whole, "round_1")
    assert_trees_close(weights(stopped, "round_1"), after, 0)
    for role in after:
        assert not np.array_equal(before[role]["params"]["embedding"], after[role]["params"]["embedding"])

    assert main(["export", str(whole), "--output", str(exported)]) == 0
    loaded = (transformers.AutoModelForCausalLM.from_pretrained(exported / role) for role in ("policy", "world_model"))
    assert [model.config.hidden_size for model in loaded] == [64, 32]
    episode = next(comap_jax.episodes(whole))
    assert predictions(exported, episode) == episode.steps[0].action_prediction.text


@pytest.mark.slow
def test_lora_trains_a_mixture_beside_a_dense_world_model_and_peft_reads_both(tmp_path):
    bases = {
        "policy": checkpoint(tmp_path / "large", "qwen3_moe", **MIXTURE),
        "world_model": checkpoint(tmp_path / "small", "qwen3", hidden_size=16, num_hidden_layers=1),
    }
    models = sets(f"Model.pretrained = {bases['policy']!r}", f"Model.world_pretrained = {bases['world_model']!r}")
    budgets = ("context_length = 512", "draft_tokens = 24", "refined_tokens = 24", "prediction_tokens = 20")
    phrases = ("policy_system = ''", "world_system = ''")
    sizes = sets("Packing.row_length = 512", *(f"Prompting.{it}" for it in (*budgets, *phrases)))
    short = sets("Warmup.epochs = 1", "Warmup.demonstrations = 8", "Env.max_steps = 3")
    comap("train", *SMOKE, *models, *sizes, *short, "--workdir", run := tmp_path / "run")
    for name, options in (("adapters", []), ("merged", ["--merge"])):
        assert main(["export", str(run), "--output", str(tmp_path / name), *options]) == 0
    tokens, load = torch.arange(20)[None], transformers.AutoModelForCausalLM.from_pretrained
    for role, base in bases.items():
        assert (
            json.loads((tmp_path / "adapters" / role / "adapter_config.json").read_text())["base_model_name_or_path"]
            == base
        )
        with torch.no_grad():
            plain, merged = load(base)(tokens).logits, load(tmp_path / "merged" / role)(tokens).logits
            adapted = peft.PeftModel.from_pretrained(load(base), tmp_path / "adapters" / role)(tokens).logits
        np.testing.assert_allclose(adapted, merged, atol=1e-4)
        assert (merged - plain).abs().max() > 0.01
    episode = next(comap_jax.episodes(run))
    assert predictions(tmp_path / "adapters", episode) == episode.steps[0].action_prediction.text

    shutil.copy(tmp_path / "merged/world_model/model.safetensors", bases["world_model"])
    with pytest.raises(comap_jax.UserError, match="not those that these adapters were trained over"):
        comap_jax.load_agent(run)


def test_what_two_models_cannot_share_is_refused(tmp_path):
    with pytest.raises(comap_jax.UserError, match=r"rules out Model\.share_weights"):
        configuration.load(["smoke"], ['Model.world_preset = "mini"', "Model.share_weights = True"])
    with pytest.raises(comap_jax.UserError, match="goes with"):
        configuration.load(["alfworld_qwen3_4b"], ['Model.world_preset = "mini"'])
    one, other = (checkpoint(tmp_path / str(seed), "qwen3", seed) for seed in (0, 1))
    bindings = [f"Model.pretrained = {one!r}", f"Model.world_pretrained = {other!r}"]
    with pytest.raises(comap_jax.UserError, match="has other tokens"):
        check_model(configuration.load(["alfworld_qwen3_4b"], bindings)[0].model)
