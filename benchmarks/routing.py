"""The game and the settings of `benchmarks.online`: name the team that handles an item of `helpdesk`'s."""

from collections.abc import Sequence

from comap_jax import envs
from comap_jax.envs.helpdesk import words

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS, GROUP_SIZE, LEARNING_RATE, RANK, ALPHA = 4, 8, 3e-4, 16, 32


class Instructions(envs.Language):
    instructions = "Name the department that sells this item."


class Routing(envs.Environment):
    language = Instructions()

    def tasks(self, split: str) -> Sequence[str]:
        return [f"{team}/{item}" for team in words.TEAMS for item in words.items(team, split)]

    def reset(self, task: str) -> envs.Observation:
        self.team, item = task.split("/")
        return envs.Observation(item, words.TEAMS)

    def step(self, action: str) -> envs.Observation:
        return envs.Observation("Sent.", reward=float(action == self.team), done=True, success=action == self.team)


def tasks_of(seed: int, step: int) -> list[str]:
    """Those that a run of ours plays at a step, counted from 0."""
    from comap_jax.rollout.tasks import draw_tasks, hold_out

    training, _ = hold_out(Routing().tasks("train"), 1)
    return draw_tasks(training, TASKS, f"{seed}/round_1" + f"+{step}" * (step > 0))
