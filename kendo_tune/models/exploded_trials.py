"""Find the trials of a whole run whose objective ended at an exploded, finite value.

A large value alone is no explosion: a model may be large, and a test function steep.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kendo_tune.models.subsampling import select_farthest_points
from kendo_tune.space.search_space import SearchSpace
from kendo_tune.trials.divergence import compute_explosion_threshold
from kendo_tune.trials.history import History

_REFERENCE_TRIAL_COUNT = 16  # well-separated, since a converged search clusters at its optimum
_MAX_REFERENCE_RATIO = 30  # of a reference score to the best quartile, in case most have exploded
# In the scales of `compute_explosion_threshold`: a trial that still improves is merely slow up to
# the first, and a score beyond the second needs no further evidence.
_SLOW_SCALES, _CERTAIN_SCALES = 10, 1000
_FENCE_SPREADS = 3  # log distance from the median, in distances from the best quartile to it
_MIN_IMPROVING_FRACTION = 0.8  # of the better trials, for a metric to be a learning curve


class CurveSummary(NamedTuple):
    """Each field is `(N,)`: statistics of one objective's finite scores, NaN if it has none."""

    first: np.ndarray
    best: np.ndarray
    last: np.ndarray
    has_several_reports: np.ndarray

    @classmethod
    def from_history(cls, history: History, index: int) -> CurveSummary:
        columns = [history.get_curve_scores(lv)[:, index] for lv in sorted(history.curve_levels)]
        scores = np.column_stack([*columns, history["scores"][:, index]])
        scores[~np.isfinite(scores)] = np.nan
        is_finite = np.isfinite(scores)
        first = scores[np.arange(len(scores)), is_finite.argmax(1)]
        return cls(first, np.fmax.reduce(scores, 1), scores[:, -1], is_finite[:, :-1].sum(1) > 1)


def find_exploded_trials(history: History, points: np.ndarray, curves: CurveSummary) -> np.ndarray:
    """Return the `(N,)` mask of exploded trials. `history` provides the objectives and space."""
    first, best, last, has_several_reports = curves
    rows = np.flatnonzero(np.isfinite(first) & np.isfinite(last))
    if not len(rows):
        return np.zeros(len(first), bool)
    features = history.space.encoding.to_features(points[rows])
    reference = first[rows[select_farthest_points(features, _REFERENCE_TRIAL_COUNT, 1)]]
    best_quartile = np.quantile(reference, 0.75, method="higher")
    if best_quartile < 0:
        reference = reference[reference >= _MAX_REFERENCE_RATIO * best_quartile]
    thresholds = _compute_thresholds(history, reference, last[rows].max())
    threshold, slow_threshold, certain_threshold = thresholds
    median = np.median(reference)
    # A heavy-tailed metric has large values without any explosion.
    fence = median
    if median < 0 and best_quartile < 0:
        fence = median * (median / best_quartile) ** _FENCE_SPREADS
    is_outlier = last < min(threshold, fence)

    curve_rows = rows[has_several_reports[rows]]
    if _is_learning_curve(first[curve_rows], last[curve_rows]):
        has_risen = (last < threshold) & (best - last > (median - last) / 2)
        is_slow = (last > first) & (last >= best) & (last >= slow_threshold)
        return has_risen | (is_outlier & ~is_slow)
    if history.objectives.objective_count > 1:
        # A size does not change within a trial, or takes few distinct values.
        is_constant = len(curve_rows) > 0 and (first == last)[curve_rows].all()
        if is_constant or 2 * len(np.unique(last[rows])) <= len(rows):
            return np.zeros(len(first), bool)
    # One unmistakable case shows that the metric can explode.
    return is_outlier & (last[is_outlier] < certain_threshold).any()


def _is_learning_curve(first: np.ndarray, last: np.ndarray) -> bool:
    """Whether the better half of the trials improved, as a loss does and a latency does not."""
    if not len(last):
        return False
    return bool((last > first)[last >= np.median(last)].mean() >= _MIN_IMPROVING_FRACTION)


def _compute_thresholds(
    history: History, first_scores: np.ndarray, best_score: float
) -> list[float]:
    """Return the scheduler's threshold, and the two farther ones, given these first scores."""
    reference = History(history.objectives, SearchSpace({}))
    scores = np.tile(first_scores[:, None], len(history.objectives.outcomes))
    trial_ids = list(map(str, range(len(scores))))
    reference.load_trials(trial_ids, {"scores": np.full_like(scores, best_score)}, {0: scores})
    farther = (compute_explosion_threshold(reference, s) for s in (_SLOW_SCALES, _CERTAIN_SCALES))
    return [thresholds[0] for thresholds in (compute_explosion_threshold(reference), *farther)]
