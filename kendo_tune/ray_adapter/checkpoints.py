"""Delete the checkpoints of ended trials that are neither among the best nor Pareto-optimal."""

from __future__ import annotations

import logging

import numpy as np
from ray.tune.experiment import Trial

from kendo_tune.models.best_trial import estimate_best_trial
from kendo_tune.ray_adapter import internals
from kendo_tune.study.summary import find_pareto_rows
from kendo_tune.trials.history import History
from kendo_tune.trials.pareto import rank_trials

logger = logging.getLogger(__name__)


class CheckpointPruner:
    """Keeps the checkpoints of `keep_count` ended trials and of the front, or all if it is None."""

    def __init__(self, history: History, keep_count: int | None) -> None:
        self._history, self._keep_count = history, keep_count
        self._trials: dict[int, Trial] = {}  # by row: the ended trials that have checkpoints
        self._best_row, self._complete_count = -1, 0  # at the last estimate of the best trial

    def add_trial(self, row: int, trial: Trial) -> None:
        if self._keep_count is not None and trial.has_checkpoint():
            self._trials[row] = trial

    def prune_checkpoints(self) -> None:
        if self._keep_count is None or len(self._trials) <= self._keep_count:
            return
        history, rows = self._history, np.array(list(self._trials))
        is_valid, has_checkpoint = history.valid_mask, np.isin(np.arange(len(history)), rows)
        ranked = rows[rank_trials(history.mean_scores[rows], history.objectives)]
        # The early score of a stopped trial does not compete with the final score of a valid one.
        ranked = ranked[np.argsort(~is_valid[ranked], kind="stable")]
        kept = {*ranked[: self._keep_count], *find_pareto_rows(history, has_checkpoint)}
        if history.objectives.objective_count == 1 and is_valid[list(set(rows) - kept)].any():
            kept.add(self._estimate_best_row(is_valid, has_checkpoint))
        for row in self._trials.keys() - kept:
            _delete_checkpoints(self._trials.pop(row))

    def _estimate_best_row(self, is_valid: np.ndarray, has_checkpoint: np.ndarray) -> int:
        """Return the row of `best_result`, or -1 if it simply has the best score."""
        complete_count = int((is_valid & self._history.complete_mask).sum())
        if complete_count != self._complete_count:  # the estimate fits GPs
            excluded_rows = np.flatnonzero(~has_checkpoint).tolist()
            estimate = estimate_best_trial(self._history, np.flatnonzero(is_valid), excluded_rows)
            # Without noise the front has the best row, which can change between estimates.
            self._best_row = estimate.row if estimate.interval else -1
            self._complete_count = complete_count
        return self._best_row


def _delete_checkpoints(trial: Trial) -> None:
    for checkpoint in internals.detach_checkpoints(trial):
        assert checkpoint.filesystem is not None
        try:
            checkpoint.filesystem.delete_dir(checkpoint.path)
        except FileNotFoundError:
            pass  # it is listed twice, or was deleted before a restore
        except OSError as error:  # full or read-only storage must not end the run
            logger.warning("Checkpoint %s could not be deleted: %r", checkpoint.path, error)
