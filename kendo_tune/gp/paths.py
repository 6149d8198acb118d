"""Sample paths of a GP posterior.

A path is a prior sample in random Fourier features plus an exact pathwise update (Wilson et al.,
2020). A posterior over the feature weights alone would underestimate the variance as n grows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kendo_tune.gp.kernels import Stationary, compute_squared_distances
from kendo_tune.gp.posterior import GPPosterior, compute_cholesky


def sample_joint_values(
    posterior: GPPosterior, x: Tensor, sample_count: int, rng: np.random.Generator
) -> Tensor:
    """Return `(q, S)` exact joint samples at `x`. The kernel needs no spectral density."""
    prediction = posterior.predict(x)
    covariance = posterior.compute_covariance(prediction, prediction)
    factor = compute_cholesky(covariance, 1e-8 * posterior.outputscale, posterior.outputscale)
    normal = torch.from_numpy(rng.standard_normal((len(x), sample_count))).to(x.device)
    return torch.addmm(prediction.mean[:, None], factor, normal)


@dataclass(frozen=True)
class Paths:
    posterior: GPPosterior
    frequencies: Tensor  # (F, D)
    phases: Tensor  # (F,)
    amplitudes: Tensor  # (F, S)
    trend_weights: Tensor  # (B, S)
    update_weights: Tensor  # (n, S) K⁻¹ (y - prior mean - noisy prior sample)

    @classmethod
    def sample(
        cls, posterior: GPPosterior, path_count: int, feature_count: int, rng: np.random.Generator
    ) -> Paths:
        assert isinstance(posterior.kernel, Stationary)
        scaled_x, trend_features = posterior.split_embedding(posterior.embedded_x)
        amplitude_std = math.sqrt(2 * posterior.outputscale / feature_count)
        frequencies, phases, amplitudes, noise, trend_weights = (
            torch.from_numpy(array).to(scaled_x.device)
            for array in (
                posterior.kernel.sample_frequencies(rng, feature_count, posterior.input_dim),
                rng.uniform(0, 2 * math.pi, feature_count),
                rng.normal(0, amplitude_std, (feature_count, path_count)),
                rng.standard_normal((len(scaled_x), path_count)),
                rng.standard_normal((trend_features.shape[1], path_count)),
            )
        )
        fourier_features = torch.addmm(phases, scaled_x, frequencies.T).cos_()
        prior = fourier_features @ amplitudes + trend_features @ trend_weights
        noisy_prior = prior + posterior.point_noise.sqrt()[:, None] * noise
        if posterior.noise_factor is not None:  # `point_noise` is zero in these rows
            row_count = len(posterior.noise_factor)
            noisy_prior[:row_count] += posterior.noise_factor @ noise[:row_count]
        residuals = posterior.whitened_residuals[:, None] - posterior.solve_lower(noisy_prior)
        update_weights = posterior.solve_upper(residuals)
        return cls(posterior, frequencies, phases, amplitudes, trend_weights, update_weights)

    def __call__(self, x: Tensor) -> Tensor:
        """Return the `(q, S)` values of all paths at the `(q, D)` points `x`."""
        posterior = self.posterior
        embedded_x = posterior.embed_inputs(x)
        scaled_x, trend_features = posterior.split_embedding(embedded_x)
        values = torch.addmm(self.phases, scaled_x, self.frequencies.T).cos_() @ self.amplitudes
        values.addmm_(trend_features, self.trend_weights)
        covariance = posterior.compute_prior_covariance(embedded_x, posterior.embedded_x)
        values.addmm_(covariance, self.update_weights)
        return posterior.compute_prior_mean(x, embedded_x)[:, None] + values

    def compute_gradients(self, x: Tensor) -> Tensor:
        """Return the `(S, D)` gradients: row s is that of path s at `x[s]`."""
        posterior = self.posterior
        assert isinstance(posterior.kernel, Stationary) and posterior.trend is None
        z = x / posterior.lengthscales
        sines = torch.addmm(self.phases, z, self.frequencies.T).sin_() * self.amplitudes.T
        r2 = compute_squared_distances(z, posterior.embedded_x)
        slope = posterior.outputscale * posterior.kernel.compute_derivative(r2)
        weights = slope * self.update_weights.T  # (S, n)
        update_gradient = weights @ posterior.embedded_x - weights.sum(1, keepdim=True) * z
        gradient = (update_gradient - sines @ self.frequencies) / posterior.lengthscales
        if posterior.quadratic_mean is None:
            return gradient
        return gradient + 2 * (x - 0.5) * posterior.quadratic_mean
