import collections
import json

import pytest

from comap_jax import envs
from comap_jax.api import trained
from comap_jax.errors import UserError
from comap_jax.experiment import configuration
from comap_jax.experiment.tasks import draw_tasks
from comap_jax.run.context import RolloutContext
from comap_jax.world_models.beliefs import Beliefs

PARTS = {"chores": {"name": "household", "weight": 3, "train_tasks": 50}, "sokoban": {"train_tasks": 400}}


@pytest.mark.parametrize(("label", "name"), [("chores", "household"), ("sokoban", "sokoban")])
def test_a_part_plays_and_reads_as_it_does_alone_even_in_an_export(label, name):
    mix, alone = envs.make("mix", parts=PARTS), envs.make(name)
    language = trained._language(json.loads(json.dumps(trained.described(mix.language))))
    task = alone.tasks("test")[0]
    opening, mixed = alone.reset(task).text, mix.reset(f"{label}/{task}").text
    assert mixed == f"Game: {label}\n{opening}" and language.task_type(f"{label}/{task}") == label
    ours, theirs = Beliefs.of(language, mixed), Beliefs.of(alone.language, opening)
    for action in ("xyzzy", alone.expert()):
        seen = mix.step(action)
        assert seen == alone.step(action)
        ours, theirs = ours.after(seen.text), theirs.after(seen.text)
        assert ours.known == theirs.known | {f"Game: {label}"}
    assert (
        next(count for count in range(3, 99) if mix.step("xyzzy").done or count == mix.step_limit) == alone.step_limit
    )
    envs.check(mix)


def test_tasks_are_drawn_by_weight_and_never_from_the_development_split():
    bindings = ['Env.name = "mix"', f"Env.parts = {PARTS}", "Env.workers = 0", "Evaluation.dev_tasks = 40"]
    with RolloutContext(configuration.load(["smoke"], bindings)[0]) as context:
        drawn = draw_tasks(context.training_tasks(), 4000, "")
        assert collections.Counter(task.split("/")[0] for task in drawn)["chores"] == pytest.approx(3000, abs=60)
        assert set(drawn) == set(context.tasks("train")) and not set(drawn) & set(context.tasks("dev"))


def test_a_part_keeps_its_own_weighting(monkeypatch):
    mix = envs.make("mix", parts=PARTS)
    monkeypatch.setattr(type(envs.make("sokoban")), "weighted", lambda self, tasks: tasks[:1])
    assert len({task for task in mix.weighted(mix.tasks("train")) if task.startswith("sokoban/")}) == 1


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (["household"], "Write Env.parts"),
        ({"household": {"weight": -1}}, "at least 0"),
        ({"household": {"weight": 0}}, "weight of 0"),
        ({"household": {"wieght": 2}}, "no option 'wieght'"),
        ({"mine:Game": {}}, "plain word"),
    ],
)
def test_a_mistake_is_named(parts, message):
    with pytest.raises(UserError, match=message):
        envs.make("mix", parts=parts)
