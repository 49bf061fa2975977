import random

import pytest

from comap_jax import envs
from tests.conftest import data_folder


@pytest.mark.parametrize("name", ["household", "alfworld"])
def test_success_judged_from_text_is_never_false_and_seldom_missed(name):
    env = envs.make(name, **({"data_dir": data_folder("ALFWORLD_DATA")} if name == "alfworld" else {}))
    rng, language, wins = random.Random(0), env.language, 0
    for task in rng.sample(env.tasks("train"), 90):
        seen = env.reset(task)
        opening = language.opening(seen.text)
        known = language.facts(frozenset(), opening)
        for _ in range(60):
            seen = env.step(rng.choice(seen.admissible) if rng.random() < 0.2 else env.expert())
            known = language.facts(known, seen.text)
            assert seen.success or not language.solved(opening, known), task
            if seen.done:
                break
        wins += language.solved(opening, known)
    # A few of ALFWorld's objects lie in two receptacles at once, and can win in one that the text never showed.
    assert wins >= (90 if name == "household" else 84)
