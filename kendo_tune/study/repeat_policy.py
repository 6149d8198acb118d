"""Select a config to rerun with another seed, if that could change the best config or the front."""

from __future__ import annotations

import numpy as np

from kendo_tune.models.config_posterior import ConfigResults, collect_results, fit_config_posterior
from kendo_tune.trials.history import History, Status
from kendo_tune.trials.pareto import rank_trials

# The share of the full-scale training that repeats may get, and the number of trainings at which
# they get half of it: an early leader is usually overtaken by a new config.
_MAX_REPEAT_SHARE, _HALF_SHARE_TRAININGS = 0.35, 50
_FINAL_SHARE = 0.15  # the last part of a budget has no such limit
_MIN_NOISE_REPEATS = 2  # that must equal their first trials for the scores to count as exact
_MAX_CONTENDERS, _DRAW_COUNT = 48, 256
_MIN_PROBABILITY = 0.04  # that a config is optimal, and that it is not
_MIN_EXPLAINED_SHARE = 0.05  # of a config's posterior variance, by one more trial


def get_trial_index(history: History, row: int) -> int:
    """Return the number of earlier trials of the row's config. A retry keeps its index."""
    is_retry = history["retry_of"] >= 0
    row = int(history["retry_of"][row]) if is_retry[row] else row
    is_earlier = (history["config_row"] == history["config_row"][row]) & ~is_retry
    return int(history["trial_count"][:row][is_earlier[:row]].sum()) % (
        history.objectives.repeats or 1
    )


def is_repeat_due(history: History, remaining_trials: float) -> bool:
    """Return whether repeats are within their share of the training."""
    is_candidate, is_repeat = history.candidate_mask, history.repeat_mask
    is_complete = is_candidate & history.complete_mask
    if not is_complete.any():
        return False
    if remaining_trials <= _FINAL_SHARE * is_complete.sum() and is_complete.sum() > 1:
        return True
    # A trial that a scheduler has stopped or paused counts in proportion to its progress.
    progress = history["progress"]
    is_full = is_complete | (history["status"] == Status.RUNNING) & (is_repeat | (progress == 0))
    trainings = np.where(is_full, 1, np.minimum(progress / (progress[is_complete].max() or 1), 1))
    total = trainings[is_candidate].sum()
    allowance = _MAX_REPEAT_SHARE * total**2 / (total + _HALF_SHARE_TRAININGS)
    return bool(trainings[is_repeat].sum() + 1 <= allowance)


def select_repeat_row(history: History, rng: np.random.Generator) -> int | None:
    """Return a row of the config whose rank is most worth another trial, or None."""
    objectives, counts = history.objectives, _count_trials(history)
    has_scores = np.isfinite(history["scores"]).all(1)
    rows = np.flatnonzero(history.candidate_mask & history.complete_mask & has_scores)
    can_repeat = counts < (objectives.repeats or 1)
    if not can_repeat[history.config_rows[rows]].any():
        return None
    results = [collect_results(history, rows, index) for index in range(len(objectives.outcomes))]
    config_rows, repeat_count = results[0].rows, len(results[0].scores) - len(results[0].rows)
    is_live = history.live_mask
    pending_counts = np.bincount(history.config_rows[is_live], minlength=len(history))
    if not any(result.has_unequal_repeats for result in results):
        if repeat_count + (is_live & history.repeat_mask).sum() >= _MIN_NOISE_REPEATS:
            return None
        ranked_rows = rows[rank_trials(history.mean_scores[rows], objectives)]
        return int(ranked_rows[can_repeat[history.config_rows[ranked_rows]].argmax()])

    estimates = [_estimate_outcome(history, result) for result in results]
    mean, variance, noise = np.stack(estimates, -1)  # each (C, Q)
    contenders = rank_trials(mean, objectives)[:_MAX_CONTENDERS]
    config_rows, mean, variance, noise = (
        v[contenders] for v in (config_rows, mean, variance, noise)
    )
    draws = mean + np.sqrt(variance) * rng.standard_normal((_DRAW_COUNT, *mean.shape))
    is_feasible, values = objectives.is_feasible(draws), draws[..., : objectives.objective_count]
    differences = values[:, :, None] - values[:, None]  # (draws, C, C, K)
    dominates = (differences >= 0).all(-1) & (differences > 0).any(-1) & is_feasible[..., None]
    probabilities = (is_feasible & ~dominates.any(1)).mean(0)

    # The share of the variance that one more trial explains, after those that are running.
    pending = pending_counts[config_rows, None]
    total = np.maximum(noise + pending * variance, np.finfo(float).tiny)
    explained = (noise / total * variance / (total + variance)).max(1)
    is_open = np.minimum(probabilities, 1 - probabilities) > _MIN_PROBABILITY
    is_open &= can_repeat[config_rows] & (explained > _MIN_EXPLAINED_SHARE)
    # Similar configs may share the noise of a seed, so a higher trial index is more informative.
    priorities = np.where(is_open, probabilities * (1 - probabilities) * counts[config_rows], 0)
    return int(config_rows[priorities.argmax()]) if is_open.any() else None


def select_unresolved_row(history: History) -> int | None:
    """Return the least tried config that has no result yet, for a space without untried ones."""
    config_rows, counts = history.config_rows, _count_trials(history)
    is_open = history.candidate_mask & history.live_mask
    is_open &= counts[config_rows] < (history.objectives.repeats or 1)
    is_open &= ~np.isin(config_rows, config_rows[~history.live_mask])
    rows = config_rows[is_open]
    return int(rows[counts[rows].argmin()]) if len(rows) else None


def _count_trials(history: History) -> np.ndarray:
    """Return the `(N,)` number of trials of the config whose first row is at each index."""
    weights = history["trial_count"] * (history["retry_of"] < 0)
    return np.bincount(history.config_rows, weights, len(history))


def _estimate_outcome(history: History, results: ConfigResults) -> np.ndarray:
    """Return `(3, C)`: each config's mean, its variance and the noise variance, unwarped."""
    moments = np.zeros((3, len(results.rows)))
    posterior = fit_config_posterior(history, results, is_quick=True)
    if posterior is None:
        moments[0] = results.average_repeats(results.scores)
        return moments
    std = np.sqrt(posterior.variance)
    mean, upper = (posterior.warp.inverse(posterior.mean + z * std) for z in (0, 1))
    variance = (upper - mean) ** 2
    moments[0] = np.nan  # for the configs that the subsample omits
    indices = np.searchsorted(results.rows, posterior.rows)
    moments[:, indices] = mean, variance, variance * posterior.noise / posterior.variance
    return moments
