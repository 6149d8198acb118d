"""Functions of the normal distribution, accurate far into its lower tail."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from kendo_tune.gp.posterior import Gaussian

MAX_Z_SCORE = 30.0  # |z| is clamped to this: near 38 the density underflows, which is also slow


def compute_pdf(z: Tensor) -> Tensor:
    return torch.exp(-0.5 * z.square()) / math.sqrt(2 * math.pi)


def compute_cdf(z: Tensor) -> Tensor:
    return 0.5 * torch.erfc(-z / math.sqrt(2))


def compute_log_probability_above(f: Gaussian, threshold: float) -> Tensor:
    """Return log P(f > `threshold`)."""
    return torch.special.log_ndtr((f.mean - threshold) / f.variance.sqrt())


def compute_expected_improvement(f: Gaussian, levels: Tensor) -> Tensor:
    """Return E[max(f - level, 0)] for `(L,)` levels and `(q,)` Gaussians, as `(L, q)`."""
    std = f.variance.sqrt()
    difference = f.mean - levels[:, None]
    z = (difference / std).clamp(-MAX_Z_SCORE, MAX_Z_SCORE)
    # The maximum applies the lower clamp of z to the difference too, so the result stays positive.
    return std * compute_pdf(z) + torch.maximum(difference, z * std) * compute_cdf(z)
