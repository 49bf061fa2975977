"""How well runs' world models predict several steps, each from their own last prediction.

python -m benchmarks.open_loop NAME=WORKDIR...

Runs of one name are its seeds. Each is scored on the fixed transitions, and on the episodes of its latest policy.
"""

import dataclasses
import functools
import statistics
import sys

import comap_jax
from benchmarks.machine import keep
from comap_jax.api import trained
from comap_jax.data.episode import ABSENT, Episode
from comap_jax.data.history import History
from comap_jax.rollout.episodes import Actor
from comap_jax.rollout.scheduler import Slot
from comap_jax.run.context import RolloutContext
from comap_jax.world_models.agreement import exact_match

AHEAD = 4


async def matches(slot: Slot, actor: Actor, episode: Episode) -> list[list[bool]]:
    """For each of the first steps, whether it is foreseen from the real history, and from the predicted one."""
    dreamt, found = History.of(actor.prompts, episode.opening), []
    for history, step in list(History.along(actor.prompts, episode))[:AHEAD]:
        predictions = [await actor.predict(slot, it, step.action) for it in (history, dreamt)]
        found.append([exact_match(it.text, step.outcome.text) for it in predictions])
        dreamt = dreamt.after(dataclasses.replace(step, observation=predictions[1], state=ABSENT))
    return found


def scores(workdir: str) -> dict[str, float]:
    run, result = trained.load(workdir, "latest"), {}
    with RolloutContext(run.experiment) as context:
        job = functools.partial(matches, actor=context.actor(run.prompts))
        for name, split in (("fixed", "transitions"), ("own", f"drafted_round_{run.round}")):
            jobs = [functools.partial(job, episode=it) for it in comap_jax.episodes(workdir, split)]
            later = [pair for own in context.scheduler(run.backbone, run.weights).run(jobs) for pair in own[1:]]
            result[f"{name}_one_step"], result[f"{name}_open_loop"] = map(statistics.fmean, zip(*later, strict=True))
    return result


if __name__ == "__main__":
    variants: dict[str, list[dict[str, float]]] = {}
    for name, _, workdir in (argument.partition("=") for argument in sys.argv[1:]):
        variants.setdefault(name, []).append(scores(workdir))
    keep("open_loop", {"ahead": AHEAD, "variants": variants})
