"""Extract learning curves from trials' reports, and drop the reports that no score depends on."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from kendo_tune.ray_adapter.trial_logs import Report
from kendo_tune.trials.history import LEVELS_PER_DOUBLING
from kendo_tune.trials.objectives import ObjectiveSpec, get_metric, to_float

_MAX_UNTHINNED_REPORTS = 32
_FINAL_REPORT_COUNTS = {"last": 2, "all": 2, "last-5-avg": 5, "last-10-avg": 10}  # by scope


class LearningCurve(NamedTuple):
    """The reports of one metric in one trial."""

    progress: np.ndarray  # in units of time_attr
    values: np.ndarray  # in the metric's units; may be NaN or infinite


class CurveRecorder:
    """Keeps curves as arrays, so that each log is parsed once and its dicts can be freed.

    Args:
        last_reports: Those of all trials, if known. Final scores are forecast from the curves'
            values where some trial has stopped, so the reports elsewhere are not needed.

    Attributes:
        curves: By trial id, one curve for each outcome.
    """

    def __init__(self, objectives: ObjectiveSpec, last_reports: Sequence[Report] | None) -> None:
        self._objectives, self._end_levels = objectives, None
        if last_reports is not None:
            progress, _ = _read_column(last_reports, objectives.time_attr)
            self._end_levels = np.unique(_compute_levels(progress[progress > 0]))
        self.curves: dict[str, list[LearningCurve]] = {}

    def record_reports(self, trial_id: str, reports: list[Report]) -> list[Report]:
        """Store a trial's curves, and return a subset of `reports` that gives the same scores."""
        objectives = self._objectives
        progress, _ = _read_column(reports, objectives.time_attr)
        columns = [_read_column(reports, outcome.metric) for outcome in objectives.outcomes]
        has_progress = np.isfinite(progress)
        positions = np.arange(len(reports))
        if has_progress.any():  # a report without time_attr has the preceding one's progress
            filled = progress[np.maximum.accumulate(np.where(has_progress, positions, 0))]
            filled[~np.isfinite(filled)] = 0
        else:
            filled = positions + 1.0
        # A trial that returns to a checkpoint supersedes the reports after that checkpoint.
        is_current = filled <= np.minimum.accumulate(filled[::-1])[::-1]
        self.curves[trial_id] = [
            LearningCurve(filled[is_current & is_present], values[is_current & is_present])
            for values, is_present in columns
        ]
        is_increasing = has_progress.all() and (np.diff(progress, prepend=0) > 0).all()
        can_thin = is_increasing and objectives.scope in _FINAL_REPORT_COUNTS
        if len(reports) <= _MAX_UNTHINNED_REPORTS or not can_thin:
            return reports
        scores = np.column_stack([values for values, _ in columns]) * objectives.signs
        return [reports[index] for index in self._select_reports(reports, progress, scores)]

    def _select_reports(
        self, reports: Sequence[Report], progress: np.ndarray, scores: np.ndarray
    ) -> np.ndarray:
        """Return the indices of the first, best and final reports, all gaps, and curve levels."""
        objectives, is_finite = self._objectives, np.isfinite(scores)
        is_regular = is_finite.all(1)
        if objectives.cost_metric:
            is_regular &= np.isfinite(_read_column(reports, objectives.cost_metric)[0])
        is_kept = ~is_regular
        is_kept[1:] |= ~is_regular[:-1]  # the finite reports that delimit a gap
        is_kept[:-1] |= ~is_regular[1:]
        levels = _compute_levels(progress)
        # A level's score is interpolated between the two reports around it.
        upper = np.searchsorted(levels, levels if self._end_levels is None else self._end_levels)
        is_kept[np.concatenate([[0], upper - 1, upper]).clip(0, len(levels) - 1)] = True
        is_kept[np.where(is_finite, scores, -np.inf).argmax(0)] = True
        is_kept[np.flatnonzero(is_regular)[-_FINAL_REPORT_COUNTS[objectives.scope] :]] = True
        return np.flatnonzero(is_kept)


def _compute_levels(progress: np.ndarray) -> np.ndarray:
    return np.floor(LEVELS_PER_DOUBLING * np.log2(progress))


def _read_column(reports: Sequence[Report], metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a metric's value in each report, and the mask of the reports that have it."""
    get_value: Any = get_metric if "/" in metric else dict.get
    values = list(map(get_value, reports, repeat(metric)))
    if set(map(type, values)) <= {float, int}:
        return np.array(values, float), np.ones(len(values), bool)
    numbers = [np.nan if value is None else to_float(value) for value in values]
    return np.array(numbers, float), np.array([value is not None for value in values], bool)
