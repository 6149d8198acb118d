"""Priors on the hyperparameters θ = log(D lengthscales, output scale, noise variance)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Prior(NamedTuple):
    """The log density -precision (θ - mode)² / 2 + power θ - rate exp(θ), up to a constant.

    This form covers log-normal and Gamma priors, so that a mixed vector is evaluated at once.
    """

    mode: float
    precision: float = 0.0
    power: float = 0.0
    rate: float = 0.0


def make_log_normal_prior(median: float, log_std: float) -> Prior:
    """Return the prior θ ~ Normal(log(`median`), `log_std`²)."""
    return Prior(math.log(median), precision=log_std**-2)


def make_gamma_prior(concentration: float, rate: float) -> Prior:
    """Return the prior exp(θ) ~ Gamma(`concentration`, `rate`)."""
    return Prior(math.log((concentration - 1) / rate), power=concentration - 1, rate=rate)


class Priors:
    """A prior and bounds for each entry of θ. All arrays have D + 2 rows."""

    def __init__(self, lengthscales: Sequence[Prior], outputscale: Prior, noise: Prior) -> None:
        self.lengthscales, self.outputscale, self.noise = lengthscales, outputscale, noise
        self.table = np.array([*lengthscales, outputscale, noise])  # one `Prior` per row
        self.mode, self._precision, self._power, self._rate = self.table.T
        # Output scale / noise is at most 1e11, which keeps K factorisable in float64.
        self.lower = np.log([1e-3] * len(lengthscales) + [1e-3, 1e-8])
        self.upper = np.log([1e3] * len(lengthscales) + [1e3, 1e1])

    def compute_log_density(self, theta: np.ndarray) -> float:
        quadratic = self._precision @ (theta - self.mode) ** 2
        return float(self._power @ theta - self._rate @ np.exp(theta) - quadratic / 2)

    def compute_derivatives(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density's gradient and the diagonal of its negated Hessian."""
        decay = self._rate * np.exp(theta)
        return self._power - decay - self._precision * (theta - self.mode), self._precision + decay
