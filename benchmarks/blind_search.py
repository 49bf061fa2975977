"""The share of Sokoban's test levels that a search with no policy solves, in the real game and on a planner's budget.

python -m benchmarks.blind_search
"""

import statistics

from benchmarks.machine import keep
from comap_jax import envs
from comap_jax.envs.sokoban.rules import MOVES
from comap_jax.experiment import configuration

CONFIGS = ("sokoban_tiny", "sokoban_two_boxes")


def solves(env: envs.Environment, task: str, budget: int) -> bool:
    """Breadth first. Each move that it tries is counted, and no board is searched from twice."""
    seen, frontier = {env.reset(task).text}, [env.snapshot()]
    for board in frontier:  # It grows.
        for move in MOVES:
            if (budget := budget - 1) < 0:
                return False
            env.restore(board)
            if (reply := env.step(move)).success:
                return True
            if reply.text not in seen and not env.language.refuses(reply.text):
                seen.add(reply.text)
                frontier.append(env.snapshot())
    return False


def share(config: str) -> float:
    experiment, _ = configuration.load([config], [])
    env = envs.make(experiment.env.name, **experiment.env.options)
    return statistics.fmean(solves(env, task, experiment.agent.budget) for task in env.tasks("test"))


if __name__ == "__main__":
    keep("blind_search", {config: share(config) for config in CONFIGS})
