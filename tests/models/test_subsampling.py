"""Training-set selection from a large history."""

import numpy as np
import pytest

from kendo_tune.models.subsampling import MAX_TRAINING_POINTS, select_training_rows
from tests.searcher_helpers import make_searcher
from tests.trainables import evaluate_quadratic


@pytest.mark.parametrize("count", [MAX_TRAINING_POINTS + 1, 700, 1000])
def test_selection_keeps_the_best_the_latest_and_a_point_outside_the_best_cluster(count):
    rng = np.random.default_rng(count)
    points = np.array([0.3, 0.7]) + rng.normal(0, 1e-4, (count, 2))
    points[: count // 10] = rng.uniform(0.7, 1, (count // 10, 2)) * [1, 0.2]
    points[count // 3] = [0.35, 0.75]
    configs = [{"x": x, "y": y} for x, y in points.tolist()]
    losses = list(map(evaluate_quadratic, configs))
    history = make_searcher(points_to_evaluate=configs, evaluated_rewards=losses).study.history
    ranked_rows = np.argsort(losses)
    rows = select_training_rows(history, ranked_rows)
    assert len(set(rows)) == len(rows) == MAX_TRAINING_POINTS
    assert {ranked_rows[0], count - 1, count // 3} <= set(rows)
