"""Collects and trains with a finished run's weights. It runs on this tree's package, and on release 07812be's."""

import dataclasses
import functools
import importlib
import json
import pathlib
import random
import sys
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from comap_jax.api import runtime
from comap_jax.data.packing import pack
from comap_jax.data.prompts import Prompts
from comap_jax.distributed import sharding
from comap_jax.objectives.objective import Objective
from comap_jax.objectives.policy import ExpertAction
from comap_jax.objectives.world import NextState
from comap_jax.training.trainer import Trainer

GROUP = 8
OBJECTIVE = Objective((ExpertAction(1.0), NextState()), shared=True)
#: Where the release kept what has since moved.
_MOVED = {
    "experiment.configuration:load": "api.configuration:load",
    "run.context:RolloutContext": "training.arena:Arena",
    "run.backbone:Backbone": "training.backbone:Backbone",
    "run.speed:batch_work": "training.speed:batch_work",
    "storage.checkpoints:Checkpoints": "training.checkpoints:Checkpoints",
    "storage.tokenizer_files:saved_tokenizer": "training.lexicon:saved_tokenizer",
    "objectives.advantages:decisions": "objectives.credit:decisions",
    "objectives.advantages:Advantages": "objectives.credit:Credit",
}
RELEASED = not (pathlib.Path(runtime.__file__).parents[1] / "run").is_dir()


def _find(name: str) -> Any:
    module, _, attribute = (_MOVED[name] if RELEASED else name).partition(":")
    return getattr(importlib.import_module(f"comap_jax.{module}"), attribute)


class Tiny:
    def __init__(self, config: str, workdir: str, bindings: Sequence[str] = ()) -> None:
        self.experiment = experiment = _find("experiment.configuration:load")([config], bindings)[0]
        runtime.start(experiment.mesh.cpu_devices, None)
        tokenizer = _find("storage.tokenizer_files:saved_tokenizer")(epath.Path(workdir, "tokenizer"))
        self.context = context = _find("run.context:RolloutContext")(experiment)
        self.prompts = Prompts(experiment.prompting, tokenizer, context.env.language.instructions)
        self.backbone = backbone = _find("run.backbone:Backbone")(experiment.model, tokenizer, experiment.mesh.build())
        saved = _find("storage.checkpoints:Checkpoints")(epath.Path(workdir, "checkpoints"))
        self.weights = saved.weights(f"round_{saved.rounds()[-1]}", backbone.shapes, backbone.sampling_mesh)
        self.actor = (context.player if RELEASED else context.actor)(self.prompts)
        self.tasks = random.Random(0).sample(sorted(context.env.tasks("train")), 2000)

    def _timed(self, jobs: Sequence[Any]) -> tuple[list[Any], float, Any]:
        """After enough of them to compile every shape, and with empty caches."""
        self.context.scheduler(self.backbone, self.weights).run(jobs[:: max(1, len(jobs) // 40)])
        scheduler, began = self.context.scheduler(self.backbone, self.weights), time.perf_counter()
        return scheduler.run(jobs), time.perf_counter() - began, scheduler

    def collect(self, tasks: int) -> tuple[list[Any], dict[str, float]]:
        """As a round collects, but with no labeler, since the two trees label differently."""
        steps = self.experiment.rounds.max_steps or self.actor.max_steps
        play = dataclasses.replace(self.actor, decoding=self.experiment.decoding, max_steps=steps).play
        jobs = [functools.partial(play, task=t, seed=f"{t}/{i}") for t in self.tasks[:tasks] for i in range(GROUP)]
        episodes, seconds, self.scheduler = self._timed(jobs)
        decisions = sum(len(episode.steps) for episode in episodes)
        return episodes, {"decisions": decisions, "decisions_per_second": decisions / seconds}

    def imagine(self, tasks: int) -> dict[str, float]:
        """The policy plays inside the world model."""
        openings = {task: self.context.env.reset(task).text for task in self.tasks[:tasks]}
        imagine = dataclasses.replace(
            self.actor, agent=importlib.import_module("comap_jax.agents.react").React()
        ).imagine
        jobs = [functools.partial(imagine, task=task, opening=text, seed=task) for task, text in openings.items()]
        played, seconds, self.scheduler = self._timed(jobs)
        steps = sum(len(transcript.steps) for transcript, _ in played)
        passes = self.scheduler.samplers["world_model"].counts["passes"]
        return {"steps": steps, "steps_per_second": steps / seconds, "passes": passes}

    def train(self, episodes: Sequence[Any], rows: str | None = None) -> dict[str, float]:
        """On the actions and outcomes of these episodes, packing included. The rows are saved to the file `rows`."""
        settings, mesh = _find("objectives.advantages:Advantages")(), self.backbone.mesh

        def examples(episode: Any) -> list[Any]:
            steps = tuple(dataclasses.replace(step, expert=step.action, revised=False) for step in episode.steps)
            shown = dataclasses.replace(episode, steps=steps)
            made = _find("objectives.advantages:decisions")(
                shown, [0.0] * len(steps), self.prompts, settings, random.Random(0)
            )
            return list(map(OBJECTIVE.examples, made))

        def batches() -> Any:
            return pack(map(examples, episodes), OBJECTIVE.layout, self.experiment.packing, sharding.row_shards(mesh))

        trainer, packed = Trainer(self.backbone.model, OBJECTIVE, self.experiment.optimizer.build()), list(batches())
        state = trainer.start(sharding.place(jax.device_get(self.weights), mesh), {})
        state, _ = jax.block_until_ready(trainer.step(state, {}, packed[0], 1e-4, 0))
        began = time.perf_counter()
        for batch in batches():
            state, metrics = trainer.step(state, {}, batch, 1e-4, 0)
        assert metrics["skipped"] == 0
        seconds = time.perf_counter() - began
        tokens = sum(_find("run.speed:batch_work")(self.backbone.model, batch)["tokens"] for batch in packed)
        if rows:
            own = [batch["policy"] for batch in packed]
            arrays = {name: np.stack([getattr(it.trees, name) for it in own]) for name in own[0].trees._fields}
            for name in ("source", "token", "weight"):
                arrays[name] = np.stack(
                    [np.concatenate([getattr(t, name) for t in it.targets.values()], -1) for it in own]
                )
            np.savez(rows, shape=json.dumps(dataclasses.asdict(self.backbone.model.shape)), count=tokens, **arrays)
        return {"tokens": tokens, "tokens_per_second": tokens / seconds}


def measure(
    config: str, workdir: str, bindings: Sequence[str], tasks: int, imagine: bool = False, rows: str | None = None
) -> dict[str, float]:
    tiny = Tiny(config, workdir, bindings)
    with tiny.context:
        if imagine:
            return tiny.imagine(tasks)
        episodes, collected = tiny.collect(tasks)
        return collected | tiny.train(episodes, rows)


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
