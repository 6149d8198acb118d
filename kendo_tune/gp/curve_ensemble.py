"""Learning-curve GPs with different kernels over progress, weighted by evidence."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kendo_tune.gp.curve_posterior import CurveDataset, CurveInputs, CurvePosterior

# Each member's exponent of progress. Near 0, every doubling of progress changes a curve equally,
# as under a constant learning rate. A larger one suits warm-up, decay and reinforcement learning.
PROGRESS_EXPONENTS = {"log-progress": -0.04, "root-progress": 0.65}
_LOG_PRIOR_WEIGHTS = {"log-progress": 0.0, "root-progress": -1.9}
_TEMPERING = 0.4  # exponent of the evidence in the weights
_MIN_WEIGHT = 0.1  # members below it are dropped


class PendingTrials(NamedTuple):
    """Running trials, whose final scores will be known without any further decision."""

    inputs: CurveInputs  # (p,) in order of priority
    relative_noise: np.ndarray  # (p,) larger for a trial that is less certain to reach its end


class CurveEnsemble:
    def __init__(self, data: CurveDataset, thetas: Mapping[str, np.ndarray]) -> None:
        members = {
            name: CurvePosterior(data, PROGRESS_EXPONENTS[name], theta)
            for name, theta in thetas.items()
        }
        log_weights = _TEMPERING * np.array([m.log_evidence for m in members.values()])
        log_weights += [_LOG_PRIOR_WEIGHTS[name] for name in members]
        weights = np.exp(log_weights - log_weights.max())
        if np.isnan(weights).any():
            raise FloatingPointError("The log evidence of a learning-curve GP is NaN.")
        is_kept = weights >= _MIN_WEIGHT * weights.sum()
        self.names = [name for name, keep in zip(members, is_kept, strict=True) if keep]
        self.weights = weights[is_kept] / weights[is_kept].sum()
        self._members = [members[name] for name in self.names]

    def get_kernel_weights(self) -> dict[str, float]:
        weights = dict(zip(self.names, self.weights.tolist(), strict=True))
        return dict.fromkeys(PROGRESS_EXPONENTS, 0.0) | weights

    def predict_final(
        self,
        inputs: CurveInputs,
        pending: PendingTrials | None = None,
        is_conditioned: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the `(q,)` mean and standard deviation of the final scores.

        Args:
            pending: Trials whose final scores are taken as observed, at their means.
            is_conditioned: `(p, q)` mask that limits each query to a prefix of `pending`.
        """
        means, variances = [], []
        for member in self._members:
            final = member.predict_scores(inputs)
            variance = final.variance
            if pending is not None and len(pending.relative_noise):
                other = member.predict_scores(pending.inputs)
                covariance = member.compute_covariance(other, other)
                np.fill_diagonal(covariance, other.variance * (1 + pending.relative_noise))
                cross = member.compute_covariance(other, final)
                reductions = np.linalg.solve(np.linalg.cholesky(covariance), cross) ** 2
                if is_conditioned is not None:
                    reductions *= is_conditioned
                variance = np.maximum(variance - reductions.sum(0), 1e-6)
            means.append(final.mean)
            variances.append(variance)
        mean = self.weights @ np.array(means)
        return mean, np.sqrt(self.weights @ (np.array(variances) + (np.array(means) - mean) ** 2))

    def compute_explained_variance(self, inputs: CurveInputs, fractions: np.ndarray) -> np.ndarray:
        """See `CurvePosterior.compute_explained_variance`; this uses the top member."""
        return self._members[self.weights.argmax()].compute_explained_variance(inputs, fractions)
