"""A mixture of GP posteriors, weighted by their evidence (marginal likelihood)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kendo_tune.gp.posterior import MAX_PENDING_NOISE, Gaussian, GPPosterior, GPPrediction


def match_moments(weights: Tensor, means: Tensor, variances: Tensor) -> Gaussian:
    """Return the `(q,)` Gaussian with a mixture's mean and variance (eq. 6-7).

    Args:
        weights: `(M,)`, summing to one.
        means: `(M, q)`.
        variances: `(M, q)`.
    """
    mean = weights @ means
    # Centre before squaring: E[f²] - E[f]² cancels when the means are large relative to the std.
    return Gaussian(mean, weights @ (variances + (means - mean).square()))


class EnsemblePrediction(NamedTuple):
    """The posterior of f at q points: that of each member, and the moment-matched mixture."""

    members: list[GPPrediction]
    marginal: Gaussian


@dataclass(frozen=True)
class Ensemble:
    members: tuple[GPPosterior, ...]
    weights: Tensor  # (M,)

    @classmethod
    def from_members(cls, members: Sequence[GPPosterior], tempering: float = 1.0) -> Ensemble:
        """Weight each member by its evidence (eq. 4), raised to the power `tempering`."""
        log_evidence = members[0].embedded_x.new_tensor([member.log_evidence for member in members])
        return cls(tuple(members), torch.softmax(tempering * log_evidence, 0))

    @property
    def log_evidence(self) -> float:
        """The highest log evidence of any member."""
        return max(member.log_evidence for member in self.members)

    @property
    def noise(self) -> float:
        """The weighted mean of the members' noise variances."""
        pairs = zip(self.weights.tolist(), self.members, strict=True)
        return sum(weight * member.noise for weight, member in pairs)

    def get_kernel_weights(self) -> dict[str, float]:
        names = [member.name for member in self.members]
        return dict(zip(names, self.weights.tolist(), strict=True))

    def predict(self, x: Tensor) -> EnsemblePrediction:
        """Return the posterior of f at the `(q, D)` points `x`."""
        # Members usually share one trend, whose features are then computed once.
        trends = {id(member.trend): member.trend for member in self.members if member.trend}
        features = {key: trend.compute_features(x) for key, trend in trends.items()}
        predictions = [member.predict(x, features.get(id(member.trend))) for member in self.members]
        if len(predictions) == 1:
            return EnsemblePrediction(predictions, predictions[0].marginal)
        means = torch.stack([prediction.mean for prediction in predictions])
        variances = torch.stack([prediction.variance for prediction in predictions])
        return EnsemblePrediction(predictions, match_moments(self.weights, means, variances))

    def compute_covariance(self, prediction: EnsemblePrediction, batch_size: int) -> Tensor:
        """Return the mixture's `(q / b, b, b)` covariances within batches of b = `batch_size`."""
        total = prediction.marginal.mean.new_zeros(())
        for weight, member, f in zip(self.weights, self.members, prediction.members, strict=True):
            batches = f.split_batches(batch_size)
            offsets = (f.mean - prediction.marginal.mean).view(-1, batch_size, 1)
            covariance = member.compute_covariance(batches, batches).baddbmm(offsets, offsets.mT)
            total = total + weight * covariance
        return total

    def predict_observations(self, prediction: EnsemblePrediction) -> Gaussian:
        """Return each member's `(M, q)` predictive distribution, observation noise included."""
        pairs = zip(prediction.members, self.members, strict=True)
        variances = torch.stack([f.variance + member.noise for f, member in pairs])
        return Gaussian(torch.stack([f.mean for f in prediction.members]), variances)

    def condition_on_pending(self, x: Tensor, max_noise: float = MAX_PENDING_NOISE) -> Ensemble:
        """Condition each member on its own posterior mean at `x`, keeping the weights."""
        if not len(x):
            return self
        members = tuple(member.condition_on_pending(x, max_noise) for member in self.members)
        return Ensemble(members, self.weights)

    def select_top_member(self) -> Ensemble:
        """Return the ensemble of only the member with the largest weight."""
        return self.select_members([int(self.weights.argmax())])

    def select_members(self, indices: list[int]) -> Ensemble:
        """Return the ensemble of the members at `indices`, with renormalised weights."""
        weights = self.weights[indices]
        return Ensemble(tuple(self.members[index] for index in indices), weights / weights.sum())
