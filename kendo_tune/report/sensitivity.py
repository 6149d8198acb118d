"""How an objective responds to each parameter in the region worth searching.

That region is given by *anchors*, the best trials' points, and by a *cutoff*, the gap to the best
score beyond which all scores count as equally bad. As in PED-ANOVA (Watanabe et al., 2023), the
differences among bad configs then have no influence.

Shapes: `P` parameters, `A` anchors, `S` posterior sample paths, `q` points.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import binom, rankdata

from kendo_tune.execution import LocalExecutor, isolate_torch
from kendo_tune.gp.paths import Paths
from kendo_tune.models.curve_surrogates import CurveSurrogates
from kendo_tune.models.exploded_trials import CurveSummary
from kendo_tune.models.learning_curve import LearningCurveModel
from kendo_tune.models.presets import get_preset
from kendo_tune.models.regression import EnsembleRegressor
from kendo_tune.models.subsampling import select_farthest_points
from kendo_tune.models.surrogates import build_kernel_set
from kendo_tune.models.training_data import build_inputs
from kendo_tune.space.fidelity import find_parameter_index
from kendo_tune.trials.history import History
from kendo_tune.trials.pareto import WORST_SCORE, is_non_dominated, rank_trials

MIN_TRIALS = 8  # results required to model an objective
_MAX_TRIALS = 256  # training points for a single objective; halved if there are several
_BEST_TRIAL_COUNT = 24  # best trials that are always among the training points
_PATH_COUNT = 40  # sample paths, divided among the members by weight
_FEATURE_COUNT = 256  # random Fourier features of a path
_GRID_SIZE = 17  # values of an ordered parameter on its effect curve
_ANCHOR_FRACTION, _MIN_ANCHORS, _MAX_ANCHORS = 0.2, 4, 24
_CUTOFF_QUANTILE, _CUTOFF_TRIAL_COUNT = 0.4, 16  # of the gaps of this many well-separated trials
_SATURATION = 2.0  # the limit of a compressed gap, in cutoffs
_SIGNIFICANCE_LEVEL = 0.05  # of the failures at one end of a range
_Z95 = 1.96


class Effect(NamedTuple):
    """The gap to the best score as one parameter varies and the others stay at the anchors."""

    grid: np.ndarray  # (q,) values of the parameter
    samples: np.ndarray  # (q, S) mean gap over the anchors
    # Mean squared regrets along the grid, of gaps that are clipped at the cutoff. A variance would
    # fall again as an optimum gets narrower. The posterior mean's entry precedes the paths'.
    main_regret: np.ndarray  # (1 + S,) of the mean over the anchors
    total_regret: np.ndarray  # (1 + S,) at one anchor, on average; includes interactions


class FinalScores(NamedTuple):
    """The arrays are `(N, Q)`; see `FinalScorePrediction`."""

    values: np.ndarray  # NaN for a failed trial, and for a repeat: its config's row has the mean
    fidelity_gaps: np.ndarray
    uses_configs: bool  # whether some forecasts depend on their trials' configs

    @classmethod
    def from_history(cls, history: History, *, use_configs: bool = True) -> FinalScores:
        model = LearningCurveModel(history)
        predictions = [model.predict(index) for index in range(len(history.objectives.outcomes))]
        values = np.column_stack([prediction.value for prediction in predictions])
        fidelity_gaps = np.column_stack([prediction.fidelity_gap for prediction in predictions])
        use_configs = use_configs and bool((fidelity_gaps > 0).any())
        if use_configs:
            with contextlib.suppress(np.linalg.LinAlgError, FloatingPointError):
                _refine_forecasts(history, values, fidelity_gaps > 0)
        is_final = history.complete_mask[:, None] & np.isfinite(history["scores"])
        values[is_final] = history.mean_scores[is_final]
        values[history.failed_mask | history.repeat_mask] = np.nan
        return cls(values, fidelity_gaps, use_configs)


def _refine_forecasts(history: History, values: np.ndarray, is_forecast: np.ndarray) -> None:
    """Replace the forecasts in `values` with those of the scheduler's learning-curve model.

    Unlike the regression on a trial's last report, it also uses the config and the diverged trials.
    On recorded trainings that gives more accurate importances; see `benchmarks.importance`.
    """
    models = CurveSurrogates(history, LocalExecutor()).update_models()
    if models is None:
        return
    data = models.data
    for index, ensemble in models.ensembles.outcomes.items():
        rows = np.flatnonzero(is_forecast[:, index])
        if len(rows) and data.datasets.outcomes[index].improves:
            mean, _ = ensemble.predict_final(data.build_inputs(history["point"][rows], rows))
            values[rows, index] = data.warps[index].inverse(mean)


class SensitivityModel:
    """The ensemble's posterior over one objective.

    Attributes:
        ranked_points: The points of the trials that have a score, best first.
        fidelity_index: That of the `fidelity` parameter, if any. Effects are at its upper bound.
        values: The observed or forecast final values that the model was fitted to.
        is_constant: Whether the objective, such as a size, is known from a trial's first report.
        is_forecast: Mask of the `values` that are forecasts.
    """

    def __init__(
        self, history: History, final_scores: FinalScores, outcome_index: int, *, is_global: bool
    ) -> None:
        """With `is_global`, describe the whole space instead of its best region."""
        self.space, objectives = history.space, history.objectives
        self.metric, self.sign, _ = objectives.outcomes[outcome_index]
        all_scores, fidelity_gaps, uses_configs = final_scores
        rows = rank_trials(all_scores, objectives)
        rows = rows[np.isfinite(all_scores[rows, outcome_index])]
        scores, self.ranked_points = all_scores[rows, outcome_index], history["point"][rows]
        self._failed_points = history["point"][history.failed_mask]
        x = build_inputs(self.space, self.ranked_points, fidelity_gaps[rows, outcome_index])
        self.best_score, gaps = scores.max(), scores.max() - scores
        self._max_gap = gaps.max()
        if is_global:
            self.cutoff, anchor_indices = self._max_gap, select_farthest_points(x, _MAX_ANCHORS, 1)
        else:
            front_scores = np.nan_to_num(
                all_scores[rows, : objectives.objective_count], nan=WORST_SCORE
            )
            self.cutoff = max(_compute_cutoff(x, gaps), gaps[is_non_dominated(front_scores)].max())
            anchor_count = max(round(_ANCHOR_FRACTION * len(rows)), _MIN_ANCHORS)
            anchor_indices = np.arange(min(anchor_count, _MAX_ANCHORS))
        self.anchors = self.ranked_points[anchor_indices]
        self.fidelity_index = find_parameter_index(self.space, objectives.fidelity)
        if self.fidelity_index is not None:
            self.anchors[:, self.fidelity_index] = self.space.parameters[self.fidelity_index].high
        self._limit = np.inf if is_global else _SATURATION * self.cutoff

        max_count = _MAX_TRIALS if objectives.objective_count == 1 else _MAX_TRIALS // 2
        indices = select_farthest_points(x, max_count, _BEST_TRIAL_COUNT)
        self.values = self.sign * scores[indices]
        first, _, last, has_several_reports = CurveSummary.from_history(history, outcome_index)
        self.is_constant = has_several_reports.any() and (first == last)[rows].all()
        self.is_forecast = ~(history.complete_mask[rows[indices]] | self.is_constant)
        config = get_preset("learn", "default").model
        if not is_global:
            config = replace(config, tail_warp_strengths=(0.0,))
        y = gaps[indices] / (1 + gaps[indices] / self._limit)
        kernel_set, rank_regressor = build_kernel_set(self.space, config), None
        if uses_configs and self.is_forecast.mean() > 0.5 and not is_global:
            # The few finished trials stand out from the forecasts, and a fit would explain them
            # with short lengthscales in arbitrary parameters. Take the hyperparameters from ranks.
            rank_regressor = EnsembleRegressor.fit(x[indices], rankdata(y), kernel_set, config)
        self.regressor = EnsembleRegressor.fit(x[indices], y, kernel_set, config, rank_regressor)
        rng, ensemble = np.random.default_rng(0), self.regressor.ensemble
        path_counts = np.rint(_PATH_COUNT * ensemble.weights.numpy()).astype(int).tolist()
        with isolate_torch():
            self._paths = [
                Paths.sample(member, path_count, _FEATURE_COUNT, rng)
                for member, path_count in zip(ensemble.members, path_counts, strict=True)
                if path_count > 1
            ]

    @property
    def rests_on_forecasts(self) -> bool:
        """Whether most values are forecasts, with too few final ones to calibrate them."""
        return bool(self.is_forecast.mean() > 0.5 and (~self.is_forecast).sum() < MIN_TRIALS)

    def to_values(self, gaps: np.ndarray | float) -> np.ndarray:
        """Convert gaps to the best score into the metric's units."""
        return self.sign * (self.best_score - np.asarray(gaps))

    def predict_leave_one_out(self) -> np.ndarray:
        """Return the `(3, n)` median and 95% interval of each of `values`, given the others."""
        mean, std = self.regressor.leave_one_out_prediction
        return self.to_values(self._expand_gaps(mean + _Z95 * np.outer([0, -1, 1], std)))

    def compute_log_jacobian(self) -> float:
        """Return the mean log slope of the compression at `values`."""
        return float(
            -2 * np.log1p((self.best_score - self.sign * self.values) / self._limit).mean()
        )

    @cached_property
    def effects(self) -> list[Effect]:
        return [self._compute_effect(index) for index in range(len(self.space.parameters))]

    def _compute_effect(self, index: int) -> Effect:
        # Keep the enclosing choices at the branch in which the parameter is active.
        fixed = np.full(len(self.space.parameters), np.nan)
        branch = self.space.parameters[index].branch
        while branch:
            parent_index, option_index = branch
            fixed[parent_index] = option_index
            branch = self.space.parameters[parent_index].branch
        grid, points = self._build_grid(index, fixed), []
        encoding, is_active = self.space.encoding, np.isfinite(self.anchors[:, index])
        anchors = self.anchors[is_active] if is_active.any() else self.anchors
        unit = np.where(np.isnan(anchors), self._default_unit, encoding.to_unit(anchors))
        for value in grid:
            fixed[index] = value
            points.append(encoding.from_unit(np.nan_to_num(unit, nan=0.5), fixed))
            points[-1][:, index] = value  # a define-by-run function may have replaced it
        paths = self._evaluate_paths(np.concatenate(points)).reshape(len(grid), len(unit), -1)
        gaps = self._expand_gaps(np.concatenate([paths.mean(2, keepdims=True), paths], 2))
        clipped = np.minimum(gaps, self.cutoff) / self.cutoff  # (q, A, 1 + S)
        weight = max(is_active.mean(), 1 / len(self.ranked_points))
        main, total = (np.square(g - g.min(0)).mean(0) for g in (clipped.mean(1), clipped))
        samples = self._expand_gaps(paths.mean(1))
        return Effect(grid, samples, weight * main, weight * total.mean(0))

    @cached_property
    def _default_unit(self) -> np.ndarray:
        """For each parameter, its unit coordinate in the best trial in which it is active."""
        unit = self.space.encoding.to_unit(self.ranked_points)
        return unit[np.isfinite(unit).argmax(0), np.arange(unit.shape[1])]

    def _build_grid(self, index: int, fixed: np.ndarray) -> np.ndarray:
        """Return values of a parameter, without the ends and options at which trials fail."""
        encoding, parameter = self.space.encoding, self.space.parameters[index]
        succeeded, failed = (
            points[np.isfinite(points[:, index]), index]
            for points in (self.ranked_points, self._failed_points)
        )
        if not len(succeeded):
            failed = failed[:0]
        if not parameter.ordered:
            return np.setdiff1d(np.arange(len(parameter.options)), np.setdiff1d(failed, succeeded))
        ends = np.full((2, len(self.space.parameters)), np.nan)
        if len(failed):
            ends[:, index] = (
                _find_usable_end(succeeded, failed, -1),
                _find_usable_end(succeeded, failed, 1),
            )
        unit_ends = np.where(np.isnan(ends), [[0], [1]], encoding.to_unit(ends)).clip(0, 1)
        unit = np.linspace(unit_ends[0], unit_ends[1], _GRID_SIZE)
        return np.unique([encoding.build_slice(row[None], fixed, index)[0, index] for row in unit])

    def _evaluate_paths(self, points: np.ndarray) -> np.ndarray:
        """Return the `(q, S)` compressed gaps of the sample paths at `points`."""
        with isolate_torch():
            x = torch.from_numpy(build_inputs(self.space, points))
            chunks = x.split(self.regressor.chunk_size)
            values = [torch.cat([paths(chunk) for paths in self._paths], 1) for chunk in chunks]
        return self.regressor.warp.inverse(torch.cat(values).numpy())

    def _expand_gaps(self, compressed: np.ndarray) -> np.ndarray:
        """Invert the compression, up to the largest gap that has occurred."""
        slopes = np.maximum(1 - compressed / self._limit, 1e-12)
        return np.minimum(compressed / slopes, self._max_gap)


def _find_usable_end(succeeded: np.ndarray, failed: np.ndarray, direction: int) -> float:
    """Return the value beyond which most trials fail, or NaN if their count may be chance.

    Args:
        succeeded: A parameter's values, with the best trial's first. That one is always usable.
        direction: 1 for the upper end, -1 for the lower one.
    """
    succeeded, failed = direction * succeeded, direction * failed
    ends = np.unique(succeeded[succeeded >= succeeded[0]])[::-1]
    success_counts, failure_counts = (
        len(values) - np.searchsorted(np.sort(values), ends, "right")
        for values in (succeeded, failed)
    )
    index = np.argmax(failure_counts - success_counts)
    count, rate = failure_counts[index], len(failed) / (len(failed) + len(succeeded))
    p_value = binom.sf(count - 1, count + success_counts[index], rate)
    return float(direction * ends[index]) if p_value <= _SIGNIFICANCE_LEVEL else np.nan


def _compute_cutoff(x: np.ndarray, gaps: np.ndarray) -> float:
    """Return a typical gap of well-separated trials; in a converged search most are near zero."""
    sample = gaps[select_farthest_points(x, _CUTOFF_TRIAL_COUNT, 1)]
    sample = sample[sample > 0] if sample.any() else gaps[gaps > 0]
    return float(np.quantile(sample, _CUTOFF_QUANTILE, method="lower")) if len(sample) else 1.0
