"""comap_jax, through its real scheduler, sampler, packer and step."""

import dataclasses
import functools
import random
import resource
from collections.abc import Sequence
from typing import Any

import jax
import tokenizers
import transformers

from benchmarks.scripted import Scripted, words
from benchmarks.workload import Stopwatch, Workload, serve, tokens
from comap_jax.agents.comap import Comap
from comap_jax.agents.react import React
from comap_jax.api import runtime
from comap_jax.backbones.backbone import Backbone
from comap_jax.backbones.settings import Model
from comap_jax.data.episode import Episode, Step, Text
from comap_jax.data.packing import Packing, pack
from comap_jax.data.prompts import Prompting, Prompts
from comap_jax.data.rows import Batch
from comap_jax.envs.protocol import told
from comap_jax.experiment.sections import Env, Evaluation
from comap_jax.experiment.settings import Experiment
from comap_jax.models.config import PRESETS, Lora
from comap_jax.models.roles import POLICY, ROLES
from comap_jax.models.tokenizer import Tokenizer
from comap_jax.objectives import advantages
from comap_jax.objectives.objective import Objective
from comap_jax.objectives.policy import ExpertAction, RefinedAction
from comap_jax.objectives.world import NextState
from comap_jax.run.context import RolloutContext
from comap_jax.sampling.sampler import Batching
from comap_jax.settable import fixing
from comap_jax.training.trainer import Trainer

OBJECTIVE = Objective((ExpertAction(1.0), fixing(RefinedAction(), revisions_only=False), NextState()))


def numbered_words(size: int) -> Tokenizer:
    """A word for each id."""
    vocabulary = {"<|end|>": 0} | {f"w{index}": index for index in range(1, size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w1"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=template
    )
    return Tokenizer(wrapped)


def experiment_of(workload: Workload, foresight: bool, slots: int, env: Env) -> Experiment:
    pretrained = workload.model not in PRESETS
    model = Model(workload.model, lora=Lora(workload.rank, dropout=0.0)) if pretrained else Model(preset=workload.model)
    # The template's one-token separators are counted within the instruction and the observation.
    prompting = Prompting(
        context_length=workload.history(max(8, workload.decisions) + 4),
        draft_tokens=workload.draft,
        prediction_tokens=workload.prediction,
        refined_tokens=workload.refined,
        policy_system="",
        world_system="",
        before_future="",
        ask_refined=words(tokens(workload.instruction - 2, "instruction")),
    )
    return Experiment(
        agent=Comap(tau_p=0.0, tau_q=1.0) if foresight else React(),
        env=env,
        model=dataclasses.replace(model, rematerialise="elementwise"),
        prompting=prompting,
        evaluation=Evaluation(temperature=workload.temperature, top_p=1.0),
        # Pieces of 18 tokens waste little of a 36-token message.
        batching=Batching(slots, lanes=min(slots, 32), prefill_length=18, prefill_lanes=min(slots, 16)),
        packing=Packing(row_length=1856, batch_decisions=24),
    )


def batches_of(episodes: Sequence[Episode], prompts: Prompts, packing: Packing, devices: int = 1) -> list[Batch]:
    def labelled(step: Step) -> Step:
        """The draft's last token becomes the stop token that a real one ends with."""
        draft = Text("", (*step.draft.ids[:-1], prompts.tokenizer.end_of_turn))
        return dataclasses.replace(step, draft=draft, action=draft, expert=draft, target=step.refined, repeated=False)

    def examples(episode: Episode) -> list[Any]:
        steps = tuple(map(labelled, episode.steps))
        episode, no_advantage = dataclasses.replace(episode, steps=steps), [0.0] * len(steps)
        return list(
            map(
                OBJECTIVE.examples,
                advantages.decisions(episode, no_advantage, prompts, advantages.Advantages(), random.Random(0)),
            )
        )

    return list(pack(map(examples, episodes), OBJECTIVE.layout, packing, devices))


def measure(workload: Workload, foresight: bool = True, train: bool = True, slots: int | None = None) -> dict[str, Any]:
    runtime.start()
    env = Env(max_steps=workload.decisions)
    experiment, watch = experiment_of(workload, foresight, slots or workload.episodes, env), Stopwatch()
    tokenizer, mesh = numbered_words(49152 if experiment.model.pretrained else 512), experiment.mesh.build()
    prompts, backbone = Prompts(experiment.prompting, tokenizer, told("")), Backbone(experiment.model, tokenizer, mesh)
    # With one set of weights the roles would share a cache, and the world model would have no history to read.
    weights = dict.fromkeys(ROLES, backbone.initial_weights(0)[POLICY])

    stops, tokenizer.stops = tokenizer.stops, frozenset()  # Every length is forced.
    with RolloutContext(experiment, functools.partial(Scripted, workload)) as context:
        actor = dataclasses.replace(context.actor(prompts), predict_actions=False)

        def play(count: int, steps: int) -> tuple[list[Episode], float]:
            run, scheduler = dataclasses.replace(actor, max_steps=steps).play, context.scheduler(backbone, weights)
            played = scheduler.run([functools.partial(run, task=str(index), seed=str(index)) for index in range(count)])
            return played, sum(sampler.flops for sampler in set(scheduler.samplers.values())) / (count * steps)

        with watch.time("collect_warm_up"):
            play(workload.group, 1)
        with watch.time("collect", workload.episodes * workload.decisions):
            episodes, flops = play(workload.episodes, workload.decisions)
    assert all(len(step.draft.ids) == workload.draft for episode in episodes for step in episode.steps)

    tokenizer.stops = stops
    if train:
        trainer = Trainer(backbone.model, OBJECTIVE, experiment.optimizer.build())
        state, trained = trainer.start(weights, {}), episodes[: workload.trained_episodes]
        with watch.time("train_warm_up"):
            (first, *_) = batches_of(
                [dataclasses.replace(trained[0], steps=trained[0].steps[:1])], prompts, experiment.packing
            )
            state, _ = jax.block_until_ready(trainer.step(state, backbone.frozen, first, 1e-5, 0))
        with watch.time("train", len(trained) * workload.decisions):
            for batch in batches_of(trained, prompts, experiment.packing):
                state, metrics = trainer.step(state, backbone.frozen, batch, 1e-5, 0)
            assert metrics["skipped"] == 0
    return watch | {
        "sampled_flops": flops,
        "peak_memory_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "architecture": dataclasses.asdict(backbone.model.shape),
    }


if __name__ == "__main__":
    serve(measure)
