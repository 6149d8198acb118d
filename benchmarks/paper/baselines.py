"""The paper's baselines, as implemented in BoTorch. The seed selects one of the three kernels."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from botorch import acquisition
from botorch.acquisition import multi_objective
from botorch.acquisition.bayesian_active_learning import qBayesianActiveLearningByDisagreement
from botorch.acquisition.joint_entropy_search import qJointEntropySearch
from botorch.acquisition.multi_objective import joint_entropy_search, predictive_entropy_search
from botorch.acquisition.multi_objective import max_value_entropy_search as max_value
from botorch.acquisition.multi_objective import utils as fronts
from botorch.acquisition.predictive_entropy_search import qPredictiveEntropySearch
from botorch.acquisition.utils import get_optimal_samples
from botorch.exceptions import ModelFittingError
from botorch.fit import fit_fully_bayesian_model_nuts, fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.fully_bayesian import FullyBayesianSingleTaskGP
from botorch.models.transforms import Standardize
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch_community.acquisition import bayesian_active_learning as active
from botorch_community.acquisition.scorebo import qSelfCorrectingBayesianOptimization
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.priors import GammaPrior

from benchmarks.paper.method import Method

SMOOTHNESSES = (math.inf, 1.5, 2.5)
OPTIMUM_COUNT = 8  # sampled optima or fronts, as many as KENDO samples per kernel
FRONT_SIZE = 5
OPTIMIZER_OPTIONS = {"num_restarts": 4, "raw_samples": 256, "options": {"maxiter": 30}}


class Baseline(Method):
    """A GP fitted by marginal likelihood, and an acquisition function (None: random search)."""

    def __init__(
        self, build_acquisition: Callable[[Baseline], Any] | None, *arguments: Any
    ) -> None:
        super().__init__(*arguments)
        self._build_acquisition = build_acquisition
        self.smoothness = SMOOTHNESSES[self.seed % 3]
        self.bounds = torch.tensor([[0.0], [1.0]]).double().repeat(1, self.problem.dimension)
        self.model: Any = None
        self._failure_count = 0

    def fit(self, x: np.ndarray, y: np.ndarray) -> None:
        self.x = torch.tensor(x)
        self.model = self._fit_model(self.x, torch.tensor(y))

    def _fit_model(self, x: torch.Tensor, y: torch.Tensor) -> Any:
        batch = torch.Size([y.shape[1]] if y.shape[1] > 1 else [])
        shape = {"ard_num_dims": x.shape[1], "batch_shape": batch}
        kernel_class = (
            RBFKernel if math.isinf(self.smoothness) else partial(MaternKernel, self.smoothness)
        )
        base = kernel_class(lengthscale_prior=GammaPrior(3, 6), **shape)
        kernel = ScaleKernel(base, outputscale_prior=GammaPrior(2, 0.15), batch_shape=batch)
        model = SingleTaskGP(x, y, covar_module=kernel)
        if self.model is not None:  # Warm-start the fit, as KendoSearch does.
            for new, old in zip(model.parameters(), self.model.parameters(), strict=True):
                new.data.copy_(old.data)
        with contextlib.suppress(ModelFittingError):
            fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        return model.eval()

    def propose(self) -> np.ndarray:
        if self._build_acquisition is None:
            return self.sample_random_point(self.x.numpy())
        acquisition_function = self._build_acquisition(self)
        if self.pool is not None:
            return _select_best_candidate(
                acquisition_function, self.get_unlabelled_rows(self.x.numpy())
            )
        try:
            point, _ = optimize_acqf(
                acquisition_function,
                self.bounds,
                1,
                retry_on_optimization_warning=False,
                **OPTIMIZER_OPTIONS,
            )
            return point[0].detach().numpy()
        except RuntimeError:  # PES often has NaN values or gradients
            self._failure_count += 1
            return _select_best_candidate(
                acquisition_function, self.rng.random((2048, self.problem.dimension))
            )

    def predict(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with torch.no_grad():
            posterior = self.model.posterior(torch.tensor(x), observation_noise=True)
            mean = getattr(posterior, "mixture_mean", posterior.mean)
            variance = getattr(posterior, "mixture_variance", posterior.variance)
        return mean.numpy().ravel(), variance.sqrt().numpy().ravel()

    def get_diagnostics(self) -> dict[str, object]:
        return {"failures": self._failure_count}


def _select_best_candidate(acquisition_function: Any, candidates: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        values = acquisition_function(torch.tensor(candidates)[:, None])
    return candidates[values.nan_to_num(-math.inf).argmax()]


class ShortChainBaseline(Baseline):
    """A GP with hyperparameters from short NUTS chains, under the paper's priors."""

    def _fit_model(self, x: torch.Tensor, y: torch.Tensor) -> Any:
        from benchmarks.paper import mcmc  # JAX is slow to import

        return mcmc.fit_fully_bayesian_gp(x, y, self.smoothness, int(self.rng.integers(2**31)))


class DefaultChainBaseline(Baseline):
    """BoTorch's fully Bayesian GP, with its default priors and NUTS settings."""

    def _fit_model(self, x: torch.Tensor, y: torch.Tensor) -> Any:
        model = FullyBayesianSingleTaskGP(x, y, outcome_transform=Standardize(1))
        fit_fully_bayesian_model_nuts(model, disable_progbar=True)
        return model


def _sample_optima(
    baseline: Baseline, count: int = OPTIMUM_COUNT, **search: int
) -> tuple[torch.Tensor, torch.Tensor]:
    return get_optimal_samples(baseline.model, baseline.bounds, count, **search)


_sample_optima_coarsely = partial(_sample_optima, raw_samples=512, num_restarts=1)


def _build_scorebo(baseline: Baseline, sample_optima: Callable[..., Any]) -> Any:
    inputs, outputs = sample_optima(baseline)
    return qSelfCorrectingBayesianOptimization(baseline.model, outputs, inputs)


def _sample_fronts(baseline: Baseline) -> tuple[torch.Tensor, torch.Tensor]:
    """Sample Pareto fronts, reducing the front size when a sample has too few points."""
    sample = partial(
        fronts.sample_optimal_points, baseline.model, baseline.bounds, OPTIMUM_COUNT // 2
    )
    with torch.no_grad():
        for size in (FRONT_SIZE, 2):
            with contextlib.suppress(RuntimeError):
                return sample(size, optimizer_kwargs={"max_tries": 2})
        return sample(1)


def _build_jesmo(baseline: Baseline) -> Any:
    sets, values = _sample_fronts(baseline)
    cells = fronts.compute_sample_box_decomposition(values)
    return joint_entropy_search.qLowerBoundMultiObjectiveJointEntropySearch(
        baseline.model, sets, values, cells
    )


def _build_mesmo(baseline: Baseline) -> Any:
    cells = fronts.compute_sample_box_decomposition(_sample_fronts(baseline)[1])
    return max_value.qLowerBoundMultiObjectiveMaxValueEntropySearch(baseline.model, cells)


def _build_pesmo(baseline: Baseline) -> Any:
    return predictive_entropy_search.qMultiObjectivePredictiveEntropySearch(
        baseline.model, _sample_fronts(baseline)[0]
    )


def _build_nehvi(baseline: Baseline) -> Any:
    sampler = SobolQMCNormalSampler(torch.Size([32]))
    return multi_objective.logei.qLogNoisyExpectedHypervolumeImprovement(
        baseline.model,
        baseline.problem.reference.tolist(),
        baseline.x,
        sampler,
        prune_baseline=True,
    )


def _build_nei(baseline: Baseline) -> Any:
    sampler = SobolQMCNormalSampler(torch.Size([128]))
    return acquisition.qLogNoisyExpectedImprovement(baseline.model, baseline.x, sampler)


def _build_gibbon(baseline: Baseline) -> Any:
    candidates = torch.tensor(baseline.rng.random((1000, baseline.problem.dimension)))
    return acquisition.qLowerBoundMaxValueEntropy(baseline.model, candidates)


def _build_sal(baseline: Baseline) -> Any:
    return active.qStatisticalDistanceActiveLearning(baseline.model)


class _QBMGP(active.qBayesianQueryByComittee):
    """The mixture's variance plus the committee's disagreement (Riis et al., 2022)."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        posterior = self.model.posterior(x, observation_noise=True)
        return posterior.mixture_variance.flatten() + posterior.mean.var(-3, correction=0).flatten()


BASELINES: dict[str, Callable[..., Method]] = {
    "NEI": partial(Baseline, _build_nei),
    "GIBBON": partial(Baseline, _build_gibbon),
    "PES": partial(
        Baseline,
        lambda baseline: qPredictiveEntropySearch(
            baseline.model, _sample_optima_coarsely(baseline)[0]
        ),
    ),
    "JES": partial(
        Baseline,
        lambda baseline: qJointEntropySearch(baseline.model, *_sample_optima_coarsely(baseline)),
    ),
    "SCoreBO": partial(
        ShortChainBaseline,
        partial(_build_scorebo, sample_optima=partial(_sample_optima_coarsely, count=4)),
    ),
    "qNEHVI": partial(Baseline, _build_nehvi),
    "JESMO": partial(Baseline, _build_jesmo),
    "MESMO": partial(Baseline, _build_mesmo),
    "PESMO": partial(Baseline, _build_pesmo),
    "random": partial(Baseline, None),
    "variance": partial(
        Baseline, lambda baseline: acquisition.PosteriorStandardDeviation(baseline.model)
    ),
    "BALD": partial(
        ShortChainBaseline, lambda baseline: qBayesianActiveLearningByDisagreement(baseline.model)
    ),
    "BQBC": partial(
        ShortChainBaseline, lambda baseline: active.qBayesianQueryByComittee(baseline.model)
    ),
    "QBMGP": partial(ShortChainBaseline, lambda baseline: _QBMGP(baseline.model)),
    "SAL": partial(ShortChainBaseline, _build_sal),
    "stock SCoreBO": partial(
        DefaultChainBaseline, partial(_build_scorebo, sample_optima=_sample_optima)
    ),
    "stock SAL": partial(DefaultChainBaseline, _build_sal),
}
