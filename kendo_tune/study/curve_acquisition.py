"""Forecast final scores, and rank running and paused trials by expected gain per training."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr

from kendo_tune.acquisition.gain_rate import FrontGain, compute_log_rate_factor
from kendo_tune.gp.curve_ensemble import PendingTrials
from kendo_tune.gp.curve_posterior import CurveInputs
from kendo_tune.models.curve_surrogates import CurveModels
from kendo_tune.trials.history import History, Status
from kendo_tune.trials.pareto import is_non_dominated

DECISION_RATIO = 1.6  # between the progress at two consecutive decisions on a trial
MIN_START_COST = 0.005  # of starting or resuming a trial, as a fraction of the longest training
_STAGE_MULTIPLES = np.array([1, 2.5, 6])  # of the next decision's progress; see `gain_rate`
SHORTLIST_SIZE = 8  # trials or configs whose plans are evaluated
_MAX_FRONT_SIZE = 64
MAX_PENDING_TRIALS = 32
# A running trial is taken as observed with the noise `(length / progress) ** this - 1`.
_PENDING_NOISE_EXPONENT = 0.04
# A gain is measured against the live trials' forecasts plus this many standard deviations.
_LIVE_TRIAL_OPTIMISM = 0.35
# It must also exceed this margin on the warped scale, for one objective and for several. Small
# gains would otherwise keep the search near its first good region.
_MIN_GAIN, _MIN_FRONT_GAIN = 0.15, 0.35
# The share of variance that a report explains is taken as `scale * share ** exponent`: models
# overrate a weakly informative report, and underrate a strongly informative one.
_EXPLAINED_SCALE, _EXPLAINED_EXPONENT = 1.15, 1.35
# The reference point lies below the worst scores by this fraction of their range, so that a search
# at one end of the front gains by leaving it.
_REFERENCE_MARGIN = 0.4
# Without a reference point, weights the hypervolume towards the best values of the objectives that
# improve with training. Otherwise cheap, barely trained models fill the front.
_QUALITY_TILT = 1.5
_CONSTANT_OBJECTIVE_TILT = 1.1  # the same for the other objectives, over their whole range
# An objective such as a model's size is taken as known, this many standard deviations below its
# forecast. At its bound, the uncertainty would promise a still smaller model from every new config.
_CONSTANT_OBJECTIVE_PESSIMISM = 0.5
_CRASH_PENALTY = 10.0  # nats, for a config that is more likely to crash than not
_EXACT_STD = 1e-6  # of a value that is known


class Forecast(NamedTuple):
    """The final scores of q trials or configs, on the warped scales."""

    inputs: CurveInputs
    mean: np.ndarray  # (q, K) of the objectives that have data
    std: np.ndarray  # (q, K)
    log_feasibility: np.ndarray  # (q,) of meeting the outcome constraints without crashing
    feasibility_margin: np.ndarray  # (q,) to the nearest constraint, in standard deviations
    cost_rate: np.ndarray  # (q,) per unit of progress, relative to the median trial


class Priorities(NamedTuple):
    rows: np.ndarray
    log_rates: np.ndarray  # expected gain per unit of cost
    margins: np.ndarray  # standard deviations by which the forecast beats all others


class CurveAcquisition:
    """The priorities at one decision.

    Args:
        reference_point: The user's hypervolume reference, as scores.
        deciding_row: The running trial that may give up its worker.

    Attributes:
        objectives: The indices of the objectives that have data.
        rows: The modelled trials that can be the best, to which `forecast` and `is_feasible` refer.
        improves: `(K,)` mask of those objectives that change with training.
        gain: Over the results so far and the forecasts of live trials.
    """

    def __init__(
        self,
        history: History,
        models: CurveModels,
        reference_point: tuple[float, ...] | None,
        deciding_row: int | None = None,
    ) -> None:
        self.data, self._ensembles = models.data, models.ensembles
        self._reference_point, self._deciding_row = reference_point, deciding_row
        self.history = history
        objective_count = history.objectives.objective_count
        self.objectives = [k for k in self._ensembles.outcomes if k < objective_count]
        datasets = self.data.datasets.outcomes
        self.improves = np.array([datasets[k].improves for k in self.objectives])
        self.rows = rows = self.data.rows[history.candidate_mask[self.data.rows]]
        self.forecast = self.predict(self.data.build_inputs(history["point"][rows], rows))
        self._is_live = history.live_mask[rows]
        self.is_feasible = self.forecast.feasibility_margin > 0

        self._achieved = self._find_achieved_front()
        is_expected = self._is_live & self.is_feasible
        self._tilts = np.zeros(len(self.objectives))
        if len(self.objectives) > 1:
            # A front has room for many trials, so a paused one must not mask its neighbours.
            is_expected &= (history["status"][rows] == Status.RUNNING) & (rows != deciding_row)
        if len(self.objectives) > 1 and reference_point is None:
            constant_tilts = _CONSTANT_OBJECTIVE_TILT / self._compute_score_ranges()
            self._tilts = np.where(self.improves, _QUALITY_TILT, constant_tilts)
        expected = self.forecast.mean + _LIVE_TRIAL_OPTIMISM * self.forecast.std * self.improves
        front = self._extend_front(expected[is_expected])
        self._reference = self._infer_reference(front)
        front += self.improves * (_MIN_FRONT_GAIN if len(self.objectives) > 1 else _MIN_GAIN)
        self.gain = FrontGain(front, self._reference, self._tilts)
        self._is_expected = is_expected

    def _extend_front(self, scores: np.ndarray) -> np.ndarray:
        front = np.concatenate([self._achieved, scores])
        return front[is_non_dominated(front)][:_MAX_FRONT_SIZE]

    def may_be_at_end(self, row: int) -> bool:
        """Whether the trial's latest report could be its last."""
        model, progress = self.data.length_model, self.history["progress"]
        if model.is_provisional:
            return bool((progress >= progress[row]).sum() == 1)
        return bool(progress[row] >= model.predict_lengths(self.history["point"][[row]])[0])

    def find_leader(self, max_remaining: float = math.inf) -> int | None:
        """Return the live trial whose forecast adds most to the results so far, if one does."""
        progress, forecast = self.history["progress"][self.rows], self.forecast
        remaining = self._get_lengths(forecast.inputs, progress) - progress
        is_running = self.history["status"][self.rows] == Status.RUNNING
        indices = np.flatnonzero(is_running | self._is_live & (remaining <= max_remaining))
        if not len(indices):
            return None
        achieved = FrontGain(self._achieved, self._reference, self._tilts)
        mean, std = forecast.mean[indices], forecast.std[indices]
        exact = np.full_like(mean, _EXACT_STD)
        is_better = self.is_feasible[indices] & (achieved.compute_margin(mean, exact) > 0)
        if is_better.any():
            gains = np.where(is_better, achieved.compute_log_gain(mean, exact), -np.inf)
        elif not self.data.is_finished.any():  # one trial must show how training ends
            gains = achieved.compute_log_gain(mean, std) + forecast.log_feasibility[indices]
        else:
            return None
        return int(self.rows[indices[gains.argmax()]])

    def rank_live_trials(self, resume_cost: float, max_remaining: float = math.inf) -> Priorities:
        """Return the priorities of the deciding trial and of the most promising paused ones.

        Args:
            resume_cost: Of resuming a paused trial, in units of progress.
            max_remaining: Paused trials that need more progress than this are omitted.
        """
        history, rows, forecast = self.history, self.rows, self.forecast
        progress = history["progress"][rows]
        lengths = self._get_lengths(forecast.inputs, progress)
        is_deciding = rows == self._deciding_row
        is_paused = history["status"][rows] == Status.PAUSED
        remaining = lengths - progress + resume_cost
        rough_rates = self.compute_log_gain(forecast) - np.log(remaining * forecast.cost_rate)
        rough_rates[is_deciding] = np.inf
        indices = np.flatnonzero(is_deciding | is_paused & (remaining <= max_remaining))
        indices = indices[np.argsort(-rough_rates[indices], kind="stable")[:SHORTLIST_SIZE]]
        if not len(indices):
            return Priorities(indices, np.empty(0), np.empty(0))

        # Similar trials must not all run to the end. Each is therefore conditioned on the running
        # ones, except that the deciding trial ignores those that are behind it.
        merits = self.compute_log_gain(forecast._replace(std=np.ones_like(forecast.std)))
        running = np.flatnonzero(self._is_live & ~is_paused & ~is_deciding & (progress > 0))
        running = running[np.argsort(-merits[running], kind="stable")[:MAX_PENDING_TRIALS]]
        noise = (lengths[running] / progress[running]) ** _PENDING_NOISE_EXPONENT - 1
        is_conditioned = is_paused[indices] | (merits[running, None] > merits[indices])
        pending = PendingTrials(forecast.inputs.select(running), noise)
        shortlist = self.predict(forecast.inputs.select(indices), pending, is_conditioned)
        start_costs = resume_cost * is_paused[indices]
        log_rates = self.compute_log_rates(shortlist, progress[indices], start_costs)
        front = self._extend_front(forecast.mean[self._is_expected])
        margins = _compute_margin(FrontGain(front, self._reference, self._tilts), shortlist)
        return Priorities(rows[indices], log_rates, margins)

    def predict(
        self,
        inputs: CurveInputs,
        pending: PendingTrials | None = None,
        is_conditioned: np.ndarray | None = None,
    ) -> Forecast:
        """Return the forecast of all outputs; see `CurveEnsemble.predict_final`."""
        count, bounds = len(inputs.x), self.history.objectives.lower_bounds
        means, stds = [], []
        log_feasibility, margin = np.zeros(count), np.full(count, np.inf)
        for index, ensemble in self._ensembles.outcomes.items():
            warp, is_objective = self.data.warps[index], index in self.objectives
            mean, std = ensemble.predict_final(
                inputs, pending if is_objective else None, is_conditioned
            )
            scores = np.where(inputs.trial < 0, np.nan, self.history["scores"][inputs.trial, index])
            is_known = np.isfinite(scores)
            if self.data.datasets.outcomes[index].improves:
                is_known &= self.data.is_finished[inputs.trial]
            elif is_objective and len(self.objectives) > 1:
                mean, std = mean - _CONSTANT_OBJECTIVE_PESSIMISM * std, np.full(count, _EXACT_STD)
            mean[is_known], std[is_known] = warp(scores[is_known]), _EXACT_STD
            if is_objective:
                means.append(mean)
                stds.append(std)
                continue
            z = (mean - warp(bounds[index])) / std
            z[is_known] = np.where(scores[is_known] >= bounds[index], 1, -1) / _EXACT_STD
            log_feasibility += log_ndtr(z)
            margin = np.minimum(margin, z)
        if self._ensembles.success is not None:
            mean, std = self._ensembles.success.predict_final(inputs)
            # A crash gives no score, so the objectives' uncertainty there never shrinks.
            log_feasibility += log_ndtr(mean / std) - _CRASH_PENALTY * (mean < 0)
        cost_rate = np.ones(count)
        if self._ensembles.cost is not None:
            cost_rate = np.exp(self._ensembles.cost.predict_final(inputs)[0])
        return Forecast(
            inputs, np.array(means).T, np.array(stds).T, log_feasibility, margin, cost_rate
        )

    def _find_achieved_front(self) -> np.ndarray:
        """Return the non-dominated warped scores that the search has already secured."""
        history = self.history
        is_valid = history.valid_mask
        if history.objectives.scope == "all":
            is_feasible = history.objectives.is_feasible(history["scores"])
            is_valid = is_valid | history.live_mask & is_feasible & history.candidate_mask
        scores = history["scores"][is_valid][:, self.objectives]
        scores = np.unique(scores[is_non_dominated(scores)], axis=0)[:_MAX_FRONT_SIZE]
        warps = [self.data.warps[k] for k in self.objectives]
        return np.column_stack([warp(column) for warp, column in zip(warps, scores.T, strict=True)])

    def _infer_reference(self, front: np.ndarray) -> np.ndarray:
        data = self.data
        if self._reference_point is not None:
            point = np.array(self._reference_point)
            return np.array([data.warps[k](point[k]) for k in self.objectives])
        scores = [data.datasets.outcomes[k].y for k in self.objectives]
        worst = np.minimum([y.min() for y in scores], front.min(0, initial=np.inf))
        return worst - _REFERENCE_MARGIN * self._compute_score_ranges()

    def _compute_score_ranges(self) -> np.ndarray:
        return np.array([np.ptp(self.data.datasets.outcomes[k].y) or 1.0 for k in self.objectives])

    def _get_lengths(self, inputs: CurveInputs, progress: np.ndarray) -> np.ndarray:
        """Return the predicted lengths, which always leave some training to do."""
        max_length = self.data.length_model.max_length
        lengths = max_length * np.exp(inputs.log_length)
        return np.maximum(lengths, progress + MIN_START_COST * max_length)

    def compute_log_gain(self, forecast: Forecast) -> np.ndarray:
        return self.gain.compute_log_gain(forecast.mean, forecast.std) + forecast.log_feasibility

    def compute_log_rates(
        self, forecast: Forecast, progress: np.ndarray, start_cost: np.ndarray | float
    ) -> np.ndarray:
        """Return the log gain per cost of each trial's best plan; see `gain_rate`."""
        datasets = self.data.datasets.outcomes
        lengths = self._get_lengths(forecast.inputs, progress)[:, None]
        first_fraction = datasets[self.objectives[0]].first_fraction
        first_stage = first_fraction * self.data.length_model.max_length
        stages = np.maximum(DECISION_RATIO * progress, first_stage)[:, None] * _STAGE_MULTIPLES
        stages = np.minimum(stages, lengths)
        shares = [
            self._ensembles.outcomes[k].compute_explained_variance(
                forecast.inputs, stages / lengths
            )
            for k in self.objectives
            if datasets[k].improves
        ]
        explained = np.mean(shares, 0) if shares else np.zeros_like(stages)
        explained = _EXPLAINED_SCALE * explained.clip(0) ** _EXPLAINED_EXPONENT
        rate = forecast.cost_rate[:, None]
        stage_cost = rate * (stages - (progress - start_cost)[:, None])
        factor = compute_log_rate_factor(
            _compute_margin(self.gain, forecast), explained, stage_cost, rate * (lengths - stages)
        )
        return self.compute_log_gain(forecast) + factor


def _compute_margin(gain: FrontGain, forecast: Forecast) -> np.ndarray:
    return np.minimum(gain.compute_margin(forecast.mean, forecast.std), forecast.feasibility_margin)
