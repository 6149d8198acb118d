"""Predict the final scores of partial learning curves, with their uncertainty.

At each progress level, the final score is regressed on the score at that level, over the trials
that progressed further. Schedulers select on the early score, which is the regressor, so their
selection does not bias the fit. Where curves cross, the slope is small and the variance large.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kendo_tune.trials.history import NO_LEVEL, History

_MAX_LOG_SCORE = 345  # exp(345) is about 1e150, whose square is still finite
_LINEAR_RANGE = 10  # of the arcsinh transform, in multiples of the median absolute score
_PRIOR_RESIDUAL_FRACTION = 0.1  # prior residual std, relative to the mean early-to-final change


class FinalScorePrediction(NamedTuple):
    """Each field is `(N,)`, with one entry per trial."""

    value: np.ndarray  # the observed or predicted final score; NaN if there is neither
    low: np.ndarray  # one standard deviation below `value`
    high: np.ndarray  # one standard deviation above `value`
    fidelity_gap: np.ndarray  # log-scaled: 0 for a final score, 1 at the first report


class LearningCurveModel:
    """Predicts final scores from the current contents of `history`."""

    def __init__(self, history: History) -> None:
        self._history = history

    def predict(self, outcome_index: int) -> FinalScorePrediction:
        history = self._history
        scores, levels = history["scores"][:, outcome_index], history["level"]
        has_score = np.isfinite(scores)
        is_final = has_score & history.complete_mask
        is_partial = has_score & ~is_final & (levels != NO_LEVEL)
        if not is_final.any() and is_partial.any():
            # Until a trial completes, the highest level reached is the prediction target.
            is_final = is_partial & (levels == levels[is_partial].max())
            is_partial &= ~is_final
        value = np.where(is_final, scores, np.nan)
        if not is_partial.any():
            return FinalScorePrediction(value, value, value, np.zeros(len(value)))

        transform = _ScoreTransform(scores[has_score])
        means, variances = transform.forward(value), np.zeros(len(value))
        # Highest level first: its predictions are training targets for the lower levels.
        for level in np.unique(levels[is_partial])[::-1]:
            early = transform.forward(history.get_curve_scores(level)[:, outcome_index])
            is_training = np.isfinite(early) & np.isfinite(means)
            is_query = np.isfinite(early) & is_partial & (levels == level)
            if is_training.any():
                means[is_query], variances[is_query] = _regress_final_scores(
                    early[is_training], means[is_training], variances[is_training], early[is_query]
                )
        std = np.sqrt(variances)
        value, low, high = (
            np.where(is_final, scores, transform.inverse(means + z * std)) for z in (0, -1, 1)
        )
        max_level = float(levels.max())
        level_range = max(max_level - history.first_level, 1)
        fidelity_gap = np.where(is_partial, max_level - levels, 0) / level_range
        return FinalScorePrediction(value, low, high, fidelity_gap)


class _ScoreTransform:
    """Logarithm for scores of one sign, which change multiplicatively; otherwise arcsinh."""

    def __init__(self, scores: np.ndarray) -> None:
        self._sign = 0
        if scores.min() > 0:
            self._sign = 1
        elif scores.max() < 0:
            self._sign = -1
        self._scale = _LINEAR_RANGE * (float(np.quantile(abs(scores), 0.5)) or 1.0)

    def forward(self, scores: np.ndarray) -> np.ndarray:
        if not self._sign:
            return np.arcsinh(scores / self._scale)
        with np.errstate(invalid="ignore", divide="ignore"):
            return self._sign * np.log(self._sign * scores)

    def inverse(self, values: np.ndarray) -> np.ndarray:
        values = values.clip(-_MAX_LOG_SCORE, _MAX_LOG_SCORE)
        if not self._sign:
            return self._scale * np.sinh(values)
        return self._sign * np.exp(self._sign * values)


def _regress_final_scores(
    early: np.ndarray, final: np.ndarray, final_variances: np.ndarray, queries: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the predictive mean and variance at `queries`, with the slope shrunk towards 1."""
    x, y = early - early.mean(), final - final.mean()
    offsets = queries - early.mean()
    sum_of_squares = x @ x
    # The penalty is one pseudo-observation of slope 1 at this level's RMS offset. The constant
    # avoids 0 / 0 when all early scores are equal.
    penalty = (sum_of_squares + offsets @ offsets) / (len(x) + len(offsets)) + 1e-300
    slope = max((x @ y + penalty) / (sum_of_squares + penalty), 0.0)
    residuals = y - slope * x
    # The prior term keeps the variance positive when there are few training trials.
    prior_variance = (_PRIOR_RESIDUAL_FRACTION * (final.mean() - early.mean())) ** 2
    residual_variance = (residuals @ residuals + prior_variance) / max(len(x) - 1, 1)
    variance_factor = 1 + 1 / len(x) + offsets**2 / (sum_of_squares + penalty)
    variance = residual_variance * variance_factor + final_variances.mean()
    return final.mean() + slope * offsets, variance
