"""Tune's scheduler hooks: `KendoScheduler`, and `ParetoScheduler` for other searchers."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from itertools import islice
from numbers import Integral, Real
from typing import Any

import numpy as np
from ray.tune.experiment import Trial
from ray.tune.result import DEFAULT_METRIC
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import ConcurrencyLimiter

from kendo_tune.ray_adapter.allocator import TrialAllocator
from kendo_tune.ray_adapter.internals import (
    TuneController,
    find_repeater,
    find_study,
    iter_searchers,
    set_end_reason,
)
from kendo_tune.ray_adapter.trial_logs import read_reports
from kendo_tune.study import serialization
from kendo_tune.study.state_file import State, decode_state, encode_state
from kendo_tune.study.study import Study
from kendo_tune.trials.accumulator import ScoreAccumulator
from kendo_tune.trials.end_reason import EndReason
from kendo_tune.trials.history import History
from kendo_tune.trials.objectives import Names, ObjectiveSpec
from kendo_tune.trials.successive_halving import MAX_RUNG_COMPARISONS, RungTable, should_promote

_PICKLE_VERSION = 1
Rung = dict[str, list[float]]  # scores by trial id, in order of arrival


def _validate_number(name: str, value: Any, lower_bound: float = 0) -> None:
    if not (isinstance(value, Real) and lower_bound < float(value) < math.inf):
        raise ValueError(f"{name} must be a number above {lower_bound}; got {value!r}.")


def _validate_grace_period(grace_period: float, max_t: float) -> None:
    if grace_period > max_t:
        raise ValueError(f"grace_period, {grace_period}, must not exceed max_t, {max_t}.")


class KendoScheduler(FIFOScheduler):
    """Gives each worker to the running, paused or new trial of most expected gain per cost.

    It shares a learning-curve model with the run's `KendoSearch`, from which it also takes the
    objectives, `outcome_constraints`, `scope`, `cost` and `time_attr`. Trials are paused if they
    save and load checkpoints, and otherwise stopped.

    Args:
        max_t: The progress at which a trial is fully trained. By default trials end by themselves.
        grace_period: The progress before which no trial is paused or stopped, unless it diverges.
            By default the model learns how far early scores can be trusted.
        keep_checkpoints: Delete the checkpoints of ended trials, except those of this many best
            trials and of the Pareto front. By default nothing is deleted.
    """

    # Slots separate this class's attributes from a subclass's, which are pickled unchanged.
    __slots__ = ("_allocator", "_grace_period", "_keep_checkpoints", "_max_t")
    _supports_buffered_results = False  # a pause needs the checkpoint of the deciding report

    def __init__(
        self,
        max_t: float | None = None,
        *,
        grace_period: float | None = None,
        keep_checkpoints: int | None = None,
    ) -> None:
        super().__init__()
        if max_t is not None:
            _validate_number("max_t", max_t)
        if grace_period is not None:
            _validate_number("grace_period", grace_period)
            _validate_grace_period(grace_period, max_t or math.inf)
        is_count = isinstance(keep_checkpoints, Integral) and not isinstance(keep_checkpoints, bool)
        if keep_checkpoints is not None and not (is_count and keep_checkpoints >= 0):
            raise ValueError(
                f"keep_checkpoints must be a non-negative integer; got {keep_checkpoints!r}."
            )
        self._max_t, self._grace_period = max_t, grace_period
        self._keep_checkpoints = keep_checkpoints
        self._allocator: TrialAllocator | None = None

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        self._allocator = None  # a new run starts
        return True

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        if self._allocator is None:
            self._allocator = self._attach_to_run(tune_controller, trial)
        self._allocator.add_trial(trial)

    def on_trial_result(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> str:
        return self._allocator.decide(trial, result) if self._allocator else self.CONTINUE

    def on_trial_complete(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> None:
        if self._allocator:
            self._allocator.end_trial(trial, result)

    def on_trial_remove(self, tune_controller: TuneController, trial: Trial) -> None:
        if self._allocator:
            self._allocator.end_trial(trial, None)

    def on_trial_error(self, tune_controller: TuneController, trial: Trial) -> None:
        if self._allocator:
            self._allocator.handle_error(trial)

    def on_experiment_stop(self) -> None:
        """Called through `KendoSearch` when `time_budget_s` or a `Stopper` ends the run."""
        if self._allocator:
            self._allocator.end_all_trials()

    def choose_trial_to_run(self, tune_controller: TuneController) -> Trial | None:
        return self._allocator.select_trial() if self._allocator else None

    def debug_string(self) -> str:
        paused_count = self._allocator.paused_count if self._allocator else 0
        return f"Using KendoScheduler: {paused_count} trials paused."

    def __getstate__(self) -> State:
        """Return a state without any class of this package, so that modules are free to move."""
        return {
            "version": _PICKLE_VERSION,
            "max_t": self._max_t,
            "grace_period": self._grace_period,
            "keep_checkpoints": self._keep_checkpoints,
            "attributes": vars(self),
        }

    def __setstate__(self, state: State) -> None:
        serialization.check_pickle_version(state, "KendoScheduler", _PICKLE_VERSION)
        vars(self).update(state["attributes"])
        self._max_t, self._grace_period = state["max_t"], state["grace_period"]
        self._keep_checkpoints = state["keep_checkpoints"]
        self._allocator = None  # set again by the next on_trial_add

    def _attach_to_run(self, controller: TuneController, trial: Trial) -> TrialAllocator:
        study = find_study(controller)
        if study is None:
            raise ValueError(
                "KendoScheduler needs search_alg=KendoSearch(...), whose model it shares. With "
                "another searcher, use ParetoScheduler."
            )
        if find_repeater(controller):
            raise ValueError(
                "KendoScheduler cannot rank the single trials of a Repeater. Remove the Repeater, "
                "or use ParetoScheduler."
            )
        if study.settings.goal == "learn":
            raise ValueError("KendoScheduler stops the worse trials, which goal='learn' needs.")
        # Tune's `stop` dict also says how long a trial is. That of a restarted trial is extended.
        stop_at = getattr(trial, "stopping_criterion", {}).get(study.history.objectives.time_attr)
        row = study.history.row_by_trial_id.get(trial.trial_id, -1)
        stop_at = stop_at and stop_at - study.scheduler_state.lost_progress.get(row, 0)
        max_t = min(filter(None, [self._max_t, stop_at]), default=None)
        allocator = TrialAllocator(
            controller, study, max_t, self._grace_period, self._keep_checkpoints
        )
        study.accept_new_trial = allocator.accept_new_trial
        return allocator


class ParetoScheduler(FIFOScheduler):
    """Asynchronous successive halving for one or several objectives.

    At each rung, a trial is promoted if it is in the best `1 / reduction_factor` of the trials
    that reached the rung: by Pareto rank, then by distance to its nearest neighbour on its front.
    The arguments are `ASHAScheduler`'s. Those left as None come from the run's `KendoSearch`, or
    else from Tune.

    Args:
        time_attr: The metric that measures progress.
        metric: One name or a list of names.
        mode: "min" or "max", for each metric.
        max_t: The progress at which a trial is fully trained.
        grace_period: The progress of the first rung.
        reduction_factor: The ratio between the progress of consecutive rungs.
        brackets: The number of brackets. Bracket k skips the first k rungs.
        stop_last_trials: Whether to stop trials at `max_t`.
        outcome_constraints: Bounds such as "latency_ms <= 20". Infeasible trials rank last.
        scope: Which of a trial's results so far give its score.
    """

    # Slots separate this class's attributes from a subclass's, which are pickled unchanged.
    __slots__ = (
        "_brackets",
        "_max_t",
        "_milestones",
        "_objective_arguments",
        "_objectives",
        "_reduction_factor",
        "_rungs",
        "_shared_history",
        "_stop_last_trials",
        "_study",
        "_tune_objective",
    )

    def __init__(
        self,
        time_attr: str | None = None,
        metric: Names = None,
        mode: Names = None,
        max_t: float = 100,
        grace_period: float = 1,
        reduction_factor: float = 4,
        brackets: int = 1,
        stop_last_trials: bool = True,
        *,
        outcome_constraints: Sequence[str] | None = None,
        scope: str | None = None,
    ) -> None:
        super().__init__()
        _validate_number("max_t", max_t)
        _validate_number("grace_period", grace_period)
        _validate_number("reduction_factor", reduction_factor, 1)
        _validate_number("brackets", brackets)
        if brackets != int(brackets):
            raise ValueError(f"brackets must be a positive integer; got {brackets!r}.")
        _validate_grace_period(grace_period, max_t)
        self._objective_arguments: dict[str, Any] = {
            "metric": metric,
            "mode": mode,
            "outcome_constraints": outcome_constraints,
            "scope": scope,
            "time_attr": time_attr,
        }
        self._objectives = self._override_objectives(ObjectiveSpec())
        # The tolerance keeps the last rung when the logarithm rounds to just below an integer.
        rung_count = math.floor(math.log(max_t / grace_period, reduction_factor) + 1e-9) + 1
        self._milestones = [float(grace_period * reduction_factor**k) for k in range(rung_count)]
        self._max_t = max_t
        self._reduction_factor = reduction_factor
        self._brackets = int(brackets)
        self._stop_last_trials = stop_last_trials
        self._tune_objective: tuple[str | None, str | None] = (None, None)
        self._rungs = RungTable()
        self._study: Study | None = None
        self._shared_history: History | None = None  # the study's, if it receives every result

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        self._tune_objective = metric, mode
        self._rungs = RungTable()  # a new run starts
        return True

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        self._attach_to_run(tune_controller)
        # A restore adds every trial again. Replay the log of one that the saved rungs lack.
        trial_id, rungs = trial.trial_id, self._rungs
        has_results = isinstance(trial, Trial) and trial.has_reported_at_least_once
        if has_results and not rungs.has_trial(trial_id, self._objectives, self._shared_history):
            for result in read_reports(trial):
                accumulator = rungs.get_accumulator(trial_id, self._objectives, None)
                self._record_result(trial_id, accumulator, result)

    def on_trial_result(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> str:
        trial_id = trial.trial_id
        if trial_id in self._rungs.stopped_trial_ids:
            # It reported again while Tune was saving it, or it was retried.
            return self._stop_trial(trial, EndReason.PRUNED)
        accumulator = self._get_accumulator(trial_id)
        was_at_max_t = accumulator.progress >= self._max_t
        rung = self._record_result(trial_id, accumulator, result)
        if accumulator.progress >= self._max_t and self._stop_last_trials:
            # Allow one more result for a metric that is measured after the last epoch.
            if was_at_max_t or accumulator.has_reported_all_outcomes:
                return self._stop_trial(trial, EndReason.MAX_T)
        elif self._rungs.gaps.find_diverged_outcomes(accumulator):
            return self._stop_trial(trial, EndReason.DIVERGED)
        elif rung is not None and not self._should_promote_latest(rung):
            return self._stop_trial(trial, EndReason.PRUNED)
        return self.CONTINUE

    def _stop_trial(self, trial: Trial, reason: EndReason) -> str:
        """Record why the trial ends, and return the decision."""
        if reason != EndReason.MAX_T:
            self._rungs.stopped_trial_ids.add(trial.trial_id)
        if self._study is not None:
            reason = self._study.record_end_reason(trial.trial_id, reason)
        set_end_reason(trial, reason)
        return self.STOP

    def on_trial_complete(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> None:
        # A result with done=True, or one that meets `stop`, reaches only this hook.
        self._record_result(trial.trial_id, self._get_accumulator(trial.trial_id), result)
        self.on_trial_remove(tune_controller, trial)

    def on_trial_remove(self, tune_controller: TuneController, trial: Trial) -> None:
        self._rungs.accumulators.pop(trial.trial_id, None)

    def debug_string(self) -> str:
        return f"Using ParetoScheduler: {len(self._rungs.stopped_trial_ids)} trials stopped early."

    def __getstate__(self) -> State:
        """Return a state without any class of this package, so that modules are free to move."""
        return {
            "version": _PICKLE_VERSION,
            "objective_arguments": self._objective_arguments,
            "objectives": serialization.serialize_objectives(self._objectives),
            "milestones": self._milestones,
            "max_t": self._max_t,
            "reduction_factor": self._reduction_factor,
            "brackets": self._brackets,
            "stop_last_trials": self._stop_last_trials,
            "tune_objective": self._tune_objective,
            "rungs": encode_state(serialization.serialize_rungs(self._rungs)),
            "attributes": {k: v for k, v in vars(self).items() if k != "_metric"},
        }

    def __setstate__(self, state: State) -> None:
        serialization.check_pickle_version(state, "ParetoScheduler", _PICKLE_VERSION)
        super().__init__()
        vars(self).update(state["attributes"])
        self._objective_arguments = state["objective_arguments"]
        self._objectives = serialization.deserialize_objectives(state["objectives"])
        self._milestones = state["milestones"]
        self._max_t = state["max_t"]
        self._reduction_factor = state["reduction_factor"]
        self._brackets = state["brackets"]
        self._stop_last_trials = state["stop_last_trials"]
        self._tune_objective = state["tune_objective"]
        self._rungs = serialization.deserialize_rungs(decode_state(state["rungs"], "The rungs"))
        self._study = self._shared_history = None  # set again by the next on_trial_add

    def _override_objectives(self, defaults: ObjectiveSpec) -> ObjectiveSpec:
        return defaults.with_overrides(DEFAULT_METRIC, **self._objective_arguments)

    def _attach_to_run(self, controller: TuneController) -> None:
        """Resolve the objectives, and use the study's rungs, since Tune saves no scheduler."""
        study = self._study = find_study(controller)
        self._shared_history = None
        if study is None:
            defaults = ObjectiveSpec().with_defaults(*self._tune_objective, DEFAULT_METRIC)
        else:
            defaults, self._rungs = study.history.objectives, study.rungs
            # Other wrappers, such as Repeater, do not forward intermediate results.
            *wrappers, _ = iter_searchers(controller)
            if all(isinstance(wrapper, ConcurrencyLimiter) for wrapper in wrappers):
                self._shared_history = study.history
        self._objectives = self._override_objectives(defaults)
        if not self._objectives.is_complete:
            raise ValueError(
                "ParetoScheduler needs a metric and a mode: pass them to it, to KendoSearch or "
                "to Tune."
            )
        outcomes = [f"{outcome.metric} {outcome.sign}" for outcome in self._objectives.outcomes]
        if self._rungs.outcomes != outcomes:
            self._rungs.reset(outcomes)

    def _get_accumulator(self, trial_id: str) -> ScoreAccumulator:
        return self._rungs.get_accumulator(trial_id, self._objectives, self._shared_history)

    def _record_result(
        self, trial_id: str, accumulator: ScoreAccumulator, result: dict[str, Any]
    ) -> Rung | None:
        """Score a result. If the trial has just reached a rung, add it there and return that."""
        scores = accumulator.add_result(self._objectives, result)
        self._rungs.gaps.update(accumulator)
        passed = [milestone for milestone in self._milestones if milestone <= accumulator.progress]
        # A trial that reaches a rung within a gap is ranked there at its next finite report.
        if not passed or all(map(math.isnan, scores)) or self._rungs.gaps.is_in_gap(accumulator):
            return None
        bracket = self._get_bracket(trial_id)
        # Only the highest rung: at lower ones the score would compete with less trained trials.
        rung = self._rungs.scores.setdefault(f"{bracket} {passed[-1]}", {})
        if len(passed) <= bracket or trial_id in rung:
            return None
        rung[trial_id] = scores
        return rung

    def _get_bracket(self, trial_id: str) -> int:
        """Return bracket k with probability proportional to exp(-k), by a stable hash of the id."""
        if self._brackets == 1:
            return 0
        cumulative_weights = np.cumsum(np.exp(-np.arange(self._brackets)))
        position = cumulative_weights[-1] * zlib.crc32(trial_id.encode()) / 2**32
        return int(np.searchsorted(cumulative_weights, position))

    def _should_promote_latest(self, rung: Rung) -> bool:
        """Whether the trial that reached `rung` last continues."""
        trial_ids = list(islice(reversed(rung), MAX_RUNG_COMPARISONS))
        scores = np.array([rung[trial_id] for trial_id in trial_ids])
        if self._study is not None:  # predict the outcomes that are reported only at the end
            for index in np.flatnonzero(np.isnan(scores[0])):
                outcome = self._objectives.outcomes[index]
                scores[:, index] = self._study.predict_scores(trial_ids, outcome)
        stopped = np.array([trial_id in self._rungs.stopped_trial_ids for trial_id in trial_ids])
        return should_promote(scores, stopped, self._objectives, self._reduction_factor)
