"""The running scores of one trial, in constant time and memory per result.

A *gap* is a run of NaN reports that a finite report ends. RL libraries report NaN until an episode
has finished, and many trainables do so between validations. Gaps do not affect scores.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kendo_tune.trials.objectives import ObjectiveSpec, get_metric, to_float

_WINDOW_SIZE_BY_SCOPE = {"last-5-avg": 5, "last-10-avg": 10}
# A running trial has diverged if its NaN run exceeds both this many reports and this multiple of
# the longest gap. The multiple is generous, since gap lengths depend on the config.
_MAX_TOLERATED_NAN_COUNT = 5
_RUNNING_GAP_MULTIPLE = 3
_FINAL_GAP_MULTIPLE = 2  # the same for a trial that has reached its limit


@dataclass
class ScoreSeries:
    """Statistics of one outcome's finite scores, and of the NaN reports between them."""

    recent: list[list[float]] = field(default_factory=list)  # [step, score] pairs
    best: float = -math.inf
    total: float = 0.0
    count: int = 0
    max_finite_step: float = -math.inf
    nan_count: int = 0  # NaN reports since the last finite one
    leading_gap: int = 0  # NaN reports before the first finite one
    longest_gap: int = 0  # between two finite reports
    is_infinite: bool = False  # whether an infinite value followed the last finite one

    def add_score(self, step: float, score: float, window_size: int) -> None:
        """Add a finite score. At a repeated step, it replaces the recent scores from there on."""
        if step > self.max_finite_step:
            if self.count:
                self.longest_gap = max(self.longest_gap, self.nan_count)
            else:
                self.leading_gap = self.nan_count
            self.total, self.count, self.max_finite_step = self.total + score, self.count + 1, step
        elif step == self.max_finite_step == self.recent[-1][0]:
            self.total += score - self.recent[-1][1]
        earlier = [pair for pair in self.recent if pair[0] < step]
        self.recent = [*earlier, [step, score]][-window_size:]
        self.best = max(self.best, score)
        self.nan_count, self.is_infinite = 0, False

    def aggregate_scores(self, scope: str) -> float:
        if not self.count:
            return math.nan
        if scope == "last":
            return self.recent[-1][1]
        if scope == "all":
            return self.best
        if scope == "avg":
            return self.total / self.count
        return math.fsum(score for _, score in self.recent) / len(self.recent)


@dataclass
class ScoreAccumulator:
    """Aggregates objectives according to `scope`. Outcome constraints use their last value."""

    last_step: float = -math.inf
    progress: float = 0.0  # in units of time_attr
    progress_offset: float = 0.0  # what time_attr counts twice; set by KendoScheduler, not saved
    # One entry per outcome; empty until the first result.
    series: list[ScoreSeries] = field(default_factory=list)
    last_scores: list[float] = field(default_factory=list)  # of the last result, not aggregated

    @property
    def has_reported_all_outcomes(self) -> bool:
        return all(s.count or s.nan_count or s.is_infinite for s in self.series)

    def copy(self) -> ScoreAccumulator:
        return replace(self, series=[replace(series) for series in self.series])

    def is_duplicate(self, objectives: ObjectiveSpec, result: Mapping[str, Any]) -> bool:
        """Whether `result` has the last result's scores, and its step if it has a step."""
        step = get_step(objectives, result)
        if not (math.isnan(step) or step == self.last_step):
            return False
        return np.array_equal(objectives.compute_scores(result), self.last_scores, equal_nan=True)

    def add_result(self, objectives: ObjectiveSpec, result: Mapping[str, Any]) -> list[float]:
        """Accumulate `result`, and return the Q scores; -inf while an outcome is infinite."""
        scores, step = objectives.compute_scores(result), get_step(objectives, result)
        if not math.isfinite(step):
            step = max(self.last_step, 0) + 1
        # A result without time_attr, such as a final evaluation, leaves the progress unchanged.
        progress = to_float(get_metric(result, objectives.time_attr))
        if math.isfinite(progress):
            self.progress = progress - self.progress_offset
        self.series = self.series or [ScoreSeries() for _ in scores]
        window_size = _WINDOW_SIZE_BY_SCOPE.get(objectives.scope, 1)
        for outcome, score, series in zip(objectives.outcomes, scores, self.series, strict=True):
            if step < self.last_step:  # a retry has gone back to a checkpoint
                series.nan_count = 0
            if math.isfinite(score):
                series.add_score(step, score, window_size)
            elif math.isnan(score):
                continue  # the result lacks this metric
            elif math.isinf(to_float(get_metric(result, outcome.metric))):
                series.is_infinite = True
            elif step > series.max_finite_step:  # otherwise this step has a finite score already
                series.nan_count += 1
        self.last_step, self.last_scores = step, scores
        return [
            -math.inf if series.is_infinite and not keeps_best(objectives, index, series) else score
            for index, (series, score) in enumerate(
                zip(self.series, self.get_finite_scores(objectives), strict=True)
            )
        ]

    def get_finite_scores(self, objectives: ObjectiveSpec) -> list[float]:
        """Return the Q aggregates of the finite scores; NaN for an outcome that has none."""
        return [
            series.aggregate_scores(objectives.get_scope(index))
            for index, series in enumerate(self.series)
        ]


def keeps_best(objectives: ObjectiveSpec, outcome_index: int, series: ScoreSeries) -> bool:
    """Whether the outcome's score is its best report, which later reports cannot worsen."""
    return series.count > 0 and objectives.get_scope(outcome_index) == "all"


def get_step(objectives: ObjectiveSpec, result: Mapping[str, Any]) -> float:
    """Prefer `training_iteration` to `time_attr`, which may be equal in consecutive results."""
    return to_float(result.get("training_iteration", get_metric(result, objectives.time_attr)))


@dataclass
class GapStatistics:
    """The longest gaps of all trials, by outcome index."""

    # Has an outcome once some trial has reported it twice; until then its interval is unknown.
    interior: dict[int, int] = field(default_factory=dict)
    leading: dict[int, int] = field(default_factory=dict)

    def update(self, accumulator: ScoreAccumulator) -> None:
        for index, series in enumerate(accumulator.series):
            self.leading[index] = max(self.leading.get(index, 0), series.leading_gap)
            if series.count > 1:
                self.interior[index] = max(self.interior.get(index, 0), series.longest_gap)

    def is_in_gap(self, accumulator: ScoreAccumulator) -> bool:
        """Whether the trial reports NaN for an outcome that is not measured only at the end."""
        return any(
            series.nan_count and (series.count or index in self.interior)
            for index, series in enumerate(accumulator.series)
        )

    def find_diverged_outcomes(self, accumulator: ScoreAccumulator) -> list[int]:
        """Return the outcomes whose NaN run is clearly longer than any gap so far."""
        return [
            index
            for index, series in enumerate(accumulator.series)
            if index in self.interior
            and series.nan_count > _MAX_TOLERATED_NAN_COUNT
            and series.nan_count > _RUNNING_GAP_MULTIPLE * self._get_longest_gap(index)
        ]

    def find_unexplained_outcomes(self, accumulator: ScoreAccumulator) -> list[int]:
        """Return the outcomes whose final NaN run does not resemble a gap that has occurred."""
        indices = []
        for index, series in enumerate(accumulator.series):
            # A leading gap says nothing about a trial that has since reported regularly.
            gap = self.interior[index] if series.count > 1 else self._get_longest_gap(index)
            if series.nan_count > _FINAL_GAP_MULTIPLE * gap:
                indices.append(index)
        return indices

    def _get_longest_gap(self, index: int) -> int:
        return max(self.interior.get(index, 0), self.leading.get(index, 0))
