"""Why a trial ended, and the classification of trials whose end reason is ambiguous."""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from kendo_tune.trials.pareto import is_non_dominated


class Status(IntEnum):
    """The state of a trial. That of an ended trial follows from its `EndReason`."""

    RUNNING = 0
    FINISHED = 1  # trained to its full length
    STOPPED = 2  # early, or possibly so
    CRASHED = 3
    ABANDONED = 4  # interrupted, independently of its scores
    PAUSED = 5


class EndReason(IntEnum):
    NONE = 0  # the trial is running or paused
    COMPLETED = 1  # it returned, or reported done=True
    STOP_CRITERION = 2  # a stop dict or a Stopper
    MAX_T = 3  # the scheduler's limit, in the scheduler's time_attr
    PRUNED = 4  # stopped early by a scheduler
    SCHEDULER_STOP = 5  # stopped by a scheduler whose limit is unknown
    UNKNOWN = 6  # it ended without an error, and nothing recorded why
    DIVERGED = 7  # stopped by a scheduler after a long run of NaN, or an exploded loss
    INTERRUPTED = 8  # by a time budget, or by the end of the driver
    CRASHED = 9

    @property
    def status(self) -> Status:
        return _STATUS_BY_REASON.get(self, Status.STOPPED)


_STATUS_BY_REASON = {
    EndReason.NONE: Status.RUNNING,
    EndReason.COMPLETED: Status.FINISHED,
    EndReason.STOP_CRITERION: Status.FINISHED,
    EndReason.MAX_T: Status.FINISHED,
    EndReason.INTERRUPTED: Status.ABANDONED,
    EndReason.CRASHED: Status.CRASHED,
}


def classify_trials(
    reasons: np.ndarray,
    progress: np.ndarray,
    max_continued_progress: float,
    scores: np.ndarray,
    is_eligible: np.ndarray,
) -> np.ndarray:
    """Return the `(N,)` mask of the trials whose scores count as final.

    Args:
        reasons: `(N,)` values of `EndReason`.
        progress: `(N,)` length of each trial; 0 if it reported none.
        max_continued_progress: The highest progress after which any trial continued.
        scores: `(N, K)` objective scores.
        is_eligible: `(N,)` mask of the trials that are feasible and in the search space.
    """
    is_completed, is_unknown = reasons == EndReason.COMPLETED, reasons == EndReason.UNKNOWN
    is_longest = progress >= progress.max(initial=0)
    is_short = (progress > 0) & (progress <= max_continued_progress) & ~is_longest
    is_final = is_completed | (reasons == EndReason.STOP_CRITERION) | (reasons == EndReason.MAX_T)
    is_final |= (is_unknown | (reasons == EndReason.SCHEDULER_STOP)) & ~is_short
    if (is_completed & is_longest & (progress > 0)).any():
        # A rung can coincide with the trainable's last epoch.
        is_final |= (reasons == EndReason.PRUNED) & is_longest
    # A short trial may have ended by itself, so it is kept unless a final one is at least as good.
    rows = np.flatnonzero(is_unknown & is_short & is_eligible)
    if len(rows):
        final_scores = scores[is_final & is_eligible]
        for front_scores in np.unique(final_scores[is_non_dominated(final_scores)], axis=0):
            rows = rows[(scores[rows] > front_scores).any(1)]
        is_final[rows] = True
    return is_final
