"""A BoTorch model defined by a mean and a covariance function for each output."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from botorch.posteriors.gpytorch import GPyTorchPosterior
from botorch.posteriors.posterior import Posterior
from botorch.sampling.base import MCSampler
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import to_linear_operator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

# Fraction of the output variance added to covariance diagonals: acquisition functions factorise
# the covariance of duplicate points, which is singular.
_RELATIVE_JITTER = 1e-9


class IndependentGPModel(Model):
    """Independent Gaussian processes, one for each output, in the outputs' units."""

    train_inputs: tuple[Tensor, ...]
    noise: Tensor  # (K,) observation noise variance
    output_std: Tensor  # (K,) standard deviation of the training targets

    @abstractmethod
    def compute_moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return `(..., K, q)` means and `(..., K, q, q)` covariances at `(..., q, d)` points."""

    @property
    def num_outputs(self) -> int:
        return len(self.noise)

    @property
    def batch_shape(self) -> torch.Size:
        return self.train_inputs[0].shape[:-2]

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        d = self.train_inputs[0].shape[-1]
        if X.ndim < 2 or X.shape[-1] != d:
            raise ValueError(f"X must have the shape (..., q, {d}); got {tuple(X.shape)}.")
        means, covariances = self.compute_moments(X.to(self.noise))
        if isinstance(observation_noise, Tensor):
            noise = observation_noise
        else:
            noise = self.noise if observation_noise else torch.zeros_like(self.noise)
        covariances = (covariances + self._build_noise_covariance(noise, X.shape[-2])).to(X)
        means = means.expand(*covariances.shape[:-1]).to(X)
        outputs = [
            MultivariateNormal(means[..., k, :], to_linear_operator(covariances[..., k, :, :]))
            for k in (range(self.num_outputs) if output_indices is None else output_indices)
        ]
        if len(outputs) == 1:
            posterior = GPyTorchPosterior(outputs[0])
        else:
            joint = MultitaskMultivariateNormal.from_independent_mvns(outputs)
            posterior = GPyTorchPosterior(joint)
        return posterior_transform(posterior=posterior, X=X) if posterior_transform else posterior

    def __copy__(self) -> IndependentGPModel:
        """Return an independent module that shares the immutable fitted ensembles."""
        model = object.__new__(type(self))
        for name, value in vars(self).items():
            vars(model)[name] = copy.copy(value) if isinstance(value, dict | set) else value
        for name, buffer in self.named_buffers(recurse=False):
            model.register_buffer(name, buffer.clone())  # load_state_dict overwrites it in place
        for name, submodule in self.named_children():
            model.add_module(name, copy.copy(submodule))
        return model

    def _build_noise_covariance(self, noise: Tensor, q: int) -> Tensor:
        """Return `(..., K, q, q)` diagonal matrices; `noise` broadcasts to `(..., q, K)`."""
        jitter = _RELATIVE_JITTER * self.output_std.square().expand(q, -1)
        return (noise.to(self.noise) + jitter).mT.diag_embed()

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **kwargs: Any
    ) -> IndependentGPModel:
        """Condition on `(..., n, K)` values, keeping the hyperparameters and kernel weights."""
        return _ConditionedModel(self, X.to(self.noise), Y.to(self.noise), noise)

    def fantasize(
        self, X: Tensor, sampler: MCSampler, observation_noise: Tensor | None = None, **kwargs: Any
    ) -> IndependentGPModel:
        """Return a batch of models, each conditioned on one posterior sample at `X`."""
        noise = True if observation_noise is None else observation_noise
        values = sampler(self.posterior(X, observation_noise=noise))
        return self.condition_on_observations(X, values, observation_noise)


class _ConditionedModel(IndependentGPModel):
    """The Gaussian posterior of `base`, conditioned on the additional observations `x`, `y`."""

    _x: Tensor
    _y: Tensor
    _noise_covariance: Tensor

    def __init__(
        self, base: IndependentGPModel, x: Tensor, y: Tensor, noise: Tensor | None
    ) -> None:
        super().__init__()
        self._base = copy.copy(base)  # unaffected if `base` is later moved or loaded into
        noise = base.noise if noise is None else noise
        buffers = {"_x": x, "_y": y, "noise": base.noise, "output_std": base.output_std}
        buffers["_noise_covariance"] = base._build_noise_covariance(noise, x.shape[-2])
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor.clone())
        self.train_inputs = (_concatenate_points(base.train_inputs[0], x, y.shape[:-2]),)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _ConditionedModel:
        """Apply the device of `to` and similar methods, but keep the buffers in float64."""
        self.train_inputs = (fn(self.train_inputs[0]),)
        super()._apply(lambda tensor: tensor.to(self.train_inputs[0].device), recurse)
        return self

    def compute_moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        n = self._x.shape[-2]
        means, joint = self._base.compute_moments(_concatenate_points(self._x, x))
        factor = psd_safe_cholesky(joint[..., :n, :n] + self._noise_covariance)
        whitened = torch.linalg.solve_triangular(factor, joint[..., :n, n:], upper=False)
        gain = torch.linalg.solve_triangular(factor.mT, whitened, upper=True)
        residuals = (self._y.mT - means[..., :n]).unsqueeze(-2)
        means = means[..., n:] + (residuals @ gain).squeeze(-2)
        covariances = joint[..., n:, n:] - whitened.mT @ whitened
        return means, covariances.expand(*means.shape, -1)


def _concatenate_points(first: Tensor, second: Tensor, batch_shape: tuple[int, ...] = ()) -> Tensor:
    """Concatenate batches of points, broadcasting them with each other and with `batch_shape`."""
    shape = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2], batch_shape)
    return torch.cat([part.to(second).expand(*shape, -1, -1) for part in (first, second)], -2)
