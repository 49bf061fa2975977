"""Peer B: torch at its best. All episodes go in one batch, with a cache that is allocated once, kept across steps
and rewound in place. A group's opening is read once. The adapters are taken to be merged, so they cost nothing."""

from typing import Any

import torch
import transformers

from benchmarks.workload import Stopwatch, Workload, serve, tokens


class _Layer(transformers.DynamicLayer):
    """Hands out views of one buffer, where transformers' own layer would copy itself for every token."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        super().__init__()
        self.buffer, self.length = torch.zeros(2, *shape, dtype=dtype), 0

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        start, self.length = self.length, self.length + keys.shape[2]
        group = self.buffer.shape[1] // len(keys)
        for stored, new in zip(self.buffer, (keys, values), strict=True):
            stored.unflatten(0, (-1, group))[:, :, :, start : self.length] = new[:, None]
        return self.buffer[0, ::group, :, : self.length], self.buffer[1, ::group, :, : self.length]

    def get_seq_length(self) -> int:
        return self.length


class _Role:
    def __init__(self, model: Any, workload: Workload, temperature: float) -> None:
        config, branch = model.config, workload.prediction + workload.instruction + workload.refined
        length = workload.history(workload.decisions) + branch
        shape = (workload.episodes, config.num_key_value_heads, length, config.head_dim)
        self._model, self._temperature = model, temperature
        self._cache = transformers.Cache(layers=[_Layer(shape, model.dtype) for _ in range(config.num_hidden_layers)])

    def share(self, openings: torch.Tensor) -> None:
        """Reads a row for each group, into the caches of all its episodes."""
        self._model.model(openings, past_key_values=self._cache)

    def generate(self, unread: torch.Tensor, count: int) -> torch.Tensor:
        """The last token sampled is left unread."""
        sampled = []
        for _ in range(count):
            logits = self._model(unread, past_key_values=self._cache, logits_to_keep=1).logits[:, -1]
            if self._temperature:
                cumulative = torch.softmax(logits.float() / self._temperature, -1).cumsum(-1)
                unread = torch.searchsorted(cumulative, torch.rand(len(logits), 1) * cumulative[:, -1:] * 0.999999)
            else:
                unread = logits.argmax(-1, keepdim=True)
            sampled.append(unread)
        return torch.cat(sampled, 1)

    def rewind(self, length: int) -> None:
        for layer in self._cache.layers:
            layer.length = length


@torch.inference_mode()
def collect(model: Any, workload: Workload) -> Stopwatch:
    """On torch's default device. `tolist` waits for a GPU."""
    policy, world, watch = _Role(model, workload, workload.temperature), _Role(model, workload, 0.0), Stopwatch()

    def message(length: int) -> torch.Tensor:
        return torch.tensor([tokens(length, episode) for episode in range(workload.episodes)])

    with watch.time("collect_warm_up"):
        policy.generate(message(8), 2).tolist()
        policy.rewind(0)
    with watch.time("collect", workload.episodes * workload.decisions):
        news = message(workload.opening)
        if workload.group > 1:
            for role in (policy, world):
                role.share(news[:: workload.group, :-1])
            news = news[:, -1:]
        for decision in range(workload.decisions):
            draft = policy.generate(news, workload.draft)
            prediction = world.generate(torch.cat([news, draft], 1), workload.prediction)
            unread = torch.cat([draft[:, -1:], prediction, message(workload.instruction)], 1)
            policy.generate(unread, workload.refined).tolist()
            for role in (policy, world):
                role.rewind(workload.history(decision) + workload.draft)
            news = message(workload.observation)
    return watch


def measure(workload: Workload) -> dict[str, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(workload.model, dtype=torch.float32).eval()
    return collect(model, workload)


if __name__ == "__main__":
    serve(measure)
