"""TRL's GRPOTrainer, for `benchmarks.online`. Its arguments are a seed and a count of steps.

It has the help that we have. It plays the same tasks, samples among the listed actions with one pass for a whole group,
and reads no token after the choice. It scores a choice among the whole vocabulary, which gives the same gradient: a
group has one prompt, and its advantages sum to zero.
"""

import json
import statistics
import sys
import tempfile
import time
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from benchmarks import routing
from comap_jax.envs.helpdesk.words import TEAMS


def main(seed: int, steps: int) -> dict[str, Any]:
    transformers.set_seed(seed)
    tokenizer, game = transformers.AutoTokenizer.from_pretrained(routing.MODEL), routing.Routing()
    model = transformers.AutoModelForCausalLM.from_pretrained(routing.MODEL, dtype=torch.float32)
    teams = {tokenizer.encode(team)[0]: team for team in TEAMS}
    assert len(teams) == len(TEAMS)
    unlisted = torch.full((model.config.vocab_size,), -1e4).index_fill(0, torch.tensor(list(teams)), 0)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + unlisted)
    rewards, ends = list[float](), list[float]()

    def prompt(task: str) -> list[int]:
        said = {"system": game.language.instructions, "user": game.reset(task).text}
        messages = [{"role": role, "content": content} for role, content in said.items()]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def roll_out(_: list[str], trainer: Any) -> dict[str, Any]:
        tasks, played = routing.tasks_of(seed, len(rewards)), []
        batch = tokenizer.pad({"input_ids": list(map(prompt, tasks))}, padding_side="left", return_tensors="pt")
        with torch.no_grad():
            chances = trainer.model(**batch, logits_to_keep=1).logits[:, -1].softmax(-1)
        for task, own in zip(tasks, chances, strict=True):
            for token in torch.multinomial(own, routing.GROUP_SIZE, replacement=True).tolist():
                played.append((prompt(task), [token], [own[token].log().item()], game.step(teams[token]).reward))
        rewards.append(statistics.fmean(reward for *_, reward in played))
        names = ("prompt_ids", "completion_ids", "logprobs", "earned")
        return dict(zip(names, map(list, zip(*played, strict=True)), strict=True))

    def reward(earned: list[float], **_: Any) -> list[float]:
        return earned

    class Stopwatch(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.time())

    with tempfile.TemporaryDirectory() as folder:
        settings = trl.GRPOConfig(
            folder,
            max_steps=steps,
            per_device_train_batch_size=routing.TASKS * routing.GROUP_SIZE,
            num_generations=routing.GROUP_SIZE,
            learning_rate=routing.LEARNING_RATE,
            lr_scheduler_type="constant",
            loss_type="grpo",
            seed=seed,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trl.GRPOTrainer(
            model,
            reward,
            settings,
            datasets.Dataset.from_dict({"prompt": [str(index) for index in range(routing.TASKS * steps)]}),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=routing.RANK, lora_alpha=routing.ALPHA, target_modules="all-linear"),
            rollout_func=roll_out,
            callbacks=[Stopwatch()],
        ).train()
    return {"version": trl.__version__, "rewards": rewards, "seconds": ends}


if __name__ == "__main__":
    print(json.dumps(main(*map(json.loads, sys.argv[1:]))))
