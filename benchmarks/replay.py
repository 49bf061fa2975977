"""Plays the actions of an ALFWorld run's test wins again, on the official engine.

python -m benchmarks.replay WORKDIR ROUND   # needs ALFWORLD_DATA and the alfworld extra
"""

import pathlib
import sys

from benchmarks.machine import keep
from comap_jax import envs
from comap_jax.data.shards import Trajectories


def main(workdir: str, number: str) -> None:
    episodes = Trajectories(pathlib.Path(workdir, "trajectories")).episodes(f"test_round_{number}")
    wins, official = [episode for episode in episodes if episode.success], envs.make("alfworld", engine="official")
    won = alike = 0
    for episode in wins:
        official.reset(episode.task)
        seen = [official.step(step.action.text) for step in episode.steps]
        won += seen[-1].success
        alike += [each.text for each in seen] == [step.observation.text for step in episode.steps]
    keep("replay", {"round": int(number), "wins": len(wins), "won_again": won, "with_the_same_text": alike})


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
