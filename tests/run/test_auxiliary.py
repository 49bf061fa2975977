"""Lessons in `workshop`, where a memory of the wrong scene would teach a model to ignore its memory."""

import functools

import pytest

from comap_jax.data.lessons import lessons_of
from comap_jax.errors import UserError
from comap_jax.experiment import configuration
from comap_jax.experiment.plan import plan
from comap_jax.run.context import RolloutContext
from comap_jax.run.demonstrations import Demonstrations


def test_demonstrations_come_from_the_warm_ups_split_and_remember_their_own_scene(bench):
    experiment = configuration.load(["workshop_tiny", "methods/worldevolver"], ["Warmup.lessons = 1.0"])[0]
    with RolloutContext(experiment) as context:
        source, env = Demonstrations(context), context.env
        job, tasks = source.job(bench.prompts), source.tasks(12, "")
        episodes = context.scheduler().run([functools.partial(job, task=task, seed=task, group=0) for task in tasks])
        assert {task.split("/")[0] for task in tasks} == {"elsewhere"}
        assert {task.split("/")[0] for task in context.training_tasks()} == {"train"}

        checked = 0
        for episode in episodes:
            article = episode.opening.text.split()[-1].rstrip(".")
            remembered = (turn for step in episode.steps for lesson in lessons_of(step) for turn in lesson.turns)
            for action, reply in (turn for turn in remembered if turn[0].endswith(article)):
                env.reset(episode.task)
                assert env.step(action).text == reply
                checked += 1
        assert checked > len(episodes)


@pytest.mark.parametrize("split", ["test", "dev"])
def test_the_warm_up_cannot_be_given_tasks_that_the_run_is_scored_on(split):
    with pytest.raises(UserError, match="scored on"):
        configuration.load(["workshop_tiny"], [f"Warmup.split = {split!r}"])


def test_the_world_model_replays_no_warm_up_that_was_of_another_world():
    def replayed(*bindings):
        return plan(configuration.load(["workshop_tiny"], bindings)[0])[3].earlier

    assert replayed() == ("round_1",)
    assert replayed("Warmup.split = None") == ("imitation", "round_0", "round_1")
