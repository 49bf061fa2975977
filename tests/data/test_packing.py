import collections

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

from comap_jax.data.packing import Packing, pack
from comap_jax.data.prompts import flatten
from comap_jax.data.rows import Example
from comap_jax.objectives.objective import Objective
from comap_jax.objectives.policy import ExpertAction
from comap_jax.objectives.world import NextState
from comap_jax.rollout.demonstrations import transcribe

LAYOUT = {"policy": {"plain": False, "taught": True}, "world_model": {"other": False}}

runs = st.lists(st.integers(1, 2), max_size=7).map(tuple)
prompts = st.lists(runs, min_size=1, max_size=6).map(tuple).filter(flatten)
examples = st.builds(
    lambda term, prompt, tokens, hinted: (
        term,
        Example(prompt, tokens, teacher_prompt=hinted if term == "taught" else None),
    ),
    st.sampled_from(["plain", "taught", "other"]),
    prompts,
    runs.filter(bool),
    prompts,
)


def seen_from(trees, index):
    visible = [key for key in range(index + 1) if index < trees.ends[key]]
    assert trees.positions[visible].tolist() == list(range(len(visible)))
    return tuple(trees.tokens[visible].tolist())


def unpacked(batch):
    """Each target, with the tokens that its student and its teacher see."""
    for rows in batch.values():
        for index in np.ndindex(rows.trees.tokens.shape[:2]):
            row = jax.tree.map(lambda array, index=index: array[index], rows)
            for term, targets in row.targets.items():
                for i in range(np.count_nonzero(targets.weight)):
                    taught = seen_from(row.teachers[term], targets.teacher_source[i]) if term in row.teachers else None
                    yield term, seen_from(row.trees, targets.source[i]), taught, targets.token[i]


@hypothesis.settings(
    derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
@hypothesis.given(st.lists(st.lists(st.lists(examples, max_size=5), max_size=5), max_size=6), st.integers(1, 9))
def test_every_target_is_packed_once_and_sees_exactly_its_prompt(episodes, batch_decisions):
    expected = collections.Counter(
        (term, flatten(e.prompt) + e.tokens[:i], e.teacher_prompt and flatten(e.teacher_prompt) + e.tokens[:i], token)
        for episode in episodes
        for decision in episode
        for term, e in decision
        for i, token in enumerate(e.tokens)
    )
    batches = pack(episodes, LAYOUT, Packing(64, batch_decisions, max_rows=3), devices=2)
    assert collections.Counter(target for batch in batches for target in unpacked(batch)) == expected


def test_an_episode_costs_its_length_and_not_its_square(bench):
    prompts, objective = bench.prompts, Objective((ExpertAction(), NextState()))
    episode = transcribe(bench.demonstrations[0], prompts, bench.env.language)
    batch = bench.batch(examples=bench.examples(objective, [episode]), objective=objective)
    spoken = len(episode.opening.ids) + sum(len(s.action.ids + s.observation.ids) for s in episode.steps)
    for rows in batch.values():
        assert 0.8 * spoken < np.count_nonzero(rows.trees.positions) < 1.2 * spoken


def test_batches_hold_the_asked_number_of_decisions_on_average():
    episode = [[("other", Example(((i + 1,) * 9,), (1,)))] for i in range(7)]
    assert len(list(pack([episode] * 100, LAYOUT, Packing(128, batch_decisions=50)))) in (14, 15)


def test_an_example_longer_than_a_row_is_not_dropped_silently():
    with pytest.raises(ValueError, match="longer than a row"):
        list(pack([[[("plain", Example(((1,) * 70,), (1,)))]]], LAYOUT, Packing(64)))
