"""How often a run's world model tells a valid action from a near miss, along the expert's play of held-out tasks.

python -m benchmarks.near_misses [--split NAME] WORKDIR...
"""

import argparse
import collections
import functools
import statistics
from typing import Any

from benchmarks.machine import keep
from comap_jax.api import trained
from comap_jax.data.episode import Step
from comap_jax.rollout import moves
from comap_jax.rollout.scheduler import Slot
from comap_jax.rollout.transcript import Transcript
from comap_jax.run.context import RolloutContext

PROBES = 2


def judge(workdir: str, split: str | None) -> dict[str, Any]:
    run = trained.load(workdir)
    with RolloutContext(run.experiment) as context:
        actor, split = context.actor(run.prompts), split or run.experiment.env.test_split

        async def verdicts(slot: Slot, task: str) -> list[tuple[str, bool, bool]]:
            """Each action's verb, whether it is refused, and whether that was foreseen."""
            shown = await slot.call(moves.demonstrate, task, context.max_steps, 0.1, task, False, PROBES)
            transcript, refuses, found = (
                Transcript(run.prompts, run.language, task, shown.opening),
                run.language.refuses,
                [],
            )
            for (_, action, reply, ending), probed in zip(shown.turns, shown.near_misses, strict=True):
                for miss, real in probed:
                    foreseen = await actor.predict(slot, transcript.history, run.prompts.action(miss))
                    found.append((miss.split()[0], refuses(real), refuses(foreseen.text)))
                transcript.record(Step(run.prompts.action(action)), reply, ending)
            return found

        jobs = [functools.partial(verdicts, task=task) for task in context.splits.tasks(split)]
        judged = [one for own in context.scheduler(run.backbone, run.weights).run(jobs) for one in own]
    right = collections.defaultdict(list)
    for verb, refused, foreseen in judged:
        for heading in ("all", "invalid" if refused else "valid", verb):
            right[heading].append(refused == foreseen)
    shares = {heading: {"right": statistics.fmean(own), "actions": len(own)} for heading, own in sorted(right.items())}
    return {"seed": run.experiment.run.seed, "round": run.round, "split": split, **shares}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workdirs", nargs="+")
    parser.add_argument("--split", help='"dev", or else the test split')
    arguments = parser.parse_args()
    keep("near_misses", {"runs": [judge(workdir, arguments.split) for workdir in arguments.workdirs]})
