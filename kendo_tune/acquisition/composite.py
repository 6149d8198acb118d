"""A product of acquisition terms, evaluated as the sum of their logarithms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from kendo_tune.acquisition.disagreement import Disagreement
from kendo_tune.acquisition.improvement import Improvement
from kendo_tune.gp.ensemble import Ensemble, EnsemblePrediction
from kendo_tune.gp.posterior import Gaussian

# Maps `(q, D)` points and each objective's prediction at them to `(q,)` log values.
LogTerm = Callable[[Tensor, Sequence[EnsemblePrediction]], Tensor | float]
_MIN_TERM_VALUE = 1e-300  # keeps the logarithm finite, so that the other terms still rank points


@dataclass(frozen=True)
class CompositeAcquisition:
    objectives: Sequence[Ensemble]
    terms: Sequence[LogTerm]

    def __call__(self, x: Tensor) -> Tensor:
        """Return the `(q,)` sum of the terms, in order, at the `(q, D)` points `x`."""
        predictions = [ensemble.predict(x) for ensemble in self.objectives]
        total = x.new_zeros(len(x))
        for term in self.terms:
            total += term(x, predictions)
        return total


@dataclass(frozen=True)
class InputTerm:
    """A term that does not use the objectives, such as feasibility or a cost penalty."""

    compute_log_weight: Callable[[Tensor], Tensor | float]

    def __call__(self, x: Tensor, predictions: Sequence[EnsemblePrediction]) -> Tensor | float:
        return self.compute_log_weight(x)


@dataclass(frozen=True)
class DisagreementTerm:
    disagreement: Disagreement

    def __call__(self, x: Tensor, predictions: Sequence[EnsemblePrediction]) -> Tensor:
        return self.disagreement(predictions).clamp_min(_MIN_TERM_VALUE).log()


@dataclass(frozen=True)
class ImprovementTerm:
    improvement: Improvement
    exploration_scale: float = 1.0  # multiplies the posterior standard deviations

    def __call__(self, x: Tensor, predictions: Sequence[EnsemblePrediction]) -> Tensor:
        marginals = (prediction.marginal for prediction in predictions)
        scaled = [Gaussian(f.mean, self.exploration_scale**2 * f.variance) for f in marginals]
        return self.improvement(scaled).clamp_min(_MIN_TERM_VALUE).log()
