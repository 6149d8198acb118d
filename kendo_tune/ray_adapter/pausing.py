"""Whether a Tune trial can be paused, what its resume needs, and what a pause costs."""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Collection, Mapping
from pathlib import Path
from statistics import median_low
from time import monotonic
from typing import Any

from ray.air.constants import (
    EXPR_PROGRESS_FILE,
    EXPR_RESULT_FILE,
    TIME_THIS_ITER_S,
    TRAINING_ITERATION,
)
from ray.tune import Trainable
from ray.tune.experiment import Trial
from ray.tune.result import AUTO_RESULT_KEYS, SHOULD_CHECKPOINT, TIME_TOTAL_S
from ray.tune.trainable import FunctionTrainable

from kendo_tune.trials.objectives import to_float

logger = logging.getLogger(__name__)

_TUNE_KEYS = frozenset({*AUTO_RESULT_KEYS, SHOULD_CHECKPOINT})
_MEASURED_RESUME_COUNT = 8
_SMOOTHING = 0.98  # of the sums behind the seconds per unit of progress


def has_class_checkpoints(trial: Trial) -> bool:
    """Whether the trainable is a class that can save and load its state at any report."""
    trainable = trial.get_trainable_cls()
    return not issubclass(trainable, FunctionTrainable) and all(
        getattr(trainable, name) is not getattr(Trainable, name)
        for name in ("save_checkpoint", "load_checkpoint")
    )


def select_own_metrics(result: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the trainable itself has reported."""
    return {key: value for key, value in result.items() if key not in _TUNE_KEYS}


def upload_logs(trial: Trial) -> None:
    """Update the stored logs of a paused trial, with which a resume overwrites the driver's."""
    if not isinstance(trial, Trial) or trial.storage is None or trial.local_path is None:
        return
    filesystem, directory = trial.storage.storage_filesystem, trial.storage.trial_fs_path
    for name in (EXPR_RESULT_FILE, EXPR_PROGRESS_FILE):
        try:
            content = Path(trial.local_path, name).read_bytes()
            with filesystem.open_output_stream(f"{directory}/{name}") as stream:
                stream.write(content)
        except FileNotFoundError:
            pass  # the logger is disabled, or the trial was paused before a restore
        except OSError as error:
            logger.warning("%s of trial %s could not be uploaded: %r", name, trial, error)


def extend_stop_criteria(trial: Trial, result: Mapping[str, Any]) -> None:
    """Add to the `stop` dict what Tune's counters include of a restarted trial's first attempt."""
    criteria = dict(getattr(trial, "stopping_criterion", {}))
    for name in criteria.keys() & {TRAINING_ITERATION, TIME_TOTAL_S}:
        if result[name] > trial.last_result[name]:  # `last_result` is the report at the pause
            criteria[name] += trial.last_result[name]
            trial.stopping_criterion = criteria
            trial.invalidate_json_state()


class PauseTimer:
    """Measures the speed of training, and the time that a resume adds to it."""

    def __init__(self) -> None:
        self._seconds = self._progress = 0.0  # smoothed sums over reports
        # By trial id, while the trial has a worker or waits for one.
        self._reported_at: dict[str, float] = {}
        self._resumed_at: dict[str, float] = {}  # until the first report of a resume
        self._resume_seconds: deque[float] = deque(maxlen=_MEASURED_RESUME_COUNT)
        self._worker_count = 0  # the most trials that have run concurrently

    def record_resume(self, trial: Trial) -> None:
        self._resumed_at[trial.trial_id] = monotonic()

    def record_release(self, trial: Trial, active_trials: Collection[Trial]) -> None:
        """Record that `trial`, one of the running or pending `active_trials`, frees its worker."""
        self._reported_at.pop(trial.trial_id, None)
        self._resumed_at.pop(trial.trial_id, None)
        pending = [other for other in active_trials if other.status == Trial.PENDING]
        self._worker_count = max(self._worker_count, len(active_trials) - len(pending))
        if len(active_trials) > self._worker_count:  # waiting for a worker is no cost of a resume
            for other in pending:
                if other.trial_id in self._resumed_at:
                    self.record_resume(other)

    def record_report(self, trial: Trial, result: Mapping[str, Any], step: float) -> None:
        """Take a report that has advanced the trial's progress by `step`."""
        now, seconds = monotonic(), to_float(result.get(TIME_THIS_ITER_S))
        reported_at = self._reported_at.get(trial.trial_id)
        resumed_at = self._resumed_at.pop(trial.trial_id, None)
        self._reported_at[trial.trial_id] = now
        if not (step >= 0 and seconds >= 0):
            return
        if reported_at is not None:  # a first report includes the set-up
            # Tune's own time omits saving a checkpoint and waiting for the driver.
            self._seconds = _SMOOTHING * self._seconds + max(now - reported_at, seconds)
            self._progress = _SMOOTHING * self._progress + step
        elif resumed_at is not None and self._progress:
            training_seconds = step * self._seconds / self._progress
            self._resume_seconds.append(max(max(now - resumed_at, seconds) - training_seconds, 0))

    def convert_to_progress(self, seconds: float) -> float:
        """Return the progress that a trial makes in `seconds`; infinite before any measurement."""
        is_measured = self._seconds and self._progress
        return seconds * self._progress / self._seconds if is_measured else math.inf

    @property
    def resume_cost(self) -> float:
        """The median of the latest resumes, in units of progress."""
        if not (self._resume_seconds and self._seconds):
            return 0.0
        return self.convert_to_progress(median_low(self._resume_seconds))
