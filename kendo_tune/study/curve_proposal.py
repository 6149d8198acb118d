"""Find the new config of highest expected gain per training under the learning-curve model."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from kendo_tune.gp.curve_ensemble import PendingTrials
from kendo_tune.space.sampler import Sampler
from kendo_tune.study.curve_acquisition import (
    MAX_PENDING_TRIALS,
    MIN_START_COST,
    SHORTLIST_SIZE,
    CurveAcquisition,
    Forecast,
)
from kendo_tune.trials.history import Status
from kendo_tune.trials.pareto import is_non_dominated

_GLOBAL_CANDIDATE_COUNT, _LOCAL_CANDIDATE_COUNT = 96, 96
_LOCAL_CENTRE_COUNT, _LOCAL_RADIUS_RANGE = 7, (0.05, 0.5)
_REFINEMENT_RADIUS_RANGES = ((0.1, 0.7), (0.05, 0.5))  # of each round of local search
_REFINEMENT_CENTRE_COUNT = 2
_MIN_RANDOM_FEASIBILITY = 0.3  # the probability that a random suggestion must reach
_PLATEAU_RANDOM_PROBABILITY = 0.8
_PENDING_NOISE = 0.15  # of a running trial's final score, relative to its variance
# Exploration fades over the last trials of a search, which leave no time to use what it finds.
_EXPLOITATION_TRIAL_COUNT = 20


class _Exploration(NamedTuple):
    std_factor: float = 0.92  # multiplies the standard deviation of new configs
    min_gain: float = 0.0  # on the warped scale, in addition to that of `CurveAcquisition`
    random_probability: float = 0.0


_NO_EXPLORATION = _Exploration()
_SINGLE_OBJECTIVE_EXPLORATION = _Exploration(0.92, 0.45, 0.07)
_FRONT_EXPLORATION = _Exploration(1.1, 0.45, 0.2)


class CurveProposer:
    def __init__(
        self, acquisition: CurveAcquisition, sampler: Sampler, rng: np.random.Generator
    ) -> None:
        self._acquisition, self._sampler, self._rng = acquisition, sampler, rng
        self._history, self._data = acquisition.history, acquisition.data
        # The ends of a front are often on the bounds, such as the smallest model.
        self._clip = len(acquisition.objectives) > 1

    def compute_best_rate(self, start_cost: float) -> float:
        """Return the log rate of the best untried config in a sample."""
        _, log_rates = self._rank_configs(self._sample_candidates(), _NO_EXPLORATION, start_cost)
        return float(log_rates.max(initial=-math.inf))

    def propose_point(self, remaining_trials: float) -> np.ndarray | None:
        """Return the best config or, at times, a random one that is likely to be feasible.

        Most are random on a plateau, such as chance-level loss, whose small differences the model
        would otherwise refine indefinitely.
        """
        sampler, rng, tried_keys = self._sampler, self._rng, self._history.tried_keys
        exploration = self._select_exploration(remaining_trials)
        if rng.random() < exploration.random_probability:
            points = sampler.sample_global(_GLOBAL_CANDIDATE_COUNT, rng)
            points = sampler.filter_candidates(points, tried_keys)
            if len(points):
                forecast = self._acquisition.predict(self._data.build_inputs(points))
                points = points[forecast.log_feasibility > math.log(_MIN_RANDOM_FEASIBILITY)]
            if len(points):
                return points[0]
        best, _ = self._rank_configs(self._sample_candidates(), exploration)
        for radius_range in _REFINEMENT_RADIUS_RANGES if len(best) else ():
            local = sampler.sample_local(
                best[:_REFINEMENT_CENTRE_COUNT],
                _LOCAL_CANDIDATE_COUNT,
                radius_range,
                rng,
                clip=self._clip,
            )
            candidates = sampler.filter_candidates(
                np.concatenate([best[:_REFINEMENT_CENTRE_COUNT], local]), tried_keys
            )
            best, _ = self._rank_configs(candidates, exploration)
        return best[0] if len(best) else None

    def _select_exploration(self, remaining_trials: float) -> _Exploration:
        is_front = len(self._acquisition.objectives) > 1
        exploration = _FRONT_EXPLORATION if is_front else _SINGLE_OBJECTIVE_EXPLORATION
        if self._data.is_plateau:
            exploration = exploration._replace(random_probability=_PLATEAU_RANDOM_PROBABILITY)
        weight = min(max(remaining_trials, 0) / _EXPLOITATION_TRIAL_COUNT, 1)
        return _Exploration(
            *(
                low + weight * (high - low)
                for low, high in zip(_NO_EXPLORATION, exploration, strict=True)
            )
        )

    def _sample_candidates(self) -> np.ndarray:
        sampler, rng = self._sampler, self._rng
        candidates = sampler.sample_global(_GLOBAL_CANDIDATE_COUNT, rng)
        if len(self._acquisition.rows):
            centres = self._history["point"][self._acquisition.rows[self._select_centres()]]
            local = sampler.sample_local(
                centres, _LOCAL_CANDIDATE_COUNT, _LOCAL_RADIUS_RANGE, rng, clip=self._clip
            )
            candidates = np.concatenate([candidates, local])
        return sampler.filter_candidates(candidates, self._history.tried_keys)

    def _rank_configs(
        self,
        points: np.ndarray,
        exploration: _Exploration,
        start_cost: float = 0.0,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a shortlist of `points` and their log rates, best first."""
        if not len(points):
            return points, np.empty(0)
        history, inputs = self._history, self._data.build_inputs(points)
        running = np.flatnonzero(history["status"] == Status.RUNNING)[-MAX_PENDING_TRIALS:]
        running_inputs = self._data.build_inputs(history["point"][running], running)
        forecast = self._acquisition.predict(
            inputs, PendingTrials(running_inputs, np.full(len(running), _PENDING_NOISE))
        )
        forecast = forecast._replace(
            mean=forecast.mean - exploration.min_gain * self._acquisition.improves,
            std=exploration.std_factor * forecast.std,
        )
        # A short config looks cheap, but the model cannot yet know how much it gives up.
        length_correction = inputs.log_length / 2
        rough_rates = self._acquisition.compute_log_gain(forecast) - np.log(forecast.cost_rate)
        best = np.argsort(length_correction - rough_rates, kind="stable")[:SHORTLIST_SIZE]
        shortlist = Forecast(inputs.select(best), *(field[best] for field in forecast[1:]))
        start_cost += MIN_START_COST * self._data.length_model.max_length
        log_rates = self._acquisition.compute_log_rates(shortlist, np.zeros(len(best)), start_cost)
        log_rates += length_correction[best] - length_correction[best].mean()
        order = np.argsort(-log_rates, kind="stable")
        return points[best[order]], log_rates[order]

    def _select_centres(self) -> np.ndarray:
        """Return the indices of the trials around which local candidates are sampled."""
        forecast = self._acquisition.forecast
        margins = self._acquisition.gain.compute_margin(forecast.mean, np.ones_like(forecast.std))
        order = np.lexsort([-margins, np.maximum(-forecast.feasibility_margin, 0)])
        front_size = is_non_dominated(forecast.mean[self._acquisition.is_feasible]).sum()
        return order[: max(_LOCAL_CENTRE_COUNT, front_size)]
