"""The real sampler, packer and train step, over a backbone of random weights with an adapter for each role."""

import dataclasses
import functools
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.accelerator.chips import Figures, peak_memory
from benchmarks.accelerator.sizes import SMALL, Size
from benchmarks.contenders import ours
from benchmarks.scripted import Scripted
from benchmarks.workload import tokens
from comap_jax import compilation
from comap_jax.api import runtime
from comap_jax.backbones.backbone import Backbone
from comap_jax.backbones.settings import Model
from comap_jax.data.episode import Episode, Step, Text
from comap_jax.data.packing import Packing, pack
from comap_jax.data.prompts import Prompts
from comap_jax.data.rows import Example
from comap_jax.distributed import sharding
from comap_jax.envs.protocol import told
from comap_jax.evaluation.collected import sampling_speed
from comap_jax.experiment.sections import Env
from comap_jax.experiment.settings import Experiment
from comap_jax.models import qwen3
from comap_jax.models.config import Lora, preset
from comap_jax.models.roles import POLICY, ROLES, WORLD_MODEL, Weights
from comap_jax.objectives import formulas
from comap_jax.objectives.objective import summed_losses
from comap_jax.objectives.term import Decision, Scores, Term
from comap_jax.run.context import RolloutContext
from comap_jax.sampling.requests import Request
from comap_jax.sampling.sampler import Batching
from comap_jax.training import meter
from comap_jax.training.trainer import Trainer

#: The mean gap, in nats, that bfloat16 may leave between two ways of computing a token's log-probability.
_TOLERANCE = 0.05


class _Random(Backbone):
    def _load(self, dtype: jax.typing.DTypeLike, mesh: jax.sharding.Mesh) -> qwen3.Variables:
        """With the usual scales, tied embeddings would make each token predict itself for certain."""

        def draw(key: jax.Array) -> qwen3.Variables:
            params = qwen3.initial_variables(self.model, key)["params"]
            params["embedding"] /= self.model.shape.width**0.5
            params["final_norm"] = jax.tree.map(jnp.ones_like, params["final_norm"])
            return {"params": jax.tree.map(lambda x: x.astype(dtype), params)}

        return jax.jit(draw, out_shardings=sharding.of_weights(self.frozen_shapes, mesh))(jax.random.key(0))

    def adapters(self) -> Weights:
        """Unlike fresh ones, they change the output, and differ between the roles."""
        rng = np.random.default_rng(0)

        def draw(x: jax.ShapeDtypeStruct) -> np.ndarray:
            return rng.normal(0, 0.2 / max(x.shape[-2:], default=1) ** 0.25, x.shape).astype(x.dtype)

        return sharding.place({role: jax.tree.map(draw, self.shapes) for role in ROLES}, self.mesh)


def _set_up(size: Size) -> tuple[Experiment, Prompts, _Random]:
    runtime.start()
    if jax.default_backend() == "cpu" and size != SMALL:
        raise RuntimeError("JAX finds no GPU or TPU.")
    workload, shape = size.workload, dataclasses.replace(preset(size.workload.model), vocabulary=size.vocabulary)
    experiment = dataclasses.replace(
        ours.experiment_of(workload, True, workload.episodes, Env(max_steps=workload.decisions, workers=0)),
        model=Model("random weights", lora=Lora(workload.rank, dropout=0.0), dtype="bfloat16"),
        batching=Batching(workload.episodes, workload.episodes, 32, min(workload.episodes, 64)),
        packing=Packing(size.row_lengths[0], batch_decisions=48),
    )
    tokenizer = ours.numbered_words(shape.vocabulary)
    backbone = _Random(experiment.model, tokenizer, experiment.mesh.build(), shape)
    return experiment, Prompts(experiment.prompting, tokenizer, told("")), backbone


@dataclasses.dataclass(frozen=True)
class _Gap(Term):
    role = POLICY

    def examples(self, decision: Decision) -> Iterator[Example]:
        return iter(())

    def loss(self, scores: Scores) -> formulas.Losses:
        return jnp.abs(formulas.cross_entropy(scores.tempered_logits, scores.targets.token) + scores.targets.log_prob)


def log_probabilities(size: Size) -> Figures:
    """The policy writes branches of two trunks through the paged cache, and training scores them in packed trees.

    The world model's adapters score them too, which shows how large the gap of a real fault would be.
    """
    (experiment, _, backbone), workload, term = _set_up(size), size.workload, _Gap()
    weights, count = backbone.adapters(), min(workload.episodes, 16)
    prompts = [(tuple(tokens(workload.opening, i % 2)), tuple(tokens(workload.draft, i + 2))) for i in range(count)]
    sampler = backbone.samplers(weights, experiment.batching, experiment.prompting.sampling_length)[POLICY]
    for slot, (trunk, branch) in enumerate(prompts):
        sampler.submit(Request(slot, trunk + branch, workload.prediction, temperature=0.7, seed=str(slot), role=POLICY))
    examples = []
    while len(examples) < count:
        for slot, sample in sampler.advance():
            example = Example(prompts[slot], sample.tokens, log_probs=sample.log_probs, temperature=0.7)
            examples.append((term.name, example))
    del sampler

    layout, shards = {POLICY: {term.name: False}}, sharding.row_shards(backbone.mesh)
    (batch,) = pack([[examples]], layout, dataclasses.replace(experiment.packing, batch_decisions=2), shards)
    rows, scored = jax.tree.map(lambda x: x[0], batch[POLICY]), count * workload.prediction
    assert rows.targets[term.name].weight.sum() == scored
    score = jax.jit(functools.partial(summed_losses, backbone.model, [term]))
    gap, wrong = (
        float(score(backbone.frozen, weights[role], {}, rows, jax.random.key(0))[term.name][0]) / scored
        for role in (POLICY, WORLD_MODEL)
    )
    yield {"tokens": scored, "attention": backbone.model.execution.attention}
    yield {"mean_gap": gap, "mean_gap_with_the_wrong_adapters": wrong} | peak_memory()
    if not gap < min(_TOLERANCE, wrong / 3):
        yield {"status": "wrong"}


def collect(size: Size) -> Figures:
    (experiment, prompts, backbone), workload, began = _set_up(size), size.workload, time.perf_counter()
    weights, prompts.tokenizer.stops = backbone.adapters(), frozenset()  # Every length is forced.
    with RolloutContext(experiment, functools.partial(Scripted, workload)) as context:
        actor = dataclasses.replace(context.actor(prompts), predict_actions=False)

        def play(episodes: int, steps: int) -> dict[str, float]:
            one, scheduler = dataclasses.replace(actor, max_steps=steps).play, context.scheduler(backbone, weights)
            compiled = compilation.count()
            played = scheduler.run([functools.partial(one, task=str(i), seed=str(i)) for i in range(episodes)])
            figures = sampling_speed(scheduler, sum(len(episode.steps) for episode in played))
            figures["timed_seconds"] = figures.pop("seconds")
            return figures | {"compilations_while_timed": compilation.count() - compiled}

        for episodes in (1, workload.episodes):  # A call of few lanes is a program of its own.
            play(episodes, 1)
        yield {"warm_up_seconds": time.perf_counter() - began}
        yield play(workload.episodes, workload.decisions) | peak_memory()


def train(size: Size) -> Figures:
    """Packing is timed too."""
    (experiment, prompts, backbone), workload, began = _set_up(size), size.workload, time.perf_counter()
    trainer = Trainer(backbone.model, ours.OBJECTIVE, experiment.optimizer.build())
    state, shards = trainer.start(backbone.adapters(), {}), sharding.row_shards(backbone.mesh)

    def episode(number: int) -> Episode:
        def message(name: str, step: int = 0) -> Text:
            return Text("", tuple(tokens(getattr(workload, name), (name, number, step))))

        names = ("draft", "prediction", "refined", "observation")
        steps = ({name: message(name, step) for name in names} for step in range(workload.decisions))
        return Episode("", message("opening"), tuple(Step(own["draft"], **own) for own in steps))

    episodes = list(map(episode, range(workload.trained_episodes)))
    for batch in ours.batches_of(episodes[:1], prompts, experiment.packing, shards):
        state, _ = jax.block_until_ready(trainer.step(state, backbone.frozen, batch, 1e-5, 0))
    yield {"attention": backbone.model.execution.attention, "warm_up_seconds": time.perf_counter() - began}

    compiled, began, steps = compilation.count(), time.perf_counter(), []
    for batch in ours.batches_of(episodes, prompts, experiment.packing, shards):
        state, metrics = trainer.step(state, backbone.frozen, batch, 1e-5, 0)
        steps.append(metrics | meter.batch_work(backbone.model, batch))
    steps, seconds, compiled = jax.device_get(steps), time.perf_counter() - began, compilation.count() - compiled
    real, padding, flops, skipped = (
        float(sum(step[name] for step in steps)) for name in ("tokens", "padding", "flops", "skipped")
    )
    yield meter.rates(backbone.model, seconds, real, len(episodes) * workload.decisions, flops) | peak_memory()
    yield {"timed_seconds": seconds, "compilations_while_timed": compiled, "padding_share": padding / (padding + real)}
    if skipped:
        yield {"status": "wrong", "steps_that_were_not_finite": skipped}
