"""A GP over a trial's config x and its progress u, in NumPy: its matrices are small.

u is the fraction of training, raised to a power and scaled so that the first decision is at 0
and the end at 1. With `s(u) = exp(growth (u - 1/2))`, the covariance of two scores is

    s(u) s(u') [a k(x, x') d(r₁) + b φ(x)ᵀφ(x') d(r₁ / 2) + same_trial c d(r₂)]

where `d(r) = exp(-r |u - u'|)`, k is Matérn-5/2 and φ holds linear and second-order features. The
rates r₁ and r₂ say how soon early scores stop predicting later ones.

θ is `(log D lengthscales, log a, log b, log c, log r₁, log r₂, log noise, growth)`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import lapack

from kendo_tune.gp.blas import limit_blas_threads

# Prior mean and standard deviation of the entries of θ after the lengthscales.
_THETA_PRIOR = np.array(
    [
        (math.log(1.7), 0.7),  # a
        (math.log(0.045), 1.4),  # b
        (math.log(0.2), 1.9),  # c
        (math.log(0.6), 1.0),  # r₁
        (math.log(0.65), 0.5),  # r₂
        (math.log(0.035), 1.2),  # noise
        (0.05, 0.35),  # growth
    ]
)
_LENGTHSCALE_LOG_STD = 0.85
_MAX_PRIOR_DEVIATION = 4.0  # bounds each entry of θ, in prior standard deviations
# Prior mean and standard deviation of the weights of `_build_mean_features`.
_MEAN_PRIOR = np.array([(0.0, 2.0), (1.3, 0.9), (0.0, 0.6), (0.3, 0.6), (0.2, 0.1), (0.8, 0.35)])
_USER_PRIOR_WEIGHT = (0.25, 0.25)  # the same, for `CurveDataset.user_prior`
_QUADRATIC_FEATURE_SCALE, _PRODUCT_FEATURE_SCALE = 0.8, 0.7  # relative to the linear features
_MAX_INTERACTING_COLUMNS = 24  # the products of more would cost more than the kernel
_EARLY_NOISE = 0.005  # extra noise variance at u = 0
_JITTER = 1e-6
_MAX_FIT_EVALUATIONS = 8  # fits are warm-started, and more evaluations did not improve forecasts


class CurveInputs(NamedTuple):
    """Trials, or configs that have not run."""

    x: np.ndarray  # (q, D) in the unit cube
    trial: np.ndarray  # (q,) an integer that identifies the trial; -1 for a new config
    log_length: np.ndarray  # (q,) of its training, relative to the longest

    def select(self, indices: np.ndarray) -> CurveInputs:
        return CurveInputs(*(field[indices] for field in self))


class CurveDataset(NamedTuple):
    inputs: CurveInputs  # one row per observation, so a trial can have several
    fraction: np.ndarray  # (n,) of the trial's training
    y: np.ndarray  # (n,) standardised
    is_ordered: np.ndarray  # (D,) the columns that hold numbers
    median_lengthscales: np.ndarray  # (D,) of the prior
    first_fraction: float  # the fraction at which u = 0
    improves: bool  # whether the prior mean rises with progress and with length
    user_prior: Callable[[np.ndarray], np.ndarray] | None = None  # of x; one more mean feature

    def get_theta_prior(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and standard deviation of the normal prior on θ."""
        log_medians = np.log(self.median_lengthscales)
        stds = np.full(len(log_medians), _LENGTHSCALE_LOG_STD)
        return np.append(log_medians, _THETA_PRIOR[:, 0]), np.append(stds, _THETA_PRIOR[:, 1])


@dataclass(frozen=True)
class ScorePosterior:
    """The posterior of q scores, with the terms that their covariances need."""

    inputs: CurveInputs
    mean: np.ndarray  # (q,)
    variance: np.ndarray  # (q,)
    trend_features: np.ndarray  # (q, F)
    whitened: np.ndarray  # (q, n) rows of k(·, X) L⁻ᵀ


@cache
def _list_column_pairs(column_count: int) -> tuple[np.ndarray, ...]:
    return np.triu_indices(column_count if column_count <= _MAX_INTERACTING_COLUMNS else 0, 1)


def _compute_matern(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return Matérn-5/2 and its slope -2 dk/dr², for inputs in lengthscales."""
    squared_distances = np.square(a).sum(1)[:, None] + np.square(b).sum(1) - 2 * a @ b.T
    s = np.sqrt(5 * np.maximum(squared_distances, 0))
    decay = np.exp(-s)
    slope = (1 + s) * decay
    return slope + s * s * decay / 3, 5 / 3 * slope


class CurvePosterior:
    """The exact posterior for one progress exponent and one θ.

    Predictive variances omit the uncertainty of the mean curve. All trials share it, so it does
    not affect which of them ends best.
    """

    def __init__(self, data: CurveDataset, exponent: float, theta: np.ndarray) -> None:
        self._data, self._exponent = data, exponent
        values = np.exp(theta[:-1])
        self._lengthscales, self._growth = values[:-6], theta[-1]
        self._kernel_variance, self._trend_variance, self._trial_variance = values[-6:-3]
        self._config_rate, self._trial_rate, self._noise = values[-3:]

        u = self._u = self._scale_progress(data.fraction)
        self._scale = self._compute_scale(u)
        self._gaps = abs(u[:, None] - u)
        scales = np.outer(self._scale, self._scale)
        trend_decay = np.exp(-self._config_rate / 2 * self._gaps)
        self._matern_weights = self._kernel_variance * trend_decay**2 * scales
        self._scaled_x = data.inputs.x / self._lengthscales
        self._features = self._build_trend_features(data.inputs.x)
        self._matern, self._slope = _compute_matern(self._scaled_x, self._scaled_x)
        self._trend_kernel = self._features @ self._features.T * trend_decay * scales
        self._same_trial = np.nonzero(data.inputs.trial[:, None] == data.inputs.trial)
        trial_decay = np.exp(-self._trial_rate * self._gaps[self._same_trial])
        self._trial_kernel = self._trial_variance * trial_decay * scales[self._same_trial]

        covariance = self._matern_weights * self._matern + self._trend_kernel
        covariance[self._same_trial] += self._trial_kernel
        covariance.flat[:: len(u) + 1] += self._compute_noise(u)
        factor = np.linalg.cholesky(covariance)
        self._inverse_factor = lapack.dtrtri(factor, lower=True)[0]
        self.log_evidence = self._fit_mean() - np.log(factor.diagonal()).sum()

    def _fit_mean(self) -> float:
        """Integrate out the mean's weights, and return their terms of the log evidence."""
        data = self._data
        priors = np.vstack([_MEAN_PRIOR, _USER_PRIOR_WEIGHT]) if data.user_prior else _MEAN_PRIOR
        prior_mean, prior_std = priors[:, 0] * data.improves, priors[:, 1]
        features = self._build_mean_features(data.inputs, data.fraction)
        residuals = self._inverse_factor @ (data.y - features @ prior_mean)
        self._design = self._inverse_factor @ (features * prior_std)
        self._precision = self._design.T @ self._design + np.eye(len(prior_std))
        shift = np.linalg.solve(self._precision, self._design.T @ residuals)
        self._mean_weights = prior_mean + prior_std * shift
        self._residuals = residuals - self._design @ shift
        return -(residuals @ self._residuals + np.linalg.slogdet(self._precision)[1]) / 2

    def compute_evidence_gradient(self) -> np.ndarray:
        """Return the gradient of `log_evidence` in θ: tr((ααᵀ - K⁻¹) ∂K) / 2."""
        alpha = self._inverse_factor.T @ self._residuals
        solved = self._inverse_factor.T @ self._design
        inverse = self._inverse_factor.T @ self._inverse_factor
        inverse -= solved @ np.linalg.solve(self._precision, solved.T)
        outer = np.outer(alpha, alpha) - inverse
        weights = outer * self._matern_weights
        kernel_terms, trend_terms = weights * self._matern, outer * self._trend_kernel
        trial_terms = outer[self._same_trial] * self._trial_kernel
        slopes, z = weights * self._slope, self._scaled_x
        lengthscale_terms = 2 * (slopes.sum(0) @ z**2 - (z * (slopes @ z)).sum(0))
        centred = 2 * self._u - 1
        others = [
            kernel_terms.sum(),
            trend_terms.sum(),
            trial_terms.sum(),
            -self._config_rate * np.vdot(kernel_terms + trend_terms / 2, self._gaps),
            -self._trial_rate * trial_terms @ self._gaps[self._same_trial],
            self._noise * outer.trace(),
            (kernel_terms + trend_terms).sum(0) @ centred
            + trial_terms @ centred[self._same_trial[0]],
        ]
        return np.append(lengthscale_terms, others) / 2

    def predict_scores(self, inputs: CurveInputs) -> ScorePosterior:
        """Return the posterior of each trial's final score."""
        fractions, u = np.ones(len(inputs.x)), np.ones((1, 1))
        features, scale = self._build_trend_features(inputs.x), self._compute_scale(1.0)
        whitened = scale * self._whiten(inputs, features, u)[:, 0]
        mean = self._build_mean_features(inputs, fractions) @ self._mean_weights
        prior_variance = self._kernel_variance + self._trial_variance + np.square(features).sum(1)
        variance = np.maximum(scale**2 * prior_variance - np.square(whitened).sum(1), 0)
        variance += self._compute_noise(u[0])
        return ScorePosterior(
            inputs, mean + whitened @ self._residuals, variance, features, whitened
        )

    def compute_covariance(self, a: ScorePosterior, b: ScorePosterior) -> np.ndarray:
        """Return the covariance of final scores; valid between different trials only."""
        matern, _ = _compute_matern(
            a.inputs.x / self._lengthscales, b.inputs.x / self._lengthscales
        )
        prior = self._kernel_variance * matern + a.trend_features @ b.trend_features.T
        return self._compute_scale(1.0) ** 2 * prior - a.whitened @ b.whitened.T

    def compute_explained_variance(self, inputs: CurveInputs, fractions: np.ndarray) -> np.ndarray:
        """Return the share of each final score's variance that a report at `(q, J)` explains."""
        u = np.column_stack([self._scale_progress(fractions), np.ones(len(fractions))])
        features = self._build_trend_features(inputs.x)
        whitened, trend_variance = self._whiten(inputs, features, u), (features**2).sum(1)[:, None]
        variance = self._kernel_variance + trend_variance + self._trial_variance
        variance = np.maximum(variance - np.square(whitened).sum(2), 0)
        variance += self._compute_noise(u) / self._compute_scale(u) ** 2
        trend_decay = np.exp(-self._config_rate / 2 * (1 - u))
        covariance = (self._kernel_variance * trend_decay + trend_variance) * trend_decay
        covariance += self._trial_variance * np.exp(-self._trial_rate * (1 - u))
        covariance -= (whitened * whitened[:, -1:]).sum(2)
        explained = (covariance**2 / variance / variance[:, -1:])[:, :-1]
        return np.where(fractions < 1, explained, 1.0)

    def _whiten(self, inputs: CurveInputs, features: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Return `(q, J, n)` k(·, X) L⁻ᵀ / s(u), for `u` of shape `(q, J)` or `(1, J)`."""
        matern, _ = _compute_matern(inputs.x / self._lengthscales, self._scaled_x)
        gaps = abs(u[..., None] - self._u)
        trend_decay = np.exp(-self._config_rate / 2 * gaps)
        cross = matern[:, None] * (self._kernel_variance * trend_decay)
        cross += (features @ self._features.T)[:, None]
        cross *= trend_decay
        queries, points = np.nonzero(inputs.trial[:, None] == self._data.inputs.trial)
        trial_gaps = np.broadcast_to(gaps, cross.shape)[queries, :, points]
        cross[queries, :, points] += self._trial_variance * np.exp(-self._trial_rate * trial_gaps)
        whitened = (cross * self._scale).reshape(-1, len(self._u)) @ self._inverse_factor.T
        return whitened.reshape(cross.shape)

    def _scale_progress(self, fraction: np.ndarray) -> np.ndarray:
        first = self._data.first_fraction
        start = first**self._exponent
        return (np.clip(fraction, first / 2, 1) ** self._exponent - start) / (1 - start)

    def _compute_scale(self, u: np.ndarray | float) -> np.ndarray:
        return np.exp(self._growth * (u - 0.5))

    def _compute_noise(self, u: np.ndarray) -> np.ndarray:
        return self._noise + _JITTER + _EARLY_NOISE * (1 - u) ** 2

    def _centre_columns(self, x: np.ndarray) -> np.ndarray:
        """Return the ordered columns, centred, with a total variance of 1 over the unit cube."""
        ordered = x[:, self._data.is_ordered].clip(0, 1)
        return (ordered - 0.5) * math.sqrt(12 / max(ordered.shape[1], 1))

    def _build_trend_features(self, x: np.ndarray) -> np.ndarray:
        linear = self._centre_columns(x)
        root_count = math.sqrt(max(linear.shape[1], 1))
        quadratic = _QUADRATIC_FEATURE_SCALE * (root_count * linear**2 - 1 / root_count)
        first, second = _list_column_pairs(linear.shape[1])
        products = _PRODUCT_FEATURE_SCALE * linear[:, first] * linear[:, second]
        return math.sqrt(self._trend_variance) * np.hstack([linear, quadratic, products])

    def _build_mean_features(self, inputs: CurveInputs, fraction: np.ndarray) -> np.ndarray:
        """Return features for the mean curve, for a fall towards the bounds, and for length."""
        u, centred = self._scale_progress(fraction), self._centre_columns(inputs.x)
        centrality = math.sqrt(centred.shape[1]) * (1 - np.square(centred).sum(1))
        columns = [np.ones(len(u)), u, u * (1 - u), fraction, centrality, u * inputs.log_length]
        if self._data.user_prior is not None:
            columns.append(self._data.user_prior(inputs.x))
        return np.column_stack(columns)


def fit_curve_hyperparameters(
    data: CurveDataset, exponent: float, start: np.ndarray | None, *, device: torch.device
) -> np.ndarray:
    """A job: return the θ of highest posterior density, from `start` or the prior's mode."""
    from scipy.optimize import minimize  # slow to import

    mean, std = data.get_theta_prior()

    def compute_loss(z: np.ndarray) -> tuple[float, np.ndarray]:
        posterior = CurvePosterior(data, exponent, mean + std * z)
        return z @ z / 2 - posterior.log_evidence, z - std * posterior.compute_evidence_gradient()

    initial = np.zeros(len(mean)) if start is None else (start - mean) / std
    bounds = [(-_MAX_PRIOR_DEVIATION, _MAX_PRIOR_DEVIATION)] * len(mean)
    options = {"maxfun": _MAX_FIT_EVALUATIONS, "ftol": 1e-3}
    with limit_blas_threads():
        fit = minimize(
            compute_loss, initial, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
    return mean + std * fit.x
