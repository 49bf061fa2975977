"""Gives each policy of `alfworld_scarce` as much of screening as can be had with no world model.

python -m benchmarks.unaided ABLATION   # the workdir of `comap ablate --variants alfworld/gigpo`; needs ALFWORLD_DATA
"""

import dataclasses
import functools
import pathlib
import sys

from benchmarks.machine import keep
from comap_jax.agents.agent import Turn
from comap_jax.agents.policy import Decoding
from comap_jax.agents.screen import replies_so_far, sift
from comap_jax.api import trained
from comap_jax.data.episode import Step, Text
from comap_jax.data.history import History
from comap_jax.run.context import RolloutContext
from comap_jax.text import verb_of

#: Each policy's variant and round.
POLICIES = {"imitation": ("gigpo", "0"), "gigpo": ("gigpo", "latest"), "full": ("full", "latest")}


@dataclasses.dataclass(frozen=True)
class Unaided:
    """Never repeats an action from the same beliefs. If it `recalls`, an action that was played before is expected to
    get the same reply, and is passed over unless the policy would then try something new with another verb."""

    recalls: bool

    async def decide(self, turn: Turn) -> Step:
        earlier, opened = replies_so_far(turn), list[str]()

        async def replies(history: History, action: Text) -> list[str]:
            # Having looked ahead, `sift` asks whether that next action would be refused now. The verb is our guess.
            if history is turn.history and opened and opened.pop() == action.text:
                return []
            ahead = history is not turn.history and action.text not in earlier
            opened[:] = [action.text] if ahead and verb_of(action.text) != verb_of(history.past[-1][0]) else []
            return [earlier.get(action.text, "") if self.recalls else ""]

        first = await turn.policy.draft(turn.history)
        return Step((await sift(turn, first, replies))[1], first)


def solved(workdir: pathlib.Path, number: str) -> dict[str, str]:
    """For each kind of help, a digit for each test task."""
    run = trained.load(str(workdir), number, [])
    with RolloutContext(run.experiment) as context:
        actor = dataclasses.replace(context.actor(run.prompts), decoding=Decoding(0.0), predict_actions=False)
        tasks, scheduler = (
            context.splits.tasks(run.experiment.env.test_split),
            context.scheduler(run.backbone, run.weights),
        )

        def digits(agent: Unaided) -> str:
            play = dataclasses.replace(actor, agent=agent).play
            episodes = scheduler.run([functools.partial(play, task=task, seed=task) for task in tasks])
            return "".join(str(int(episode.success)) for episode in episodes)

        return {"no_repeats": digits(Unaided(recalls=False)), "recall": digits(Unaided(recalls=True))}


def main(ablation: str) -> None:
    seeds = {
        seed.name: {name: solved(pathlib.Path(ablation, at, seed.name), it) for name, (at, it) in POLICIES.items()}
        for seed in sorted(pathlib.Path(ablation, "full").iterdir())
    }
    keep("unaided", {"seeds": seeds})


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
