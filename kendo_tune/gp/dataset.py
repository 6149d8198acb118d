"""The training data of one GP, and the form of its prior mean."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kendo_tune.gp.trend import Trend


class Dataset(NamedTuple):
    """Observations of one output."""

    x: Tensor  # (n, D)
    y: Tensor  # (n,)
    extra_noise: Tensor  # (n,) known variance of each y, added to the learned noise
    learn_mean: bool = True  # if False, the constant mean is zero
    quadratic_mean: Tensor | None = None  # (D,) from `build_quadratic_mean`; its scale is learned
    trend: Trend | None = None

    @classmethod
    def from_arrays(
        cls, x: np.ndarray, y: np.ndarray, extra_noise: np.ndarray | None = None
    ) -> Dataset:
        noise = np.zeros_like(y) if extra_noise is None else extra_noise
        return cls(torch.from_numpy(x), torch.from_numpy(y), torch.from_numpy(noise))

    def subsample(self, max_count: int) -> Dataset:
        """Return at most `max_count` of the observations."""
        if len(self.y) <= max_count:
            return self
        return self.select_rows(torch.from_numpy(subsample_indices(len(self.y), max_count)))

    def select_rows(self, rows: Tensor | slice) -> Dataset:
        return self._replace(x=self.x[rows], y=self.y[rows], extra_noise=self.extra_noise[rows])

    def to(self, device: torch.device) -> Dataset:
        x, y, extra_noise = (tensor.to(device) for tensor in (self.x, self.y, self.extra_noise))
        quadratic_mean = None if self.quadratic_mean is None else self.quadratic_mean.to(device)
        trend = None if self.trend is None else self.trend.to(device)
        return Dataset(x, y, extra_noise, self.learn_mean, quadratic_mean, trend)


def subsample_indices(count: int, max_count: int) -> np.ndarray:
    """Return a sorted uniform sample of `range(count)` that changes little as `count` grows."""
    return np.sort(np.argsort(np.random.default_rng(0).random(count))[:max_count])


def build_quadratic_mean(column_mask: np.ndarray) -> Tensor:
    """Return `(D,)` weights w for which Σ w (x - 1/2)² is concave, with unit variance."""
    # Var[(x - 1/2)²] = 1/180 for x uniform on [0, 1].
    return torch.from_numpy(column_mask * -math.sqrt(180 / max(column_mask.sum(), 1)))


def evaluate_quadratic_mean(x: Tensor, weights: Tensor) -> Tensor:
    """Return Σ w (x - 1/2)², clamped outside the unit cube, where external trials may lie."""
    return (x - 0.5).square_().clamp_max_(0.25) @ weights
