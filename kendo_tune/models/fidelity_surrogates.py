"""Keep the multi-fidelity GP of each outcome, and a model of cost, up to date with a history."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from kendo_tune.gp.fidelity_posterior import (
    FidelityDataset,
    FidelityPosterior,
    fit_fidelity_gp,
    interpolate_levels,
)
from kendo_tune.gp.trend import MeanFunction
from kendo_tune.models.learning_curve import LearningCurveModel
from kendo_tune.models.subsampling import MAX_TRAINING_POINTS, select_training_rows
from kendo_tune.models.training_data import InputColumns
from kendo_tune.space.fidelity import Fidelity
from kendo_tune.trials.history import History, Status
from kendo_tune.trials.pareto import rank_trials

_MAX_PENDING_POINTS = 64
_MIN_RESULTS = 3  # of each outcome
_REFIT_GROWTH, _MAX_REFIT_INTERVAL = 0.2, 32  # of the result count of any level
_MAX_COST_OBSERVATIONS = 512
# Prior standard deviations of the log cost: noise, the weight of a column, of the gap, of a level.
_COST_NOISE_STD, _COLUMN_STD, _GAP_STD, _LEVEL_STD = 0.4, 0.7, 1.5, 0.3
_MAX_PRIOR_COST_RATIO = 100


@dataclass
class FidelityFitState:
    """What an exact restore needs besides the history."""

    fits: dict[int, np.ndarray] = field(default_factory=dict)  # by outcome index
    level_counts: dict[int, list[int]] = field(default_factory=dict)  # the results in each fit

    def update(self, other: FidelityFitState) -> None:
        self.fits, self.level_counts = dict(other.fits), dict(other.level_counts)


class FidelitySurrogates:
    """`hints[s][k]` predicts objective `k`, from a related run or from the user's prior."""

    def __init__(
        self,
        history: History,
        fidelity: Fidelity,
        hints: Sequence[Sequence[MeanFunction]],
        state: FidelityFitState,
    ) -> None:
        self._history, self.fidelity, self._hints = history, fidelity, hints
        self._encoding = encoding = history.space.encoding
        self._is_kept = encoding.column_parameters != fidelity.index
        self.column_parameters = encoding.column_parameters[self._is_kept]
        self._state = state

    def build_features(self, points: np.ndarray) -> np.ndarray:
        """Return the `(n, D)` features of all parameters except the fidelity."""
        return self._encoding.to_features(points)[:, self._is_kept]

    def build_hints(self, points: np.ndarray, outcome_index: int) -> np.ndarray:
        functions = [hints[outcome_index] for hints in self._hints if outcome_index < len(hints)]
        if not (functions and len(points)):
            return np.empty((len(points), len(functions)))
        points = points.copy()
        points[:, self.fidelity.index] = self.fidelity.target
        columns = InputColumns(self._encoding.to_features(points), np.zeros(len(points)))
        x = torch.from_numpy(columns.to_matrix())
        return np.column_stack([function.predict_mean(x).numpy() for function in functions])

    def build_posteriors(self) -> list[FidelityPosterior] | None:
        """Return each outcome's posterior, refitted if due; None while one has too few results."""
        history, fidelity = self._history, self.fidelity
        points, gaps = history["point"], fidelity.compute_gaps(history["point"])
        curve_model, outcome_count = LearningCurveModel(history), len(history.objectives.outcomes)
        forecasts = [curve_model.predict(index) for index in range(outcome_count)]
        scores = np.column_stack([forecast.value for forecast in forecasts])
        scores[np.isnan(gaps)] = np.nan
        if np.isfinite(scores).sum(0).min() < _MIN_RESULTS:
            return None
        levels = interpolate_levels(np.nan_to_num(gaps), fidelity.level_gaps).argmax(1)
        ranked_rows = rank_trials(scores, history.objectives)
        # A trial that failed without a score, like a running one, must attract no other.
        is_pending = (history["status"] == Status.RUNNING) | ~np.isfinite(scores[:, 0])
        pending = np.flatnonzero(is_pending & np.isfinite(gaps))[-_MAX_PENDING_POINTS:]
        posteriors = []
        for index, forecast in enumerate(forecasts):
            rows = ranked_rows[np.isfinite(scores[ranked_rows, index])]
            level_counts = np.bincount(levels[rows], minlength=len(fidelity.level_gaps))
            rows = self._subsample_levels(rows, levels)
            data = FidelityDataset(
                self.build_features(points[rows]),
                gaps[rows],
                scores[rows, index],
                (forecast.high - forecast.low)[rows] / 2,
                self.build_hints(points[rows], index),
                fidelity.level_gaps,
                ~self._encoding.unordered_columns[self._is_kept],
            )
            self._refit_outcome(index, data, level_counts)
            x, hints = (
                self.build_features(points[pending]),
                self.build_hints(points[pending], index),
            )
            fit = self._state.fits[index]
            posteriors.append(FidelityPosterior(data, fit, (x, gaps[pending], hints)))
        return posteriors

    def _subsample_levels(self, ranked_rows: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Select rows within each level, since the scores of different levels do not compare."""
        groups = [ranked_rows[levels[ranked_rows] == level] for level in np.unique(levels)]
        selected: list[int] = []
        for index, rows in enumerate(sorted(groups, key=len)):
            max_count = (MAX_TRAINING_POINTS - len(selected)) // (len(groups) - index)
            selected.extend(select_training_rows(self._history, rows, max_count))
        return np.sort(selected)

    def _refit_outcome(self, index: int, data: FidelityDataset, level_counts: np.ndarray) -> None:
        state = self._state
        counts = np.array(state.level_counts.get(index, []))
        intervals = np.clip(np.floor(_REFIT_GROWTH * counts), 1, _MAX_REFIT_INTERVAL)
        if len(counts) != len(level_counts) or (level_counts - counts >= intervals).any():
            state.fits[index] = fit_fidelity_gp(data, state.fits.get(index))
            state.level_counts[index] = level_counts.tolist()

    def fit_cost_model(self) -> CostModel:
        history = self._history
        gaps = self.fidelity.compute_gaps(history["point"])
        is_usable = history.complete_mask & (history["cost"] > 0) & np.isfinite(gaps)
        rows = np.flatnonzero(is_usable)[-_MAX_COST_OBSERVATIONS:]
        x = self.build_features(history["point"][rows])
        return CostModel(self.fidelity, x, gaps[rows], history["cost"][rows])


class CostModel:
    """Ridge regression of the log cost. Without data, cost is proportional to the fidelity."""

    def __init__(
        self, fidelity: Fidelity, x: np.ndarray, gaps: np.ndarray, costs: np.ndarray
    ) -> None:
        self._level_gaps = fidelity.level_gaps
        self._prior_slope = -math.log(min(fidelity.ratio, _MAX_PRIOR_COST_RATIO))
        design, y = self._build_design(x, gaps), np.log(costs) - self._prior_slope * gaps
        design_mean, y_mean = design.sum(0) / max(len(y), 1), y.sum() / max(len(y), 1)
        design = design - design_mean
        gram = design.T @ design + _COST_NOISE_STD**2 * np.eye(design.shape[1])
        self._weights = np.linalg.solve(gram, design.T @ (y - y_mean))
        self._intercept = y_mean - design_mean @ self._weights

    def predict_log_cost(self, x: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        log_cost = self._build_design(x, gaps) @ self._weights + self._prior_slope * gaps
        return log_cost + self._intercept

    def _build_design(self, x: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        level_weights = interpolate_levels(gaps, self._level_gaps)
        return np.column_stack([_COLUMN_STD * x, _GAP_STD * gaps, _LEVEL_STD * level_weights])
