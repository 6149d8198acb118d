"""The user's prior as a mean function of the model inputs. Its weight is learned from the data."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from kendo_tune.space.priors import Prior
from kendo_tune.space.search_space import SearchSpace

_MIN_WIDTH = 0.2  # of a basis function, in the unit interval; added in quadrature to the prior's
_STANDARDISATION_SAMPLES = 256


@dataclass(frozen=True)
class PriorMean:
    """A sum of B Gaussian basis functions of single columns, standardised over the space."""

    member_name: ClassVar[str] = "prior"
    input_dim: int  # the feature columns and the fidelity gap
    columns: Tensor  # (B,)
    centres: Tensor  # (B,)
    widths: Tensor  # (B,)
    offset: float = 0.0
    scale: float = 1.0

    @classmethod
    def from_prior(cls, prior: Prior, space: SearchSpace) -> PriorMean | None:
        """Return the mean function, or None if the prior prefers no point to another."""
        encoding, terms = space.encoding, []
        for index, (quantiles, values, _) in prior.marginals.items():
            points = np.full((len(values), len(space.parameters)), np.nan)
            points[:, index] = values
            columns = np.flatnonzero(encoding.column_parameters == index)
            features = encoding.to_features(points)[:, columns]
            if not encoding.unordered[index]:
                terms.append((columns[0], features.mean(), math.hypot(quantiles.std(), _MIN_WIDTH)))
            elif len(values) < encoding.sizes[index]:
                terms += [(columns[row.argmax()], row.max(), _MIN_WIDTH) for row in features]
        if not terms:
            return None
        tensors = (torch.from_numpy(np.array(field)) for field in zip(*terms, strict=True))
        mean = cls(len(encoding.column_parameters) + 1, *tensors)  # type: ignore[arg-type]
        unit = np.random.default_rng(0).random((_STANDARDISATION_SAMPLES, len(space.parameters)))
        samples = mean.evaluate(encoding.to_features(encoding.from_unit(unit)))
        if not np.ptp(samples):
            return None
        return replace(mean, offset=float(samples.mean()), scale=float(samples.std()))

    @property
    def device(self) -> torch.device:
        return self.centres.device

    def predict_mean(self, x: Tensor) -> Tensor:
        """Return the `(q,)` values at `x`, whose leading columns are `Encoding.to_features`."""
        distances = (x[:, self.columns] - self.centres) / self.widths
        return ((-distances.square() / 2).exp().sum(1) - self.offset) / self.scale

    def evaluate(self, features: np.ndarray) -> np.ndarray:
        """Return `predict_mean` of an array."""
        return self.predict_mean(torch.from_numpy(features)).numpy()

    def to(self, device: torch.device) -> PriorMean:
        columns, centres, widths = (t.to(device) for t in (self.columns, self.centres, self.widths))
        return replace(self, columns=columns, centres=centres, widths=widths)
