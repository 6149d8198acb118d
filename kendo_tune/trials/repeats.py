"""The repeats of each config under Tune's `Repeater`, whose mean is one row of a `History`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kendo_tune.space.search_space import SearchSpace
from kendo_tune.trials.end_reason import EndReason
from kendo_tune.trials.history import History
from kendo_tune.trials.objectives import ObjectiveSpec


class RepeatGroup(NamedTuple):
    group_id: str  # the id of the first repeat, and of the group's row
    size: int  # the number of repeats that the group is to have


class RepeatTable:
    """One row of `trials` per repeat."""

    def __init__(self, objectives: ObjectiveSpec) -> None:
        self.trials = History(objectives, SearchSpace({}))
        self.groups: dict[str, RepeatGroup] = {}  # by trial id
        self._trial_ids: dict[str, list[str]] = {}  # by group id

    def add_trial(self, trial_id: str, group: RepeatGroup) -> None:
        """Add a repeat to its group. A known repeat is ignored."""
        if trial_id not in self.trials.row_by_trial_id:
            self.trials.add_trial(trial_id, np.empty(0))
        if trial_id not in self.groups:
            self.groups[trial_id] = group
            self._trial_ids.setdefault(group.group_id, []).append(trial_id)

    def get_trial_ids(self, group_id: str) -> list[str]:
        """Return the repeats that the group's mean is over, fully trained ones first.

        For a trial that is not a group, return `[group_id]`.
        """
        if group_id not in self._trial_ids:
            return [group_id]
        rows = self._get_rows(group_id)
        trial_ids = dict(zip(rows, self._trial_ids[group_id], strict=True))
        rows = self._select_scored_rows(rows)
        rows = rows[np.argsort(~self.trials.complete_mask[rows], kind="stable")]
        return [trial_ids[row] for row in rows]

    def has_live_trial(self, group_id: str) -> bool:
        return bool(self.trials.live_mask[self._get_rows(group_id)].any())

    def update_group(self, group: RepeatGroup, history: History) -> None:
        """End the group's row in `history` with the repeats' mean, if all of them have ended."""
        rows, row = self._get_rows(group.group_id), history.row_by_trial_id[group.group_id]
        reasons, history["trial_count"][row] = self.trials["end_reason"][rows], group.size
        if len(rows) < group.size or (reasons == EndReason.NONE).any():
            history.set_live(row)
            return
        scored_rows = self._select_scored_rows(rows)
        if (reasons == EndReason.INTERRUPTED).any():
            reason = EndReason.INTERRUPTED
        elif self.trials.complete_mask[scored_rows].any():
            reason = EndReason.COMPLETED
        elif (reasons == EndReason.CRASHED).all():
            reason = EndReason.CRASHED
        else:
            reason = EndReason.PRUNED
        history.set_mean(row, self.trials, scored_rows)
        history.end_trial(row, reason)

    def _get_rows(self, group_id: str) -> np.ndarray:
        row_by_trial_id = self.trials.row_by_trial_id
        return np.array([row_by_trial_id[i] for i in self._trial_ids.get(group_id, ())], int)

    def _select_scored_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the `rows` that have not failed, or all of them if every one has."""
        is_failed = self.trials.failed_mask[rows]
        return rows if is_failed.all() else rows[~is_failed]
