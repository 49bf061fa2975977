"""Tries, on the real devices, what a long run depends on: the bucket, the game, the kernel, the weights, a restore."""

import functools
import time
import uuid
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from comap_jax.backbones.backbone import Backbone, backbone_of
from comap_jax.backbones.revisions import check_model
from comap_jax.console import Console
from comap_jax.distributed import sharding
from comap_jax.distributed.hosts import Hosts
from comap_jax.errors import UserError
from comap_jax.experiment.settings import Experiment
from comap_jax.files import write_atomically
from comap_jax.models import attention, trials
from comap_jax.models.roles import POLICY, ROLES
from comap_jax.models.vocabulary import train_tokenizer
from comap_jax.rollout import moves
from comap_jax.rollout.scheduler import Slot
from comap_jax.run.context import RolloutContext
from comap_jax.run.demonstrations import Demonstrations
from comap_jax.sampling.requests import Request
from comap_jax.sampling.sampler import Sampler
from comap_jax.storage.checkpoints import Checkpoints
from comap_jax.storage.workdir import Workdir
from comap_jax.training.step import TrainState

_PROMPT = "One, two, three, four, five. One, two, three, four, five. One, two,"
_LOG_PROBABILITY_TOLERANCE = 0.25


class SelfCheck:
    """It writes only to a hidden folder of the workdir, and removes that."""

    def __init__(self, experiment: Experiment, workdir: Workdir) -> None:
        self._experiment, self._hosts = experiment, Hosts()
        self._tokenizer = check_model(experiment.model) or train_tokenizer([_PROMPT])
        self._backbone = backbone_of(experiment.model, self._tokenizer, experiment.mesh.build())
        self._folder = workdir.path / f".selfcheck-{self._hosts.lead(lambda: uuid.uuid4().hex)}"

    def run(self, console: Console) -> None:
        checks: list[Callable[[], str]] = [self.storage, self.environment, self.kernel, self.weights, self.restore]
        console.say(f"{jax.device_count()} x {jax.devices()[0].device_kind}, on {self._hosts.count} host(s)")
        try:
            for check in checks:
                began = time.monotonic()
                console.say(f"{check.__name__}: {check()} ({time.monotonic() - began:.0f} s)")
        finally:
            if self._hosts.leads and self._folder.exists():
                self._folder.rmtree()

    def storage(self) -> str:
        hosts = self._hosts

        def write() -> list[None]:
            try:
                write_atomically(self._folder / f"host-{hosts.index}", "")
            except OSError as error:
                raise UserError(f"Host {hosts.index} cannot write to {self._folder.parent}: {error}") from error
            return []

        hosts.each(write)
        if min(hosts.each(lambda: [len(list(self._folder.iterdir()))])) < hosts.count:
            raise UserError(f"The hosts do not share {self._folder.parent}. Put the workdir in a gs:// bucket.")
        return "every host writes, and reads what the others wrote"

    def environment(self) -> str:
        """A step is taken in a worker, since a JVM or a browser starts only then."""
        settings = self._experiment.env

        async def take_a_step(slot: Slot, task: str) -> None:
            seen = await slot.call(moves.reset, task)
            await slot.call(moves.step, next(iter(seen.admissible or ()), "look"))

        def play() -> list[str]:
            with RolloutContext(self._experiment) as context:
                train, test = map(context.splits.tasks, (settings.train_split, settings.test_split))
                _ = Demonstrations(context).imported
                context.scheduler().run([lambda slot: take_a_step(slot, train[0])])
            return [f"{len(train)} training and {len(test)} test tasks"]

        if len(found := set(self._hosts.each(play))) > 1:
            raise UserError(f"The hosts have different data for {settings.name}: {', or '.join(sorted(found))}.")
        return f"every host takes a step of {settings.name}, which has {found.pop()}"

    def kernel(self) -> str:
        model = self._backbone.model
        name, length = model.execution.attention, self._experiment.packing.row_length
        if name == "blocks":
            return "skipped, since this run uses the reference itself"
        trial: Callable[..., float] = trials.layer_error
        if not model.execution.native:
            trial = functools.partial(trials.tree_error, attention.kernel(name).tree_attention)
        error = max(self._hosts.each(lambda: [trial(model.shape, model.dtype, length)]))
        if not error < trials.TOLERANCE:
            raise UserError(f'The {name} kernel is off by {error:.1%}. Set Model.attention = "blocks", and report it.')
        return f"{name} is within {error:.2%} of the reference, in values and gradients"

    def weights(self) -> str:
        return "; ".join(map(self._sampled_and_scored, dict.fromkeys(map(self._backbone.of, ROLES))))

    def _sampled_and_scored(self, backbone: Backbone) -> str:
        """Loads them both ways, samples on each host, and scores the sample on the whole mesh."""
        prompt, experiment = self._tokenizer.encode(_PROMPT), self._experiment
        variables = backbone.for_sampling(backbone.initial_weights(0, backbone.sampling_mesh))[POLICY]
        sampler = Sampler(backbone.sampling_model, variables, experiment.batching, experiment.prompting.context_length)
        sampler.submit(Request(0, prompt, max_tokens=8))
        while not (finished := sampler.advance()):
            pass
        sample = self._hosts.lead(lambda: finished[0][1])
        del sampler, variables

        def score(variables: dict) -> jax.Array:
            rows = jnp.tile(np.array(prompt + sample.tokens), (sharding.row_shards(backbone.mesh), 1))
            logits = jnp.asarray(backbone.model.apply(variables, rows, method="logits"))[0, len(prompt) - 1 : -1]
            return -optax.softmax_cross_entropy_with_integer_labels(logits, np.array(sample.tokens))

        scoring = jax.jit(score, out_shardings=sharding.named("metrics", (), backbone.mesh))
        gap = np.abs(
            np.asarray(scoring(backbone.frozen | backbone.initial_weights(0)[POLICY])) - sample.log_probs
        ).max()
        if not gap < _LOG_PROBABILITY_TOLERANCE:
            raise UserError(f"The sampler's and the trainer's log-probabilities differ by {gap:.2f}. Please report it.")
        return f"{_PROMPT!r} goes on {self._tokenizer.decode(sample.tokens)!r}; the trainer agrees within {gap:.3f}"

    def restore(self) -> str:
        backbone, checkpoints = self._backbone, Checkpoints(self._folder)
        weights = backbone.initial_weights(0)
        checkpoints.save("trial", TrainState(weights, {}, {}))
        checkpoints.wait()
        restored = checkpoints.weights("trial", backbone.shapes, backbone.mesh)
        if jax.jit(lambda a, b: optax.tree.norm(optax.tree.sub(a, b)))(weights, restored) != 0:
            raise UserError(f"A checkpoint came back changed from {self._folder.parent}. Choose other storage.")
        self._hosts.lead(lambda: None)
        return "a checkpoint comes back unchanged"
