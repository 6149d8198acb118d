"""The exact posterior of a GP with fixed hyperparameters."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kendo_tune.gp.dataset import Dataset, evaluate_quadratic_mean
from kendo_tune.gp.kernels import Kernel
from kendo_tune.gp.trend import Trend

JITTER = 1e-11  # minimum posterior variance, as a fraction of the output scale
MAX_PENDING_NOISE = 1e-4  # maximum noise variance of a pending point's imputed observation
QUADRATIC_MEAN_PRIOR = (0.08, 0.12)  # mean and standard deviation of the quadratic mean's scale


class Gaussian(NamedTuple):
    mean: Tensor
    variance: Tensor


class GPPrediction(NamedTuple):
    """The posterior of f at q points, with the terms that their covariances need."""

    embedded_x: Tensor  # (q, D + B) see `GPPosterior.embed_inputs`
    whitened_covariance: Tensor  # (n, q) L⁻¹ k(X, x)
    mean: Tensor  # (q,)
    variance: Tensor  # (q,)

    @property
    def marginal(self) -> Gaussian:
        return Gaussian(self.mean, self.variance)

    def split_batches(self, batch_size: int) -> GPPrediction:
        """Group consecutive points, giving each field a leading dimension of q / `batch_size`."""
        embedded_x, whitened_covariance, mean, variance = (
            field.unflatten(0, (-1, batch_size))
            for field in (self.embedded_x, self.whitened_covariance.T, self.mean, self.variance)
        )
        return GPPrediction(embedded_x, whitened_covariance.mT, mean, variance)


@dataclass(frozen=True)
class GPPosterior:
    """An immutable GP posterior."""

    kernel: Kernel
    lengthscales: Tensor  # (D,)
    outputscale: float
    noise: float
    constant_mean: float
    quadratic_mean: Tensor | None  # (D,) the dataset's weights, times the learned scale
    trend: Trend | None
    embedded_x: Tensor  # (n, D + B) the training inputs; see `embed_inputs`
    point_noise: Tensor  # (n,) total noise variance of each observation
    cholesky_factor: Tensor  # (n, n) L
    whitened_residuals: Tensor  # (n,) L⁻¹ (y - prior mean)
    log_evidence: float
    # (m, m) N: the first m observations have additional noise of covariance N Nᵀ; see `Summary`.
    noise_factor: Tensor | None = None

    @classmethod
    def build(
        cls, kernel: Kernel, data: Dataset, theta: np.ndarray, previous: GPPosterior | None = None
    ) -> GPPosterior:
        """Condition the GP with hyperparameters `theta` on `data`.

        Args:
            previous: The same GP on a prefix of `data.x`. Its Cholesky factor is extended.
        """
        outputscale, noise = np.exp(theta[-2:]).tolist()
        kernel, lengthscales = kernel.bind_hyperparameters(theta, data.x)
        embedded_x = scaled_x = data.x / lengthscales
        point_noise = data.extra_noise + noise
        if data.trend is not None:
            features = data.trend.compute_features(data.x)
            embedded_x = torch.cat([scaled_x, features], 1)
            data = data._replace(y=data.y - data.trend.compute_prior_mean(features))
        if previous is not None:
            new_rows = slice(len(previous.embedded_x), None)
            factor = previous._extend_cholesky(embedded_x[new_rows], point_noise[new_rows])
        else:
            covariance = outputscale * kernel.compute_matrix(scaled_x, scaled_x)
            if data.trend is not None:
                covariance.addmm_(features, features.T)
            factor = compute_cholesky(covariance, point_noise, outputscale)
        columns = torch.linalg.solve_triangular(factor, build_mean_columns(data), upper=False)
        constant_mean, quadratic_scale, residuals = fit_mean(columns, learn_mean=data.learn_mean)
        deviance = compute_deviance(residuals, quadratic_scale, len(embedded_x))
        return cls(
            kernel,
            lengthscales,
            outputscale,
            noise,
            constant_mean,
            None if data.quadratic_mean is None else quadratic_scale * data.quadratic_mean,
            data.trend,
            embedded_x,
            point_noise,
            cholesky_factor=factor,
            whitened_residuals=residuals,
            log_evidence=-deviance / 2 - float(factor.diagonal().log().sum()),
        )

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def input_dim(self) -> int:
        return len(self.lengthscales)

    @property
    def device(self) -> torch.device:
        return self.lengthscales.device

    def embed_inputs(self, x: Tensor, features: Tensor | None = None) -> Tensor:
        """Return `(q, D + B)`: `x` divided by the lengthscales, then its trend features."""
        scaled_x = x / self.lengthscales
        if self.trend is None:
            return scaled_x
        if features is None:
            features = self.trend.compute_features(x)
        return torch.cat([scaled_x, features], 1)

    def split_embedding(self, embedded_x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `(..., D)` scaled inputs and the `(..., B)` trend features."""
        input_dim = self.input_dim
        return embedded_x[..., :input_dim], embedded_x[..., input_dim:]

    def compute_prior_mean(self, x: Tensor, embedded_x: Tensor) -> Tensor:
        """Return the `(q,)` prior mean at the points `x`."""
        mean: Tensor | float = self.constant_mean
        if self.trend is not None:
            mean = mean + self.trend.compute_prior_mean(embedded_x)
        if self.quadratic_mean is None:
            return x.new_zeros(len(x)).add_(mean)
        return evaluate_quadratic_mean(x, self.quadratic_mean).add_(mean)

    def compute_prior_covariance(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the prior covariance between two sets of embedded points."""
        if self.trend is None:
            return self.outputscale * self.kernel.compute_matrix(a, b)
        (a, a_features), (b, b_features) = self.split_embedding(a), self.split_embedding(b)
        covariance = a_features @ b_features.mT
        return covariance.add_(self.kernel.compute_matrix(a, b), alpha=self.outputscale)

    def solve_lower(self, columns: Tensor) -> Tensor:
        """Return L⁻¹ `columns`."""
        return torch.linalg.solve_triangular(self.cholesky_factor, columns, upper=False)

    def solve_upper(self, columns: Tensor) -> Tensor:
        """Return L⁻ᵀ `columns`."""
        return torch.linalg.solve_triangular(self.cholesky_factor.T, columns, upper=True)

    def _whiten_covariance(self, embedded_x: Tensor) -> Tensor:
        """Return the `(n, q)` matrix L⁻¹ k(X, x)."""
        # The transpose of k(x, X) is column-major, so LAPACK solves it without reordering.
        return self.solve_lower(self.compute_prior_covariance(embedded_x, self.embedded_x).T)

    def predict(self, x: Tensor, features: Tensor | None = None) -> GPPrediction:
        """Return the posterior of f at `(q, D)` points, whose trend `features` may be given."""
        embedded_x = self.embed_inputs(x, features)
        scaled_x, features = self.split_embedding(embedded_x)
        whitened = self._whiten_covariance(embedded_x)
        kernel_variance = self.outputscale * self.kernel.compute_diagonal(scaled_x)
        variance = kernel_variance - whitened.square().sum(0)
        if self.trend is not None:
            variance += features.square().sum(1)
        variance = variance.clamp_min(JITTER * self.outputscale)
        mean = self.compute_prior_mean(x, embedded_x).addmv_(whitened.T, self.whitened_residuals)
        return GPPrediction(embedded_x, whitened, mean, variance)

    def predict_mean(self, x: Tensor) -> Tensor:
        return self.predict(x).mean

    def predict_leave_one_out(self) -> Gaussian:
        """Return each observation's leave-one-out error (prediction - y) and its variance."""
        variance = 1 / torch.cholesky_inverse(self.cholesky_factor).diagonal()
        alpha = self.solve_upper(self.whitened_residuals[:, None])[:, 0]
        return Gaussian(-variance * alpha, variance)

    def compute_covariance(self, a: GPPrediction, b: GPPrediction) -> Tensor:
        """Return the posterior covariance of f between two sets of points."""
        prior_covariance = self.compute_prior_covariance(a.embedded_x, b.embedded_x)
        return prior_covariance - a.whitened_covariance.mT @ b.whitened_covariance

    def condition_on_fantasies(
        self, prediction: GPPrediction, fantasy_points: GPPrediction, values: Tensor
    ) -> Gaussian:
        """Return `(S, q)` posteriors; row s is conditioned on f = `values[s]` at point s alone."""
        covariance = self.compute_covariance(fantasy_points, prediction)
        gain = covariance / fantasy_points.variance[:, None]
        mean = prediction.mean + gain * (values - fantasy_points.mean)[:, None]
        variance = prediction.variance - gain * covariance
        return Gaussian(mean, variance.clamp_min(JITTER * self.outputscale))

    def condition_on_pending(self, x: Tensor, max_noise: float = MAX_PENDING_NOISE) -> GPPosterior:
        """Condition on the posterior mean at `x` (kriging believer): only the variance changes."""
        noise = x.new_full((len(x),), min(self.noise, max_noise))
        return self._append_rows(self.embed_inputs(x), noise)

    def condition_on_observations(self, data: Dataset) -> GPPosterior:
        """Condition on further observations, keeping the hyperparameters and the prior mean."""
        n, embedded_x = len(self.embedded_x), self.embed_inputs(data.x)
        extended = self._append_rows(embedded_x, data.extra_noise + self.noise)
        cross_factor, factor = extended.cholesky_factor[n:].tensor_split([n], 1)
        mean = self.compute_prior_mean(data.x, embedded_x) + cross_factor @ self.whitened_residuals
        errors = torch.linalg.solve_triangular(factor, (data.y - mean)[:, None], upper=False)[:, 0]
        log_densities = -(errors.square() + math.log(2 * math.pi)) / 2 - factor.diagonal().log()
        return replace(
            extended,
            whitened_residuals=torch.cat([self.whitened_residuals, errors]),
            log_evidence=self.log_evidence + float(log_densities.sum()),
        )

    def _append_rows(self, embedded_x: Tensor, noise: Tensor) -> GPPosterior:
        """Condition on observations of variance `noise` that equal the posterior mean."""
        return replace(
            self,
            embedded_x=torch.cat([self.embedded_x, embedded_x]),
            point_noise=torch.cat([self.point_noise, noise]),
            cholesky_factor=self._extend_cholesky(embedded_x, noise),
            whitened_residuals=torch.cat([self.whitened_residuals, torch.zeros_like(noise)]),
        )

    def _extend_cholesky(self, embedded_x: Tensor, noise: Tensor) -> Tensor:
        """Return L with rows appended for observations at `embedded_x` of variance `noise`."""
        n, whitened = len(self.embedded_x), self._whiten_covariance(embedded_x)
        # The transpose is column-major, so LAPACK solves with it without reordering.
        factor = self.cholesky_factor.new_zeros(n + len(noise), n + len(noise)).T
        factor[:n, :n], factor[n:, :n] = self.cholesky_factor, whitened.T
        prior_covariance = self.compute_prior_covariance(embedded_x, embedded_x)
        schur_complement = prior_covariance - whitened.T @ whitened
        factor[n:, n:] = compute_cholesky(schur_complement, noise, self.outputscale)
        return factor

    def to(self, device: torch.device) -> GPPosterior:
        tensors: dict[str, Any] = {
            name: value.to(device) for name, value in vars(self).items() if torch.is_tensor(value)
        }
        trend = None if self.trend is None else self.trend.to(device)
        return replace(self, kernel=self.kernel.to(device), trend=trend, **tensors)


def build_mean_columns(data: Dataset) -> Tensor:
    """Return `(n, 3)`: y, and the constant and quadratic terms of the prior mean."""
    if data.quadratic_mean is None:
        quadratic = torch.zeros_like(data.y)
    else:
        quadratic = evaluate_quadratic_mean(data.x, data.quadratic_mean)
    return torch.stack([data.y, torch.ones_like(data.y), quadratic], 1)


def fit_mean(columns: Tensor, *, learn_mean: bool) -> tuple[float, float, Tensor]:
    """Return the MAP constant, quadratic scale and residuals of the whitened mean columns."""
    prior_scale, prior_std = QUADRATIC_MEAN_PRIOR
    if not learn_mean:
        return 0.0, prior_scale, columns[:, 0]
    # Generalised least squares in two unknowns, with the prior as one more observation.
    # The names are inner products of the whitened columns: y, c (constant) and q (quadratic).
    _, (cy, cc, cq), (qy, _, qq) = (columns.T @ columns).tolist()
    precision = prior_std**-2
    scale = (qy - cq * cy / cc + precision * prior_scale) / (qq - cq * cq / cc + precision)
    constant = (cy - scale * cq) / cc
    return constant, scale, columns @ columns.new_tensor([1, -constant, -scale])


def compute_deviance(residuals: Tensor, quadratic_scale: float, observation_count: int) -> float:
    """Return -2 log evidence, without the term log det K, from the results of `fit_mean`."""
    deviance = float(residuals @ residuals) + observation_count * math.log(2 * math.pi)
    return deviance + ((quadratic_scale - QUADRATIC_MEAN_PRIOR[0]) / QUADRATIC_MEAN_PRIOR[1]) ** 2


def compute_cholesky(covariance: Tensor, noise: Tensor | float, scale: float) -> Tensor:
    """Factorise `covariance` + diag(`noise`), overwriting `covariance`."""
    diagonal = covariance.diagonal().add_(noise)
    # Near-duplicate points under a smooth kernel can make the matrix indefinite by rounding.
    for jitter in (1e-10, 1e-8, 1e-6):
        factor, failed = torch.linalg.cholesky_ex(covariance)
        if not failed:
            return factor
        diagonal.add_(jitter * scale)
    return torch.linalg.cholesky(covariance)
