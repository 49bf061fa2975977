import pytest

from comap_jax.data.episode import Episode, Step, Text
from comap_jax.evaluation.metrics import world_model_metrics


def step(predicted, real, repeated=False):
    return Step(Text(), action_prediction=Text(predicted, (1,)), observation=Text(real, (1,)), repeated=repeated)


def test_scores_worked_out_by_hand(bench):
    steps = (
        # Adds: at table, egg in table, mug in table. Predicted: at table, egg in table.
        step("At table. You see egg.", "At table. You see egg, mug."),
        step("nothing  HAPPENS.", "Nothing happens."),
        step("Took egg from table.", "Nothing happens."),
        step("Nothing happens.", "Nothing happens.", repeated=True),
    )
    scores = world_model_metrics([Episode("task", Text("Places: table."), steps)], bench.env.language)
    assert scores == pytest.approx({"exact_match": 1 / 3, "delta_f1": (4 / 5 + 1 + 0) / 3, "transitions": 3})
