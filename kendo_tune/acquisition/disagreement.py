"""KENDO's acquisition functions: Hellinger distances from the ensemble's prediction."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from kendo_tune.acquisition.optima import Optima
from kendo_tune.gp.ensemble import Ensemble, EnsemblePrediction, match_moments
from kendo_tune.gp.posterior import Gaussian


def compute_hellinger_distance(a: Gaussian, b: Gaussian) -> Tensor:
    """Return the Hellinger distance H between Gaussians (the square root of eq. 19)."""
    total = a.variance + b.variance
    # H² = 1 - overlap (the Bhattacharyya coefficient); log1p and expm1 keep a small H accurate.
    # (2 σa σb / total)² = 1 - imbalance²
    imbalance = (a.variance - b.variance) / total
    log_overlap = (torch.log1p(-imbalance.square()) - (a.mean - b.mean).square() / total) / 4
    # The square root is not differentiable at zero.
    return torch.sqrt((-torch.expm1(log_overlap)).clamp_min(1e-200))


def compute_kernel_disagreement(weights: Tensor, members: Gaussian) -> Tensor:
    """Return eq. 10 at q points, given `(M,)` weights and the members' `(M, q)` predictions."""
    return weights @ compute_hellinger_distance(match_moments(weights, *members), members)


class Disagreement:
    """The mean change in the prediction from conditioning on an optimum (eq. 12; eq. 8 if K = 1).

    Args:
        ensembles: One per objective.
        optima: One set of sampled optima per member.
    """

    def __init__(self, ensembles: Sequence[Ensemble], optima: Sequence[Optima]) -> None:
        self._ensembles = ensembles
        self._fantasy_points = []
        for ensemble in ensembles:
            pairs = zip(ensemble.members, optima, strict=True)
            self._fantasy_points.append([member.predict(samples.x) for member, samples in pairs])
        self._values = torch.stack([samples.values for samples in optima], 1)  # (K, M, S)

    def __call__(self, predictions: Sequence[EnsemblePrediction]) -> Tensor:
        """Return the `(q,)` values, given each objective's prediction at the same points."""
        distances = [self._compute_mean_distance(k, f) for k, f in enumerate(predictions)]
        return torch.stack(distances).sum(0)

    def _compute_mean_distance(self, objective: int, prediction: EnsemblePrediction) -> Tensor:
        ensemble, values = self._ensembles[objective], self._values[objective]
        fantasy_points = self._fantasy_points[objective]
        conditionals = [
            member.condition_on_fantasies(prediction.members[m], fantasy_points[m], values[m])
            for m, member in enumerate(ensemble.members)
        ]
        means, variances = zip(*conditionals, strict=True)
        f = Gaussian(torch.stack(means), torch.stack(variances))  # (M, S, q)
        # The distances are between predictive distributions of y, so they include the noise.
        noise = values.new_tensor([member.noise for member in ensemble.members])[:, None, None]
        marginal = Gaussian(prediction.marginal.mean, prediction.marginal.variance + ensemble.noise)
        distances = compute_hellinger_distance(marginal, Gaussian(f.mean, f.variance + noise))
        return ensemble.weights @ distances.mean(1)
