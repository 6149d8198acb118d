"""A Bayesian linear model on explicit features, added to a GP's kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

_LINEAR_VARIANCE = 0.8  # total prior variance of the linear terms
_INTERACTION_VARIANCE = 0.4  # total prior variance of the pairwise products
_SHARED_OPTION_VARIANCE = 0.15  # prior variance of each group of shared option columns
_SOURCE_WEIGHT_MEAN, _SOURCE_WEIGHT_STD = 0.6, 0.6  # prior on the weight of `Trend.source`
_MAX_INTERACTION_COLUMNS = 24  # with more columns, the products would cost more than the kernel
_ADDITIVE_VARIANCE = 3.0  # total prior variance of the additive basis functions
_BASIS_COUNT_RANGE, _MAX_BASIS_COUNT = (3, 12), 120  # per column, and for all columns


class MeanFunction(Protocol):
    """A fixed function of the inputs, such as the posterior mean of a source task's GP."""

    @property
    def input_dim(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    def predict_mean(self, x: Tensor) -> Tensor:
        """Return the `(q,)` values at the `(q, D)` points `x`."""

    def to(self, device: torch.device) -> MeanFunction: ...


@dataclass(frozen=True)
class Trend:
    """B features, whose weights have independent unit-variance priors."""

    linear: Tensor  # (D, B₁) maps the standardised inputs to the first B₁ features
    pairs: Tensor  # (2, B₂) the column pairs whose products are the next B₂ features
    source: MeanFunction | None = None  # the last feature
    additive_columns: Tensor | None = None  # indices; see `compute_additive_basis`

    @classmethod
    def from_columns(
        cls, is_ordered: np.ndarray, is_magnitude: np.ndarray, shared_options: Sequence[np.ndarray]
    ) -> Trend | None:
        """Return the trend for a search space's columns, or None if it would have no features.

        Args:
            is_ordered: `(D,)` mask of the numeric columns.
            is_magnitude: `(D,)` mask of the counts and log-scale columns. Such parameters tend
                to follow power laws and to interact, as batch size and learning rate do.
            shared_options: Groups of columns that encode the same option of different choices.
        """
        identity = np.eye(len(is_ordered))
        is_linear = is_ordered if is_magnitude.any() else np.zeros_like(is_ordered)
        blocks = [identity[:, is_linear] * np.sqrt(_LINEAR_VARIANCE / max(is_linear.sum(), 1))]
        for columns in shared_options:
            indicator = identity[:, columns].sum(1, keepdims=True)
            blocks.append(indicator * np.sqrt(_SHARED_OPTION_VARIANCE / len(columns)))
        interacts = np.outer(is_linear, is_linear) & (is_magnitude | is_magnitude[:, None])
        if is_linear.sum() > _MAX_INTERACTION_COLUMNS:
            interacts[:] = False
        pairs = np.array(np.nonzero(np.triu(interacts, 1)))
        trend = cls(torch.from_numpy(np.hstack(blocks)), torch.from_numpy(pairs))
        return trend if trend.linear.numel() else None

    @classmethod
    def from_source(cls, source: MeanFunction, base: Trend | None) -> Trend:
        """Return `base` with `source` as an additional feature, of positive prior mean weight."""
        return replace(base or cls.make_empty(source.input_dim, source.device), source=source)

    @classmethod
    def make_empty(cls, input_dim: int, device: torch.device) -> Trend:
        linear = torch.zeros(input_dim, 0, dtype=torch.float64, device=device)
        return cls(linear, linear.new_zeros(2, 0).long())

    def compute_features(self, x: Tensor) -> Tensor:
        """Return the `(q, B)` features of `(q, D)` points."""
        # The clamp limits extrapolation to external trials that lie far outside the unit cube.
        standardised = (x.clamp(-0.5, 1.5) - 0.5).mul_(12**0.5)
        blocks = [standardised @ self.linear]
        if pair_count := self.pairs.shape[1]:
            columns = standardised.T.contiguous()
            products = columns[self.pairs[0]] * columns[self.pairs[1]]
            blocks.append(products.mul_((_INTERACTION_VARIANCE / pair_count) ** 0.5).T)
        if self.additive_columns is not None:
            blocks.append(compute_additive_basis(x[:, self.additive_columns]))
        if self.source is not None:
            blocks.append(_SOURCE_WEIGHT_STD * self.source.predict_mean(x)[:, None])
        return torch.cat(blocks, 1)

    def compute_prior_mean(self, features: Tensor) -> Tensor | float:
        """Return the `(q,)` prior mean, given a matrix whose last columns are the features."""
        if self.source is None:
            return 0.0
        return features[:, -1] * (_SOURCE_WEIGHT_MEAN / _SOURCE_WEIGHT_STD)

    def to(self, device: torch.device) -> Trend:
        source = None if self.source is None else self.source.to(device)
        columns = None if self.additive_columns is None else self.additive_columns.to(device)
        return Trend(self.linear.to(device), self.pairs.to(device), source, columns)


def compute_additive_basis(x: Tensor) -> Tensor:
    """Return features whose inner product approximates a sum of one RBF kernel per column of `x`.

    They are Gaussian basis functions exp(-(x - c)² / h²) on a grid of spacing h / 1.25, which
    extends one step beyond the unit interval. The kernel's lengthscale is h: 0.14 for up to 10
    columns, and longer for more.
    """
    count = int(np.clip(_MAX_BASIS_COUNT // x.shape[1], *_BASIS_COUNT_RANGE))
    spacing, width = 1 / max(count - 3, 2), 1.25
    offsets = torch.arange(count, dtype=x.dtype, device=x.device) - (count - 1) / 2
    distances = (x[..., None] - 0.5) / (spacing * width) - offsets / width
    # The squares of one column's basis functions sum to width √(π / 2).
    amplitude = math.sqrt(_ADDITIVE_VARIANCE / (x.shape[1] * width * math.sqrt(math.pi / 2)))
    return distances.square_().neg_().clamp_min_(-200).exp_().mul_(amplitude).flatten(1)
