"""Plays the actions of ALFWorld runs' last test wins again, on the official engine.

python -m benchmarks.replay WORKDIR...   # needs ALFWORLD_DATA and the alfworld extra
"""

import sys

from benchmarks.machine import keep
from comap_jax import envs
from comap_jax.files import locate
from comap_jax.storage.workdir import Workdir


def replayed(workdir: Workdir) -> dict[str, int]:
    number = len(workdir.rounds()) - 1
    wins = [episode for episode in workdir.trajectories.episodes(f"test_round_{number}") if episode.success]
    official, won, alike = envs.make("alfworld", engine="official"), 0, 0
    for episode in wins:
        official.reset(episode.task)
        seen = [official.step(step.action.text) for step in episode.steps]
        won += seen[-1].success
        alike += [each.text for each in seen] == [step.observation.text for step in episode.steps]
    return {"round": number, "wins": len(wins), "won_again": won, "with_the_same_text": alike}


if __name__ == "__main__":
    keep("replay", {"runs": [replayed(Workdir(locate(it))) for it in sys.argv[1:] or sys.exit(__doc__)]})
