"""KENDO-AL: greedy batch selection of the most informative candidates for active learning."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kendo_tune.acquisition.disagreement import compute_kernel_disagreement
from kendo_tune.gp.ensemble import Ensemble
from kendo_tune.gp.posterior import JITTER, MAX_PENDING_NOISE, compute_cholesky

CANDIDATE_COUNT = 384  # candidates per selection; the cost is quadratic in it
_WEIGHT_TEMPERING = 0.2  # exponent that flattens the weights after one kernel dominates
_DISAGREEMENT_OFFSET = 0.01  # keeps the acquisition positive where all members agree
_MAX_SQUARED_CORRELATION = 0.9  # stops a candidate's correlation with itself from dominating


class InformationGainSelector:
    """Selects candidates one at a time, conditioning on each selection.

    Args:
        ensembles: One per output.
        x: `(q, D)` candidates, which also represent the target distribution of predictions.
        pending: Points whose labels have not arrived yet.
        use_information_gain: Multiply eq. 10, which is zero once one weight is 1, by the expected
            predictive information gain over the candidates (Bickford Smith et al., 2023).
    """

    def __init__(
        self, ensembles: Sequence[Ensemble], x: Tensor, pending: Tensor, use_information_gain: bool
    ) -> None:
        self._outputs = [
            _OutputCovariance(ensemble, x, pending, use_information_gain) for ensemble in ensembles
        ]
        self._log_mask = x.new_zeros(len(x))  # -inf for the selected candidates

    def select_next(self, log_weight: Tensor | float = 0.0) -> int:
        """Return the index of the best remaining candidate, and mark it as pending."""
        values = torch.stack([output.compute_acquisition() for output in self._outputs]).sum(0)
        if values.isnan().any():
            raise FloatingPointError("The acquisition function returned NaN for a candidate.")
        index = int((values.clamp_min(1e-300).log() + log_weight + self._log_mask).argmax())
        self._log_mask[index] = -math.inf
        for output in self._outputs:
            output.condition_on_candidate(index)
        return index


class _OutputCovariance:
    """One output's mixture covariance between the candidates, given the pending points.

    The mixture is conditioned as one Gaussian: conditioning each member on its own mean would
    never reduce the variance between the members.
    """

    def __init__(
        self, ensemble: Ensemble, x: Tensor, pending: Tensor, use_information_gain: bool
    ) -> None:
        self._use_information_gain, self._noise, q = use_information_gain, ensemble.noise, len(x)
        prediction, weights = ensemble.predict(torch.cat([x, pending])), ensemble.weights
        if use_information_gain:
            weights = torch.softmax(_WEIGHT_TEMPERING * weights.clamp_min(1e-6).log(), 0)
        observations = ensemble.predict_observations(prediction)
        self._disagreement = compute_kernel_disagreement(weights, observations)[:q]
        self._initial_variance = prediction.marginal.variance[:q]
        scale = max(member.outputscale for member in ensemble.members)
        # Pending labels count as nearly noise-free, or a batch would cluster at one noisy point.
        self._pending_noise = max(min(self._noise, MAX_PENDING_NOISE), 1e3 * JITTER * scale)
        [joint] = ensemble.compute_covariance(prediction, q + len(pending))
        factor = compute_cholesky(joint[q:, q:], self._pending_noise, scale)
        whitened = torch.linalg.solve_triangular(factor, joint[q:, :q], upper=False)
        self._covariance = joint[:q, :q].addmm(whitened.T, whitened, alpha=-1)

    def compute_acquisition(self) -> Tensor:
        variance = self._covariance.diagonal().clamp_min(0)
        if not self._use_information_gain:
            return self._disagreement * variance / self._initial_variance
        precision = 1 / (variance + self._noise)
        squared_correlation = self._covariance.square().mul_(precision).mul_(precision[:, None])
        squared_correlation.clamp_max_(_MAX_SQUARED_CORRELATION)
        # The mutual information of two Gaussians is -log(1 - correlation²) / 2.
        information = -squared_correlation.neg_().log1p_().mean(1)
        return information * (self._disagreement + _DISAGREEMENT_OFFSET).sqrt()

    def condition_on_candidate(self, index: int) -> None:
        column = self._covariance[index].clone()
        variance = max(float(column[index]), 0) + self._pending_noise
        self._covariance.addr_(column, column, alpha=-1 / variance)
