"""Random scalarisation of multiple objectives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

ScalarisationKind = Literal["linear", "chebyshev"]


@dataclass(frozen=True)
class Scalarisation:
    """Σ λ f (linear) or min λ (f - ideal) (Chebyshev), with λ ~ Dirichlet(concentration)."""

    kind: ScalarisationKind
    concentration: float

    def __post_init__(self) -> None:
        kinds = get_args(ScalarisationKind)
        if self.kind not in kinds:
            raise ValueError(f"scalarisation must be one of {kinds}; got {self.kind!r}.")
        if not (isinstance(self.concentration, int | float) and 0 < self.concentration < np.inf):
            raise ValueError(
                f"concentration must be a positive number; got {self.concentration!r}."
            )

    def sample_weights(self, rng: np.random.Generator, objective_count: int, count: int) -> Tensor:
        """Return `(objective_count, count)` weights λ."""
        return torch.from_numpy(rng.dirichlet([self.concentration] * objective_count, count).T)

    def __call__(self, values: Tensor, weights: Tensor, ideal: Tensor) -> tuple[Tensor, Tensor]:
        """Scalarise `(K, ...)` values, with which `weights` and `ideal` broadcast.

        Returns:
            The `(...)` scalar values, and their derivatives with respect to `values`.
        """
        terms = weights * (values - ideal)
        if self.kind == "linear":
            return terms.sum(0), weights
        minimum = terms.amin(0)
        return minimum, weights * (terms == minimum)
