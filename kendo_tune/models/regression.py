"""Ensemble regression of one output on arrays, with predictions in that output's units."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from kendo_tune.execution import isolate_torch
from kendo_tune.gp.dataset import Dataset, subsample_indices
from kendo_tune.gp.ensemble import Ensemble, match_moments
from kendo_tune.gp.kernel_set import MAX_FIT_OBSERVATIONS, KernelSet, Thetas
from kendo_tune.gp.posterior import Gaussian
from kendo_tune.gp.warping import Warp, fit_log_tail_warp, fit_standard_warp
from kendo_tune.models.presets import ModelConfig

MAX_LABELS = 5000  # an exact GP costs O(n³)
_MIN_LABELS = 3  # for a hyperparameter fit or a leave-one-out estimate
_WARP_CELL_SIZE = 0.1  # side of the grid cells that deduplicate labels for the warp
_MAX_CHUNK_ENTRIES = 2**19  # kernel matrix entries per prediction chunk
_NONLINEAR_WARP_PENALTY = 2.0  # nats by which a nonlinear warp must exceed the linear one
_MAX_VARIANCE_INFLATION = 2  # cap on the relative increase of the predictive variance
_HERMITE_NODES, _HERMITE_WEIGHTS = np.polynomial.hermite_e.hermegauss(15)
_HERMITE_WEIGHTS /= _HERMITE_WEIGHTS.sum()
_Z95 = 1.96


class Accuracy(NamedTuple):
    """Leave-one-out accuracy."""

    labels: int  # the number of labels
    r2: float  # the explained fraction of the labels' variance
    rmse: float
    log_density: float  # mean log predictive density; higher is better
    coverage: float  # the fraction of labels within their 95% intervals


class FitState(NamedTuple):
    """The result of a hyperparameter fit, which warm-starts the next one."""

    thetas: dict[float, Thetas]  # by warp strength
    warp_strength: float = 0.0
    label_count: int = 0
    refit_count: int = 0


@dataclass(frozen=True)
class EnsembleRegressor:
    x: np.ndarray
    y: np.ndarray
    warp: Warp
    ensemble: Ensemble
    fit_state: FitState
    variance_scale: float  # compensates for the hyperparameter uncertainty that a MAP fit ignores

    @classmethod
    def fit(
        cls,
        x: np.ndarray,
        y: np.ndarray,
        kernel_set: KernelSet,
        config: ModelConfig,
        previous: EnsembleRegressor | None = None,
    ) -> EnsembleRegressor:
        """Fit `(n, D)` inputs in the unit cube and `(n,)` labels; n may be 0.

        `previous`, a regressor of a prefix of these data, warm-starts the fit.
        """
        state = previous.fit_state if previous else FitState({})
        refit_interval = max(1, int(config.refit_fraction * len(y)))
        with isolate_torch():
            if len(np.unique(y)) < 2 or len(y) < _MIN_LABELS:
                state = FitState({0.0: kernel_set.prior_modes})  # a fit would be degenerate
            elif len(y) - state.label_count >= refit_interval or not state.refit_count:
                state = _refit_hyperparameters(x, y, kernel_set, config, state)
            reusable = previous.ensemble if previous and state is previous.fit_state else None
            warp = _fit_warp(x, y, state.warp_strength)
            learn_mean = config.learn_mean and len(y) > 0
            data = Dataset.from_arrays(x, warp(y))._replace(learn_mean=learn_mean)
            ensemble = kernel_set.build_ensemble(data, state.thetas[state.warp_strength], reusable)
        inflation = 0.0
        if len(y):
            # One lengthscale per non-constant column, the output scale and the noise.
            hyperparameter_count = int(np.count_nonzero(np.ptp(x, axis=0))) + 2
            inflation = config.variance_inflation * hyperparameter_count / len(y)
        return cls(x, y, warp, ensemble, state, 1 + min(inflation, _MAX_VARIANCE_INFLATION))

    @property
    def chunk_size(self) -> int:
        """The number of points to predict at a time."""
        return max(256, _MAX_CHUNK_ENTRIES // max(*self.x.shape, 32))

    def predict(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and standard deviation of observations at `(q, D)` inputs."""
        moments = np.empty((2, len(x)))
        with isolate_torch():
            for start in range(0, len(x), self.chunk_size):
                rows = slice(start, start + self.chunk_size)
                mean, variance = self.ensemble.predict(torch.from_numpy(x[rows])).marginal
                observed = Gaussian(mean, variance + self.ensemble.noise)
                moments[:, rows] = self._unwarp_moments(observed)
        return moments[0], moments[1]

    @cached_property
    def leave_one_out_prediction(self) -> tuple[np.ndarray, np.ndarray]:
        """Each label's mean and standard deviation, predicted from the other labels."""
        with isolate_torch():
            member_errors = [member.predict_leave_one_out() for member in self.ensemble.members]
            means = torch.stack([error.mean for error in member_errors])
            variances = torch.stack([error.variance for error in member_errors])
            error = match_moments(self.ensemble.weights, means, variances)
            mean = error.mean + torch.from_numpy(self.warp(self.y))
            return self._unwarp_moments(Gaussian(mean, error.variance))

    def compute_accuracy(self) -> Accuracy:
        if len(self.y) < _MIN_LABELS:
            raise RuntimeError(
                f"Leave-one-out accuracy requires at least {_MIN_LABELS} results; "
                f"got {len(self.y)}."
            )
        mean, std = self.leave_one_out_prediction
        errors = self.y - mean
        mean_squared_error = float(np.mean(errors**2))
        log_densities = -((errors / std) ** 2 + np.log(2 * np.pi)) / 2 - np.log(std)
        return Accuracy(
            labels=len(self.y),
            r2=1 - mean_squared_error / float(self.y.var()) if np.ptp(self.y) else np.nan,
            rmse=mean_squared_error**0.5,
            log_density=float(np.mean(log_densities)),
            coverage=float(np.mean(abs(errors) <= _Z95 * std)),
        )

    def _unwarp_moments(self, warped: Gaussian) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and std in output units, by quadrature if the warp is nonlinear."""
        mean, std = warped.mean.numpy(), np.sqrt(self.variance_scale * warped.variance.numpy())
        if not self.fit_state.warp_strength:
            slope = np.ptp(self.warp.raw) / np.ptp(self.warp.warped)
            return self.warp.raw[0] + slope * (mean - self.warp.warped[0]), slope * std
        values = self.warp.inverse(mean[:, None] + std[:, None] * _HERMITE_NODES)
        mean = values @ _HERMITE_WEIGHTS
        return mean, np.sqrt((values - mean[:, None]) ** 2 @ _HERMITE_WEIGHTS)


def _fit_warp(x: np.ndarray, y: np.ndarray, strength: float) -> Warp:
    if not strength:
        return fit_standard_warp(y if len(y) else np.zeros(1))
    # One label per grid cell, so that a cluster around an optimum does not set the scale.
    _, rows = np.unique(np.round(x / _WARP_CELL_SIZE), axis=0, return_index=True)
    return fit_log_tail_warp(y, strength, y[rows])


def _refit_hyperparameters(
    x: np.ndarray, y: np.ndarray, kernel_set: KernelSet, config: ModelConfig, previous: FitState
) -> FitState:
    """Fit an ensemble under each warp, and select the warp by the evidence of the raw labels."""
    # Subsample here as well as in the fit, because the evidence also costs O(n³).
    rows = subsample_indices(len(y), MAX_FIT_OBSERVATIONS)
    thetas, log_evidence = {}, {}
    start: Thetas = {}  # in the first fit, each warp starts from the preceding warp's result
    for strength in config.tail_warp_strengths:
        warp = _fit_warp(x, y, strength)
        data = Dataset.from_arrays(x[rows], warp(y[rows]))._replace(learn_mean=config.learn_mean)
        if previous.refit_count:
            start = previous.thetas[strength]
        start = kernel_set.fit_members(data, start, previous.refit_count, config.fit_tolerance)
        thetas[strength] = start
        log_evidence[strength] = warp.compute_log_jacobian(y[rows]).sum()
        if strength:
            log_evidence[strength] -= _NONLINEAR_WARP_PENALTY
        if len(config.tail_warp_strengths) > 1:
            log_evidence[strength] += kernel_set.build_ensemble(data, start).log_evidence
    best_strength = max(log_evidence, key=lambda strength: log_evidence[strength])
    return FitState(thetas, best_strength, len(y), previous.refit_count + 1)
