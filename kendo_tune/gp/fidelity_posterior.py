"""A GP of one outcome over the configs and the levels of a fidelity parameter.

An observation has inputs x, a gap u (0 at full scale) and a score y. With w = u^p,

    z = warp((top(u) - y) / scale(u)),    z ~ GP(c(u, u') k(x + w a, x' + w' a)),
    c(u, u') = exp(-d (w - w')² - e [exactly one of u, u' is 0]).

`top` and `scale` align the levels' scores. The shift a is how far the optimum moves from the lowest
level to the target. The decays d and e make proxies irrelevant if they disagree with the target.
All of these are fitted by MAP. Shapes: n observations, D columns, L levels.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kendo_tune.gp.kernels import Matern52
from kendo_tune.gp.posterior import JITTER, Gaussian, compute_cholesky
from kendo_tune.gp.warping import Warp

# Median and log standard deviation of the output scale, the noise variance, d, e and p.
_SCALAR_PRIORS = np.array([(0.6, 1.0), (1e-3, 2.0), (0.1, 1.2), (0.02, 1.5), (1.0, 0.3)])
_LENGTHSCALE_PER_ROOT_DIMENSION, _UNORDERED_FACTOR, _LOG_LENGTHSCALE_STD = 0.4, 2.5, 0.6
_SHIFT_STD, _TOP_STD, _LOG_SCALE_STD = 0.08, 0.4, 0.5
_PRIOR_DEGREES_OF_FREEDOM = 4  # Student's t, since a model's size scales by orders of magnitude
_MAX_DEVIATION = 6.0  # of a hyperparameter, in prior standard deviations
_MAX_LOG_SCALE_DEVIATION = 20.0
_MIN_NOISE = 1e-7
# Prior variances of the constant, of each level's own constant, and of the polynomial terms.
_CONSTANT_VARIANCE, _LEVEL_VARIANCE, _LINEAR_VARIANCE, _QUADRATIC_VARIANCE = 2.0, 0.1, 0.15, 0.1
_CURVATURE = 0.1  # of the prior mean, which decreases towards the bounds
_MAX_DISTANCE = 1e6  # from the top, in scales
_MAX_COLD_ITERATIONS, _MAX_WARM_ITERATIONS = 100, 30


class FidelityDataset(NamedTuple):
    x: np.ndarray  # (n, D) in the unit cube
    gaps: np.ndarray  # (n,)
    y: np.ndarray  # (n,)
    y_std: np.ndarray  # (n,) of a score that is forecast from a partial learning curve
    hints: np.ndarray  # (n, H) standardised predictions of y, such as a prior's
    level_gaps: np.ndarray  # (L,)
    is_ordered: np.ndarray  # (D,)


class FidelityInputs(NamedTuple):
    x: Tensor  # (q, D) shifted to the target
    standardised: Tensor  # (q, D) its ordered columns; a uniform point has a squared norm of 1
    warped_gaps: Tensor  # (q,) w
    level_weights: Tensor  # (q, L)
    hints: Tensor  # (q, H)


class FidelityPrediction(NamedTuple):
    inputs: FidelityInputs
    whitened_covariance: Tensor  # (n, q)
    marginal: Gaussian


def interpolate_levels(gaps: np.ndarray, level_gaps: np.ndarray) -> np.ndarray:
    """Return the `(n, L)` weights that interpolate linearly between the levels."""
    return np.column_stack([np.interp(gaps, level_gaps, row) for row in np.eye(len(level_gaps))])


class FidelityGP:
    """The prior at θ = [D log lengthscales, D shifts, 5 log scalars, L offsets, L + 1 log scales].

    Args:
        anchors: `(L,)` best score of each level when θ was fitted, to which its offset refers.
    """

    def __init__(self, data: FidelityDataset, theta: Tensor, anchors: np.ndarray) -> None:
        self._data, self._anchors = data, torch.from_numpy(anchors)
        column_count, level_count = data.x.shape[1], len(data.level_gaps)
        log_lengthscales, shift, scalars, self._offsets, log_scales, log_scale = theta.split(
            [column_count, column_count, len(_SCALAR_PRIORS), level_count, level_count, 1]
        )
        self._root_dimension = math.sqrt(max(data.is_ordered.sum(), 1))
        self._standardiser = torch.from_numpy(data.is_ordered * 12**0.5 / self._root_dimension)
        self._lengthscales = log_lengthscales.exp()
        self._shift = shift * torch.from_numpy(data.is_ordered)
        self._outputscale, noise, self._decay, self._step_decay, self._power = scalars.exp()
        self.noise, self._log_scales = noise + _MIN_NOISE, log_scale + log_scales

    def embed_inputs(self, x: np.ndarray, gaps: np.ndarray, hints: np.ndarray) -> FidelityInputs:
        # 0^p has no derivative in p.
        warped_gaps = torch.from_numpy(gaps + (gaps == 0)) ** self._power * torch.tensor(gaps > 0)
        shifted = torch.from_numpy(x) + warped_gaps[:, None] * self._shift
        return FidelityInputs(
            shifted,
            (shifted - 0.5) * self._standardiser,
            warped_gaps,
            torch.from_numpy(interpolate_levels(gaps, self._data.level_gaps)),
            torch.from_numpy(hints),
        )

    def warp_scores(self, y: np.ndarray, level_weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return z and log dz/dy. The warp is linear near the top, and bounds exploded losses."""
        log_scales = level_weights @ self._log_scales
        distances = (level_weights @ self._anchors - torch.from_numpy(y)) / log_scales.exp()
        distances = (distances + level_weights @ self._offsets).clamp(-_MAX_DISTANCE, _MAX_DISTANCE)
        inner = distances.asinh() / 2
        log_slopes = -log_scales - (distances.square().log1p() + inner.square().log1p()) / 2
        return -2 * inner.asinh(), log_slopes

    def build_target_warp(self) -> Warp:
        """Return `warp_scores` at the target, as a piecewise linear map."""
        warped = np.linspace(-4, 4, 161)
        distances = np.sinh(2 * np.sinh(-warped / 2)) - float(self._offsets[0])
        top = float(self._anchors[0])
        # The scale of a constant outcome may be below the resolution of its value.
        raw = top - distances * max(math.exp(self._log_scales[0]), math.ulp(top))
        raw, indices = np.unique(raw, return_index=True)
        return Warp(raw, warped[indices])

    def compute_level_correlation(self, a: Tensor, b: Tensor) -> Tensor:
        """Return c between the warped gaps `a` and `b`, which broadcast."""
        return torch.exp(-self._decay * (a - b).square() - self._step_decay * ((a > 0) ^ (b > 0)))

    def compute_prior_mean(self, inputs: FidelityInputs) -> Tensor:
        return -_CURVATURE * self._root_dimension * inputs.standardised.square().sum(1)

    def compute_covariance(self, a: FidelityInputs, b: FidelityInputs, *, paired: bool) -> Tensor:
        """Return the prior covariance matrix or, if `paired`, only its diagonal."""

        def multiply(first: Tensor, second: Tensor) -> Tensor:
            return (first * second).sum(1) if paired else first @ second.T

        rows = slice(None) if paired else (slice(None), None)
        scaled_a, scaled_b = a.x / self._lengthscales, b.x / self._lengthscales
        norms = scaled_a.square().sum(1)[rows] + scaled_b.square().sum(1)
        r2 = (norms - 2 * multiply(scaled_a, scaled_b)).clamp_min(1e-12)
        products = multiply(a.standardised, b.standardised)
        covariance = self._outputscale * Matern52().compute_correlation(r2)
        covariance = covariance + products * (_LINEAR_VARIANCE + _QUADRATIC_VARIANCE * products)
        if a.hints.shape[1]:
            covariance = covariance + _LINEAR_VARIANCE * multiply(a.hints, b.hints)
        correlation = self.compute_level_correlation(a.warped_gaps[rows], b.warped_gaps)
        constants = _LEVEL_VARIANCE * multiply(a.level_weights, b.level_weights)
        return correlation * covariance + constants + _CONSTANT_VARIANCE

    def build_system(self) -> tuple[FidelityInputs, Tensor, Tensor, Tensor]:
        """Return the data's inputs, covariance, residuals from the prior mean and log slopes."""
        data = self._data
        inputs = self.embed_inputs(data.x, data.gaps, data.hints)
        z, log_slopes = self.warp_scores(data.y, inputs.level_weights)
        noise = self.noise + (torch.from_numpy(data.y_std) * log_slopes.exp()).clamp_max(3).square()
        covariance = self.compute_covariance(inputs, inputs, paired=False) + noise.diag()
        return inputs, covariance, z - self.compute_prior_mean(inputs), log_slopes


class FidelityPosterior(FidelityGP):
    """The posterior of z, also conditioned on its own mean at the `pending` inputs.

    Args:
        fit: The result of `fit_fidelity_gp`.
        pending: The arguments of `embed_inputs` for the running trials.
    """

    def __init__(
        self, data: FidelityDataset, fit: np.ndarray, pending: tuple[np.ndarray, ...]
    ) -> None:
        theta, anchors = np.split(fit, [-len(data.level_gaps)])
        super().__init__(data, torch.from_numpy(theta), anchors)
        inputs, covariance, residuals, _ = self.build_system()
        pending_inputs, count = self.embed_inputs(*pending), len(residuals)
        self._inputs = FidelityInputs(*map(torch.cat, zip(inputs, pending_inputs, strict=True)))
        if len(pending_inputs.x):
            joint = self.compute_covariance(self._inputs, self._inputs, paired=False)
            joint.diagonal().add_(self.noise)
            joint[:count, :count], covariance = covariance, joint
        self._factor = compute_cholesky(covariance, 0.0, _CONSTANT_VARIANCE)
        factor = self._factor[:count, :count]
        self._whitened_residuals = torch.linalg.solve_triangular(
            factor, residuals[:, None], upper=False
        )[:, 0]

    def compute_shifts(self, gaps: np.ndarray) -> np.ndarray:
        """Return the `(q, D)` offsets from inputs at `gaps` to their equivalents at the target."""
        return np.outer(gaps ** float(self._power), self._shift.numpy())

    def predict(self, x: np.ndarray, gaps: np.ndarray, hints: np.ndarray) -> FidelityPrediction:
        inputs = self.embed_inputs(x, gaps, hints)
        covariance = self.compute_covariance(inputs, self._inputs, paired=False)
        whitened = torch.linalg.solve_triangular(self._factor, covariance.T, upper=False)
        residuals = self._whitened_residuals
        mean = self.compute_prior_mean(inputs) + residuals @ whitened[: len(residuals)]
        variance = self.compute_covariance(inputs, inputs, paired=True) - whitened.square().sum(0)
        return FidelityPrediction(inputs, whitened, Gaussian(mean, variance.clamp_min(JITTER)))

    def compute_explained_variance(
        self, target: FidelityPrediction, proxy: FidelityPrediction
    ) -> Tensor:
        """Return the variance that observing each proxy removes from the target at its index."""
        covariance = self.compute_covariance(target.inputs, proxy.inputs, paired=True)
        covariance -= (target.whitened_covariance * proxy.whitened_covariance).sum(0)
        explained = covariance.square() / (proxy.marginal.variance + self.noise)
        return explained.clamp_min(JITTER).minimum(target.marginal.variance)

    def compute_proxy_correlation(self) -> float:
        """Return the prior correlation between the target and the level next to it."""
        warped_gaps = torch.from_numpy(self._data.level_gaps[:2]) ** self._power
        return float(self.compute_level_correlation(*warped_gaps))


def fit_fidelity_gp(data: FidelityDataset, previous: np.ndarray | None) -> np.ndarray:
    """Return the MAP θ followed by its anchors. `previous`, an earlier result, is the start."""
    from scipy.optimize import minimize

    anchors, scale = _measure_levels(data)
    mode, std, max_deviations = _build_priors(data, scale)
    start, max_iterations = np.zeros(len(mode)), _MAX_COLD_ITERATIONS
    if previous is not None and len(previous) == len(mode) + len(anchors):
        start = ((previous[: len(mode)] - mode) / std).clip(-max_deviations, max_deviations)
        max_iterations = _MAX_WARM_ITERATIONS

    def compute_loss(deviations: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            theta = torch.tensor(mode + std * deviations, requires_grad=True)
            _, covariance, residuals, log_slopes = FidelityGP(data, theta, anchors).build_system()
        factor = compute_cholesky(covariance.detach().clone(), 0.0, _CONSTANT_VARIANCE)
        inverse = torch.cholesky_inverse(factor)
        alpha = inverse @ residuals
        loss = float(alpha @ residuals / 2 + factor.diagonal().log().sum() - log_slopes.sum())
        # These closed-form derivatives spare autograd the Cholesky factorisation.
        derivatives = [(inverse - alpha.outer(alpha)) / 2, alpha, -torch.ones_like(alpha)]
        (gradient,) = torch.autograd.grad([covariance, residuals, log_slopes], theta, derivatives)
        dof, tails = _PRIOR_DEGREES_OF_FREEDOM, _PRIOR_DEGREES_OF_FREEDOM + deviations**2
        loss += (dof + 1) / 2 * np.log(tails).sum() - len(alpha) * math.log(scale)
        if not (math.isfinite(loss) and gradient.isfinite().all()):
            raise FloatingPointError(f"The multi-fidelity GP has a log posterior of {-loss}.")
        return loss, std * gradient.numpy() + (dof + 1) * deviations / tails

    result = minimize(
        compute_loss,
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=np.column_stack([-max_deviations, max_deviations]),
        options={"maxiter": max_iterations, "ftol": 1e-4},
    )
    return np.concatenate([mode + std * result.x, anchors])


def _measure_levels(data: FidelityDataset) -> tuple[np.ndarray, float]:
    """Return each level's best score, and the median distance to it at the most observed level."""
    levels = interpolate_levels(data.gaps, data.level_gaps).argmax(1)
    observed = np.unique(levels)
    best_scores = [data.y[levels == level].max() for level in observed]
    anchors = np.interp(data.level_gaps, data.level_gaps[observed], best_scores)
    level = np.bincount(levels).argmax()
    distances = np.unique(anchors[level] - data.y[levels == level])[1:]
    if not len(distances):
        return anchors, float(abs(anchors[level])) or 1.0
    # The lower quartile bounds the scale if most scores are penalties.
    quartile, median = np.quantile(distances, [0.25, 0.5], method="lower")
    return anchors, float(min(median, 30 * quartile))


def _build_priors(data: FidelityDataset, scale: float) -> tuple[np.ndarray, ...]:
    """Return the mode of θ, its standard deviations, and its bounds in those units."""
    column_count, level_count = data.x.shape[1], len(data.level_gaps)
    # One-hot columns describe fewer parameters than their number.
    dimension = max(data.is_ordered.sum() + math.sqrt((~data.is_ordered).sum()), 1)
    lengthscale = _LENGTHSCALE_PER_ROOT_DIMENSION * math.sqrt(dimension)
    lengthscales = lengthscale * np.where(data.is_ordered, 1, _UNORDERED_FACTOR)
    blocks: list[tuple[np.ndarray, np.ndarray | float, float]] = [
        (np.log(lengthscales), _LOG_LENGTHSCALE_STD, _MAX_DEVIATION),
        (np.zeros(column_count), _SHIFT_STD, 1 / _SHIFT_STD),
        (np.log(_SCALAR_PRIORS[:, 0]), _SCALAR_PRIORS[:, 1], _MAX_DEVIATION),
        (np.zeros(level_count), _TOP_STD, _MAX_DEVIATION),
        (np.zeros(level_count), _LOG_SCALE_STD, _MAX_LOG_SCALE_DEVIATION),
        (np.log([scale]), 1.0, _MAX_DEVIATION),
    ]
    return tuple(np.hstack([np.broadcast_arrays(*block) for block in blocks]))
