import collections

import pytest

from comap_jax import envs
from comap_jax.data.episode import Episode, Step, Text
from comap_jax.evaluation.collected import warnings_of
from comap_jax.evaluation.metrics import agent_metrics

HEALTHY = {"revisions": 3, "groups_with_advantage": 5, "openings": 100, "imagined_episodes": 90}
HEALTHY |= {"imagined_wins_checked": 9, "imagined_wins_held_up": 8}


def warned(solved=80, actions=("up", "down"), needed=True, **collected):
    def dev(count):
        return [Episode("", Text(), tuple(Step(Text(it)) for it in actions), index < count) for index in range(100)]

    rounds = [{"round": n, "dev": agent_metrics(dev(count), envs.Language())} for n, count in enumerate((60, solved))]
    totals = collections.defaultdict(float, HEALTHY | collected)
    return list(warnings_of(rounds, dev(solved), totals, has_gate=needed, needs_advantages=needed))


def test_a_healthy_round_gets_none_and_nor_does_a_method_without_a_gate_or_a_gradient():
    assert warned() == warned(needed=False, revisions=0, groups_with_advantage=0) == []
    assert warned(solved=100, revisions=0, groups_with_advantage=0) == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"solved": 10}, "fell from 60% to 10%"),
        ({"solved": 40, "actions": ("up", "up")}, "100% of its actions are 'up'"),
        ({"revisions": 0}, "gate never opened"),
        ({"groups_with_advantage": 0}, "No group had an advantage"),
        ({"imagined_episodes": 0}, "nothing to practise"),
        ({"imagined_episodes": 9, "imagined_wins_held_up": 2}, "Only 2 of 9 imagined wins"),
    ],
)
def test_each_fault_gets_its_own(changes, message):
    (warning,) = warned(**changes)
    assert message in warning
