"""Adapter for a user's GPyTorch kernel, which is fitted by autograd."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kendo_tune.gp.dataset import Dataset
from kendo_tune.gp.kernels import Kernel, compute_squared_distances
from kendo_tune.gp.posterior import GPPosterior, compute_cholesky
from kendo_tune.gp.priors import Priors, make_log_normal_prior

_MAX_LOSS_EVALUATIONS = 40  # per L-BFGS-B run
_EXTRA_COLUMN_LENGTHSCALE = 2.0  # of the fixed RBF factor


class GPyTorchKernel(Kernel):
    """A kernel whose θ starts with the offset of each raw parameter from its initial value.

    Args:
        column_count: The number of leading input columns passed to `module`. The remaining
            columns, such as the fidelity gap, get a fixed RBF factor.
    """

    def __init__(self, name: str, module: Any, column_count: int) -> None:
        self.name, self._column_count = name, column_count
        self._module = copy.deepcopy(module).to("cpu", torch.float64).eval()
        parameters = self._module.named_parameters()
        self._trainable_names = [key for key, value in parameters if value.requires_grad]
        self._module.requires_grad_(False)
        self._validate_module()

    def _validate_module(self) -> None:
        x = torch.from_numpy(np.random.default_rng(0).random((4, self._column_count)))
        try:
            matrix = self.compute_matrix(x, x)
            if matrix.shape != (4, 4):
                raise ValueError(f"expected shape (4, 4) for 4 points; got {tuple(matrix.shape)}")
            compute_cholesky(matrix.clone(), 1e-6, 1.0)
        except Exception as error:  # user code can raise any exception type
            raise ValueError(
                f"The kernel {self.name!r} does not work on {self._column_count} input columns: "
                f"{error}"
            ) from error

    def _get_parameters(self) -> list[Tensor]:
        return [self._module.get_parameter(name) for name in self._trainable_names]

    def build_priors(self, default_priors: Priors) -> Priors:
        # A weak prior on each offset, in addition to any priors registered on the module.
        count = sum(parameter.numel() for parameter in self._get_parameters())
        offset_priors = [make_log_normal_prior(1, 2)] * count
        return Priors(offset_priors, default_priors.outputscale, default_priors.noise)

    def bind_hyperparameters(self, theta: np.ndarray, x: Tensor) -> tuple[Kernel, Tensor]:
        kernel, start = self.to(x.device), 0
        for parameter in kernel._get_parameters():
            parameter += x.new_tensor(theta[start : start + parameter.numel()]).view_as(parameter)
            start += parameter.numel()
        return kernel, x.new_ones(x.shape[1])

    def compute_matrix(self, a: Tensor, b: Tensor) -> Tensor:
        leading, extra = slice(self._column_count), slice(self._column_count, None)
        matrix = self._module(a[..., leading], b[..., leading]).to_dense()
        r2 = compute_squared_distances(a[..., extra], b[..., extra])
        return matrix * torch.exp(-r2 / (2 * _EXTRA_COLUMN_LENGTHSCALE**2))

    def compute_diagonal(self, scaled_x: Tensor) -> Tensor:
        return self._module(scaled_x[:, : self._column_count], diag=True)

    def to(self, device: torch.device) -> GPyTorchKernel:
        kernel = copy.deepcopy(self)
        kernel._module.to(device)
        return kernel

    def maximise_log_posterior(
        self, data: Dataset, priors: Priors, theta: np.ndarray, tolerance: float
    ) -> tuple[float, np.ndarray]:
        """Run L-BFGS-B from `theta`; return the final log posterior and θ."""
        from scipy.optimize import Bounds, minimize  # slow to import

        def compute_loss(theta: np.ndarray) -> tuple[float, np.ndarray]:
            try:
                posterior = GPPosterior.build(self, data, theta)
            except RuntimeError:  # K is indefinite; a large loss makes the line search backtrack
                return 1e10, np.zeros_like(theta)
            value, gradient = _compute_value_and_gradient(posterior)
            prior_gradient, _ = priors.compute_derivatives(theta)
            return -value - priors.compute_log_density(theta), -gradient - prior_gradient

        options = {"maxfun": _MAX_LOSS_EVALUATIONS, "gtol": tolerance / 10}
        bounds = Bounds(priors.lower, priors.upper)
        result = minimize(
            compute_loss, theta, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
        return -float(result.fun), result.x


def _compute_value_and_gradient(posterior: GPPosterior) -> tuple[float, np.ndarray]:
    """Return the log evidence plus the module's own log priors, and its gradient in θ."""
    kernel = posterior.kernel
    assert isinstance(kernel, GPyTorchKernel)
    alpha = posterior.solve_upper(posterior.whitened_residuals[:, None])
    # ∂(log evidence)/∂K. By the chain rule, Σ (this ⊙ K) has the log evidence's gradient in θ.
    covariance_gradient = (alpha @ alpha.T - torch.cholesky_inverse(posterior.cholesky_factor)) / 2
    parameters = [parameter.requires_grad_() for parameter in kernel._get_parameters()]
    gradients: tuple[Tensor, ...] = ()
    with torch.enable_grad():
        x, _ = posterior.split_embedding(posterior.embedded_x)
        signal = posterior.outputscale * (covariance_gradient * kernel.compute_matrix(x, x)).sum()
        log_prior = signal.new_zeros(())
        for _, module, prior, get_value, _ in kernel._module.named_priors():
            log_prior = log_prior + prior.log_prob(get_value(module)).sum()
        if parameters:
            gradients = torch.autograd.grad(signal + log_prior, parameters, materialize_grads=True)
    scale_gradients = torch.stack([signal.detach(), posterior.noise * covariance_gradient.trace()])
    gradient = torch.cat([*(part.flatten() for part in gradients), scale_gradients])
    return posterior.log_evidence + log_prior.item(), gradient.numpy(force=True)
