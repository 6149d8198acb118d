"""The kernel interface, and stationary kernels: functions of the scaled squared distance r²."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from kendo_tune.gp.priors import Priors


def compute_squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Return squared distances between the rows of two matrices, or of two batches of them."""
    norms = a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2)
    add_product = norms.addmm_ if a.ndim == 2 else norms.baddbmm_
    # Rounding can give a negative result, and the square root is not differentiable at zero.
    return add_product(a, b.mT, alpha=-2).clamp_min_(1e-30)


class Kernel(ABC):
    """A covariance function, excluding the output scale and noise (the last two entries of θ)."""

    name: str

    def build_priors(self, default_priors: Priors) -> Priors:
        """Return the priors on θ, given those of a kernel with one lengthscale per column."""
        return default_priors

    @abstractmethod
    def bind_hyperparameters(self, theta: np.ndarray, x: Tensor) -> tuple[Kernel, Tensor]:
        """Return the kernel at θ and the `(D,)` lengthscales by which to divide inputs like `x`."""

    @abstractmethod
    def compute_matrix(self, a: Tensor, b: Tensor) -> Tensor:
        """Return k between the rows of two matrices, or of two batches of them."""

    @abstractmethod
    def compute_diagonal(self, scaled_x: Tensor) -> Tensor | float:
        """Return k between each row and itself."""

    def to(self, device: torch.device) -> Kernel:
        return self


class Stationary(Kernel):
    """A unit-variance kernel whose gradient and spectral density have closed forms."""

    smoothness: float  # the Matérn parameter nu

    def __init__(self, name: str | None = None) -> None:
        self.name = name or self.name

    def bind_hyperparameters(self, theta: np.ndarray, x: Tensor) -> tuple[Kernel, Tensor]:
        return self, torch.from_numpy(np.exp(theta[:-2])).to(x.device)

    def compute_matrix(self, a: Tensor, b: Tensor) -> Tensor:
        return self.compute_correlation(compute_squared_distances(a, b))

    def compute_diagonal(self, scaled_x: Tensor) -> float:
        return 1.0

    @abstractmethod
    def compute_correlation(self, r2: Tensor) -> Tensor:
        """Return k(r²)."""

    @abstractmethod
    def compute_derivative(self, r2: Tensor) -> Tensor:
        """Return -2 dk/dr². Multiplied by a column's term of r², it is dk/d(log lengthscale)."""

    def sample_frequencies(
        self, rng: np.random.Generator, count: int, column_count: int
    ) -> np.ndarray:
        """Sample `(count, column_count)` frequencies from the kernel's spectral density."""
        normal = rng.standard_normal((count, column_count))
        if math.isinf(self.smoothness):
            return normal
        # Multivariate Student-t: one scale for the whole vector, not one per column.
        degrees_of_freedom = 2 * self.smoothness
        return normal * np.sqrt(degrees_of_freedom / rng.chisquare(degrees_of_freedom, (count, 1)))


class RBF(Stationary):
    """k = exp(-r² / 2)"""

    name = "rbf"
    smoothness = math.inf

    def compute_correlation(self, r2: Tensor) -> Tensor:
        # exp is many times slower where it underflows, and exp(-200) is negligible.
        return torch.exp((-0.5 * r2).clamp_min(-200))

    def compute_derivative(self, r2: Tensor) -> Tensor:
        return self.compute_correlation(r2)


class Matern32(Stationary):
    """k = (1 + s) exp(-s), where s = √3 r"""

    name = "matern32"
    smoothness = 1.5

    def compute_correlation(self, r2: Tensor) -> Tensor:
        s = torch.sqrt(3 * r2)
        return (1 + s) * torch.exp(-s)

    def compute_derivative(self, r2: Tensor) -> Tensor:
        return 3 * torch.exp(-torch.sqrt(3 * r2))


class Matern52(Stationary):
    """k = (1 + s + s² / 3) exp(-s), where s = √5 r"""

    name = "matern52"
    smoothness = 2.5

    def compute_correlation(self, r2: Tensor) -> Tensor:
        s = torch.sqrt(5 * r2)
        return (1 + s).add(r2, alpha=5 / 3) * torch.exp(-s)

    def compute_derivative(self, r2: Tensor) -> Tensor:
        s = torch.sqrt(5 * r2)
        return 5 / 3 * (1 + s) * torch.exp(-s)


KERNELS: tuple[Stationary, ...] = (RBF(), Matern32(), Matern52())
