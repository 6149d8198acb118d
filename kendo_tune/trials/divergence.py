"""Recognise divergence to a huge or infinite loss. `accumulator` recognises divergence to NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from kendo_tune.trials.history import History

_MIN_REFERENCE_TRIALS = 3
_MAX_REFERENCE_TRIALS = 64  # the earliest ones, which sample the whole space
# A score has exploded if it is below the median first score by this many scales. The scale is the
# median's magnitude or, if larger, its distance from the best score.
_EXPLOSION_SCALES = 3
_CERTAIN_EXPLOSION_SCALES = 1000  # from here on, the score need not persist
_OWN_EXPLOSION_RATIO = 1e5  # to the trial's own best score, which needs no other trial
_PERSISTENT_REPORT_COUNT = 2  # so that one loss spike does not end a trial
_MAX_TOLERATED_INFINITE_COUNT = 5  # inf may also be a placeholder between validations
_REFRESH_RATIO = 1.1  # growth of the history's version after which the threshold is recomputed


def compute_explosion_threshold(history: History, scales: float = _EXPLOSION_SCALES) -> np.ndarray:
    """Return the `(K,)` scores below which an objective has exploded; -inf while unknown."""
    count = history.objectives.objective_count
    threshold = np.full(count, -math.inf)
    first_scores = np.full((min(len(history), _MAX_REFERENCE_TRIALS), count), np.nan)
    for level in sorted(history.curve_levels, reverse=True):
        scores = history.get_curve_scores(level)[: len(first_scores), :count]
        np.copyto(first_scores, scores, where=np.isfinite(scores))
    for index, column in enumerate(first_scores.T):
        # One of several objectives may be a cost that accrues, so that most trials worsen.
        latest = history["scores"][: len(column), index]
        is_accruing = count > 1 and (latest < column).sum() > (latest > column).sum()
        column = column[np.isfinite(column)]
        if len(column) >= _MIN_REFERENCE_TRIALS and not is_accruing:
            median = np.median(column)
            best = np.fmax.reduce(history["scores"][:, index], initial=column.max())
            threshold[index] = median - scales * (max(abs(median), best - median) or math.inf)
    return threshold


class ExplosionDetector:
    """Follows the objectives of running trials, in amortised constant time."""

    def __init__(self, history: History) -> None:
        self._history = history
        # By row and objective: consecutive exploded reports.
        self._exploded_counts: dict[tuple[int, int], int] = {}
        self._thresholds: list[float] = []
        self._threshold_version = 0

    def has_exploded(self, row: int, scores: Sequence[float]) -> bool:
        """Take a report's objective scores, and return whether the trial has diverged."""
        history = self._history
        if history.version >= _REFRESH_RATIO * self._threshold_version:
            self._thresholds = compute_explosion_threshold(history).tolist()
            self._threshold_version = history.version
        return any(self._check_score(row, index, score) for index, score in enumerate(scores))

    def _check_score(self, row: int, index: int, score: float) -> bool:
        history, series = self._history, self._history.accumulators[row].series[index]
        if not (math.isfinite(score) or (series.is_infinite and series.count)):
            return False  # a gap neither adds to the count nor resets it
        count = self._exploded_counts.pop((row, index), 0)
        if series.is_infinite:
            self._exploded_counts[row, index] = count + 1
            return count >= _MAX_TOLERATED_INFINITE_COUNT
        if score < -_OWN_EXPLOSION_RATIO * max(abs(series.best), 1):
            return True
        # A trial that is improving is merely slow. One of several objectives may be a latency,
        # which is large by design and varies a little.
        is_single = history.objectives.objective_count == 1
        is_worsening = score < series.best - (0 if is_single else abs(series.best))
        is_suspect = is_worsening or (is_single and series.count == 1)
        if not (is_suspect and score < self._thresholds[index]):
            return False
        if is_worsening and score < compute_explosion_threshold(history)[index]:
            self._exploded_counts[row, index] = count + 1
            if count + 1 >= _PERSISTENT_REPORT_COUNT:
                return True
        return bool(score < compute_explosion_threshold(history, _CERTAIN_EXPLOSION_SCALES)[index])
