"""Convert a history to the datasets of the ensembles, and define their input columns.

Shapes: `N` trials, `Q` outcomes (the objectives, then the constrained metrics), `D` input columns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from kendo_tune.gp import warping
from kendo_tune.gp.dataset import Dataset, build_quadratic_mean, subsample_indices
from kendo_tune.gp.kernel_set import MAX_FIT_OBSERVATIONS
from kendo_tune.gp.trend import Trend
from kendo_tune.gp.warp_selection import select_log_gap_scale
from kendo_tune.models.learning_curve import LearningCurveModel
from kendo_tune.models.presets import ModelConfig, Preset
from kendo_tune.models.subsampling import MAX_TRAINING_POINTS, select_training_rows
from kendo_tune.space.encoding import Encoding
from kendo_tune.space.search_space import SearchSpace
from kendo_tune.trials.history import History, Status
from kendo_tune.trials.pareto import rank_trials

# The fraction of a predicted final score's std that counts as independent noise. The rest varies
# smoothly with the config, and the fidelity gap column models it.
_PREDICTION_NOISE_FRACTION = 0.15
_MAX_PREDICTION_STD = 3  # in warped units; the warp's outer segments can be very steep
_MAX_LOG_COST_DEVIATION = 5.0  # from the median, so that one outlier cannot dominate the penalty
_MIN_TIE_COUNT, _MIN_TIE_FRACTION = 10, 0.25  # of the scores, for equal ones to be discounted
_WARP_SELECTION_INTERVAL, _MAX_WARP_RESULTS = 8, 64  # results between selections, and in the last
_MIN_LABELS_PER_CLASS = 8  # successes or failures that subsampling keeps
MAX_FAILURE_LABEL_VARIANCE = 2.0  # reached when retries succeed at least as often as they fail

T = TypeVar("T")
U = TypeVar("U")
OutputKey = int | Literal["success", "cost"]  # an outcome index, or a field of `ModelOutputs`


@dataclass(frozen=True)
class ModelOutputs(Generic[T]):
    """One value, such as a dataset or an ensemble, for each modelled output."""

    outcomes: dict[int, T]  # by outcome index; outcomes without any score are absent
    success: T | None = None  # whether a trial succeeds; None until one has failed
    cost: T | None = None  # the log cost of a full trial; None if no cost is known

    def __len__(self) -> int:
        return len(list(self.items()))

    def items(self) -> Iterator[tuple[OutputKey, T]]:
        yield from self.outcomes.items()
        if self.success is not None:
            yield "success", self.success
        if self.cost is not None:
            yield "cost", self.cost

    def map_items(self, function: Callable[[OutputKey, T], U]) -> ModelOutputs[U]:
        return ModelOutputs(
            {index: function(index, value) for index, value in self.outcomes.items()},
            None if self.success is None else function("success", self.success),
            None if self.cost is None else function("cost", self.cost),
        )


@dataclass(frozen=True)
class TrainingData:
    datasets: ModelOutputs[Dataset]
    warps: dict[int, warping.Warp]  # by outcome index
    scores: np.ndarray  # (N, Q) observed or predicted final scores
    ranked_rows: np.ndarray  # the rows that have a score, best first
    rows: dict[int, np.ndarray]  # by outcome index, the history row of each observation

    def is_informative(self, objective_count: int) -> bool:
        """Return whether every objective has data, and any output other than the cost varies."""
        has_variation = any(
            len(dataset.y) > 2 and dataset.y.std() > 0
            for key, dataset in self.datasets.items()
            if key != "cost"
        )
        return has_variation and all(k in self.datasets.outcomes for k in range(objective_count))


class InputColumns(NamedTuple):
    """The column layout of the `(n, D)` model inputs."""

    features: np.ndarray  # (n, D - 1), from `Encoding.to_features`
    fidelity_gap: np.ndarray  # (n,), see `FinalScorePrediction`

    @classmethod
    def from_matrix(cls, x: np.ndarray) -> InputColumns:
        return cls(features=x[:, :-1], fidelity_gap=x[:, -1])

    def to_matrix(self) -> np.ndarray:
        return np.column_stack(self)


def build_inputs(
    space: SearchSpace, points: np.ndarray, fidelity_gap: np.ndarray | float = 0.0
) -> np.ndarray:
    """Return the `(n, D)` model inputs of `points`."""
    features = space.encoding.to_features(points)
    return InputColumns(features, np.full(len(points), fidelity_gap)).to_matrix()


def attach_prior_mean(
    dataset: Dataset, space: SearchSpace, config: ModelConfig, *, is_objective: bool
) -> Dataset:
    """Return `dataset` with the constant mean, quadratic mean and trend that `config` enables."""
    quadratic_mean, trend = _build_mean_components(space.encoding)
    use_quadratic_mean = config.use_quadratic_mean and is_objective
    return dataset._replace(
        learn_mean=config.learn_mean,
        quadratic_mean=quadratic_mean if use_quadratic_mean else None,
        trend=trend if config.use_trend else None,
    )


@lru_cache(4)
def _build_mean_components(encoding: Encoding) -> tuple[Tensor, Trend | None]:
    is_ordered, is_magnitude = InputColumns(
        features=np.stack([~encoding.unordered_columns, encoding.magnitude_columns]),
        fidelity_gap=np.array([False, False]),
    ).to_matrix()
    trend = Trend.from_columns(is_ordered, is_magnitude, encoding.tied_columns)
    return build_quadratic_mean(is_ordered), trend


def build_training_data(
    history: History,
    preset: Preset,
    select_rows: Callable[[int, np.ndarray], np.ndarray] | None = None,
    fixed_warps: Mapping[int, warping.Warp] | None = None,
) -> TrainingData:
    """Return the datasets of the current results.

    Args:
        select_rows: Maps an outcome index and its rows, best first, to the rows to train on.
        fixed_warps: By outcome index, warps to use instead of fitting new ones.
    """
    objectives, space, config = history.objectives, history.space, preset.model
    curve_model = LearningCurveModel(history)
    predictions = [curve_model.predict(index) for index in range(len(objectives.outcomes))]
    scores = np.column_stack([prediction.value for prediction in predictions])
    ranked_rows = rank_trials(scores, objectives)

    datasets, warps, training_rows = {}, {}, {}
    for index, prediction in enumerate(predictions):
        rows = ranked_rows[np.isfinite(scores[ranked_rows, index])]
        if select_rows is not None:
            rows = select_rows(index, rows)
        elif preset.is_learning:  # a global model needs a sample that is independent of the scores
            rows = np.sort(rows)[subsample_indices(len(rows), MAX_FIT_OBSERVATIONS)]
        else:
            rows = config.select_training_rows(history, rows)
        if not len(rows):
            continue
        y = scores[rows, index]
        is_objective = index < objectives.objective_count
        if fixed_warps and index in fixed_warps:
            warp = fixed_warps[index]
        elif is_objective and objectives.objective_count == 1:
            warp = config.fit_warp(y)
        elif is_objective and config.gap_warp_scales:
            warp = warping.fit_log_gap_warp(y, _select_gap_warp_scale(history, index, config))
        elif is_objective:
            warp = config.fit_multi_objective_warp(y)
        else:
            warp = warping.fit_threshold_warp(y, objectives.lower_bounds[index])
        std = (warp(prediction.high[rows]) - warp(prediction.low[rows])) / 2
        extra_noise = (_PREDICTION_NOISE_FRACTION * std.clip(0, _MAX_PREDICTION_STD)) ** 2
        if config.tie_variance and is_objective:
            extra_noise += config.tie_variance * _count_dominant_ties(history["point"][rows], y)
        x = build_inputs(space, history["point"][rows], prediction.fidelity_gap[rows])
        dataset = Dataset.from_arrays(x, warp(y), extra_noise)
        warps[index], training_rows[index] = warp, rows
        datasets[index] = attach_prior_mean(dataset, space, config, is_objective=is_objective)
    success = _build_success_dataset(history, ranked_rows)
    cost = _build_cost_dataset(history, config)
    outputs = ModelOutputs(datasets, success, cost)
    return TrainingData(outputs, warps, scores, ranked_rows, training_rows)


def _select_gap_warp_scale(history: History, outcome_index: int, config: ModelConfig) -> float:
    """Select on a prefix of the results that seldom changes, so that no state must be saved."""
    scores, space = history["scores"][:, outcome_index], history.space
    rows = np.flatnonzero(history.complete_mask & np.isfinite(scores))[:_MAX_WARP_RESULTS]
    rows = rows[: len(rows) - len(rows) % _WARP_SELECTION_INTERVAL]
    if len(np.unique(scores[rows])) < _WARP_SELECTION_INTERVAL:
        return config.gap_warp_scales[0]
    results = tuple(
        np.column_stack([build_inputs(space, history["point"][rows]), scores[rows]]).flat
    )
    return _compare_gap_warps(space.encoding, results, config)


@lru_cache(16)
def _compare_gap_warps(
    encoding: Encoding, results: tuple[float, ...], config: ModelConfig
) -> float:
    """Return the best scale, given each result's inputs and score in one flat, hashable tuple."""
    table = np.reshape(results, (-1, len(encoding.unordered_columns) + 2))
    data = Dataset.from_arrays(table[:, :-1], table[:, -1])
    data = data._replace(trend=_build_mean_components(encoding)[1])
    priors = config.build_priors(
        encoding.unordered_columns, len(encoding.sizes), has_fidelity_gap=True
    )
    return select_log_gap_scale(data, priors, config.gap_warp_scales)


def _count_dominant_ties(points: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the size of each score's group of equal scores if it is to be discounted, else 0.

    Many configs that differ in every parameter but share one score, between better and worse ones,
    suggest a value that did not depend on the config, such as a default. Noise variance in
    proportion to the group's size gives it the weight of one observation. The worst and the best
    score are exempt, since metrics saturate there.
    """
    _, groups, counts = np.unique(y, return_inverse=True, return_counts=True)
    counts[[0, -1]] = 0
    counts[counts < max(_MIN_TIE_COUNT, _MIN_TIE_FRACTION * len(y))] = 0
    for group in np.flatnonzero(counts):
        for values in points.T[~np.isnan(points).any(0)]:
            # If the group shares few values of a parameter, that parameter explains the tie.
            max_distinct_count = min(counts[group], len(np.unique(values)))
            if len(np.unique(values[groups == group])) <= max_distinct_count / 2:
                counts[group] = 0
    return counts[groups]


def _build_cost_dataset(history: History, config: ModelConfig) -> Dataset | None:
    """Return the centred log cost of full trials, or None if no complete trial has a cost."""
    cost, progress = history["cost"], history["progress"]
    is_usable = np.isfinite(cost) & (cost > 0)
    if not is_usable.any():
        return None
    is_complete = history.complete_mask
    is_usable &= is_complete | ((progress > 0) & (history["status"] == Status.STOPPED))
    rows = np.flatnonzero(is_usable)
    if not is_complete[rows].any():
        return None
    rows = rows[subsample_indices(len(rows), MAX_TRAINING_POINTS // 2)]
    log_cost, is_full, progress = np.log(cost[rows]), is_complete[rows], progress[rows]
    if config.extrapolate_accrued_cost and is_full.any() and not is_full.all():
        # A cost that accrues with progress (time, unlike model size) is scaled to the median full
        # length. It counts as accruing if stopped trials show over half of the implied saving.
        full_progress = np.maximum(np.median(progress[is_full]), progress[~is_full])
        log_ratios = np.log(full_progress / progress[~is_full])
        if log_cost[is_full].mean() - log_cost[~is_full].mean() > log_ratios.mean() / 2:
            log_cost[~is_full] += log_ratios
    y = (log_cost - np.median(log_cost)).clip(-_MAX_LOG_COST_DEVIATION, _MAX_LOG_COST_DEVIATION)
    dataset = Dataset.from_arrays(build_inputs(history.space, history["point"][rows]), y)
    return attach_prior_mean(dataset, history.space, config, is_objective=False)


def _build_success_dataset(history: History, ranked_rows: np.ndarray) -> Dataset | None:
    """Label successful trials 1 and failed ones -1, or return None if no trial has failed."""
    failed, retry_of = history.failed_mask, history["retry_of"]
    is_retry = retry_of >= 0
    succeeded = ~failed & np.isin(history["status"], (Status.FINISHED, Status.STOPPED))
    # A crash whose retry succeeded was transient, and is no evidence against the config.
    failed[retry_of[succeeded & is_retry]] = False
    if not failed.any():
        return None
    success_rows = ranked_rows[succeeded[ranked_rows]]
    failure_rows = np.flatnonzero(failed)[::-1]
    # Subsample both classes by the same fraction to preserve the failure rate.
    fraction = min(1, MAX_TRAINING_POINTS / (len(success_rows) + len(failure_rows)))
    subsets = []
    for class_rows in (success_rows, failure_rows):
        max_count = max(_MIN_LABELS_PER_CLASS, int(fraction * len(class_rows)))
        subsets.append(select_training_rows(history, class_rows, max_count))
    rows = np.concatenate(subsets)
    y = np.where(failed[rows], -1.0, 1.0)
    # The more retries succeed, the noisier a failure is as a label for its neighbourhood.
    retry_success_odds = (is_retry & succeeded).sum() / (1 + (is_retry & failed).sum())
    failure_variance = MAX_FAILURE_LABEL_VARIANCE * min(retry_success_odds, 1)
    extra_noise = np.where(failed[rows], failure_variance, 0.0)
    return Dataset.from_arrays(build_inputs(history.space, history["point"][rows]), y, extra_noise)
