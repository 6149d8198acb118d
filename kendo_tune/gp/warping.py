"""Monotonic output transforms, from a metric's units to the standardised scale of the GP."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from kendo_tune.gp.outliers import is_outlier

_RANK_WARP_STRENGTH = 2.0  # the slope at the best value is 1 + this times the slope at the worst
_OUTLIER_RATIO = 1e6  # ratio of consecutive gaps to the best value that marks a penalty value
_MAX_GAP_STEP = 4.0  # median gaps between consecutive values under a nearly linear log-gap warp
_MAX_EXTRAPOLATION = 3.0  # of a `ClippedWarp` beyond its knots, in warped units
_SKEW_WARP_STRENGTH = 1.5  # the `strength` of the log-tail warp that `fit_skew_warp` tries
_MIN_LOG_JACOBIAN_GAIN = 0.2  # nats per value by which that warp must beat the linear one
# Quantiles of the gaps to the best value: the log's offset, and the gap at which it saturates.
_CURVE_GAP_QUANTILES = np.array([0.2, 0.75])
_MAX_CURVE_GAP_RATIO = 100  # of the second to the first, so that exploded losses saturate
_CURVE_RANK_WEIGHT = 0.75


@dataclass(frozen=True)
class Warp:
    """A piecewise linear map through increasing knots, extrapolated linearly."""

    raw: np.ndarray
    warped: np.ndarray

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return _interpolate_linearly(values, self.raw, self.warped)

    def compute_log_jacobian(self, values: np.ndarray) -> np.ndarray:
        """Return the log slope at `values`, which makes evidence comparable across warps."""
        log_slopes = np.log(np.diff(self.warped)) - np.log(np.diff(self.raw))
        return np.interp(values, self.raw[:-1] / 2 + self.raw[1:] / 2, log_slopes)

    def inverse(self, values: np.ndarray) -> np.ndarray:
        return _interpolate_linearly(values, self.warped, self.raw)


class ClippedWarp(Warp):
    """A warp for values that it was not fitted to, which may be extreme."""

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return super().__call__(np.clip(values, *self.bounds))

    @property
    def bounds(self) -> np.ndarray:
        """The lowest and highest raw value that are not clipped."""
        return self.inverse(self.warped[[0, -1]] + [-_MAX_EXTRAPOLATION, _MAX_EXTRAPOLATION])


def _interpolate_linearly(values: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Like `np.interp`, but extrapolate the first and last segments."""
    segment = np.searchsorted(x[1:-1], values)
    fraction = (values - x[segment]) / (x[segment + 1] - x[segment])
    return y[segment] + fraction * (y[segment + 1] - y[segment])


def fit_standard_warp(y: np.ndarray) -> Warp:
    """Return the linear warp that gives `y` mean 0 and variance 1."""
    raw = np.unique(y)
    return _build_standardised_warp(y, raw, raw)


def fit_rank_warp(y: np.ndarray) -> Warp:
    """Expand the best values of `y`, and replace the worse half by normal quantiles of rank."""
    raw = np.unique(y)
    if len(raw) < 3:
        return fit_standard_warp(y)
    gaps = raw[-1] - raw
    pivot = (len(raw) - 1) // 2
    # If most values are penalties, move the pivot up to the worst value that is not one.
    # Each gap is compared with the next smaller one.
    outliers = np.flatnonzero(
        is_outlier(-gaps[pivot:-3], 0.0, gaps[pivot + 1 : -2], _OUTLIER_RATIO)
    )
    if len(outliers):
        pivot += outliers[-1] + 1
    gaps = gaps / gaps[pivot]
    upper_std = np.sqrt(np.mean((1 - gaps[pivot:]) ** 2))
    gaps[:pivot] = 1 - upper_std * ndtri((np.arange(pivot) + 0.5) / (2 * pivot + 1))
    return _build_standardised_warp(y, raw, -np.log1p(gaps / gaps[0] * _RANK_WARP_STRENGTH))


def fit_log_gap_warp(y: np.ndarray, scale: float = 3.0) -> Warp:
    """Compress the worst values of `y` mildly: a Pareto front spans an objective's whole range.

    Args:
        scale: The gap to the best value, in median gaps, at which the warp becomes logarithmic.
    """
    raw = np.unique(y)
    if len(raw) < 3:
        return fit_standard_warp(y)
    gaps = raw[-1] - raw
    warped = -np.log1p(gaps / np.median(gaps) / scale)
    # Cap each step, to bound penalty values. A nearly linear warp must keep wider real gaps.
    max_gap = np.clip(scale / 3, 1, _MAX_GAP_STEP)
    steps = np.minimum(np.diff(warped), np.log1p(max_gap / scale))
    return _build_standardised_warp(y, raw, np.append(0, steps.cumsum()))


def fit_curve_warp(y: np.ndarray) -> Warp:
    """Blend normal quantiles of rank with a log of the gap to the best value.

    `y` mixes early and late scores. Ranks separate final scores that are close beside the early
    ones, and the log gap keeps a breakthrough from counting as just one more rank.
    """
    raw, counts = np.unique(y, return_counts=True)
    if len(raw) < 3:
        return fit_standard_warp(y)
    gaps = raw[-1] - raw
    offset, limit = gaps[::-1][np.ceil(_CURVE_GAP_QUANTILES * (len(raw) - 1)).astype(int)]
    limit = min(limit, _MAX_CURVE_GAP_RATIO * offset)
    saturated = limit * (1 + np.tanh(2 * (np.minimum(gaps, 10 * limit) / limit - 1)) / 2)
    log_gaps = -np.log(np.where(gaps > limit, saturated, gaps) + offset)
    quantiles = ndtri((counts.cumsum() - counts / 2) / len(y))
    warped = _CURVE_RANK_WEIGHT * quantiles / quantiles.repeat(counts).std()
    warped += (1 - _CURVE_RANK_WEIGHT) * log_gaps / log_gaps.repeat(counts).std()
    return _build_standardised_warp(y, raw, warped)


def fit_log_tail_warp(y: np.ndarray, strength: float, typical: np.ndarray | None = None) -> Warp:
    """Compress the longer tail of `y` logarithmically; a `strength` of 0 is linear.

    Args:
        typical: The subset of `y` from which the tail's side and scale are estimated.
    """
    raw, typical = np.unique(y), np.unique(y if typical is None else typical)
    if not strength or len(typical) < 3:
        return fit_standard_warp(y)
    sign = 1 if typical.mean() >= np.median(typical) else -1
    origin = (sign * raw).min()
    scale = np.median(sign * typical - origin)
    warped = sign * np.log1p(strength * (sign * raw - origin) / scale)
    return _build_standardised_warp(y, raw, warped)


def fit_skew_warp(y: np.ndarray) -> Warp:
    """Return a log-tail warp if `y` is strongly skewed, and otherwise the linear warp."""
    linear, log_tail = fit_standard_warp(y), fit_log_tail_warp(y, _SKEW_WARP_STRENGTH)
    gain = np.mean(log_tail.compute_log_jacobian(y) - linear.compute_log_jacobian(y))
    return log_tail if gain > _MIN_LOG_JACOBIAN_GAIN else linear


def fit_threshold_warp(y: np.ndarray, threshold: float) -> Warp:
    """Return a warp that is linear near `threshold` and compresses distant values."""
    raw = np.unique(np.append(y, threshold))
    distances = np.sort(abs(raw - threshold))
    if len(raw) < 2:
        return fit_standard_warp(y)
    # The lower quartile is a robust scale even if most values are penalties.
    scale = distances[1 + (len(raw) - 2) // 4]
    warped = np.arcsinh(np.arcsinh((raw - threshold) / scale) / 3)
    return _build_standardised_warp(y, raw, warped)


def _build_standardised_warp(y: np.ndarray, raw: np.ndarray, warped: np.ndarray) -> Warp:
    """Return the warp through `(raw, warped)`, shifted and scaled so that it standardises `y`."""
    if len(raw) == 1:
        return Warp(raw + np.array([0, max(1, abs(raw[0]))]), np.array([0.0, 1.0]))
    warped = (warped - warped[-1]) / (warped[-1] - warped[0])
    values = warped[np.searchsorted(raw, y)]
    warped = (warped - values.mean()) / (values.std() or 1.0)
    # Knots that coincide after rounding would leave the inverse undefined.
    is_distinct = np.append(np.diff(warped) > 1e-12, True)
    return Warp(raw[is_distinct], warped[is_distinct])
