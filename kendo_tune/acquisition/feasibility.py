"""The probability that a trial succeeds and satisfies the outcome constraints."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kendo_tune.acquisition.normal import compute_log_probability_above
from kendo_tune.gp.ensemble import Ensemble

_MIN_SUCCESS_PROBABILITY = 0.8  # below it, the failure penalty applies
_FAILURE_PENALTY_EXPONENT = 100  # the penalty is (probability / minimum) to this power
_SUCCESS_THRESHOLD_MARGIN = 0.4  # distance of the threshold below the highest mean label


def compute_success_threshold(success: Ensemble, observed_x: Tensor) -> float:
    """Return the minimum acceptable success label, relative to the best one at `observed_x`.

    Random node failures lower the mean label everywhere, and must not exclude any region.
    """
    highest_mean = float(success.predict(observed_x).marginal.mean.max())
    return min(highest_mean, 1.0) - _SUCCESS_THRESHOLD_MARGIN


@dataclass(frozen=True)
class Feasibility:
    constraints: Sequence[tuple[Ensemble, float]]  # each model with its warped lower bound
    success: Ensemble | None  # regression on the labels 1 (success) and -1 (failure)
    success_threshold: float = 0.0  # see `compute_success_threshold`

    def is_likely_feasible(self, x: Tensor) -> Tensor:
        """Return a mask of the `(q, D)` points whose posterior means satisfy every constraint."""
        is_feasible = torch.ones(len(x), dtype=torch.bool, device=x.device)
        for ensemble, lower_bound in self.constraints:
            is_feasible &= ensemble.predict(x).marginal.mean > lower_bound
        if self.success is not None:
            is_feasible &= self.success.predict(x).marginal.mean > 0.0
        return is_feasible

    def compute_log_weight(self, x: Tensor) -> Tensor:
        """Return the log of the factor that multiplies the acquisition at the `(q, D)` points."""
        log_weight = x.new_zeros(len(x))
        for ensemble, lower_bound in self.constraints:
            log_weight += compute_log_probability_above(ensemble.predict(x).marginal, lower_bound)
        if self.success is not None:
            # Failed trials add no objective data, so the acquisition stays high near them and
            # can outweigh the probability alone. A low probability gets a steep extra penalty.
            label = self.success.predict(x).marginal
            log_probability = compute_log_probability_above(label, self.success_threshold)
            log_ratio = torch.clamp_max(log_probability - math.log(_MIN_SUCCESS_PROBABILITY), 0)
            log_weight += log_probability + _FAILURE_PENALTY_EXPONENT * log_ratio
        return log_weight
