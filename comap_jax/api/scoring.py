"""Evaluates a round of a run, an export, or a model that was never trained here, outside any run."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from comap_jax.api.trained import Trained
from comap_jax.console import Console
from comap_jax.data.episode import Episode
from comap_jax.data.prompts import Prompting, Prompts
from comap_jax.distributed.hosts import Hosts
from comap_jax.envs.protocol import Language
from comap_jax.envs.shared.chat import Endpoint
from comap_jax.errors import UserError
from comap_jax.evaluation.evaluator import Evaluator
from comap_jax.models.roles import POLICY
from comap_jax.models.tokenizer import Tokenizer
from comap_jax.rollout.moves import Demonstration
from comap_jax.run.context import RolloutContext
from comap_jax.run.demonstrations import Demonstrations
from comap_jax.sampling.remote import RemoteSampler


def evaluate_model(
    context: RolloutContext,
    subject: Trained,
    split: str,
    tasks: Sequence[str],
    shots: int,
    console: Console,
    upstream: Endpoint | None = None,
) -> tuple[dict[str, Any], list[Episode]]:
    """The scores, and the episodes. `shots` demonstrations of training tasks go into both system prompts.

    An `upstream` takes the place of the policy.
    """
    experiment, language, tokenizer = context.experiment, context.env.language, subject.tokenizer
    prompting = experiment.prompting
    if upstream and not prompting.policy_system:  # A model from scratch is told nothing, and this one must be.
        told = dataclasses.replace(prompting, policy_system=Prompting.policy_system, context_length=2**20)
        length = prompting.context_length + len(Prompts(told, tokenizer, language).policy_head)
        prompting = dataclasses.replace(told, context_length=length)
    if shots:
        demonstrations = Demonstrations(context)
        if not (context.env.has_expert or demonstrations.imported):
            raise UserError("--shots needs an expert, or the file Warmup.demonstrations_from.")
        others = [task for task in demonstrations.tasks(shots + len(tasks)) if task not in tasks][:shots]
        if len(others) < shots:
            raise UserError(
                f"Only {len(others)} training tasks are left to show as examples. Lower --shots or --tasks."
            )
        jobs = [functools.partial(demonstrations.text, task=task, seed=task, slips=False) for task in others]
        examples = context.scheduler().run(jobs)
        prompting = _with_examples(prompting, examples, language, tokenizer)
    prompts = Prompts(prompting, tokenizer, language)

    longer_by = prompting.context_length - experiment.prompting.context_length
    scheduler = context.scheduler(subject.backbone, subject.weights, longer_by)
    if upstream:
        scheduler.samplers = {
            **scheduler.samplers,
            POLICY: RemoteSampler(upstream, tokenizer, experiment.batching.lanes),
        }
    actor = context.actor(prompts, subject.memories, subject.round or 0)
    if subject.round is None:
        actor = dataclasses.replace(actor, predicts_endings=False)
    evaluator = Evaluator(split, experiment, actor, Hosts(), console)
    audit, episodes = evaluator.audit(scheduler, evaluator.play(scheduler, tasks))
    scores = evaluator.scores(episodes) | audit | experiment.caveats()
    return {"round": subject.round, "split": split, **scores}, episodes


def _with_examples(
    prompting: Prompting, examples: Sequence[Demonstration], language: Language, tokenizer: Tokenizer
) -> Prompting:
    """The context grows by the examples' length, so that they take no room from the history."""
    games = (
        language.opening(example.opening)
        + "".join(f"\n> {action}\n{reply or ''}" for _, action, reply, _ in example.turns)
        for example in examples
    )
    text = "".join(f"An example of another game:\n{game}\n\n" for game in games)
    return dataclasses.replace(
        prompting,
        context_length=prompting.context_length + len(tokenizer.encode(text)),
        policy_system=text + prompting.policy_system,
        world_system=text + prompting.world_system,
    )
