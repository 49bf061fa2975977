"""Evaluates a round on the development and test tasks, and records it."""

import dataclasses
import functools
import itertools
from typing import Any

from comap_jax import compilation
from comap_jax.agents.react import React
from comap_jax.data.episode import Episode
from comap_jax.evaluation.collected import round_metrics, sampling_speed
from comap_jax.evaluation.evaluator import Evaluator
from comap_jax.evaluation.logged import LoggedScores
from comap_jax.evaluation.metrics import agent_metrics
from comap_jax.evaluation.results import write_report
from comap_jax.evaluation.transitions import TRANSITIONS
from comap_jax.experiment.plan import EVALUATED, round_name
from comap_jax.models.roles import POLICY, WORLD_MODEL
from comap_jax.rollout.logs import Logs
from comap_jax.rollout.scheduler import Scheduler
from comap_jax.rollout.tasks import DEV
from comap_jax.run.resources import OpenRun
from comap_jax.training.step import TrainState


def evaluate(run: OpenRun, number: int, state: TrainState) -> None:
    if logs := run.demonstrations.logs:
        return _evaluate_on_logs(run, logs, state)
    experiment, workdir, store, backbone = run.experiment, run.workdir, run.workdir.trajectories, run.backbone
    settings, split, name, first = experiment.evaluation, experiment.env.test_split, round_name(number), round_name(0)
    most = experiment.rounds.interim_tasks if 0 < number < experiment.rounds.count else None
    objective, steps = experiment.objective_of(number) if number else experiment.warmup_objective, run.ends[name]

    def warmed_up() -> Scheduler:
        weights = workdir.checkpoints.weights(first, backbone.sampling_shapes, backbone.sampling_mesh)
        return run.context.scheduler(backbone, weights)

    def tasks_of(split: str) -> list[str]:
        return run.context.splits.tasks(split)[: settings.test_tasks][:most]

    dev_tasks, test_tasks = run.context.splits.tasks(DEV)[:most], tasks_of(split)
    actor = run.actor(number)
    if experiment.gates and not (steps or workdir.manifest()["parent"]):  # Its refinement head has learnt nothing.
        actor = dataclasses.replace(actor, agent=React(), predict_actions=False)
    evaluator = Evaluator(name, experiment, actor, run.hosts, run.console)

    scheduler = run.scheduler(state)
    played = evaluator.play(scheduler, dev_tasks + test_tasks)
    dev, test = played[: len(dev_tasks)], played[len(dev_tasks) :]
    drafted = evaluator.play_without_reflection(scheduler, test_tasks)
    others = {other: evaluator.play(scheduler, tasks_of(other)) for other in experiment.env.other_test_splits}
    speed = sampling_speed(scheduler, evaluator.decisions)
    audit, test = evaluator.audit(scheduler, test)
    if TRANSITIONS not in run.hosts.lead(store.splits):
        # If the game cannot be played without a model, the first policy to be evaluated supplies them.
        fixed = evaluator.fixed_transitions(scheduler, test_tasks[: settings.fixed_episodes]) or drafted or test
        run.hosts.lead(lambda: store.keep(TRANSITIONS, fixed[: settings.fixed_episodes]))
    world_model = evaluator.world_model_scores(scheduler, list(store.episodes(TRANSITIONS)))
    followed = test
    if number:
        few = list(itertools.islice(store.episodes(f"test_{first}"), settings.audit_episodes))
        followed = evaluator.predict_again(scheduler, few)
    speed |= scheduler.usage
    del scheduler  # Its caches make room for the next one's.
    if audit and (teacher := run.teacher(objective, state)):
        hinted, few = getattr(objective.world_teacher, "privileged", True), test[: settings.audit_episodes]
        taught = evaluator.predict_again(
            run.context.scheduler(run.backbone.of(WORLD_MODEL), {POLICY: teacher}), few, hinted
        )
        audit["audit"]["teacher_exact_match"] = evaluator.exact_match(taught)

    result: dict[str, Any] = {"round": number, "step": steps, "split": split}
    result |= evaluator.scores(test, "world_model_on_policy")
    result |= {"world_model": world_model, "dev": evaluator.scores(dev, "world_model_on_policy")}
    result |= evaluator.behaviour_consistency(warmed_up, followed)
    result |= {"without_reflection": agent_metrics(drafted, run.context.env.language)} if drafted else {}
    if others:
        result["other_splits"] = {name: evaluator.scores(own, "world_model_on_policy") for name, own in others.items()}
    result |= audit | experiment.caveats() | round_metrics(run.log, [*workdir.rounds(), result], dev, experiment)
    clipped = result["clipped_observations"] + result["dev"]["clipped_observations"]
    run.console.clipped(clipped, run.prompts.observation_limit)
    run.log.record("evaluate", name, steps, 0, result | speed | {"compilations": compilation.count()})
    stamped = ([dataclasses.replace(it, weights_step=steps) for it in own] for own in (dev, test, drafted))
    _keep(run, result, dict(zip(EVALUATED, stamped, strict=True)))


def _evaluate_on_logs(run: OpenRun, logs: Logs, state: TrainState) -> None:
    scheduler, actor = run.scheduler(state), run.actor(0)
    evaluator = Evaluator("logs", run.experiment, actor, run.hosts, run.console)
    scorer, scores, predicted = LoggedScores(run.demonstrations.imported, logs.language), {}, {}
    for kind, split in (("dev", DEV), ("test", "test")):
        shown = [logs.played[task] for task in run.context.splits.tasks(split)[: run.experiment.evaluation.test_tasks]]
        jobs = [functools.partial(scorer.predict, actor=actor, shown=it) for it in shown]
        predicted[kind] = evaluator.run(scheduler, kind, jobs)
        scores[kind] = scorer.of(shown, predicted[kind])
    result = {"round": 0, "step": 1, "split": "test", **scores["test"], "dev": scores["dev"]}
    run.console.clipped(run.prompts.count_clipped(predicted["test"]), run.prompts.observation_limit)
    _keep(run, result, predicted)


def _keep(run: OpenRun, result: dict[str, Any], played: dict[str, list[Episode]]) -> None:
    def commit() -> None:
        for kind in filter(played.get, played):
            run.workdir.trajectories.keep(f"{kind}_{round_name(result['round'])}", played[kind])
        run.log.flush()
        run.workdir.add_round(result)
        run.workdir.prune(run.experiment.run.keep_rounds)

    run.hosts.lead(commit)
    run.console.results(run.workdir.rounds(), result.get("warnings", ()))


def report(run: OpenRun) -> None:
    if run.experiment.of_logs or not (run.hosts.leads and run.workdir.rounds()):
        return
    run.log.flush()
    try:
        write_report({run.workdir.name: [run.workdir]}, run.workdir.report)
    except Exception as error:  # The round is stored, and a page is not worth a run.
        run.console.say(f"Warning: the report was not written ({error!r}). `comap report` tries again.")
