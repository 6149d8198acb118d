"""Every trial of an experiment, with its status, learning curves and checkpoint."""

from __future__ import annotations

import numpy as np
import pandas as pd

from kendo_tune.models.exploded_trials import CurveSummary, find_exploded_trials
from kendo_tune.ray_adapter.curves import LearningCurve
from kendo_tune.ray_adapter.results import ExperimentResults
from kendo_tune.study.summary import flatten_config
from kendo_tune.trials.end_reason import EndReason, Status
from kendo_tune.trials.history import History

STATUSES = (
    *("finished", "stopped", "paused", "running", "pending", "interrupted"),
    *("diverged", "crashed"),
)
FAILED_STATUSES = ("diverged", "crashed")
_FINAL_GAP_MULTIPLE = 2  # of the run's longest NaN gap, beyond which final NaNs are divergence


class TrialRecords:
    """One entry per Tune trial, so that each repeat of a config has its own.

    Attributes:
        rows: `(n,)` history row of each trial. Repeats share their group's.
        values: `(n, Q)` score in the metric's units or, if it is not finite, the last report.
        curves: For each trial, one curve per outcome.
        statuses: `(n,)` elements of `STATUSES`.
    """

    def __init__(self, results: ExperimentResults) -> None:
        self._results, history, repeats = results, results.history, results.repeats
        members: dict[str, list[str]] = {}
        for trial_id, group in repeats.groups.items():
            members.setdefault(group.group_id, []).append(trial_id)
        row_by_id = {
            trial_id: row
            for row, row_id in enumerate(results.trial_ids)
            for trial_id in members.get(row_id, [row_id])
        }
        # Evaluated points are not listed, but an exploded one must not reach the models either.
        self._all_ids, all_rows = list(row_by_id), np.array(list(row_by_id.values()), int)
        is_listed = results.is_tune_trial[all_rows]
        all_curves = [self._read_curves(trial_id) for trial_id in self._all_ids]
        signs = history.objectives.signs[: history.objectives.objective_count]
        self._is_diverged = np.column_stack(
            [
                _find_diverged_trials(history, all_rows, [c[index] for c in all_curves], sign)
                for index, sign in enumerate(signs)
            ]
        )
        listed = np.flatnonzero(is_listed).tolist()
        self.trial_ids = [self._all_ids[index] for index in listed]
        self.rows, self.curves = all_rows[listed], [all_curves[index] for index in listed]
        self.progress = self._gather(history["progress"], repeats.trials["progress"])
        self.values = self._gather(history["scores"], repeats.trials["scores"])
        self.values *= history.objectives.signs
        for index, outcome_index in zip(*np.nonzero(~np.isfinite(self.values)), strict=True):
            values = self.curves[index][outcome_index].values
            self.values[index, outcome_index] = values[-1] if len(values) else np.nan
        self.end_reasons = self._gather(history["end_reason"], repeats.trials["end_reason"])
        self.statuses = self._classify_trials(np.any(self._is_diverged[listed], axis=1))
        self.table = self._build_table()

    @property
    def failed_mask(self) -> np.ndarray:
        return np.isin(self.statuses, FAILED_STATUSES)

    def discard_diverged_scores(self) -> None:
        """Give exploded trials the score -inf, which NaN gives, so that no model is fit to them."""
        results, locations = self._results, list(map(self._locate_trial, self._all_ids))
        for outcome_index, is_diverged in enumerate(self._is_diverged.T):
            scores = np.array([history["scores"][row, outcome_index] for history, row in locations])
            if results.history.objectives.scope == "all":  # a report before the explosion counts
                worst = scores[~is_diverged & np.isfinite(scores)].min(initial=np.inf)
                is_diverged = is_diverged & (scores < worst)
            for index in np.flatnonzero(is_diverged):
                history, row = locations[index]
                history["scores"][row, outcome_index] = -np.inf
                if group := results.repeats.groups.get(self._all_ids[index]):
                    results.repeats.update_group(group, results.history)
        results.study.abandon_running_trials()  # an incomplete group has become live again
        results.history.version += 1

    def _locate_trial(self, trial_id: str) -> tuple[History, int]:
        repeats = self._results.repeats
        history = repeats.trials if trial_id in repeats.groups else self._results.history
        return history, history.row_by_trial_id[trial_id]

    def _gather(self, column: np.ndarray, repeat_column: np.ndarray) -> np.ndarray:
        """Return each listed trial's entry of a history column, or of that of the repeats."""
        values, repeat_rows = column[self.rows], self._results.repeats.trials.row_by_trial_id
        for index, trial_id in enumerate(self.trial_ids):
            if trial_id in repeat_rows:
                values[index] = repeat_column[repeat_rows[trial_id]]
        return values

    def _read_curves(self, trial_id: str) -> list[LearningCurve]:
        """Return a trial's logged curves or, without a log, its saved scores as one report."""
        if curves := self._results.read_curves(trial_id):
            return curves
        history, row = self._locate_trial(trial_id)
        progress = history["progress"][[row]]
        values = history["scores"][row] * history.objectives.signs
        return [
            LearningCurve(progress[is_known], values[[index]][is_known])
            for index, is_known in enumerate(~np.isnan(values[:, None]))
        ]

    def _classify_trials(self, is_diverged: np.ndarray) -> np.ndarray:
        history, repeats = self._results.history, self._results.repeats.trials
        status = self._gather(history["status"], repeats["status"])
        live_statuses = np.array([self._results.get_live_status(i) for i in self.trial_ids], str)
        conditions = {
            "crashed": status == Status.CRASHED,
            "diverged": is_diverged | self._gather(history.failed_mask, repeats.failed_mask),
            "finished": self._gather(history.complete_mask, repeats.complete_mask),
            "stopped": status == Status.STOPPED,
            **{name: live_statuses == name for name in ("paused", "running", "pending")},
        }
        self.end_reasons[(live_statuses != "") & (status == Status.ABANDONED)] = EndReason.NONE
        return np.select(list(conditions.values()), list(conditions), "interrupted")

    def _build_table(self) -> pd.DataFrame:
        results, objectives = self._results, self._results.history.objectives
        reasons = [EndReason(code).name.lower() if code else None for code in self.end_reasons]
        columns: dict[str, object] = {"trial_id": self.trial_ids, "status": self.statuses}
        columns["end_reason"] = pd.Series(reasons, dtype=object)
        for outcome, values in zip(objectives.outcomes, self.values.T, strict=True):
            columns.setdefault(outcome.metric, values)
        columns.setdefault(objectives.time_attr, self.progress)
        configs = pd.DataFrame([flatten_config(results.get_config(row)) for row in self.rows])
        checkpoints = pd.Series(map(results.get_checkpoint_path, self.trial_ids), dtype=object)
        return pd.concat([pd.DataFrame(columns), configs], axis=1).assign(checkpoint=checkpoints)


def _find_diverged_trials(
    history: History, rows: np.ndarray, curves: list[LearningCurve], sign: int
) -> np.ndarray:
    """Return the mask of the `curves` that end at an exploded value, or in NaN that is no gap."""
    statistics = np.full((3, len(curves)), np.nan)
    finite_counts, final_gaps = np.zeros((2, len(curves)), int)
    longest_gap = 0
    for index, (_, values) in enumerate(curves):
        positions = np.flatnonzero(np.isfinite(values))
        finite_counts[index], final_gaps[index] = len(positions), len(values)
        if len(positions):
            scores = sign * values[positions]
            statistics[:, index] = scores[0], scores.max(), scores[-1]
            final_gaps[index] -= positions[-1] + 1
            if positions[-1] >= len(positions):
                longest_gap = max(longest_gap, np.diff(positions, prepend=-1).max() - 1)
    first, best, last = statistics
    summary = CurveSummary(first, best, last, finite_counts > 1)
    ends_in_nan = (final_gaps > _FINAL_GAP_MULTIPLE * longest_gap) & (finite_counts > 1).any()
    return ends_in_nan | find_exploded_trials(history, history["point"][rows], summary)
