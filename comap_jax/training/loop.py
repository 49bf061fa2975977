"""A run: the warm-up, then rounds of collect, train and evaluate. Whatever is finished is not done again."""

import functools
import itertools

from comap_jax import compilation
from comap_jax.data.episode import Episode
from comap_jax.data.prompts import Prompts
from comap_jax.errors import UserError
from comap_jax.evaluation.metrics import agent_metrics, world_model_metrics
from comap_jax.files import write_atomically
from comap_jax.models.qwen3 import Variables
from comap_jax.models.roles import Weights
from comap_jax.objectives.objective import Objective
from comap_jax.rollout.episodes import predict_again
from comap_jax.training import lexicon
from comap_jax.training.arena import DEV, Arena
from comap_jax.training.backbone import Backbone, check_model, weights_revision
from comap_jax.training.collection import collect
from comap_jax.training.console import Console
from comap_jax.training.fit import fit
from comap_jax.training.hosts import Hosts
from comap_jax.training.journal import Journal
from comap_jax.training.speed import sampling_speed
from comap_jax.training.stages import IMITATION, Curriculum, Stage, round_name, stages
from comap_jax.training.step import Trainer, TrainState
from comap_jax.training.workdir import Workdir


class Loop:
    """`config` is the experiment's gin text. With `parent`, a round of another run stands in for the warm-up."""

    def __init__(
        self, arena: Arena, workdir: Workdir, config: str, console: Console, parent: tuple[Workdir, int] | None = None
    ) -> None:
        self.arena, self.workdir, self.console = arena, workdir, console
        self.experiment = experiment = arena.experiment
        self.stages, self.mesh, self.hosts = stages(experiment), experiment.mesh.build(), Hosts()
        self._trainers: dict[Objective, Trainer] = {}

        if experiment.run.profile not in (None, *(stage.name for stage in self.stages)):
            raise UserError(f"Run.profile must name a stage: {', '.join(stage.name for stage in self.stages)}.")
        experiment.check_trainable()
        workdir.check(experiment)
        compilation.count()
        pretrained = check_model(experiment.model)
        revisions = {"data": arena.data_revision(), "weights": weights_revision(experiment.model)}
        saved = lexicon.saved_tokenizer(workdir.tokenizer)
        inherited = parent and lexicon.saved_tokenizer(parent[0].tokenizer)
        tokenizer = saved or inherited or pretrained or lexicon.learn_tokenizer(arena)
        self.prompts = Prompts(experiment.prompting, tokenizer, arena.env.language.instructions)
        self.backbone = Backbone(experiment.model, tokenizer, self.mesh)
        forked = self._parent_weights(*parent) if parent and not workdir.checkpoints.rounds() else None
        _ = self.backbone.frozen  # Damaged weights are found before anything is written.

        self.hosts.lead(
            lambda: workdir.claim(experiment, config, revisions, parent and f"{parent[0].path}:{parent[1]}")
        )
        for name in revisions:
            if revisions[name] != workdir.manifest()["revisions"][0][name]:
                console.say(f"Warning: this run began with other {name}. run.json records both revisions.")
        self.journal = Journal(workdir.path, self.hosts.leads)
        if not saved:
            self.hosts.lead(lambda: lexicon.save_tokenizer(tokenizer, workdir.tokenizer))
        if parent and forked:
            self._fork(parent[0], forked)

    def train(self) -> None:
        with self.hosts.catching_signals():
            for stage in self._unfinished():
                if not self.workdir.checkpoints.has(stage.name):
                    self._collect(stage)
                    self._fit(stage)
                if stage.round is not None:
                    self._evaluate(stage)
                    self.console.results(self.workdir.rounds())

    def collect_next(self) -> Stage | None:
        """Collects the episodes that the first untrained stage needs."""
        stage = next((stage for stage in self._unfinished() if not self.workdir.checkpoints.has(stage.name)), None)
        if stage:
            with self.hosts.catching_signals():
                self._collect(stage)
        return stage

    def _unfinished(self) -> list[Stage]:
        checkpoints = self.workdir.checkpoints
        imitated = checkpoints.has(IMITATION) or checkpoints.has(round_name(0))
        return self.stages[imitated + len(self.workdir.rounds()) :]

    def _before(self, stage: Stage) -> str:
        return self.stages[self.stages.index(stage) - 1].name

    def _weights(self, stage_name: str) -> Weights:
        return self.workdir.checkpoints.weights(stage_name, self.backbone.shapes, self.mesh)

    def _sampling_weights(self, stage_name: str) -> Weights:
        """Each host reads its own copy, so nothing passes through one device or host in float32."""
        return self.workdir.checkpoints.weights(stage_name, self.backbone.sampling_shapes, self.backbone.sampling_mesh)

    def _collect(self, stage: Stage) -> None:
        if stage.name in self.workdir.trajectories.splits():
            return
        weights = None if stage.round is None else self._sampling_weights(self._before(stage))
        new_scheduler = functools.partial(self.arena.scheduler, self.backbone, weights)
        store, episodes = self.workdir.trajectories, len(self.hosts.share(range(stage.tasks))) * stage.group_size
        with self.console.progress(f"{stage.name}: collect", episodes) as advance:
            collect(stage, self.arena, self.prompts, store, new_scheduler, advance, self.journal, self.hosts)

    def _fit(self, stage: Stage) -> None:
        experiment, workdir = self.experiment, self.workdir
        if stage.objective not in self._trainers:
            optimizer = experiment.optimizer.build()
            self._trainers[stage.objective] = Trainer(self.backbone.model, stage.objective, optimizer)
        trainer, seed = self._trainers[stage.objective], f"{experiment.run.seed}/{stage.name}"
        curriculum = Curriculum(stage, workdir.trajectories, self.prompts, experiment.credit, seed)
        with self.console.progress(f"{stage.name}: train", curriculum.total) as advance:
            start = functools.partial(self._starting_state, stage, trainer)
            state = fit(
                experiment, curriculum, trainer, start, self.backbone, workdir, self.journal, self.hosts, advance
            )
        workdir.checkpoints.save(stage.name, state)
        workdir.checkpoints.wait()

    def _starting_state(self, stage: Stage, trainer: Trainer) -> TrainState:
        if stage.round is None:
            return trainer.start(self.backbone.initial_weights(self.experiment.run.seed), {})
        teachers: dict[str, Variables] = {}
        if stage.round > 1:  # Teachers start as copies of the warmed-up weights, and live through every round.
            shapes = {term.name: self.backbone.shapes for _, term in stage.objective.teachers}
            teachers = self.workdir.checkpoints.teachers(self._before(stage), shapes, self.mesh)
        return trainer.start(self._weights(self._before(stage)), teachers)

    def _evaluate(self, stage: Stage) -> None:
        """Plays the development and test tasks. The world model is scored on the same transitions every round."""
        settings, language, store = self.experiment.evaluation, self.arena.env.language, self.workdir.trajectories
        dev_tasks = self.arena.tasks(DEV)
        tasks = dev_tasks + self.arena.tasks(self.experiment.env.test_split)[: settings.test_tasks]
        first = (
            itertools.islice(store.episodes(f"test_{round_name(0)}"), settings.fixed_episodes) if stage.round else ()
        )
        jobs = self.arena.evaluation(self.prompts, tasks)
        jobs += [functools.partial(predict_again, episode=episode, prompts=self.prompts) for episode in first]

        scheduler = self.arena.scheduler(self.backbone, self._sampling_weights(stage.name))
        with self.console.progress(f"{stage.name}: evaluate", len(self.hosts.share(jobs))) as advance:
            episodes: list[Episode] = self.hosts.each(lambda: scheduler.run(self.hosts.share(jobs), advance))
        dev, test, fixed = episodes[: len(dev_tasks)], episodes[len(dev_tasks) : len(tasks)], episodes[len(tasks) :]
        result = {
            "round": stage.round,
            "split": self.experiment.env.test_split,
            **agent_metrics(test),
            "world_model": world_model_metrics(fixed or test[: settings.fixed_episodes], language),
            "world_model_on_policy": world_model_metrics(test, language),
            "dev": agent_metrics(dev) | {"world_model_on_policy": world_model_metrics(dev, language)},
        }
        speed = sampling_speed(scheduler, sum(len(episode.steps) for episode in self.hosts.share(episodes)))
        self.journal.record("evaluate", stage.name, 0, result | speed | {"compilations": compilation.count()})

        def commit() -> None:
            store.keep(f"dev_{stage.name}", dev)
            store.keep(f"test_{stage.name}", test)
            self.journal.flush()
            self.workdir.add_round(result)

        self.hosts.lead(commit)

    def _parent_weights(self, parent: Workdir, number: int) -> Weights:
        theirs, ours = parent.manifest()["experiment"], self.experiment.identity()
        for name in ("Model.pretrained", "Model.preset", "Model.lora", "Model.lora.rank", "Model.lora.alpha"):
            if theirs.get(name) != ours.get(name):
                raise UserError(f"A fork keeps its model, but {name} is {theirs.get(name)} in {parent.path}.")
        return parent.checkpoints.weights(round_name(number), self.backbone.shapes, self.mesh)

    def _fork(self, parent: Workdir, weights: Weights) -> None:
        """Takes over the parent's warm-up episodes, which rounds replay, and its weights as round 0."""
        store = self.workdir.trajectories

        def copy_episodes() -> None:
            for split in (IMITATION, round_name(0)):
                shards = parent.trajectories.shards(split)
                for shard in shards:
                    write_atomically(store.folder / shard.name, shard.read_bytes())
                store.finish(split, len(shards))

        self.hosts.lead(copy_episodes)
        self.workdir.checkpoints.save(round_name(0), TrainState(weights, {}, {}))
        self.workdir.checkpoints.wait()
