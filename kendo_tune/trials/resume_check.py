"""Detect a trainable that saves checkpoints but never loads them.

Tune continues `training_iteration` after such a restart, so only the trainable's own counters, or
its learning curve going back to the start, show it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

# Evidence is a sum of votes: positive if a resumed trial went on, negative if it started again.
_PAUSING_EVIDENCE, _CONCLUSIVE_EVIDENCE = 1, 2
_COUNTER_RESET_VOTE = -2 * _CONCLUSIVE_EVIDENCE  # outweighs an earlier vote from a curve
_MIN_CURVE_REPORTS = 3
_MIN_DIRECTNESS = 0.75  # a curve's net change over its total variation; noise has less
# The first score after a resume, on a scale from the first report (0) to the pause (1).
_REPLAY_POSITION, _RESTART_POSITION, _CONTINUATION_POSITION = 0.02, 0.3, 0.6


@dataclass
class SchedulerState:
    """What `KendoScheduler` saves with the study. Paused trials are marked in the history."""

    decided_at: dict[int, float] = field(default_factory=dict)  # by row: the last decision
    resume_evidence: int = 0
    # By row, for trials that started again: the progress that `time_attr` counts twice.
    lost_progress: dict[int, float] = field(default_factory=dict)


@dataclass
class _Curve:
    """The finite scores of one objective."""

    first: float = math.nan
    last: float = math.nan
    variation: float = 0.0
    count: int = 0

    def add_score(self, score: float) -> None:
        if math.isfinite(score):
            if self.count:
                self.variation += abs(score - self.last)
            else:
                self.first = score
            self.last, self.count = score, self.count + 1

    @property
    def is_clear(self) -> bool:
        """Whether the net change clearly exceeds the noise."""
        is_direct = 0 < _MIN_DIRECTNESS * self.variation <= abs(self.last - self.first)
        return is_direct and self.count >= _MIN_CURVE_REPORTS


@dataclass
class _Trace:
    """The first and the latest report of one trial."""

    first_progress: float
    first_values: dict[str, float]
    curves: list[_Curve]
    second_values: dict[str, float] = field(default_factory=dict)
    last_result: Mapping[str, object] = field(default_factory=dict)
    report_count: int = 0

    def list_counters(self) -> list[tuple[str, float, float]]:
        """Return the name, first and last value of each metric that counts progress.

        That is an integer that rose with each report, or a fraction that rose in equal steps.
        """
        last_values, step_count = _find_numbers(self.last_result), self.report_count - 1
        counters = []
        for name, first in self.first_values.items():
            last = last_values.get(name, first)
            step = self.second_values.get(name, first) - first
            is_integer = first.is_integer() and last.is_integer()
            is_linear = step > 0 and math.isclose(last - first, step_count * step, rel_tol=1e-6)
            if (is_integer and last - first >= max(step_count, 1)) or (
                is_linear and step_count > 1
            ):
                counters.append((name, first, last))
        return counters

    def find_clear_curve(self) -> int | None:
        return next((index for index, curve in enumerate(self.curves) if curve.is_clear), None)


def _find_numbers(result: Mapping[str, object]) -> dict[str, float]:
    return {
        name: float(value)
        for name, value in result.items()
        if isinstance(value, Real) and not isinstance(value, bool)
    }


class ResumeCheck:
    """Collects evidence from resumed trials, until it is conclusive."""

    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._traces: dict[int, _Trace] = {}  # by row
        self._paused_at: dict[int, float] = {}  # by row, until the next report

    @property
    def allows_pausing(self) -> bool:
        return self._state.resume_evidence >= _PAUSING_EVIDENCE

    @property
    def has_failed(self) -> bool:
        return self._state.resume_evidence <= -_CONCLUSIVE_EVIDENCE

    @property
    def needs_reports(self) -> bool:
        return self._state.resume_evidence < _CONCLUSIVE_EVIDENCE

    def should_probe(self, row: int) -> bool:
        """Whether to pause and resume this trial now, as the one test of the trainable."""
        trace = self._traces.get(row)
        if self.allows_pausing or self.has_failed or self._paused_at or trace is None:
            return False
        return bool(trace.list_counters()) or trace.find_clear_curve() is not None

    def record_pause(self, row: int, progress: float) -> None:
        if self.needs_reports:
            self._paused_at[row] = progress

    def discard_trial(self, row: int) -> None:
        """Forget a trial that has ended, or that Tune retries from an older checkpoint."""
        self._traces.pop(row, None)
        self._paused_at.pop(row, None)

    def record_report(
        self, row: int, metrics: Mapping[str, object], scores: Sequence[float], progress: float
    ) -> None:
        """Take a report: the trainable's own `metrics`, and the objectives' unaggregated scores."""
        trace, paused_at, state = self._traces.get(row), self._paused_at.pop(row, None), self._state
        if paused_at is not None:
            vote = _vote(trace, metrics, scores) if trace else 0
            if trace and progress <= trace.first_progress < paused_at:
                vote = _COUNTER_RESET_VOTE  # `time_attr` is the trainable's own
            if vote is None:
                self._paused_at[row] = paused_at
                return
            if vote < 0 or self.has_failed:
                state.lost_progress[row] = paused_at if progress > paused_at else 0.0
            if not self.has_failed:
                state.resume_evidence += vote
            if not self.needs_reports:
                state.lost_progress.clear()
                self._traces.clear()
                self._paused_at.clear()
                return
        if trace is None:
            curves = [_Curve() for _ in scores]
            trace = self._traces[row] = _Trace(progress, _find_numbers(metrics), curves)
        elif trace.report_count == 1:
            trace.second_values = _find_numbers(metrics)
        for curve, score in zip(trace.curves, scores, strict=True):
            curve.add_score(score)
        trace.last_result = metrics
        trace.report_count += 1


def _vote(trace: _Trace, metrics: Mapping[str, object], scores: Sequence[float]) -> int | None:
    """Return the evidence in the first report after a resume; None to wait for a finite score."""
    curve_vote, index = 0, trace.find_clear_curve()
    is_in_gap = index is not None and not math.isfinite(scores[index])
    if index is not None and not is_in_gap:
        curve = trace.curves[index]
        position = (scores[index] - curve.first) / (curve.last - curve.first)
        if abs(position) < _REPLAY_POSITION:
            curve_vote = -_CONCLUSIVE_EVIDENCE
        elif abs(position) < _RESTART_POSITION:
            curve_vote = -1
        elif position > _CONTINUATION_POSITION:
            curve_vote = 1
    values, counters = _find_numbers(metrics), trace.list_counters()
    has_reset = any(values.get(name) == first for name, first, _ in counters)
    has_advanced = any(values.get(name, last) > last for name, _, last in counters)
    if has_reset and not (has_advanced and curve_vote > 0):
        return _COUNTER_RESET_VOTE
    if has_advanced and curve_vote >= 0:
        return 1 + curve_vote
    return None if is_in_gap else curve_vote
