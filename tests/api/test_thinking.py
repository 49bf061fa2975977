"""A whole run with thinking on, from a file of thoughts and actions to an export that transformers runs."""

import json
import re

import pytest

import comap_jax
from comap_jax.api import trained
from comap_jax.models.vocabulary import train_tokenizer
from comap_jax.rollout import moves
from tests.cli.running import SMOKE, comap
from tests.conftest import qwen3_template
from tests.manual import ROOT
from tests.wires import CUTS, Wires

torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
SETTINGS = """
include "thinking.gin"
Env.name = "tests.wires:Wires"
Env.cuts = 1
Env.workers = 0
Optimizer.name = "muon"
Prompting.policy_system = ""
Prompting.world_system = ""
Prompting.context_length = 256
Packing.row_length = 256
Packing.batch_decisions = 32
Experiment.agent = @React()
Prompting.thought_tokens = 12
Prompting.draft_tokens = 6
Prompting.prediction_tokens = 4
Warmup.terms = [@warmup/ExpertAction()]
Warmup.demonstrations = 64
Warmup.epochs = 48
Warmup.learning_rate = 1e-2
Warmup.reflection_epochs = 0
Decoding.temperature = 1.3
Rounds.terms = [@PolicyGradient()]
Rounds.tasks = 16
Rounds.replay = 0
Rounds.learning_rate = 1e-4
Run.log_steps = 1
Evaluation.audit_episodes = 0
"""


def in_etos_layout(shown):
    said = ["Cut the wire that the note names.", "OK", shown.opening]
    for _, action, reply, _ in shown.turns:
        said += f"Thought: The note says {action.split()[1]}.\nAction: {action}", f"Observation: {reply}"
    return {"conversations": [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(said[:-1])]}


def random_qwen3(folder, texts):
    wrapped = train_tokenizer([word for text in texts for word in re.findall(r" ?\w+|.", text)]).wrapped
    wrapped.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    wrapped.add_tokens(["<think>", "</think>"])
    wrapped.chat_template = qwen3_template("qwen3")
    wrapped.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    shape = transformers.Qwen3Config(vocab_size=len(wrapped), num_hidden_layers=2, head_dim=32, **sizes)
    shape.eos_token_id = wrapped.eos_token_id
    transformers.set_seed(0)
    model = transformers.Qwen3ForCausalLM(shape)
    torch.nn.init.normal_(model.lm_head.weight, std=0.2)  # No adapter can sharpen it.
    model.save_pretrained(folder)


@pytest.mark.slow
def test_a_lora_run_learns_to_think_and_its_ratios_start_at_one(tmp_path):
    records = [in_etos_layout(moves.demonstrate(Wires(1), f"train/{index}", 5, 0.0, "")) for index in range(64)]
    (tmp_path / "shown.json").write_text(json.dumps(records))
    random_qwen3(
        tmp_path / "base",
        ["user", "assistant", "cut", *(it["value"] for one in records for it in one["conversations"])],
    )
    places = f"Model.pretrained = '{tmp_path}/base'\nWarmup.demonstrations_from = '{tmp_path}/shown.json'"
    (tmp_path / "game.gin").write_text(SETTINGS + places)
    run, ours = tmp_path / "run", {"PYTHONPATH": str(ROOT)}
    comap("train", *SMOKE, "--config", tmp_path / "game.gin", "--workdir", run, environment=ours)

    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    first = next(line for line in lines if "ratio/policy_gradient" in line)
    assert first["part"] == 1
    assert (first["ratio/policy_gradient"], first["kl/policy_gradient"]) == pytest.approx((1, 0), abs=1e-5)
    thinking = trained.load(run).prompts.thinking
    drafts = [step.draft for episode in comap_jax.episodes(run, "round_1") for step in episode.steps]
    assert {thinking.ran_out(draft.ids) for draft in drafts} == {True, False}

    comap("export", run, "--output", tmp_path / "out", environment=ours)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out/policy")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out/policy")
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": Wires().reset("blue").text}], add_generation_prompt=True, return_tensors="pt"
    )
    written = tokenizer.decode(
        model.generate(**asked, do_sample=False, max_new_tokens=24)[0, asked["input_ids"].shape[1] :]
    )
    thought = re.fullmatch(r"<think>\nThe note says \w+\.\n</think>\n\n(.+)<\|im_end\|>", written)
    assert thought and thought[1] in CUTS, written
    assert "enable_thinking=True" in (tmp_path / "out/policy/README.md").read_text()
