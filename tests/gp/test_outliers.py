import numpy as np
import pytest

from kendo_tune.gp.outliers import is_outlier


@pytest.mark.parametrize(
    ("typical_gap", "expected"),
    [(1.0, [False, False, False, True]), (0.0, [False, True, True, True]), (np.inf, [False] * 4)],
)
def test_outliers_are_strictly_more_than_ratio_gaps_below_best(typical_gap, expected):
    scores = np.array([5.0, 4.0, -295.0, -296.0])
    assert is_outlier(scores, 5.0, typical_gap, 300).tolist() == expected
