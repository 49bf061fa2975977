"""What episodic memory is worth to a frozen SmolLM2 that predicts ALFWorld's replies.

python -m benchmarks.episodic_memory [SPLIT] [EPISODES]   # needs ALFWORLD_DATA

The transitions are the expert's, with its slips. A frozen agent this small plays little but invalid actions, whose one
reply any memory would get right.
"""

import dataclasses
import functools
import sys

from benchmarks.machine import keep
from comap_jax.api import runtime
from comap_jax.backbones.backbone import Backbone
from comap_jax.backbones.revisions import check_model
from comap_jax.data.prompts import Prompts
from comap_jax.distributed.mesh import Mesh
from comap_jax.evaluation import replays
from comap_jax.evaluation.metrics import world_model_metrics
from comap_jax.experiment import configuration
from comap_jax.run.context import RolloutContext
from comap_jax.run.demonstrations import Demonstrations

REMEMBERED = 400
SETTINGS = (
    "Model.pretrained = 'HuggingFaceTB/SmolLM2-135M-Instruct'",
    "Model.lora = @Lora()",
    "Env.workers = 0",
    "Prompting.prediction_tokens = 40",
    "Batching.slots = 16",
    "Batching.lanes = 16",
    "Batching.prefill_length = 16",
    "Prompting.context_length = 1024",
    "Env.max_steps = 12",
)


def main(split: str = "valid_unseen", count: str = "24") -> None:
    experiment, _ = configuration.load(["envs/alfworld", "world_models/retrieval"], SETTINGS, default="base/pretrained")
    runtime.start()
    with RolloutContext(experiment) as context:
        tokenizer, language = check_model(experiment.model), context.env.language
        prompts = Prompts(experiment.prompting, tokenizer, language)
        demonstrate, empty = Demonstrations(context).job(prompts), context.actor(prompts)
        past, tested = (
            context.scheduler().run([functools.partial(demonstrate, task=task, seed=task, group=0) for task in tasks])
            for tasks in (context.splits.tasks("train")[:REMEMBERED], context.splits.tasks(split)[: int(count)])
        )
        (memories,) = context.scheduler().run([functools.partial(empty.learn, episodes=past, seed="")])
        backbone, result = Backbone(experiment.model, tokenizer, Mesh().build()), {}
        for name, actor in {"zero_shot": empty, "episodic": dataclasses.replace(empty, memories=memories)}.items():
            jobs = [functools.partial(replays.predict_again, episode=it, actor=actor) for it in tested]
            scores = world_model_metrics(context.scheduler(backbone, backbone.initial_weights(0)).run(jobs), language)
            result[name] = {key: scores[key] for key in ("exact_match", "token_f1", "delta_f1")}
    sizes = {"split": split, "episodes": len(tested), "transitions": scores["transitions"], "remembered": REMEMBERED}
    keep("episodic_memory", sizes | result | {"commonest_reply": scores["baseline"]})


if __name__ == "__main__":
    main(*sys.argv[1:])
