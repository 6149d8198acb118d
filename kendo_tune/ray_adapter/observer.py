"""Record why each trial ends, by observing the decisions of Tune's controller.

A searcher's `on_trial_complete` receives `done=True` whatever ended the trial, and a `Repeater`
forwards neither intermediate results nor single repeats. The controller's references to its
stopper, scheduler and search algorithm are therefore replaced by proxies that delegate every call.
"""

from __future__ import annotations

import operator
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler

from kendo_tune.ray_adapter import internals
from kendo_tune.ray_adapter.internals import TuneController
from kendo_tune.study.study import Study
from kendo_tune.trials.end_reason import EndReason

Result = dict[str, Any]


def observe_controller(controller: TuneController, study: Study) -> None:
    internals.wrap_components(
        controller,
        wrap_stopper=lambda stopper: _StopperProxy(stopper, controller, study),
        wrap_scheduler=lambda scheduler: _SchedulerProxy(scheduler, controller, study),
        wrap_search=lambda search: _SearchAlgorithmProxy(search, controller, study),
    )


def end_remaining_trials(controller: TuneController, study: Study) -> None:
    """End the trials that Tune has terminated without a hook, as it does at a time budget."""
    for trial in controller.get_trials():
        if trial.trial_id in study.pending_reasons:  # it was saving its last checkpoint
            internals.set_end_reason(trial, study.pending_reasons[trial.trial_id])
            study.tell(trial.trial_id, None, trial.last_result)
    study.abandon_running_trials()


def is_search_exhausted(controller: TuneController) -> bool:
    """Return whether Tune will request no more suggestions, even if trials are still paused."""
    search = controller.search_alg
    return bool((search._target if isinstance(search, _Proxy) else search).is_finished())


class _Proxy:
    def __init__(self, target: Any, controller: TuneController, study: Study) -> None:
        self._target, self._controller, self._observing_study = target, controller, study

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the target: Tune saves its stopper with the experiment."""
        return operator.getitem, ([self._target], 0)


class _StopperProxy(_Proxy):
    """The stopper is the first to receive each result, before Tune sets `done` on it."""

    def __call__(self, trial_id: str, result: Result) -> Any:
        should_stop = self._target(trial_id, result)
        if should_stop or result.get("done"):
            reason = EndReason.COMPLETED if result.get("done") else EndReason.STOP_CRITERION
            self._observing_study.record_end_reason(trial_id, reason)
        return should_stop

    def stop_all(self) -> Any:
        should_stop = self._target.stop_all()
        on_stop = getattr(self._controller.scheduler_alg, "on_experiment_stop", None)
        if should_stop and on_stop:  # Tune then terminates every trial without calling a hook
            end_remaining_trials(self._controller, self._observing_study)
            on_stop()
        return should_stop


class _SchedulerProxy(_Proxy):
    def on_trial_result(self, tune_controller: Any, trial: Trial, result: Result) -> Any:
        decision = self._target.on_trial_result(tune_controller, trial, result)
        if decision == TrialScheduler.STOP:
            reason = internals.classify_scheduler_stop(self._target, trial, result)
            self._observing_study.record_end_reason(trial.trial_id, reason)
        return decision

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: Result) -> None:
        self._record_end(trial)
        self._target.on_trial_complete(tune_controller, trial, result)

    def on_trial_remove(self, tune_controller: Any, trial: Trial) -> None:
        self._record_end(trial)
        self._target.on_trial_remove(tune_controller, trial)

    def _record_end(self, trial: Trial) -> None:
        """Without a recorded reason, the stop dict or a call to `stop_trial` ended the trial."""
        if not trial.has_reported_at_least_once:
            reason = EndReason.INTERRUPTED
        elif internals.meets_stop_criteria(trial.last_result, trial.stopping_criterion):
            reason = EndReason.STOP_CRITERION
        else:
            reason = internals.classify_scheduler_stop(self._target, trial, trial.last_result)
        reason = self._observing_study.record_end_reason(trial.trial_id, reason)
        internals.set_end_reason(trial, reason)


class _SearchAlgorithmProxy(_Proxy):
    # Tune ends a run at the first result that lacks the searcher's metric, which may be reported
    # only every few epochs. `validation` detects a metric that is never reported.
    metric = None

    def is_finished(self) -> bool:
        """Tune reuses no actor once the search is finished, but `KendoScheduler` still resumes."""
        if not self._target.is_finished():
            return False
        is_scheduled = self._observing_study.accept_new_trial is not None
        return not (is_scheduled and internals.has_paused_trials(self._controller))

    def on_trial_result(self, trial_id: str, result: Result) -> None:
        if self._register_repeat(trial_id):
            self._observing_study.report(trial_id, result)
        self._target.on_trial_result(trial_id, result)

    def on_trial_complete(
        self, trial_id: str, result: Result | None = None, error: bool = False
    ) -> None:
        if self._register_repeat(trial_id):
            self._observing_study.tell(trial_id, EndReason.CRASHED if error else None, result)
        self._target.on_trial_complete(trial_id, result=result, error=error)

    def _register_repeat(self, trial_id: str) -> bool:
        """Add the trial to its group, and return whether it has one."""
        if group := internals.find_repeat_group(self._controller, trial_id):
            self._observing_study.add_repeat(trial_id, group)
        return trial_id in self._observing_study.repeats.groups
