"""KENDO-AL and KENDO-BO as BoTorch acquisition functions."""

from __future__ import annotations

from abc import abstractmethod

import numpy as np
import torch
from botorch.acquisition.acquisition import AcquisitionFunction
from torch import Tensor

from kendo_tune.acquisition.disagreement import Disagreement, compute_kernel_disagreement
from kendo_tune.acquisition.optima import PathSearch, sample_optima
from kendo_tune.acquisition.scalarisation import Scalarisation, ScalarisationKind
from kendo_tune.botorch_adapter.ensemble_gp import EnsembleGP
from kendo_tune.execution import isolate_torch
from kendo_tune.gp.ensemble import Ensemble
from kendo_tune.models.presets import PRESETS

_CANDIDATE_COUNT = 512  # random points from which the maximisation of each sample path starts


class _EnsembleAcquisition(AcquisitionFunction):
    """A q=1 acquisition function; `optimize_acqf(..., sequential=True)` builds batches."""

    model: EnsembleGP

    def __init__(self, model: EnsembleGP) -> None:
        if not isinstance(model, EnsembleGP):
            raise TypeError(
                f"{type(self).__name__} requires an EnsembleGP; got {type(model).__name__}."
            )
        super().__init__(model)

    def set_X_pending(self, X_pending: Tensor | None = None) -> None:
        super().set_X_pending(X_pending)
        self._ensembles = self._conditioned_ensembles = self.model.ensembles
        if X_pending is not None:
            with isolate_torch():
                pending = self.model.to_unit(X_pending)
                self._conditioned_ensembles = [
                    ensemble.condition_on_pending(pending) for ensemble in self._ensembles
                ]

    @abstractmethod
    def _evaluate_points(self, x: Tensor) -> Tensor:
        """Return the `(q,)` acquisition values of `(q, d)` points in the unit cube."""

    def forward(self, X: Tensor) -> Tensor:
        X = X if X.ndim > 2 else X.unsqueeze(0)
        if X.shape[-2] != 1:
            raise ValueError(
                f"{type(self).__name__} supports only q=1; got q={X.shape[-2]}. For a batch, use "
                "optimize_acqf(..., sequential=True)."
            )
        if self._ensembles is not self.model.ensembles:  # the model was moved or loaded into
            self.set_X_pending(self.X_pending)
        x = self.model.to_unit(X).flatten(0, -2)
        return self._evaluate_points(x).view(X.shape[:-2]).to(X)


class KendoAL(_EnsembleAcquisition):
    """Mean Hellinger distance of the members' predictions from the ensemble's (KENDO eq. 10).

    Each output's value is scaled by the fraction of its variance that remains after conditioning
    on `X_pending`; the outputs are then summed.
    """

    def __init__(self, model: EnsembleGP, X_pending: Tensor | None = None) -> None:
        super().__init__(model)
        self.set_X_pending(X_pending)

    def _evaluate_points(self, x: Tensor) -> Tensor:
        total = x.new_zeros(len(x))
        for ensemble, conditioned in zip(self._ensembles, self._conditioned_ensembles, strict=True):
            prediction = ensemble.predict(x)
            observations = ensemble.predict_observations(prediction)
            value = compute_kernel_disagreement(ensemble.weights, observations)
            if conditioned is not ensemble:
                pairs = zip(conditioned.predict(x).members, prediction.members, strict=True)
                ratios = torch.stack([after.variance / before.variance for after, before in pairs])
                value = value * (ensemble.weights @ ratios)
            total = total + value
        return total


class KendoBO(_EnsembleAcquisition):
    """Change in the prediction given a sampled maximum (KENDO eq. 8; eq. 12 for several outputs).

    Args:
        bounds: `(2, d)` box in which the maxima are searched.
        paths: The number of maxima sampled for each kernel.
        seed: Seed of those samples; by default drawn from torch's global generator.
    """

    def __init__(
        self,
        model: EnsembleGP,
        bounds: Tensor,
        X_pending: Tensor | None = None,
        *,
        paths: int = 8,
        scalarisation: ScalarisationKind = "linear",
        concentration: float = 1.0,
        seed: int | None = None,
    ) -> None:
        super().__init__(model)
        d = model.train_inputs[0].shape[-1]
        if bounds.shape != (2, d):
            raise ValueError(f"bounds must have the shape (2, {d}); got {tuple(bounds.shape)}.")
        self._bounds, self._path_count = bounds.clone(), paths
        self._scalarisation = Scalarisation(scalarisation, concentration)
        self._seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        self.set_X_pending(X_pending)

    def set_X_pending(self, X_pending: Tensor | None = None) -> None:
        super().set_X_pending(X_pending)
        with isolate_torch():
            self._disagreement = self._build_disagreement(self._conditioned_ensembles)

    def _build_disagreement(self, ensembles: list[Ensemble]) -> Disagreement:
        rng, (low, high) = np.random.default_rng(self._seed), self.model.to_unit(self._bounds)
        search = PathSearch(
            path_count=self._path_count,
            feature_count=PRESETS["paper"].acquisition.feature_count,
            scalarisation=self._scalarisation,
            free_columns=tuple(range(len(low))),
            bounds=tuple(zip(low.tolist(), high.tolist(), strict=True)),
        )
        candidates = low + (high - low) * low.new_tensor(rng.random((_CANDIDATE_COUNT, len(low))))
        optima = []
        # Each `members` tuple holds one kernel's posterior for every output.
        for members in zip(*(ensemble.members for ensemble in ensembles), strict=True):
            seed = int(rng.integers(2**63))
            sample = sample_optima(candidates, members, search, seed, device=low.device)
            optima.append(sample._replace(x=sample.x.to(low), values=sample.values.to(low)))
        return Disagreement(ensembles, optima)

    def _evaluate_points(self, x: Tensor) -> Tensor:
        return self._disagreement([ensemble.predict(x) for ensemble in self._conditioned_ensembles])
