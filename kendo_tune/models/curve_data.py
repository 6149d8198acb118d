"""Convert a history to the datasets of the learning-curve model."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kendo_tune.gp import warping
from kendo_tune.gp.curve_posterior import CurveDataset, CurveInputs
from kendo_tune.models.training_data import ModelOutputs
from kendo_tune.models.trial_length import TrialLengthModel, fit_trial_length
from kendo_tune.space.search_space import SearchSpace
from kendo_tune.trials.history import LEVELS_PER_DOUBLING, NO_LEVEL, History, Status
from kendo_tune.trials.pareto import rank_trials

MIN_FRACTION = 1 / 60  # of training; earlier reports are neither modelled nor acted on
_MAX_FIRST_FRACTION = 0.5
# The observations of one dataset: a base count, and more for each running trial, up to a limit.
_BASE_OBSERVATIONS, _OBSERVATIONS_PER_RUNNING_TRIAL, _MAX_OBSERVATIONS = 104, 2, 232
_MIDDLE_LEVEL_OFFSET = 6  # a trial's middle observation is this many levels before its latest
_RECENT_TRIAL_COUNT = 8  # always selected, since they show where the search has just looked
_MIN_PRIORITY_FACTOR = 0.1  # a trial's rank is multiplied by a random factor from this to 1
_LENGTHSCALE_PER_ROOT_DIMENSION = 0.21  # geometric mean of the prior medians
_UNORDERED_LENGTHSCALE_FACTOR = 2.0
# A log-scaled parameter that spans more decades is expected to change the score faster.
_DECADE_EXPONENT, _DECADE_RANGE = 0.75, (1, 5)
_CONSTANT_OBJECTIVE_WARP_SCALE = 6.0  # see `fit_log_gap_warp`
# Scores tie within this fraction of the spread of the first trials' first scores.
_PLATEAU_TOLERANCE, _PLATEAU_SCALE_TRIAL_COUNT, _MIN_PLATEAU_TRIAL_COUNT = 0.005, 10, 5
_MAX_LOG_COST_DEVIATION = 3.0  # from the median, so that an outlier cannot dominate the priorities


@dataclass(frozen=True)
class CurveData:
    datasets: ModelOutputs[CurveDataset]  # "cost" is the centred log cost per unit of progress
    warps: dict[int, warping.Warp]  # by outcome index
    rows: np.ndarray  # the trials in the datasets
    length_model: TrialLengthModel
    is_finished: np.ndarray  # (N,) trained to the end without failing
    is_plateau: bool  # see `_detect_plateau`

    def build_inputs(self, points: np.ndarray, rows: np.ndarray | None = None) -> CurveInputs:
        """Return the inputs of the trials in `rows`, or by default of new configs."""
        return _build_inputs(self.length_model, points, rows)


class _Observations(NamedTuple):
    """Three observations of each of m trials: its first, a middle one and its latest."""

    fractions: np.ndarray  # (m, 3)
    scores: np.ndarray  # (m, 3, Q); NaN where there is none


def build_curve_data(
    history: History, max_t: float | None, required_row: int | None = None
) -> CurveData | None:
    """Return the datasets, or None while the results are too few to compare trials."""
    objectives, progress = history.objectives, history["progress"]
    is_failed = history.failed_mask
    has_data = is_failed | ~np.isnan(history["scores"]).all(1)
    if has_data.sum() < 2 or not history.curve_levels or not history.space.parameters:
        return None
    is_finished = history.complete_mask & ~is_failed
    length_model = fit_trial_length(history, is_finished, max_t)
    min_level = math.floor(LEVELS_PER_DOUBLING * math.log2(MIN_FRACTION * length_model.max_length))
    first_level = min(max(history.first_level, min_level), max(history.curve_levels))
    first_fraction = 2 ** (first_level / LEVELS_PER_DOUBLING) / length_model.max_length

    rows = _select_rows(history, has_data, first_level, required_row)
    inputs = _build_inputs(length_model, history["point"][rows], rows)
    lengths = length_model.max_length * np.exp(inputs.log_length)
    lengths = np.where(is_finished[rows], progress[rows], np.maximum(lengths, progress[rows]))
    observations = _collect_observations(history, rows, lengths, first_level)
    is_ordered, lengthscales = _describe_columns(history.space)

    def build_dataset(
        indices: np.ndarray, y: np.ndarray, fractions: np.ndarray | None = None
    ) -> CurveDataset:
        """Without `fractions`, `y` does not depend on progress."""
        return CurveDataset(
            inputs.select(indices),
            np.ones(len(y)) if fractions is None else fractions,
            y,
            is_ordered,
            lengthscales,
            min(first_fraction, _MAX_FIRST_FRACTION),
            improves=fractions is not None,
        )

    datasets, warps = {}, {}
    for index in range(len(objectives.outcomes)):
        scores = observations.scores[..., index].copy()
        is_finite = np.isfinite(scores)
        if not is_finite.any():
            continue
        is_constant = _is_constant_over_progress(scores, index >= objectives.objective_count)
        fractions = observations.fractions.copy()
        if is_constant:
            scores[:, :2] = np.nan
        else:
            _impute_diverged_scores(scores, fractions)
        indices, columns = np.nonzero(np.isfinite(scores))
        y = scores[indices, columns]
        if not len(y):
            continue
        if index >= objectives.objective_count:
            warp = warping.fit_threshold_warp(y, objectives.lower_bounds[index])
        elif is_constant and objectives.objective_count > 1:
            warp = warping.fit_log_gap_warp(y, _CONSTANT_OBJECTIVE_WARP_SCALE)
        else:
            warp = warping.fit_curve_warp(y)
        warps[index] = warp
        own_fractions = None if is_constant else fractions[indices, columns]
        datasets[index] = build_dataset(indices, warp(y), own_fractions)
    if not any(k < objectives.objective_count and np.ptp(d.y) for k, d in datasets.items()):
        return None

    success, cost = _label_crashes(history, rows), _compute_log_cost_rates(history, rows)
    outputs = ModelOutputs(
        datasets, success and build_dataset(*success), cost and build_dataset(*cost)
    )
    can_plateau = objectives.objective_count == 1 and datasets[0].improves and is_finished.any()
    is_plateau = bool(can_plateau) and _detect_plateau(history, first_level)
    return CurveData(outputs, warps, rows, length_model, is_finished, is_plateau)


def _detect_plateau(history: History, first_level: int) -> bool:
    """Whether many trials share the best score, and first reports already have it.

    That is the sign of a chance-level loss: models that predict a constant reach it at once, and
    outrank those that start higher and learn.
    """
    level = min(level for level in history.curve_levels if level >= first_level)
    scores = history["scores"][:, 0], history.get_curve_scores(level)[:, 0]
    latest, first = (values[np.isfinite(values)] for values in scores)
    if min(len(latest), len(first)) < _PLATEAU_SCALE_TRIAL_COUNT:
        return False
    spread = first.max() - np.quantile(first[:_PLATEAU_SCALE_TRIAL_COUNT], 0.25, method="higher")
    tie_counts = [
        (abs(s - latest.max()) <= _PLATEAU_TOLERANCE * spread).sum() for s in (latest, first)
    ]
    return bool(min(tie_counts) >= _MIN_PLATEAU_TRIAL_COUNT)


def _build_inputs(
    model: TrialLengthModel, points: np.ndarray, rows: np.ndarray | None
) -> CurveInputs:
    trials = np.full(len(points), -1) if rows is None else rows
    log_lengths = np.log(model.predict_lengths(points) / model.max_length)
    return CurveInputs(model.space.encoding.to_features(points), trials, log_lengths)


@lru_cache(4)
def _describe_columns(space: SearchSpace) -> tuple[np.ndarray, np.ndarray]:
    """Return the `(D,)` mask of ordered columns, and the prior median of each lengthscale."""
    decades = [math.log10(p.high / p.low) if p.log else 1 for p in space.parameters]
    log_decades = np.log(np.clip(decades, *_DECADE_RANGE))
    medians = np.exp(-_DECADE_EXPONENT * (log_decades - log_decades.mean()))
    medians *= _LENGTHSCALE_PER_ROOT_DIMENSION * math.sqrt(len(decades))
    medians[space.encoding.unordered] *= _UNORDERED_LENGTHSCALE_FACTOR
    return ~space.encoding.unordered_columns, medians[space.encoding.column_parameters]


def _select_rows(
    history: History, has_data: np.ndarray, first_level: int, required_row: int | None
) -> np.ndarray:
    """Return the running and the latest trials, then a sample that favours the best."""
    rows, is_running = np.flatnonzero(has_data), history["status"] == Status.RUNNING
    levels = history["level"].astype(int) - first_level
    point_counts = 1 + (levels > 0) + (levels > _MIDDLE_LEVEL_OFFSET)
    budget = _BASE_OBSERVATIONS + _OBSERVATIONS_PER_RUNNING_TRIAL * is_running.sum()
    budget = min(budget, _MAX_OBSERVATIONS)
    if point_counts[rows].sum() <= budget:
        return rows
    ranked_rows = rank_trials(history["scores"], history.objectives)
    priorities = np.full(len(history), float(len(ranked_rows)))
    priorities[ranked_rows] = np.arange(len(ranked_rows))
    # The factors are fixed by row, so that the selection changes little between calls.
    priorities *= np.random.default_rng(0).random(len(history)).clip(_MIN_PRIORITY_FACTOR)
    # Running trials yield to the best ones when they alone would exhaust the budget.
    priorities[is_running] = np.minimum(priorities[is_running], _RECENT_TRIAL_COUNT / 2)
    priorities[rows[-_RECENT_TRIAL_COUNT:]] = 0
    if required_row is not None:
        priorities[required_row] = -1
    rows = rows[np.argsort(priorities[rows], kind="stable")]
    return np.sort(rows[point_counts[rows].cumsum() <= budget])


def _collect_observations(
    history: History, rows: np.ndarray, lengths: np.ndarray, first_level: int
) -> _Observations:
    levels = np.array(sorted(level for level in history.curve_levels if level >= first_level))
    curves = np.stack([history.get_curve_scores(level)[rows] for level in levels], 1)  # (m, L, Q)
    last_levels, trials = history["level"][rows].astype(int), np.arange(len(rows))
    first = np.isfinite(curves).any(2).argmax(1)
    middle = np.searchsorted(levels, last_levels - _MIDDLE_LEVEL_OFFSET).clip(max=len(levels) - 1)
    scores = np.stack([curves[trials, first], curves[trials, middle], history["scores"][rows]], 1)
    scores[levels[first] >= last_levels, 0] = np.nan
    scores[(middle <= first) | (levels[middle] >= last_levels), 1] = np.nan
    early_progress = 2 ** (levels[np.column_stack([first, middle])] / LEVELS_PER_DOUBLING)
    progress = np.column_stack([early_progress, history["progress"][rows]])
    fractions = progress / np.maximum(lengths, np.finfo(float).tiny)[:, None].clip(1e-100)
    fractions[last_levels == NO_LEVEL] = 1  # a result without progress is a final one
    return _Observations(fractions, scores)


def _is_constant_over_progress(scores: np.ndarray, default: bool) -> bool:
    """Whether an outcome, such as a model's size, is fixed or is reported only at the end."""
    is_paired = np.isfinite(scores[:, [0, 2]]).all(1)
    if not is_paired.any():
        return default
    return bool((scores[is_paired, 0] == scores[is_paired, 2]).all())


def _impute_diverged_scores(scores: np.ndarray, fractions: np.ndarray) -> None:
    """Give each diverged trial a final score no better than its last finite one or the median."""
    finite = scores[np.isfinite(scores)]
    is_diverged = np.isneginf(scores[:, 2])
    earlier = np.fmin(scores[is_diverged, 0], scores[is_diverged, 1])
    has_earlier = np.isfinite(earlier)
    scores[is_diverged, 2] = np.where(has_earlier, np.fmin(earlier, np.median(finite)), min(finite))
    fractions[np.flatnonzero(is_diverged)[has_earlier], 2] = 1


def _label_crashes(history: History, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return indices into `rows` and their labels, -1 for a crash and else 1; None without one."""
    is_crashed, retry_of = history["status"] == Status.CRASHED, history["retry_of"]
    # A crash that did not recur in a retry was transient.
    is_crashed[retry_of[(retry_of >= 0) & ~is_crashed & ~history.live_mask]] = False
    if not is_crashed[rows].any():
        return None
    return np.arange(len(rows)), np.where(is_crashed[rows], -1.0, 1.0)


def _compute_log_cost_rates(
    history: History, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return indices into `rows` and their centred log cost per unit of progress, or None."""
    cost, progress = history["cost"][rows], history["progress"][rows]
    indices = np.flatnonzero((cost > 0) & (progress > 0))
    if len(indices) < 2:
        return None
    # A time accrues with progress, and a model's size does not. The right reading varies less.
    log_rates = min(np.log(cost[indices] / progress[indices]), np.log(cost[indices]), key=np.std)
    deviations = log_rates - np.median(log_rates)
    return indices, deviations.clip(-_MAX_LOG_COST_DEVIATION, _MAX_LOG_COST_DEVIATION)
