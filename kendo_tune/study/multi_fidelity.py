"""Give each worker to the running trial, paused trial or new config of highest priority."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from kendo_tune.gp.blas import limit_blas_threads
from kendo_tune.models.curve_data import MIN_FRACTION
from kendo_tune.study.curve_acquisition import (
    DECISION_RATIO,
    MIN_START_COST,
    CurveAcquisition,
    Priorities,
)
from kendo_tune.study.curve_proposal import CurveProposer
from kendo_tune.study.optimizer import NUMERICAL_ERRORS, Optimizer
from kendo_tune.trials.history import History, Status

_MAX_DECISION_INTERVAL = 0.45  # as a fraction of the longest training
# Multiplies the priority of the deciding trial, whose further reports also teach the model.
_HYSTERESIS = 2.8
# The same for new configs, once a finished trial has shown what their first reports are worth.
_NEW_CONFIG_BONUS = 1.9
# A model that overrates first reports would start trials endlessly. So new configs lose this many
# nats of priority per unit by which the share of training in barely started trials exceeds a limit.
_SCREENING_PENALTY = 20.0
_MAX_SCREENING_SHARE, _MAX_FRONT_SCREENING_SHARE = 0.3, 0.165  # a front needs more finished trials
_SCREENING_FRACTION = 0.05  # of the longest training, up to which a trial has barely started
_FREE_SCREENING = 3  # trainings added to the total, since a search begins with screening alone
# While the best scores are a plateau, a trial that learns needs this long to pass those on it.
_PLATEAU_GRACE_FRACTION = 0.08
# Once no new trial can start, a trial is trained if its margin is above this: a chance of 10%.
_MIN_FINAL_MARGIN = -1.28


class Limits(NamedTuple):
    """What the cluster and the budget allow at one decision. Costs are in units of progress."""

    can_start_trial: bool = True
    start_cost: float = 0.0  # of a new trial
    resume_cost: float = 0.0
    max_remaining: float = math.inf  # the progress that a trial can make within the time budget


class MultiFidelityPolicy:
    """Decides when a trial gives up its worker, and which trial gets a free one.

    Args:
        decided_at: By row, the progress at each live trial's last decision. Updated in place.
    """

    def __init__(
        self,
        history: History,
        optimizer: Optimizer,
        decided_at: dict[int, float],
        grace_period: float | None,
    ) -> None:
        self._history, self._optimizer = history, optimizer
        self._decided_at, self._grace_period = decided_at, grace_period or 0.0
        # The history's version and length when a new config last outranked all trials.
        self._new_trial_wins_at = (-1, -1)

    @property
    def max_length(self) -> float:
        """The progress of the longest training as far as it is known, or else 0."""
        surrogates = self._optimizer.curve_surrogates
        models = surrogates.latest_models
        return models.data.length_model.max_length if models else surrogates.max_t or 0.0

    def get_next_decision(self, row: int) -> float:
        """Return the progress from which the trial's next decision is due."""
        last, max_length = self._decided_at.get(row, 0.0), self.max_length
        interval = min((DECISION_RATIO - 1) * last, _MAX_DECISION_INTERVAL * max_length or math.inf)
        return max(last + interval, self._grace_period, MIN_FRACTION * max_length)

    def should_continue(self, row: int, limits: Limits, *, can_pause: bool) -> bool:
        """Decide whether a running trial keeps its worker until its next decision."""
        self._decided_at[row] = float(self._history["progress"][row])
        if not self._history.schedulable_mask[row]:
            return True
        try:
            with limit_blas_threads():
                return self._compare_with_alternatives(row, limits, can_pause)
        except NUMERICAL_ERRORS:
            self._optimizer.handle_numerical_error()
            return True

    def select_paused_row(self, limits: Limits) -> int | None:
        """Return the paused trial for a free worker; None if a new trial, or none, is better."""
        paused_rows = np.flatnonzero(self._history["status"] == Status.PAUSED)
        if not len(paused_rows) or (limits.can_start_trial and self._optimizer.has_planned_points):
            return None
        is_decided = self._new_trial_wins_at == (self._history.version, len(self._history))
        if is_decided and limits.can_start_trial:
            return None
        try:
            with limit_blas_threads():
                acquisition = self._optimizer.build_curve_acquisition()
                if acquisition is not None:
                    return self._select_by_priority(acquisition, limits)
        except NUMERICAL_ERRORS:
            self._optimizer.handle_numerical_error()
        # Without a model, nothing justifies discarding a trial.
        return int(paused_rows[self._history["progress"][paused_rows].argmax()])

    def _compare_with_alternatives(self, row: int, limits: Limits, can_pause: bool) -> bool:
        history = self._history
        acquisition = self._optimizer.build_curve_acquisition(row)
        if acquisition is not None and acquisition.may_be_at_end(row):
            return True  # a function that is paused at its last report does not return
        if can_pause and limits.can_start_trial and self._optimizer.has_planned_points:
            return not self.max_length
        if acquisition is None:
            return True
        grace_period = _PLATEAU_GRACE_FRACTION * self.max_length
        if acquisition.data.is_plateau and history["progress"][row] < grace_period:
            return True
        # The leader runs whatever its priority, so that a fully trained result is never far off.
        leader = acquisition.find_leader(limits.max_remaining - limits.resume_cost)
        if leader == row:
            return True
        priorities = self._rank_trials(acquisition, limits)
        is_own = priorities.rows == row
        if not limits.can_start_trial:
            is_leader_paused = leader is not None and history["status"][leader] == Status.PAUSED
            is_promising = priorities.margins[is_own][0] > _MIN_FINAL_MARGIN
            # Without a deadline, every promising trial is trained, so the order does not matter.
            has_deadline = math.isfinite(limits.max_remaining)
            return bool(is_promising and not (can_pause and has_deadline and is_leader_paused))
        own_rate = priorities.log_rates[is_own][0] + math.log(_HYSTERESIS)
        if own_rate < priorities.log_rates[~is_own].max(initial=-math.inf):
            return False
        if own_rate >= self._compute_new_config_rate(acquisition, limits):
            return True
        if leader is None or history["status"][leader] != Status.PAUSED:
            self._new_trial_wins_at = history.version, len(history)
        return False

    def _select_by_priority(self, acquisition: CurveAcquisition, limits: Limits) -> int | None:
        leader = acquisition.find_leader(limits.max_remaining - limits.resume_cost)
        if leader is not None and self._history["status"][leader] == Status.PAUSED:
            return leader
        rows, log_rates, margins = self._rank_trials(acquisition, limits)
        if not limits.can_start_trial:
            rows, log_rates = (values[margins > _MIN_FINAL_MARGIN] for values in (rows, log_rates))
        if not len(rows):
            return None
        if limits.can_start_trial and (
            log_rates.max() < self._compute_new_config_rate(acquisition, limits)
        ):
            return None
        return int(rows[log_rates.argmax()])

    def _rank_trials(self, acquisition: CurveAcquisition, limits: Limits) -> Priorities:
        resume_cost = max(limits.resume_cost, MIN_START_COST * self.max_length)
        return acquisition.rank_live_trials(resume_cost, limits.max_remaining)

    def _compute_new_config_rate(self, acquisition: CurveAcquisition, limits: Limits) -> float:
        optimizer = self._optimizer
        rng = optimizer.create_rng(int(self._history["progress"].sum()) + 1)
        log_rate = CurveProposer(acquisition, optimizer.sampler, rng).compute_best_rate(
            limits.start_cost
        )
        if acquisition.data.is_finished.any():
            log_rate += math.log(_NEW_CONFIG_BONUS)
        is_front = len(acquisition.objectives) > 1
        max_share = _MAX_FRONT_SCREENING_SHARE if is_front else _MAX_SCREENING_SHARE
        return log_rate - _SCREENING_PENALTY * max(self._compute_screening_share() - max_share, 0)

    def _compute_screening_share(self) -> float:
        """Return the share of all training that went to trials which barely started."""
        progress, max_length = self._history["progress"], self.max_length
        progress = progress[progress > 0]
        if not len(progress):
            return 0.0
        costs = progress + MIN_START_COST * max_length
        is_screened = progress <= max(progress.min(), _SCREENING_FRACTION * max_length)
        return float(costs[is_screened].sum() / (costs.sum() + _FREE_SCREENING * max_length))
