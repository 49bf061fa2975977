"""What each command does."""

import argparse
import contextlib
import json
import os
import pathlib
import re
from collections.abc import Sequence

import jax

from comap_jax.api import exporting, runtime, trained
from comap_jax.api.scoring import evaluate_model
from comap_jax.cli import ablation, data, doctor, playing, serving
from comap_jax.cli.selfcheck import SelfCheck
from comap_jax.console import Console
from comap_jax.envs.shared.chat import Endpoint
from comap_jax.errors import UserError
from comap_jax.experiment import configuration
from comap_jax.experiment.parts import builders
from comap_jax.experiment.settings import Experiment
from comap_jax.run import loop
from comap_jax.run.context import RolloutContext
from comap_jax.run.opening import open_run
from comap_jax.run.resources import OpenRun
from comap_jax.storage.saved_evaluation import SavedEvaluation
from comap_jax.storage.workdir import Workdir

_DEFAULT_CONFIG = "quickstart"
#: A model that is served elsewhere has no refinement head, and cannot be held to a list.
_ADVISED = (
    *("Experiment.agent = @Verifier()", "Verifier.mode = 'rewrite'"),
    *("Prompting.listed_actions = False", "Prompting.refined_tokens = 64", "Evaluation.audit_episodes = 0"),
)


def train(arguments: argparse.Namespace) -> None:
    if arguments.logs is not None:
        arguments.config, arguments.set = (
            ["logs", *arguments.config],
            [*arguments.set, f"Env.logs_file = {arguments.logs!r}"],
        )
    with _open(arguments) as run:
        evaluated = len(run.workdir.rounds())
        loop.finish(run)
        if len(run.workdir.rounds()) == evaluated > run.experiment.rounds.count:
            run.console.results(run.workdir.rounds())
            run.console.say(
                "This run was already finished." + " Raise Rounds.count to go on." * (not run.experiment.of_logs)
            )
        spent = (f"{run.log.total(f'{part}_seconds'):.0f} s {part}" for part in ("environment", "sampling", "training"))
        run.console.say(f"Time spent: {', '.join(spent)}")
        page = "" if run.experiment.of_logs else "report.html and "
        run.console.say(f"Results are in {run.workdir.path}/{page}summary.json")


def collect(arguments: argparse.Namespace) -> None:
    with _open(arguments) as run:
        if (step := loop.collect_next(run)) is None:
            raise UserError("Every round of this run is trained. Raise Rounds.count to collect another.")
        run.console.say(f"Step {step.number}, of the split {step.split}, is in {run.workdir.trajectories.folder}")


def evaluate(arguments: argparse.Namespace) -> None:
    if arguments.upstream and not (arguments.workdir and arguments.model):
        raise UserError("--upstream needs the --model that it serves, and the --workdir of a world model.")
    if arguments.workdir and arguments.model and not arguments.upstream:
        raise UserError("Give --workdir for a trained run or --model for an untrained model, not both.")
    if not (arguments.workdir or arguments.model or arguments.config or arguments.set):
        raise UserError(trained.NO_MODEL)
    if arguments.round and not arguments.workdir:
        raise UserError("--round needs the --workdir of a run.")
    saved = SavedEvaluation(arguments.save) if arguments.save else None
    if saved and saved.folder.exists():
        raise UserError(f"{saved.folder} exists already. Give --save a new folder.")

    source = Workdir(arguments.workdir) if arguments.workdir else None
    number = trained.choose_round(source, arguments.round) if source else None
    bindings = [f"Model.pretrained = {arguments.model!r}"] if arguments.model else []
    experiment, config = _configure(arguments, source, "base/pretrained", _ADVISED if arguments.upstream else bindings)
    upstream = arguments.upstream and builders()[Endpoint](url=arguments.upstream, model=arguments.model)
    with RolloutContext(experiment) as context:
        split = arguments.split or experiment.env.test_split
        limit = arguments.tasks or (experiment.evaluation.test_tasks if split == experiment.env.test_split else None)
        context.splits.check_named(split)
        tasks = context.splits.tasks(split)[:limit]
        if source and number is not None and split != experiment.env.train_split:
            context.splits.check_unseen(dict.fromkeys(tasks, split))
        if source:
            subject = trained.restore(source, number, experiment, config, context.env.language, to_sample=True)
        else:
            subject = trained.untrained(experiment, config, context.env.language)
        scores, episodes = evaluate_model(context, subject, split, tasks, arguments.shots, _console(), upstream)
    if jax.process_index():
        return
    if saved:
        saved.write(episodes, scores, experiment.run.seed)
    print(json.dumps(scores, indent=2))


def selfcheck(arguments: argparse.Namespace) -> None:
    workdir = _workdir(arguments)
    parent = _parent(arguments.init_from)[0] if arguments.init_from else None
    base = workdir if workdir.started and not arguments.config else parent
    experiment, _ = _configure(arguments, base, _DEFAULT_CONFIG)
    SelfCheck(experiment, workdir).run(_console())


def plan(arguments: argparse.Namespace) -> None:
    from comap_jax.planning import plan, text, topologies, workload  # Pallas is slow to import.

    jax.config.update("jax_platforms", "cpu")
    topology = topologies.Topology.named(arguments.topology, arguments.slices)
    stored = Workdir(arguments.workdir) if arguments.workdir else None
    experiment, _ = _configure(arguments, stored, _DEFAULT_CONFIG)
    jax.config.update("jax_enable_compilation_cache", False)  # A program for absent chips cannot be loaded again.
    result = plan.Estimator(experiment, topology, workload.Workload(*arguments.episode)).plan()
    print(json.dumps(result, indent=2) if arguments.json else text.describe(result))


def export(arguments: argparse.Namespace) -> None:
    if not (source := arguments.source or arguments.workdir):
        raise UserError("Name the workdir of a run.")
    if "://" in arguments.output:
        raise UserError("An export is written to a local folder. Copy it to the bucket afterwards.")
    folder = pathlib.Path(arguments.output).expanduser().resolve()
    exporting.check_destination(folder, arguments.overwrite)
    exporting.write(trained.load(source, arguments.round, arguments.set), folder, arguments.merge)
    print(folder)


COMMANDS = {
    "train": train,
    "collect": collect,
    "eval": evaluate,
    "selfcheck": selfcheck,
    "plan": plan,
    "ablate": ablation.ablate,
    "report": ablation.report,
    "export": export,
    "play": playing.play,
    "serve": serving.serve,
    "data": lambda arguments: data.ACTIONS[arguments.action](arguments),
    "doctor": doctor.doctor,
    "configs": doctor.configs,
}


def _console() -> Console:
    if jax.process_count() > 1:  # The launcher's `logs` looks for this line.
        Console().say(f"This is process {jax.process_index()} of {jax.process_count()}. Process 0 reports progress.")
    return Console(quiet=jax.process_index() != 0)


def _configure(
    arguments: argparse.Namespace, base: Workdir | None, default: str, bindings: Sequence[str] = (), resumed: str = ""
) -> tuple[Experiment, str]:
    """The experiment made of a run's stored config, or of `default`, then the configs and bindings."""
    seed = [] if arguments.seed is None else [f"Run.seed = {arguments.seed}"]
    stored = trained.stored_config(base) if base else ""
    experiment, config = configuration.load(
        arguments.config, [*bindings, *arguments.set, *seed], stored, default, resumed=resumed
    )
    runtime.start(getattr(arguments, "distributed", None))
    return experiment, config


def _workdir(arguments: argparse.Namespace) -> Workdir:
    names = [pathlib.Path(config).stem for config in arguments.config or [_DEFAULT_CONFIG]]
    names += [f"seed{arguments.seed}"] if arguments.seed else []
    return Workdir(arguments.workdir or pathlib.Path("runs", "-".join(names)))


def _open(arguments: argparse.Namespace) -> contextlib.AbstractContextManager[OpenRun]:
    workdir = _workdir(arguments)
    source = arguments.init_from or (
        workdir.started and not workdir.checkpoints.rounds() and workdir.manifest()["parent"]
    )
    parent = _parent(source) if source else None
    if parent and workdir.started and workdir.manifest()["parent"] is None:
        raise UserError(f"{workdir.path} holds a run that is no fork. Give the fork a --workdir of its own.")

    # A fork's configs apply on top of its parent's. Otherwise configs, if given, are the whole experiment.
    base = workdir if workdir.started and not arguments.config else parent and parent[0]
    experiment, config = _configure(arguments, base, _DEFAULT_CONFIG, resumed=workdir.stored_config())
    peers = list(map(Workdir, os.environ.get("COMAP_PEERS", "").splitlines()))  # A launcher's sweep names its runs.
    return open_run(experiment, config, workdir, _console(), parent, peers)


def _parent(source: str) -> tuple[Workdir, int]:
    match = re.fullmatch(r"(.+):(\d+|best|latest)", source)
    workdir = Workdir(match[1] if match else source)
    return workdir, workdir.choose_round(match and match[2])
