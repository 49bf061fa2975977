"""Opens a run: checks all that could go wrong, claims the workdir, and lets go of everything afterwards."""

import contextlib
from collections.abc import Iterator, Sequence

from comap_jax import compilation
from comap_jax.backbones.backbone import backbone_of
from comap_jax.backbones.revisions import check_model, hub_digest, local_digest, weights_revision
from comap_jax.console import Console
from comap_jax.data.prompts import Prompts
from comap_jax.distributed.hosts import Hosts
from comap_jax.errors import UserError
from comap_jax.experiment.plan import IMITATION, plan
from comap_jax.experiment.settings import Experiment
from comap_jax.run import warmups
from comap_jax.run.context import RolloutContext
from comap_jax.run.demonstrations import Demonstrations
from comap_jax.run.resources import OpenRun
from comap_jax.storage.metrics_log import MetricsLog
from comap_jax.storage.sharing import best_cached
from comap_jax.storage.tokenizer_files import save_tokenizer, saved_tokenizer
from comap_jax.storage.workdir import Workdir


@contextlib.contextmanager
def open_run(
    experiment: Experiment,
    config: str,
    workdir: Workdir,
    console: Console,
    parent: tuple[Workdir, int] | None = None,
    peers: Sequence[Workdir] = (),
) -> Iterator[OpenRun]:
    """`config` is the experiment's gin text. With `parent`, a round of another run stands in for the warm-up.
    Whatever part of this very warm-up one of the `peers` has finished is taken from there."""
    with RolloutContext(experiment) as context, workdir:
        mesh, hosts, demonstrations = experiment.mesh.build(), Hosts(), Demonstrations(context)
        imitated = any(IMITATION in it.trajectories.splits() for it in (workdir, parent[0] if parent else workdir))
        steps = plan(experiment, warms_up=imitated or demonstrations.exist)
        names = list(dict.fromkeys(step.split for step in steps))

        # Validate. A bad setting, record or weight file is found before anything is written.
        if experiment.run.profile not in (None, *names):
            raise UserError(f"Run.profile must be one of: {', '.join(names)}.")
        experiment.check_trainable()
        workdir.check(experiment)
        workdir.checkpoints.check_path()
        if steps:
            context.splits.check_unseen(context.splits.scored())
        if will_imitate := IMITATION not in workdir.trajectories.splits():
            _ = demonstrations.imported
        compilation.count()
        pretrained, saved = check_model(experiment.model), saved_tokenizer(workdir.tokenizer)
        revisions = {"data": context.splits.revision(), "weights": weights_revision(experiment.model)}
        digests = {"local_weights": local_digest(experiment.model), "demonstrations": demonstrations.digest()}
        revisions |= {name: digest for name, digest in digests.items() if digest}
        workdir.check_inputs(experiment, revisions)
        cached = None if parent or workdir.rounds() else best_cached(experiment, revisions, peers)
        source = parent[0] if parent else cached and cached.workdir
        tokenizer = saved or (source and saved_tokenizer(source.tokenizer)) or pretrained or demonstrations.tokenizer()
        prompts = Prompts(experiment.prompting, tokenizer, context.env.language)
        if will_imitate and not parent:
            demonstrations.check(prompts)
        backbone = backbone_of(experiment.model, tokenizer, mesh)
        forks = parent and not workdir.checkpoints.rounds()
        forked = warmups.parent_weights(experiment, backbone, *parent) if parent and forks else None
        _ = backbone.frozen
        if digest := hub_digest(experiment.model):
            revisions["hub_weights"] = digest
            workdir.check_inputs(experiment, revisions)

        # Claim.
        hosts.lead(lambda: workdir.claim(experiment, config, revisions, parent and f"{parent[0].path}:{parent[1]}"))
        first = workdir.manifest()["revisions"][0]
        if "hub_weights" not in first and revisions["weights"] != first.get("weights", revisions["weights"]):
            console.say("Warning: this run began with another commit of its hub model. run.json records both.")
        if not saved:
            hosts.lead(lambda: save_tokenizer(tokenizer, workdir.tokenizer))
        log = MetricsLog(workdir.path, hosts.leads)
        run = OpenRun(experiment, steps, workdir, log, console, hosts, context, demonstrations, prompts, backbone)
        for damage in hosts.lead(lambda: workdir.fall_back(run.ends)):
            console.say(f"Warning: {damage}")
        if parent and forked:
            warmups.fork(run, *parent, forked)
        if cached:
            warmups.take_over(run, cached)
        yield run
