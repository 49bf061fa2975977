import collections
import itertools

import pytest

from comap_jax import envs
from comap_jax.envs.workshop.environment import ARTICLES, TREATMENTS
from comap_jax.errors import UserError


def recipe(env, task):
    """Found by trying every pair, with no help from the expert."""
    article, found = env.reset(task).text.split()[-1].rstrip("."), set()
    for pair in itertools.permutations(TREATMENTS, 2):
        env.reset(task)
        if [env.step(f"{treatment} {article}").success for treatment in pair] == [False, True]:
            found.add((article, frozenset(pair)))
    (only,) = found
    return only


@pytest.mark.parametrize("materials", [False, True])
def test_it_keeps_the_contract(materials):
    envs.check(envs.make("workshop", materials=materials), ["train", "test", "elsewhere"])


def test_one_workshop_keeps_its_recipes_and_no_other_tells_of_them():
    env, count = envs.make("workshop"), len(ARTICLES)
    here = {recipe(env, task) for task in (*env.tasks("train")[: 2 * count], *env.tasks("test")[:count])}
    assert len(here) == count
    others = [recipe(env, task) for task in env.tasks("elsewhere")[::27]]
    others += [recipe(envs.make("workshop", workshop=1), task) for task in env.tasks("test")[:count]]
    assert sum(other in here for other in others) / len(others) < 2 / 28  # There are 28 pairs.


def test_with_materials_each_test_recipe_is_new_and_follows_from_two_that_training_has():
    env = envs.make("workshop", materials=True)

    def recipes(split):
        tasks = env.tasks(split)[: 3 * len(ARTICLES)]
        return {tuple(env.reset(task).text.rstrip(".").split()[-2:]): recipe(env, task)[1] for task in tasks}

    taught, asked = recipes("train"), recipes("test")
    assert (len(taught), len(asked)) == (3 * len(ARTICLES), len(ARTICLES))
    for (material, article), needed in asked.items():
        assert needed not in [own for (_, other), own in taught.items() if other == article]
        of_article = frozenset.intersection(*(own for name, own in taught.items() if article in name))
        of_material = frozenset.intersection(*(own for name, own in taught.items() if material in name))
        assert needed == of_article | of_material


def test_the_opening_does_not_give_the_recipe_away():
    env, places = envs.make("workshop"), collections.Counter()
    for task in env.tasks("train"):
        seen = env.reset(task)
        places[seen.text.replace(".", "").split().index(env.expert().split()[0])] += 1
        assert len(seen.admissible) == len(TREATMENTS)
    assert len(places) == len(TREATMENTS) and max(places.values()) < 1.5 * min(places.values())


def test_a_mistake_is_named():
    with pytest.raises(UserError, match="whole number"):
        envs.make("workshop", workshop="two")
    with pytest.raises(UserError, match="True or False"):
        envs.make("workshop", materials="no")
    with pytest.raises(UserError, match="no task 'test/256'"):
        envs.make("workshop").reset("test/256")
