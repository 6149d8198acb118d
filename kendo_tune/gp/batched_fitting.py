"""Refit the hyperparameters of many GPs at once, on up to tens of thousands of observations.

The observations are dealt into J interleaved blocks of b, and the objective is the sum of the
blocks' log evidences: a composite likelihood that costs O(n b²), and is exact for J = 1. The
optimiser is that of `gp.fitting` with a fixed number of steps, so that no loop waits for the
device: steps are accepted or rejected by `torch.where`.

Shapes: P problems, C blocks evaluated together, T = D + 2 hyperparameters.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kendo_tune.gp.dataset import Dataset, evaluate_quadratic_mean
from kendo_tune.gp.fitting import ACTIVE_BOUND_CURVATURE, MAX_STEP_SIZE, compute_derivative_terms
from kendo_tune.gp.kernels import Stationary, compute_squared_distances
from kendo_tune.gp.posterior import QUADRATIC_MEAN_PRIOR
from kendo_tune.gp.priors import Priors

_CONSTANT_MEAN_STD = 3.0  # of the prior under which each block's constant mean is integrated out
_JITTER = 1e-10  # added to the noise variance, as a fraction of the output scale
_MIN_GAIN = 1e-3  # nats; far above rounding error, so that every device accepts the same steps
_BACKTRACKING_FACTOR = 0.3  # scales the next step after a rejected one
# Matrix elements per evaluation. A CPU is fastest within its cache, and a GPU needs batches.
_CHUNK_ELEMENTS = {"cpu": 2**16, "cuda": 2**23}


class FitProblem(NamedTuple):
    data: Dataset
    kernel: Stationary
    priors: Priors
    theta: np.ndarray  # the starting point


class _Block(NamedTuple):
    x: Tensor  # (b, D)
    y: Tensor  # (b,) minus the prior mean
    extra_noise: Tensor  # (b,)
    features: Tensor  # (b, B) of the trend and of the mean function, with unit-variance weights


def refit_hyperparameters(
    problems: Sequence[FitProblem], block_size: int, step_count: int
) -> list[np.ndarray]:
    """Return each problem's θ after `step_count` Newton steps, on the device of the data."""
    batches: dict[tuple[int, ...], dict[int, FitProblem]] = {}
    blocks = [split_blocks(problem.data, block_size) for problem in problems]
    for index, problem in enumerate(problems):
        shape = (len(blocks[index]), *blocks[index][0].features.shape)
        batches.setdefault(shape, {})[index] = problem
    optimisers = [
        BatchedNewton([*batch.values()], [blocks[index] for index in batch])
        for batch in batches.values()
    ]
    results = [optimiser.run_steps(step_count) for optimiser in optimisers]
    thetas: dict[int, np.ndarray] = {}
    for batch, result in zip(batches.values(), results, strict=True):
        thetas.update(zip(batch, result.numpy(force=True), strict=True))
    return [thetas[index] for index in range(len(problems))]


def split_blocks(data: Dataset, block_size: int) -> list[_Block]:
    """Return equal blocks of at most `block_size`, omitting fewer than J observations."""
    y, features = data.y, [data.x[:, :0]]
    if data.trend is not None:
        features.append(data.trend.compute_features(data.x))
        y = y - data.trend.compute_prior_mean(features[-1])
    if data.learn_mean:
        features.append(torch.full_like(y, _CONSTANT_MEAN_STD)[:, None])
    if data.quadratic_mean is not None:
        quadratic = evaluate_quadratic_mean(data.x, data.quadratic_mean)
        y = y - QUADRATIC_MEAN_PRIOR[0] * quadratic
        features.append(QUADRATIC_MEAN_PRIOR[1] * quadratic[:, None])
    columns = (data.x, y, data.extra_noise, torch.cat(features, 1))
    block_count = math.ceil(len(y) / block_size)
    stop = len(y) - len(y) % block_count
    return [
        _Block(*(column[start:stop:block_count] for column in columns))
        for start in range(block_count)
    ]


class BatchedNewton:
    """Newton's method for problems whose blocks have equal shapes."""

    def __init__(self, problems: Sequence[FitProblem], blocks: Sequence[list[_Block]]) -> None:
        x = blocks[0][0].x
        self._kernels = [problem.kernel for problem in problems]
        self._blocks = [(p, block) for p, own in enumerate(blocks) for block in own]
        self._chunk_size = max(1, _CHUNK_ELEMENTS[x.device.type] // len(x) ** 2)
        table = np.array([[p.theta, p.priors.lower, p.priors.upper] for p in problems])
        self._start, self._lower, self._upper = x.new_tensor(table).unbind(1)
        self._prior_table = x.new_tensor(np.array([p.priors.table for p in problems]))

    def run_steps(self, step_count: int) -> Tensor:
        """Return the `(P, T)` best θ found, without synchronising with the host."""
        theta = self._start
        value, step = self._evaluate(theta, with_step=True)
        for remaining_count in reversed(range(step_count)):
            candidate = (theta + step).clamp(self._lower, self._upper)
            new_value, new_step = self._evaluate(candidate, with_step=remaining_count > 0)
            is_accepted = new_value > value + _MIN_GAIN
            theta = torch.where(is_accepted, candidate, theta)
            value = torch.where(is_accepted, new_value, value)
            step = torch.where(is_accepted, new_step, _BACKTRACKING_FACTOR * step)
        return theta

    def _evaluate(self, theta: Tensor, *, with_step: bool) -> tuple[Tensor, Tensor]:
        """Return the `(P, 1)` log posterior and the `(P, T)` Newton step, or zeros."""
        mode, precision, power, rate = self._prior_table.unbind(2)  # see `Prior`
        decay = rate * theta.exp()
        value = (power * theta - decay - precision * (theta - mode).square() / 2).sum(1)
        gradient = power - decay - precision * (theta - mode)
        information = torch.diag_embed(torch.zeros_like(theta))
        for start in range(0, len(self._blocks), self._chunk_size):
            indices, blocks = zip(*self._blocks[start : start + self._chunk_size], strict=True)
            terms = _evaluate_blocks(
                _Block(*map(torch.stack, zip(*blocks, strict=True))),
                [self._kernels[p] for p in indices],
                torch.stack([theta[p] for p in indices]),
                with_derivatives=with_step,
            )
            # Not index_add_, whose order of summation varies on CUDA.
            for total, term in zip((value, gradient, information), terms, strict=False):
                for p, block_term in zip(indices, term, strict=True):
                    total[p].add_(block_term)
        if not with_step:
            return value[:, None], torch.zeros_like(theta)
        damping = gradient.abs() / MAX_STEP_SIZE - information.diagonal(dim1=1, dim2=2)
        is_bound_active = torch.where(gradient > 0, theta >= self._upper, theta <= self._lower)
        curvature = (precision + decay).maximum(damping)
        curvature.masked_fill_(is_bound_active, ACTIVE_BOUND_CURVATURE)
        factor, _ = torch.linalg.cholesky_ex(information + torch.diag_embed(curvature))
        step = _solve_with_factor(factor, gradient[..., None])[..., 0].nan_to_num(0, 0, 0)
        return value[:, None], step / (step.abs().amax(1, True) / MAX_STEP_SIZE).clamp_min(1)


def _evaluate_blocks(
    blocks: _Block, kernels: Sequence[Stationary], theta: Tensor, *, with_derivatives: bool
) -> tuple[Tensor, ...]:
    """Return C blocks' log evidences up to a constant, then gradients and information matrices."""
    hyperparameters = theta.exp()
    outputscale, noise = hyperparameters[:, -2, None, None], hyperparameters[:, -1]
    z, features = blocks.x / hyperparameters[:, None, :-2], blocks.features
    r2 = compute_squared_distances(z, z)
    pairs = list(zip(kernels, r2, strict=True))
    covariance = torch.stack([kernel.compute_correlation(own) for kernel, own in pairs])
    covariance.mul_(outputscale).baddbmm_(features, features.mT)
    point_noise = blocks.extra_noise + noise[:, None]
    covariance.diagonal(dim1=1, dim2=2).add_(point_noise + _JITTER * outputscale[:, 0])
    factor, error_codes = torch.linalg.cholesky_ex(covariance)
    del covariance  # 3.2 GB at b = 20,000
    has_failed = error_codes > 0
    # A unit diagonal keeps a failed factor invertible; its value of -inf rejects the step.
    diagonal = factor.diagonal(dim1=1, dim2=2).masked_fill_(has_failed[:, None], 1.0)
    y = blocks.y[..., None]
    alpha = _solve_with_factor(factor, y)
    value = -(y * alpha).sum((1, 2)) / 2 - diagonal.log().sum(1)
    value = value.masked_fill(has_failed, -math.inf)
    if not with_derivatives:
        return (value,)
    slope = torch.stack([kernel.compute_derivative(own) for kernel, own in pairs])
    if factor.is_cuda:  # cholesky_inverse reads an error code on the host
        identity = torch.eye(z.shape[1], dtype=z.dtype, device=z.device)
        inverse = _solve_with_factor(factor, identity.expand_as(factor))
    else:
        inverse = torch.cholesky_inverse(factor)
    arguments = (z, features, y, alpha, inverse, slope.mul_(outputscale), point_noise, noise)
    gradient, products = torch.vmap(compute_derivative_terms)(*arguments)
    return value, gradient, products.mT @ (inverse @ products) / 2


def _solve_with_factor(factor: Tensor, columns: Tensor) -> Tensor:
    """Return (L Lᵀ)⁻¹ `columns` for a batch of Cholesky factors L."""
    whitened = torch.linalg.solve_triangular(factor, columns, upper=False)
    return torch.linalg.solve_triangular(factor.mT, whitened, upper=True)
