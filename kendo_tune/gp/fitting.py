"""Maximum a posteriori (MAP) estimation of a GP's hyperparameters.

Newton's method is used, with the average information matrix (Gilmour, Thompson and Cullis,
1995) as the Hessian. It costs no more than the gradient, and converges in one or two steps from
a warm start, where L-BFGS-B would first have to estimate the curvature again.
A `GPyTorchKernel` has no closed-form derivatives and provides its own optimiser.
"""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from torch import Tensor

from kendo_tune.gp.dataset import Dataset
from kendo_tune.gp.gpytorch_kernel import GPyTorchKernel
from kendo_tune.gp.kernels import Kernel, Stationary, compute_squared_distances
from kendo_tune.gp.posterior import GPPosterior
from kendo_tune.gp.priors import Priors

_MAX_NEWTON_STEPS = 30
MAX_STEP_SIZE = 1.5  # per entry of θ; the quadratic approximation is poor beyond it
_LINE_SEARCH_FRACTIONS = (1.0, 0.3, 0.1, 0.01)  # of a Newton step, tried in order
_MIN_LOW_RANK_SIZE = 256  # entries of θ from which the Woodbury identity saves time
ACTIVE_BOUND_CURVATURE = 1e12  # large enough to fix an entry of θ at its bound


def fit_gp(
    data: Dataset,
    kernel: Kernel,
    priors: Priors,
    tolerance: float,
    starts: list[np.ndarray] | None = None,
) -> GPPosterior:
    """Return the posterior at the MAP θ. `starts` defaults to the prior mode."""
    starts = starts or [priors.mode]
    theta = fit_hyperparameters(data, kernel, priors, starts, tolerance, device=data.x.device)
    return GPPosterior.build(kernel, data, theta)


def fit_hyperparameters(
    data: Dataset,
    kernel: Kernel,
    priors: Priors,
    starts: list[np.ndarray],
    tolerance: float,
    *,
    device: torch.device,
) -> np.ndarray:
    """Return the best θ from `starts`, each optimised until a step gains < `tolerance` nats."""
    data = data.to(device)
    if isinstance(kernel, GPyTorchKernel):
        maximise = kernel.maximise_log_posterior
    else:
        maximise = partial(_maximise_log_posterior, kernel)
    results = [maximise(data, priors, start, tolerance) for start in starts]
    # Take the first result within tolerance, so that rounding cannot decide between equal optima.
    best_value = max(value for value, _ in results)
    for value, theta in results:
        if value > best_value - tolerance:
            return theta
    raise FloatingPointError(f"The {kernel.name!r} GP has a log posterior of {best_value}.")


def compute_evidence_derivatives(posterior: GPPosterior) -> tuple[np.ndarray, np.ndarray]:
    """Return the log evidence's `(D + 2,)` gradient in θ and its average information matrix."""
    gradient, products, inverse = _compute_posterior_terms(posterior)
    return gradient, (products.T @ (inverse @ products)).numpy(force=True) / 2


def _compute_posterior_terms(posterior: GPPosterior) -> tuple[np.ndarray, Tensor, Tensor]:
    """Return the results of `compute_derivative_terms`, and K⁻¹."""
    kernel = posterior.kernel
    assert isinstance(kernel, Stationary)
    z, features = posterior.split_embedding(posterior.embedded_x)
    residuals = posterior.whitened_residuals[:, None]
    alpha = posterior.solve_upper(residuals)  # (n, 1)
    inverse = torch.cholesky_inverse(posterior.cholesky_factor)
    slope = posterior.outputscale * kernel.compute_derivative(compute_squared_distances(z, z))
    y, point_noise = posterior.cholesky_factor @ residuals, posterior.point_noise
    gradient, products = compute_derivative_terms(
        z, features, y, alpha, inverse, slope, point_noise, posterior.noise
    )
    return gradient.numpy(force=True), products, inverse


def compute_derivative_terms(
    z: Tensor,
    features: Tensor,
    y: Tensor,
    alpha: Tensor,
    inverse: Tensor,
    slope: Tensor,
    point_noise: Tensor,
    noise: Tensor | float,
) -> tuple[Tensor, Tensor]:
    """Return the log evidence's gradient tr((ααᵀ - K⁻¹) ∂ᵢK) / 2, and the columns ∂ᵢK α.

    With those `(n, D + 2)` columns U, the average information matrix is Uᵀ K⁻¹ U / 2.

    Args:
        z: `(n, D)` inputs divided by the lengthscales.
        features: `(n, B)` trend features Φ.
        y: `(n, 1)` observations minus the prior mean.
        alpha: `(n, 1)` K⁻¹ y.
        inverse: `(n, n)` K⁻¹.
        slope: `(n, n)` the output scale times `Stationary.compute_derivative`.
        point_noise: `(n,)` total noise variances, of which `noise` is the learned part.
    """
    # For lengthscale i, ∂K[a, b] = slope[a, b] (z[a, i] - z[b, i])². Expanding the square
    # turns every sum over b into a matrix product, so no (D, n, n) tensor is formed.
    z2 = z.square()
    lengthscale_products = (
        z2 * (slope @ alpha) - 2 * z * (slope @ (alpha * z)) + slope @ (alpha * z2)
    )
    weighted = inverse * slope
    lengthscale_traces = 2 * (weighted.sum(0) @ z2 - (z * (weighted @ z)).sum(0))

    # For the output scale, ∂K = K - diag(point_noise) - ΦΦᵀ.
    scale_product = y - point_noise[:, None] * alpha
    diagonal = inverse.diagonal()
    scale_trace = len(z) - diagonal @ point_noise
    if features.shape[1]:
        scale_product -= features @ (features.T @ alpha)
        scale_trace -= (features * (inverse @ features)).sum()
    # For the noise, ∂K = noise I.
    noise_product, noise_trace = noise * alpha, noise * diagonal.sum()

    products = torch.cat([lengthscale_products, scale_product, noise_product], 1)  # ∂K α
    traces = torch.cat([lengthscale_traces, torch.stack([scale_trace, noise_trace])])  # tr(K⁻¹ ∂K)
    return (alpha[:, 0] @ products - traces) / 2, products


def _maximise_log_posterior(
    kernel: Kernel, data: Dataset, priors: Priors, theta: np.ndarray, tolerance: float
) -> tuple[float, np.ndarray]:
    """Run Newton's method from `theta`; return the final log posterior and θ."""
    posterior = GPPosterior.build(kernel, data, theta)
    value = posterior.log_evidence + priors.compute_log_density(theta)
    for _ in range(_MAX_NEWTON_STEPS):
        step = _compute_newton_step(posterior, priors, theta)
        for fraction in _LINE_SEARCH_FRACTIONS:
            candidate = np.clip(theta + fraction * step, priors.lower, priors.upper)
            posterior = GPPosterior.build(kernel, data, candidate)
            gain = posterior.log_evidence + priors.compute_log_density(candidate) - value
            if gain > 0:
                theta, value = candidate, value + gain
                break
        if gain < tolerance:
            break
    return value, theta


def _compute_newton_step(posterior: GPPosterior, priors: Priors, theta: np.ndarray) -> np.ndarray:
    is_low_rank = len(theta) > max(len(posterior.embedded_x), _MIN_LOW_RANK_SIZE)
    if is_low_rank:  # information = rootᵀ root, of rank n
        gradient, products, _ = _compute_posterior_terms(posterior)
        root = posterior.solve_lower(products).numpy(force=True) / np.sqrt(2)
        diagonal = np.square(root).sum(0)
    else:
        gradient, information = compute_evidence_derivatives(posterior)
        diagonal = information.diagonal()
    prior_gradient, prior_curvature = priors.compute_derivatives(theta)
    gradient += prior_gradient
    # Damping shortens only the entries that would exceed MAX_STEP_SIZE, and preserves ascent.
    damping = abs(gradient) / MAX_STEP_SIZE - diagonal
    curvature = np.maximum(prior_curvature, damping)
    # An entry at an active bound cannot move, and must not affect the step of the others.
    is_bound_active = np.where(gradient > 0, theta >= priors.upper, theta <= priors.lower)
    curvature[is_bound_active] += ACTIVE_BOUND_CURVATURE
    if is_low_rank:  # the Woodbury identity
        scaled = root / curvature
        correction = np.linalg.solve(np.eye(len(root)) + scaled @ root.T, scaled @ gradient)
        step = gradient / curvature - scaled.T @ correction
    else:
        step = np.linalg.solve(information + np.diag(curvature), gradient)
    return step / max(1.0, abs(step).max() / MAX_STEP_SIZE)
