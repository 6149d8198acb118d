"""Carry out the multi-fidelity policy on the trials of one Tune run."""

from __future__ import annotations

import logging
import math
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.result import SHOULD_CHECKPOINT
from ray.tune.schedulers import TrialScheduler

from kendo_tune.ray_adapter import internals
from kendo_tune.ray_adapter.checkpoints import CheckpointPruner
from kendo_tune.ray_adapter.internals import TuneController
from kendo_tune.ray_adapter.observer import is_search_exhausted
from kendo_tune.ray_adapter.pausing import (
    PauseTimer,
    extend_stop_criteria,
    has_class_checkpoints,
    select_own_metrics,
    upload_logs,
)
from kendo_tune.study.multi_fidelity import Limits, MultiFidelityPolicy
from kendo_tune.study.study import Study
from kendo_tune.trials.divergence import ExplosionDetector
from kendo_tune.trials.end_reason import EndReason, Status
from kendo_tune.trials.resume_check import ResumeCheck

logger = logging.getLogger(__name__)

# A due decision waits for a report with a checkpoint, up to this multiple of its progress.
_CHECKPOINT_WAIT_RATIO = 3
# A trial uses up one of `num_samples`, which costs this many trainings divided by `num_samples`.
_SAMPLE_BUDGET_COST = 4.0
_TIME_MARGIN = 1.2  # multiplies the estimated duration of training before a time budget
# A trial can start if this many trainings fit in the time budget: the leader may have to wait for
# that trial's next decision, and must then still reach the end.
_MIN_REMAINING_TRAININGS = 1.25
# If a resume costs more than this fraction of the longest training, a trial is paused only where
# it would otherwise be stopped.
_MAX_CHEAP_RESUME_COST = 0.25


class TrialAllocator:
    """The state of `KendoScheduler` during a run; what outlives the run is in the study."""

    def __init__(
        self,
        controller: TuneController,
        study: Study,
        max_t: float | None,
        grace_period: float | None,
        keep_checkpoints: int | None,
    ) -> None:
        self._controller, self._study, self._history = controller, study, study.history
        self._max_t, self._grace_period = max_t, grace_period or 0.0
        self._state = study.scheduler_state
        self._policy = MultiFidelityPolicy(
            study.history, study.optimizer, self._state.decided_at, grace_period
        )
        surrogates = study.optimizer.curve_surrogates
        surrogates.is_scheduled, surrogates.max_t = True, max_t
        self._resume_check, self._timer = ResumeCheck(self._state), PauseTimer()
        self._explosions = ExplosionDetector(study.history)
        self._pruner = CheckpointPruner(study.history, keep_checkpoints)
        self._context = internals.get_tune_context()
        self._max_active_count = internals.take_over_concurrency_limit(controller)
        self._active: dict[str, Trial] = {}  # by id: running, pending, or selected to resume
        self._paused: dict[int, Trial] = {}  # by row
        self._resuming: dict[int, Trial] = {}  # by row: selected, but not yet handed to Tune
        self._saving: list[Trial] = []  # paused, but possibly still running to save a checkpoint
        self._has_class_checkpoints: bool | None = None
        self._has_seen_checkpoint = False
        self._is_selection_current = False  # no paused trial was worth resuming, and none changed

    @property
    def paused_count(self) -> int:
        return len(self._paused)

    def add_trial(self, trial: Trial) -> None:
        """Take a new trial, a retried one, or one of a restored run."""
        if self._has_class_checkpoints is None:
            self._has_class_checkpoints = has_class_checkpoints(trial)
        self._has_seen_checkpoint |= trial.has_checkpoint()
        # A trial that is restarted under a new id has no row until its first report.
        row = self._history.row_by_trial_id.get(trial.trial_id)
        is_paused = row is not None and self._history["status"][row] == Status.PAUSED
        if trial.is_finished():
            if row is not None:
                self._pruner.add_trial(row, trial)
        elif row is not None and is_paused and trial.has_checkpoint():
            trial.set_status(Trial.PAUSED)  # a restore would run every paused trial
            self._paused[row] = trial
            self._resume_check.record_pause(row, float(self._history["progress"][row]))
        else:
            self._study.resume_trial(trial.trial_id)
            self._active[trial.trial_id] = trial

    def end_trial(self, trial: Trial, result: dict[str, Any] | None) -> None:
        """Record a trial's end, which Tune tells the searcher only after the scheduler."""
        self._study.tell(trial.trial_id, None, result)
        self._remove_trial(trial, has_ended=True)
        self._pruner.prune_checkpoints()

    def handle_error(self, trial: Trial) -> None:
        """Release a crashed trial. Only one that Tune retries already has the status ERROR."""
        self._study.resume_trial(trial.trial_id)  # it may have crashed while being paused
        self._remove_trial(trial, has_ended=trial.status != Trial.ERROR)
        self._pruner.prune_checkpoints()

    def end_all_trials(self) -> None:
        """Release the trials that Tune is about to terminate. The study has ended them."""
        for trial in [*self._active.values(), *self._paused.values()]:
            self._remove_trial(trial, has_ended=True)
        self._pruner.prune_checkpoints()

    def decide(self, trial: Trial, result: dict[str, Any]) -> str:
        """Record a result, and return Tune's decision for the trial."""
        history, trial_id, lost_progress = self._history, trial.trial_id, self._state.lost_progress
        row = history.row_by_trial_id.get(trial_id, -1)
        previous_progress = 0.0
        if accumulator := history.accumulators.get(row):
            previous_progress = accumulator.progress
            if self._resume_check.has_failed:
                accumulator.progress_offset = lost_progress.get(row, 0.0)
        self._study.report(trial_id, result)
        row = history.row_by_trial_id.get(trial_id, -1)
        if row not in history.accumulators:
            return TrialScheduler.CONTINUE
        accumulator = history.accumulators[row]
        progress = accumulator.progress
        scores = accumulator.last_scores[: history.objectives.objective_count]
        has_checkpoint = self._has_class_checkpoints or bool(result.get(SHOULD_CHECKPOINT))
        self._has_seen_checkpoint |= has_checkpoint
        self._timer.record_report(trial, result, progress - previous_progress)
        if self._resume_check.needs_reports:
            self._check_resume(trial, row, result, scores, progress)

        if self._explosions.has_exploded(row, scores):
            return self._stop_trial(trial, EndReason.DIVERGED)
        end = (self._max_t or math.inf) + lost_progress.get(row, 0.0) - accumulator.progress_offset
        if progress >= end:
            # Allow one more result for a metric that is measured after the last epoch.
            if previous_progress >= end or accumulator.has_reported_all_outcomes:
                return self._stop_trial(trial, EndReason.MAX_T)
            return TrialScheduler.CONTINUE
        if history.has_diverged(row):
            return self._stop_trial(trial, EndReason.DIVERGED)
        has_fresh_score = any(map(math.isfinite, scores)) and not history.is_in_gap(row)
        has_infinite_score = any(series.is_infinite for series in accumulator.series)
        if row in lost_progress or not (has_fresh_score or has_infinite_score):
            return TrialScheduler.CONTINUE
        return self._allocate_worker(trial, row, progress, has_checkpoint)

    def accept_new_trial(self) -> bool:
        """Return whether the searcher may start a trial; if not, a paused one may be selected."""
        if self._resuming or not self._is_below_concurrency_limit():
            return False
        limits = self._get_limits()
        if self._resume_best_trial(limits):
            return False
        # Past the last start that can end in time, new trials only keep the run from idling.
        return limits.can_start_trial or not self._active

    def select_trial(self) -> Trial | None:
        """Return the trial for Tune to run next. At the end, stop those that remain paused."""
        pending = next((t for t in self._active.values() if t.status == Trial.PENDING), None)
        if self._paused and not self._resuming and is_search_exhausted(self._controller):
            # Without a concurrency limit, Tune's queue holds one trial.
            is_queue_full = pending is not None and math.isinf(self._max_active_count)
            if self._is_below_concurrency_limit() and not is_queue_full:
                self._resume_best_trial(self._get_limits())
        for row, trial in self._resuming.items():
            if trial.status == Trial.PAUSED:  # it is RUNNING until its checkpoint is saved
                self._timer.record_resume(trial)
                upload_logs(trial)
                return self._resuming.pop(row)
        return pending

    def _is_below_concurrency_limit(self) -> bool:
        self._saving = [trial for trial in self._saving if trial.status == Trial.RUNNING]
        saving_count = sum(trial.trial_id not in self._active for trial in self._saving)
        return len(self._active) + saving_count < self._max_active_count

    def _remove_trial(self, trial: Trial, *, has_ended: bool) -> None:
        if trial.trial_id in self._active:
            self._timer.record_release(trial, self._active.values())
            del self._active[trial.trial_id]
        self._is_selection_current = False
        row = self._history.row_by_trial_id.get(trial.trial_id)
        if row is None:
            return
        for table in (self._paused, self._resuming, self._state.decided_at):
            table.pop(row, None)
        self._resume_check.discard_trial(row)
        if has_ended:
            self._pruner.add_trial(row, trial)

    def _allocate_worker(
        self, trial: Trial, row: int, progress: float, has_checkpoint: bool
    ) -> str:
        check, policy = self._resume_check, self._policy
        is_probe = has_checkpoint and progress >= self._grace_period and check.should_probe(row)
        if not is_probe:
            due_progress = policy.get_next_decision(row)
            may_pause_later = self._has_seen_checkpoint and not (has_checkpoint or check.has_failed)
            if may_pause_later:
                due_progress *= _CHECKPOINT_WAIT_RATIO
            if progress < due_progress or not progress:
                return TrialScheduler.CONTINUE
            can_pause, limits = has_checkpoint and check.allows_pausing, self._get_limits()
            is_pause_cheap = limits.resume_cost <= _MAX_CHEAP_RESUME_COST * policy.max_length
            self._is_selection_current = False
            if policy.should_continue(row, limits, can_pause=can_pause and is_pause_cheap):
                return TrialScheduler.CONTINUE
            if not can_pause:
                return self._stop_trial(trial, EndReason.PRUNED)
        check.record_pause(row, progress)
        self._timer.record_release(trial, self._active.values())
        if is_probe:
            self._resuming[row] = trial
        else:
            self._study.pause_trial(trial.trial_id)
            self._active.pop(trial.trial_id, None)
            self._paused[row] = trial
            self._saving.append(trial)
        return TrialScheduler.PAUSE

    def _check_resume(
        self, trial: Trial, row: int, result: dict[str, Any], scores: list[float], progress: float
    ) -> None:
        check, metrics = self._resume_check, select_own_metrics(result)
        for objective in self._history.objectives.metrics:
            metrics.pop(objective, None)
        had_failed, was_restarted = check.has_failed, row in self._state.lost_progress
        check.record_report(row, metrics, scores, progress)
        if row in self._state.lost_progress and not was_restarted:
            extend_stop_criteria(trial, result)
        if check.has_failed and not had_failed:
            logger.warning(
                "A resumed trial started again from the beginning: the trainable saves "
                "checkpoints but does not load them. KendoScheduler will not pause any more "
                "trials. To allow pausing, load the state from tune.get_checkpoint()."
            )

    def _resume_best_trial(self, limits: Limits) -> bool:
        """Select a paused trial to resume, and return whether there is one."""
        if not self._paused:
            return False
        row = None if self._is_selection_current else self._policy.select_paused_row(limits)
        if row in self._paused:
            trial = self._resuming[row] = self._paused.pop(row)
            self._active[trial.trial_id] = trial
            self._study.resume_trial(trial.trial_id)
            return True
        if not limits.can_start_trial:
            self._is_selection_current = True
            if not self._active:
                self._stop_paused_trials()
        return False

    def _stop_paused_trials(self) -> None:
        for trial in list(self._paused.values()):
            if trial.status == Trial.PAUSED:
                self._stop_trial(trial, EndReason.PRUNED)
                self._controller.stop_trial(trial)
                self._context.mark_trial_changed(trial)
        self._is_selection_current = True

    def _stop_trial(self, trial: Trial, reason: EndReason) -> str:
        internals.set_end_reason(trial, self._study.record_end_reason(trial.trial_id, reason))
        return TrialScheduler.STOP

    def _get_limits(self) -> Limits:
        search, max_length = self._controller.search_alg, self._policy.max_length
        resume_cost = min(self._timer.resume_cost, max_length)
        start_cost = _SAMPLE_BUDGET_COST * max_length / getattr(search, "total_samples", math.inf)
        can_start_trial, max_remaining = not is_search_exhausted(self._controller), math.inf
        if math.isfinite(seconds := self._context.get_remaining_seconds()):
            # Under a time budget the start of a process displaces training; else it is sunk.
            start_cost += resume_cost
            max_remaining = self._timer.convert_to_progress(seconds / _TIME_MARGIN)
            required = _MIN_REMAINING_TRAININGS * max_length + 2 * resume_cost
            can_start_trial &= max_remaining > required
        return Limits(can_start_trial, start_cost, resume_cost, max_remaining)
