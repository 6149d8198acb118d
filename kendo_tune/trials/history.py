"""The point, scores, learning curve and status of all N trials, as arrays."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from kendo_tune.space.encoding import hash_points
from kendo_tune.space.fidelity import find_target_rows
from kendo_tune.space.search_space import SearchSpace
from kendo_tune.trials.accumulator import GapStatistics, ScoreAccumulator, get_step, keeps_best
from kendo_tune.trials.end_reason import EndReason, classify_trials
from kendo_tune.trials.end_reason import Status as Status
from kendo_tune.trials.objectives import ObjectiveSpec, get_metric, to_float

MAX_TRIALS = 100_000
# Learning curves are sampled at progress 2^(level / LEVELS_PER_DOUBLING), so that the memory per
# trial is logarithmic in its length.
LEVELS_PER_DOUBLING = 4
NO_LEVEL = -(2**31)  # the "level" of a trial without a learning curve
_INITIAL_CAPACITY = 64  # rows; the table doubles when it is full
# A trial with any other status may still be retried or resumed.
TERMINAL_STATUSES = (Status.FINISHED, Status.STOPPED)


def _build_default_row(parameter_count: int, outcome_count: int) -> np.ndarray:
    fields: list[tuple[str, Any]] = [
        ("point", np.full(parameter_count, np.nan)),
        ("scores", np.full(outcome_count, np.nan)),
        ("status", np.int8(Status.RUNNING)),
        ("end_reason", np.int8(EndReason.NONE)),
        ("progress", np.float64(0)),  # in units of time_attr
        ("level", np.int32(NO_LEVEL)),  # the last level of the learning curve
        ("in_search_space", np.True_),  # False if out of range or in violation of a constraint
        ("retry_of", np.int32(-1)),  # row of the crashed trial that this one retries
        ("cost", np.float64(np.nan)),  # the last reported value
        ("config_row", np.int32(-1)),  # the first row with the same point
        ("trial_count", np.int32(1)),  # above 1 for the mean of a Repeater's group
    ]
    dtype = [(name, value.dtype, value.shape) for name, value in fields]
    return np.array([tuple(value for _, value in fields)], np.dtype(dtype, align=True))


def _compute_mean(values: np.ndarray) -> np.ndarray:
    """Return `np.nanmean(values, 0)`, without its warning for a column of NaN."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, 0) / (~np.isnan(values)).sum(0)


class History:
    """A table with one row per trial."""

    def __init__(self, objectives: ObjectiveSpec, space: SearchSpace) -> None:
        self.objectives, self.space = objectives, space
        self.row_by_trial_id: dict[str, int] = {}
        self._first_row_by_key: dict[bytes, int] = {}
        self.accumulators: dict[int, ScoreAccumulator] = {}  # by row, while it may report again
        self.max_continued_progress = 0.0  # the highest progress after which a trial continued
        self.gaps = GapStatistics()
        self.ended_trial_count = 0
        self.version = 0  # incremented when results change, to invalidate model caches
        self._default_row = _build_default_row(len(space.parameters), len(objectives.outcomes))
        self._table = self._default_row.repeat(_INITIAL_CAPACITY)
        self._curves: dict[int, np.ndarray] = {}  # level -> (capacity, Q) scores

    def __len__(self) -> int:
        return len(self.row_by_trial_id)

    def __getitem__(self, column: str) -> np.ndarray:
        """Return a writable view of a column; `_build_default_row` lists the columns."""
        return self._table[column][: len(self)]

    @property
    def tried_keys(self) -> Set[bytes]:
        """The `hash_points` of every row."""
        return self._first_row_by_key.keys()

    def _index_points(self) -> None:
        first_rows = self._first_row_by_key = {}
        keys = enumerate(hash_points(self["point"]))
        self["config_row"][:] = [first_rows.setdefault(key, row) for row, key in keys]

    def get_curve_scores(self, level: int) -> np.ndarray:
        """Return the `(N, Q)` scores at `level`, NaN for trials that have none there."""
        return self._curves[level][: len(self)]

    @property
    def curve_levels(self) -> list[int]:
        """The levels at which any trial has scores."""
        return list(self._curves)

    @property
    def first_level(self) -> int:
        return min(self._curves)

    def add_trial(
        self, trial_id: str, point: np.ndarray, *, in_search_space: bool = True, retry_of: int = -1
    ) -> int:
        """Append a running trial, and return its row."""
        row = self.row_by_trial_id[trial_id] = len(self)
        if row == len(self._table):
            self._table = np.concatenate([self._table, self._default_row.repeat(row)])
            for level, curve in self._curves.items():
                self._curves[level] = np.concatenate([curve, np.full_like(curve, np.nan)])
        trial = self._table[row]
        trial["point"], trial["in_search_space"] = point, in_search_space
        trial["retry_of"] = retry_of
        trial["config_row"] = self._first_row_by_key.setdefault(hash_points(point[None])[0], row)
        return row

    def load_trials(
        self,
        trial_ids: Sequence[str],
        columns: Mapping[str, np.ndarray],
        curves: Mapping[int, np.ndarray],
    ) -> None:
        """Replace all rows. Columns that `columns` lacks take their default values."""
        self.row_by_trial_id = {trial_id: row for row, trial_id in enumerate(trial_ids)}
        # One spare row keeps the capacity positive, so that doubling it has an effect.
        self._table = self._default_row.repeat(len(self) + 1)
        for name, column in columns.items():
            self[name][:] = column
        spare_row = np.full((1, len(self.objectives.outcomes)), np.nan)
        self._curves = {level: np.concatenate([c, spare_row]) for level, c in curves.items()}
        self._index_points()

    def has_ended(self, trial_id: str) -> bool:
        """Whether the trial is known, and can be neither retried nor resumed."""
        row = self.row_by_trial_id.get(trial_id)
        return row is not None and self["status"][row] in TERMINAL_STATUSES

    def set_live(self, row: int, status: Status = Status.RUNNING) -> None:
        """Mark a trial as running or paused."""
        if self["end_reason"][row] != EndReason.NONE:
            self.version += 1
        self["status"][row], self["end_reason"][row] = status, EndReason.NONE

    def record_result(self, row: int, result: Mapping[str, Any], *, continues: bool = True) -> bool:
        """Record a result, and return whether it is new. The last one may be passed again."""
        has_step = not math.isnan(get_step(self.objectives, result))
        is_new = not (has_step and self.is_duplicate_result(row, result))
        if is_new or self["status"][row] != Status.PAUSED:
            self.set_live(row)  # an ended trial may have been resumed
        if is_new:
            self._update_scores(row, result)
        self._update_cost(row, result)
        if continues:
            progress = float(self["progress"][row])
            self.max_continued_progress = max(self.max_continued_progress, progress)
        return is_new

    def is_duplicate_result(self, row: int, result: Mapping[str, Any]) -> bool:
        """Whether `result` repeats the trial's last recorded result."""
        accumulator = self.accumulators.get(row)
        return accumulator is not None and accumulator.is_duplicate(self.objectives, result)

    def is_in_gap(self, row: int) -> bool:
        """Whether a live trial is reporting NaN, so that its scores are out of date."""
        return row in self.accumulators and self.gaps.is_in_gap(self.accumulators[row])

    def has_diverged(self, row: int) -> bool:
        """Whether a live trial's NaN run is clearly longer than any gap so far."""
        accumulator = self.accumulators.get(row)
        return accumulator is not None and bool(self.gaps.find_diverged_outcomes(accumulator))

    def end_trial(
        self, row: int, reason: EndReason, result: Mapping[str, Any] | None = None
    ) -> None:
        """End a trial. The outcomes on which it has diverged get the score -inf."""
        if result is not None:
            if not self.is_duplicate_result(row, result):
                self._update_scores(row, result)
            self._update_cost(row, result)
        self["status"][row], self["end_reason"][row] = reason.status, reason
        self["scores"][row, self._find_diverged_outcomes(row, reason)] = -np.inf
        if reason.status in TERMINAL_STATUSES:
            self.accumulators.pop(row, None)
        self.ended_trial_count += 1
        self.version += 1

    def _find_diverged_outcomes(self, row: int, reason: EndReason) -> list[int]:
        accumulator = self.accumulators.get(row, ScoreAccumulator())
        series = accumulator.series
        indices = [i for i, entry in enumerate(series) if entry.nan_count or entry.is_infinite]
        if reason == EndReason.DIVERGED and series and not indices:
            indices = [0]  # the first objective has exploded to a finite value
        if not indices or reason == EndReason.COMPLETED:
            return indices
        is_cut = reason in (EndReason.PRUNED, EndReason.INTERRUPTED) or (
            reason == EndReason.SCHEDULER_STOP and 0 < accumulator.progress < self["progress"].max()
        )
        if is_cut:
            indices = self.gaps.find_diverged_outcomes(accumulator)
        elif reason != EndReason.DIVERGED:
            indices = self.gaps.find_unexplained_outcomes(accumulator)
        return [i for i in indices if not keeps_best(self.objectives, i, series[i])]

    def set_mean(self, row: int, source: History, source_rows: np.ndarray) -> None:
        """Give a trial the mean scores, cost and learning curve of some trials of `source`."""
        for column in ("scores", "cost"):
            self[column][row] = _compute_mean(source[column][source_rows])
        for column in ("progress", "level"):
            self[column][row] = source[column][source_rows].max()
        for level in source.curve_levels:
            scores = source.get_curve_scores(level)[source_rows]
            self._get_or_add_curve(level)[row] = _compute_mean(scores)
        self.accumulators.pop(row, None)
        self.version += 1

    def _update_scores(self, row: int, result: Mapping[str, Any]) -> None:
        if row not in self.accumulators:
            self.accumulators[row] = ScoreAccumulator()
        accumulator = self.accumulators[row]
        scores = accumulator.add_result(self.objectives, result)
        self.gaps.update(accumulator)
        if accumulator.progress > 0:
            finite_scores = np.array(accumulator.get_finite_scores(self.objectives))
            self._extend_curve(row, accumulator.progress, finite_scores)
        self["progress"][row], self["scores"][row] = accumulator.progress, scores
        self.version += 1

    def _update_cost(self, row: int, result: Mapping[str, Any]) -> None:
        if metric := self.objectives.cost_metric:
            cost = to_float(get_metric(result, metric))
            if math.isfinite(cost):
                self["cost"][row] = cost

    def _get_or_add_curve(self, level: int) -> np.ndarray:
        if level not in self._curves:
            self._curves[level] = np.full(self._table["scores"].shape, np.nan)
        return self._curves[level]

    def _extend_curve(self, row: int, progress: float, scores: np.ndarray) -> None:
        """Fill the levels since the previous result, interpolating linearly in log progress."""
        trial = self._table[row]
        new_level = math.floor(LEVELS_PER_DOUBLING * math.log2(progress))
        last_level = int(trial["level"])
        if new_level == last_level:
            level_scores = self._curves[new_level][row]
            np.copyto(level_scores, scores, where=np.isnan(level_scores))
            return
        if NO_LEVEL < last_level < new_level:
            levels = np.arange(last_level + 1, new_level + 1)
            start = math.log2(max(trial["progress"], 2 ** (last_level / LEVELS_PER_DOUBLING)))
            weights = (levels / LEVELS_PER_DOUBLING - start) / (math.log2(progress) - start)
            with np.errstate(invalid="ignore"):
                interpolated = trial["scores"] + weights[:, None] * (scores - trial["scores"])
            interpolated = np.where(np.isfinite(interpolated), interpolated, scores)
            for level, level_scores in zip(levels.tolist(), interpolated, strict=True):
                self._get_or_add_curve(level)[row] = level_scores
        else:
            self._get_or_add_curve(new_level)[row] = scores
        trial["level"] = new_level

    @property
    def live_mask(self) -> np.ndarray:
        """The trials that are running or paused."""
        return self["end_reason"] == EndReason.NONE

    @property
    def complete_mask(self) -> np.ndarray:
        """The trials that were trained to their full length; see `classify_trials`."""
        return self._classify_trials(self._eligible_mask)

    @property
    def proxy_mask(self) -> np.ndarray:
        """The trials that are not at the upper bound of the `fidelity` parameter."""
        return ~find_target_rows(self.space, self.objectives.fidelity, self["point"])

    @property
    def config_rows(self) -> np.ndarray:
        """For each trial, the first row of its config. Without `repeats`, that is its own."""
        return self["config_row"] if self.objectives.repeats else np.arange(len(self))

    @property
    def repeat_mask(self) -> np.ndarray:
        """Under `repeats`, the trials that rerun a config with another trial index."""
        if not self.objectives.repeats:
            return np.zeros(len(self), bool)
        original_rows = np.where(self["retry_of"] < 0, np.arange(len(self)), self["retry_of"])
        return self["config_row"] != original_rows

    @property
    def candidate_mask(self) -> np.ndarray:
        """The trials whose configs can be the best: in the search space, and at full scale."""
        return self["in_search_space"] & ~self.proxy_mask

    @property
    def schedulable_mask(self) -> np.ndarray:
        """The candidates that compete for training. Stopping a repeat would bias its mean."""
        return self.candidate_mask & ~self.repeat_mask

    @property
    def mean_scores(self) -> np.ndarray:
        """The `(N, Q)` scores; under `repeats`, a complete trial has the mean of its config."""
        if not self.objectives.repeats:
            return self["scores"]
        scores = self["scores"].copy()
        rows = np.flatnonzero(self.complete_mask & np.isfinite(scores).all(1))
        config_rows, totals = self["config_row"][rows], np.zeros_like(scores)
        np.add.at(totals, config_rows, scores[rows])
        scores[rows] = totals[config_rows] / np.bincount(config_rows)[config_rows, None]
        return scores

    def select_first_repeats(self, mask: np.ndarray) -> np.ndarray:
        """Return `mask` with only the first of its trials of each config."""
        rows, is_first = np.flatnonzero(mask), np.zeros_like(mask)
        is_first[rows[np.unique(self.config_rows[rows], return_index=True)[1]]] = True
        return is_first

    @property
    def valid_mask(self) -> np.ndarray:
        """The trials that can be the best: candidates that are complete and feasible."""
        is_eligible = self.candidate_mask & self.objectives.is_feasible(self.mean_scores)
        if self.objectives.scope == "all":  # the best report of a stopped trial is a valid result
            return is_eligible & ~self.live_mask & (self["status"] != Status.CRASHED)
        return is_eligible & self.complete_mask

    @property
    def failed_mask(self) -> np.ndarray:
        """The trials that crashed, diverged or completed without a score."""
        scores = self["scores"]
        diverged = ~self.live_mask & np.isneginf(scores).any(1)
        diverged |= self["end_reason"] == EndReason.DIVERGED
        lacks_objective = np.isnan(scores[:, : self.objectives.objective_count]).any(1)
        return (self["status"] == Status.CRASHED) | diverged | self.complete_mask & lacks_objective

    @property
    def _eligible_mask(self) -> np.ndarray:
        return self.candidate_mask & self.objectives.is_feasible(self["scores"])

    def _classify_trials(self, is_eligible: np.ndarray) -> np.ndarray:
        scores = self["scores"][:, : self.objectives.objective_count]
        return classify_trials(
            self["end_reason"], self["progress"], self.max_continued_progress, scores, is_eligible
        )

    def replace_space(
        self, space: SearchSpace, points: np.ndarray, in_search_space: np.ndarray
    ) -> None:
        """Switch to `space`, in which the trials have the given `points`."""
        self.space = space
        self._default_row = _build_default_row(len(space.parameters), len(self.objectives.outcomes))
        old_table, self._table = self._table, self._default_row.repeat(len(self._table))
        for column in set(old_table.dtype.names or ()) - {"point"}:
            self._table[column] = old_table[column]
        self["point"][:], self["in_search_space"][:] = points, in_search_space
        self._index_points()
        self.version += 1
