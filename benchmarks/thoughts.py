"""Trains SmolLM2 with LoRA on a file of thoughts and actions in ETO's layout, and plays its export in transformers.

python -m benchmarks.thoughts
"""

import json
import pathlib
import subprocess
import sys
import tempfile
from typing import Any

import peft
import torch
import transformers

from benchmarks.machine import keep
from comap_jax import envs
from comap_jax.data.actions import split_reply
from comap_jax.rollout import moves

DEMONSTRATIONS, GAMES, STEPS = 40, 8, 4
SETTINGS = f"""
include "alfworld_smollm2.gin"
Env.name = "household"
Env.test_split = "test"
Env.max_steps = 2
Experiment.agent = @React()
Prompting.policy_system = "Think, and then act."
Prompting.thought_tokens = 24
Prompting.keep_thoughts = True
Prompting.prediction_tokens = 4
Prompting.context_length = 512
Packing.row_length = 512
Packing.batch_decisions = 8
Warmup.terms = [@warmup/ExpertAction()]
Warmup.demonstrations = {DEMONSTRATIONS}
Warmup.reflection_episodes = 1
Warmup.reflection_epochs = 0
Rounds.count = 0
Evaluation.dev_tasks = 1
Evaluation.test_tasks = 1
"""


def record(env: envs.Environment, task: str) -> dict[str, Any]:
    shown = moves.demonstrate(env, task, env.step_limit, 0.0, task, thinks=True)
    said = [env.language.instructions, "OK", shown.opening]
    for thought, (_, action, reply, _) in zip(shown.thoughts, shown.turns, strict=True):
        said += f"Thought: {thought}\nAction: {action}", f"Observation: {reply}"
    return {"conversations": [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(said[:-1])]}


def replies(env: envs.Environment, export: pathlib.Path) -> list[tuple[str, bool]]:
    """What the export writes in the first steps of some test games, and whether each action was admissible."""
    model = peft.AutoPeftModelForCausalLM.from_pretrained(export / "policy", dtype=torch.float32).merge_and_unload()
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(export / "policy"), []
    system = json.loads((export / "comap.json").read_text())["prompts"]["policy_system"]
    for task in (tasks := env.tasks("test"))[:: len(tasks) // GAMES][:GAMES]:
        seen, chat = env.reset(task), [{"role": "system", "content": system}]
        while not seen.done and len(chat) <= 2 * STEPS:
            chat.append({"role": "user", "content": seen.text.strip()})
            asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            ids = model.generate(**asked, do_sample=False, max_new_tokens=40)[0, asked["input_ids"].shape[1] :]
            chat.append({"role": "assistant", "content": (text := tokenizer.decode(ids, skip_special_tokens=True))})
            found.append((text, (action := split_reply(text).action) in seen.admissible))
            seen = env.step(action)
    return found


def measure(folder: pathlib.Path) -> dict[str, Any]:
    tasks = (env := envs.make("household")).tasks("train")
    (folder / "shown.json").write_text(
        json.dumps([record(env, task) for task in tasks[:: len(tasks) // DEMONSTRATIONS]])
    )
    (folder / "run.gin").write_text(f"{SETTINGS}Warmup.demonstrations_from = {str(folder / 'shown.json')!r}")
    train = ["train", "--config", folder / "run.gin", "--workdir", folder / "run"]
    for words in (train, ["export", folder / "run", "--output", folder / "export"]):
        subprocess.run([sys.executable, "-m", "comap_jax", *words], check=True, stdout=sys.stderr)
    written = replies(env, folder / "export")
    return {
        "demonstrations": DEMONSTRATIONS,
        "replies": len(written),
        "with_a_thought": sum(bool(split_reply(text).thought) for text, _ in written),
        "with_a_valid_action": sum(valid for _, valid in written),
        "first_game": [text for text, _ in written[:STEPS]],
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        keep("thoughts", measure(pathlib.Path(scratch)))
