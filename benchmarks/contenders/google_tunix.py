"""Peer C: Tunix's sampler and LoRA trainer, on a model of the same shape. It runs in an environment of its own.

Its sampler keeps no cache between calls, and its trainer scores causal rows, so both read the history again.
"""

from typing import Any

import jax
import numpy as np
import optax
import qwix
from flax import nnx
from tunix.generate import sampler
from tunix.models.llama3 import model as llama
from tunix.sft import peft_trainer

from benchmarks.workload import Stopwatch, Workload, serve, tokens


class _Numbers:
    """A tokenizer for texts that are lists of ids. Its end token is no id, so every length is forced."""

    def encode(self, text: str) -> list[int]:
        return list(map(int, text.split()))

    def decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))

    def bos_id(self) -> int:
        return 0

    def pad_id(self) -> int:
        return -2

    def eos_id(self) -> int:
        return -1


def _model(shape: dict[str, Any], rank: int) -> nnx.Module:
    sizes = (shape[name] for name in ("layers", "vocabulary", "width", "mlp_width", "heads", "head_dim", "kv_heads"))
    config = llama.ModelConfig(*sizes, shape["rope_theta"], shape["norm_epsilon"], weight_tying=True)
    base = llama.Llama3(config, rngs=nnx.Rngs(0))
    provider = qwix.LoraProvider(module_path=".*(q|k|v|o|gate|up|down)_proj", rank=rank, alpha=16.0)
    return qwix.apply_lora_to_model(base, provider, **base.get_model_input(), rngs=nnx.Rngs(0))


def _inputs(batch: peft_trainer.TrainingInput) -> dict[str, Any]:
    length = batch.input_tokens.shape[1]
    layout = {"positions": np.arange(length)[None], "attention_mask": np.tri(length, dtype=bool)[None]}
    return {"input_tokens": batch.input_tokens, "input_mask": batch.input_mask, **layout}


def measure(workload: Workload, architecture: dict[str, Any], batch: int = 8, repeats: int = 2) -> dict[str, Any]:
    watch, calls = Stopwatch(), workload.calls()
    # One shape serves all three calls, as Tunix's users would have it. It is their mean, so padding costs nothing.
    length = sum(call[1] for call in calls) // len(calls)
    count = sum(call[2] for call in calls) // len(calls)
    with jax.set_mesh(jax.make_mesh((1, 1), ("fsdp", "tp"), (jax.sharding.AxisType.Auto,) * 2)):
        model = _model(architecture, workload.rank)
        cache = sampler.CacheConfig(
            length + count, *(architecture[name] for name in ("layers", "kv_heads", "head_dim"))
        )
        generate = sampler.Sampler(model, _Numbers(), cache)
        prompts = [_Numbers().decode(tokens(length, index)) for index in range(batch)]
        for name, per in (("collect_warm_up", 1), ("collect", batch / len(calls))):
            with watch.time(name, per):
                output = generate(prompts, count, max_prompt_length=length, temperature=workload.temperature, top_p=1.0)
            assert all(len(row) == count for row in output.tokens)

        config = peft_trainer.TrainingConfig(eval_every_n_steps=10**9, pbar_description=None)
        trainer = peft_trainer.PeftTrainer(model, optax.adamw(1e-5), config).with_gen_model_input_fn(_inputs)
        row = peft_trainer.TrainingInput(np.array([tokens(length + count)]), np.arange(length + count)[None] >= length)
        for name, rows, per in (("train_warm_up", 2, 1), ("train", repeats * len(calls), repeats)):
            with watch.time(name, per):
                trainer.train([row] * (trainer.iter_steps + rows))
                jax.block_until_ready(nnx.state(model))
        assert trainer.train_steps == 2 + repeats * len(calls)
    return watch


if __name__ == "__main__":
    serve(measure)
