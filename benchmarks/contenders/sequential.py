"""Peer A: transformers and PEFT, one episode at a time, reading the history again on every call."""

from typing import Any

import peft
import torch
import transformers

from benchmarks.workload import Stopwatch, Workload, serve, tokens

_PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def measure(workload: Workload, repeats: int = 2) -> dict[str, Any]:
    lora = peft.LoraConfig(r=workload.rank, lora_alpha=16, target_modules=_PROJECTIONS)
    backbone = transformers.AutoModelForCausalLM.from_pretrained(workload.model, dtype=torch.float32)
    model, watch = peft.get_peft_model(backbone, lora, adapter_name="policy").eval(), Stopwatch()
    model.add_adapter("world_model", lora)
    optimizer = torch.optim.AdamW([weight for name, weight in model.named_parameters() if "lora" in name], 1e-5)

    def generate(role: str, length: int, count: int) -> None:
        model.set_adapter(role)
        prompt = torch.tensor([tokens(length)])
        sampling = {"do_sample": True, "temperature": workload.temperature, "top_k": 0} if role == "policy" else {}
        row = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=count, max_new_tokens=count, **sampling
        )
        assert row.shape[1] == length + count

    def learn(role: str, length: int, count: int) -> None:
        model.set_adapter(role)
        row = torch.tensor([tokens(length + count)])
        model(row, labels=row.masked_fill(torch.arange(length + count) < length, -100), use_cache=False).loss.backward()

    for name, work in (("collect", generate), ("train", learn)):
        with watch.time(f"{name}_warm_up"):
            work("policy", 32, 2)
        with watch.time(name, repeats):
            for call in workload.calls() * repeats:
                work(*call)
            optimizer.step()
    return watch


if __name__ == "__main__":
    serve(measure)
