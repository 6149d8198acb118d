"""Summarise a GP posterior of n observations by correlated pseudo-observations at m of its inputs.

The other observations are split into blocks of b, which are taken as independent given f at the
m inducing points: the partially independent training conditional (PITC). With one block, the
posterior at the inducing points and the evidence are exact. The cost is O(n (b + m)²).
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kendo_tune.gp.dataset import Dataset
from kendo_tune.gp.kernels import Kernel
from kendo_tune.gp.posterior import (
    GPPosterior,
    build_mean_columns,
    compute_cholesky,
    compute_deviance,
    fit_mean,
)

_JITTER = 1e-10  # variance added to f at the inducing points, relative to the output scale + 1
_MAX_BUFFERED_BLOCKS = 6  # between two QR factorisations, which bounds the memory


class Summary(NamedTuple):
    theta: np.ndarray
    constant_mean: float
    quadratic_scale: float
    residuals: np.ndarray  # (m,) the pseudo-observations minus the prior mean
    noise_factor: np.ndarray  # (m, m) N, where N Nᵀ is the covariance of their noise
    log_evidence: float  # of all n observations

    def build_posterior(self, kernel: Kernel, inducing: Dataset) -> GPPosterior:
        """Return the posterior, given a dataset of the inducing points, whose `y` is unused."""
        gp = GPPosterior.build(kernel, inducing, self.theta)
        noise_factor = inducing.x.new_tensor(self.noise_factor)
        factor = _factorise_covariance(gp, noise_factor)
        residuals = inducing.x.new_tensor(self.residuals)[:, None]
        quadratic_mean = inducing.quadratic_mean
        return replace(
            gp,
            constant_mean=self.constant_mean,
            quadratic_mean=None
            if quadratic_mean is None
            else self.quadratic_scale * quadratic_mean,
            point_noise=torch.zeros_like(gp.point_noise),
            noise_factor=noise_factor,
            cholesky_factor=factor,
            whitened_residuals=_solve_lower(factor, residuals)[:, 0],
            log_evidence=self.log_evidence,
        )


def summarise_posterior(
    kernel: Kernel, data: Dataset, theta: np.ndarray, inducing_count: int, block_size: int
) -> Summary:
    """Summarise the GP on `data`, whose first `inducing_count` inputs are the inducing points."""
    m, n = inducing_count, len(data.y)
    gp = GPPosterior.build(kernel, data.select_rows(slice(m)), theta)
    noise, inducing_factor = data.extra_noise + gp.noise, _factorise_covariance(gp)

    def embed_block(rows: slice) -> tuple[Tensor, Tensor]:
        """Return a block's embedded inputs and mean columns; all n rows would take much memory."""
        block = data.select_rows(rows)
        embedded_x = gp.embed_inputs(block.x)
        if block.trend is not None:
            block = block._replace(y=block.y - block.trend.compute_prior_mean(embedded_x))
        return embedded_x, build_mean_columns(block)

    # With f(inducing points) = inducing_factor v, each block is a linear observation of v.
    # Whiten its rows [design matrix | columns] by its conditional covariance.
    _, columns = embed_block(slice(m))
    whitened = [torch.cat([inducing_factor, columns], 1) / noise[:m, None].sqrt()]
    log_determinant = noise[:m].log().sum()
    block_count = math.ceil((n - m) / block_size)
    for start in range(m, m + block_count):
        rows = slice(start, None, block_count)
        x, columns = embed_block(rows)
        design = _solve_lower(inducing_factor, gp.compute_prior_covariance(x, gp.embedded_x).T).T
        covariance = gp.compute_prior_covariance(x, x).addmm_(design, design.T, alpha=-1)
        factor = _factorise_block(covariance, noise[rows])
        whitened.append(_solve_lower(factor, torch.cat([design, columns], 1)))
        log_determinant += 2 * factor.diagonal().log().sum()
        if len(whitened) > _MAX_BUFFERED_BLOCKS:
            whitened = [_triangularise_rows(whitened)]
    triangle = _triangularise_rows(whitened)
    noise_factor = torch.linalg.solve_triangular(
        triangle[:m, :m], inducing_factor, upper=True, left=False
    )
    pseudo_columns = noise_factor @ triangle[:m, m:]
    factor = _factorise_covariance(gp, noise_factor)
    whitened_columns = torch.cat([_solve_lower(factor, pseudo_columns), triangle[m:, m:]])
    constant, scale, errors = fit_mean(whitened_columns, learn_mean=data.learn_mean)
    diagonal = factor.diagonal() * triangle.diagonal()[:m].abs() / inducing_factor.diagonal()
    log_determinant += 2 * diagonal.log().sum()
    deviance = compute_deviance(errors, scale, n) + float(log_determinant)
    if not math.isfinite(deviance):
        raise FloatingPointError(f"The {kernel.name!r} GP's summary has a deviance of {deviance}.")
    residuals = pseudo_columns @ pseudo_columns.new_tensor([1, -constant, -scale])
    arrays = residuals.numpy(force=True), noise_factor.numpy(force=True)
    return Summary(theta, constant, scale, *arrays, -deviance / 2)


def _factorise_block(covariance: Tensor, noise: Tensor) -> Tensor:
    """Factorise `covariance` + diag(`noise`) in place, without synchronising with the host."""
    diagonal = covariance.diagonal().clamp_min_(0).add_(noise)
    factor, error_code = torch.linalg.cholesky_ex(covariance)
    # If rounding has made the block indefinite, its observations are taken as independent.
    return torch.where(error_code > 0, diagonal.sqrt().diag(), factor)


def _triangularise_rows(blocks: list[Tensor]) -> Tensor:
    """Return the R factor of the stacked rows, which poses the same least-squares problem."""
    # The normal equations would square a condition number of up to 1e8.
    return torch.linalg.qr(torch.cat(blocks), mode="r").R


def _factorise_covariance(gp: GPPosterior, noise_factor: Tensor | None = None) -> Tensor:
    """Return the Cholesky factor of the prior covariance at the inducing points, plus N Nᵀ."""
    covariance = gp.compute_prior_covariance(gp.embedded_x, gp.embedded_x)
    if noise_factor is not None:
        covariance.addmm_(noise_factor, noise_factor.T)
    return compute_cholesky(covariance, _JITTER * (gp.outputscale + 1), gp.outputscale + 1)


def _solve_lower(factor: Tensor, columns: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, columns, upper=False)
