"""The paper's ensemble baselines that BoTorch does not implement."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from benchmarks.paper.method import Method
from kendo_tune import EnsembleGP
from kendo_tune.acquisition.disagreement import compute_hellinger_distance
from kendo_tune.acquisition.maximise import maximise_acquisition
from kendo_tune.acquisition.optima import PathSearch, sample_optima
from kendo_tune.execution import isolate_torch
from kendo_tune.gp.paths import Paths
from kendo_tune.gp.posterior import Gaussian, GPPosterior, GPPrediction, compute_cholesky
from kendo_tune.models.presets import PRESETS
from kendo_tune.trials.pareto import is_non_dominated

_PAPER = PRESETS["paper"].acquisition
KERNEL_COUNT = len(PRESETS["paper"].model.kernels)
RANDOM_CANDIDATE_COUNT = 512
SAMPLES_PER_ROUND = 96  # of the local search for the acquisition function's maximum
MAX_FRONT_SIZE = 10  # points kept of each sampled Pareto front


class _EnsembleMethod(Method):
    def fit(self, x: np.ndarray, y: np.ndarray) -> None:
        dimension = self.problem.dimension
        bounds = torch.tensor([[0.0], [1.0]]).expand(2, dimension)
        model = EnsembleGP(torch.tensor(x), torch.tensor(y), bounds=bounds, preset="paper")
        self.ensembles = model.ensembles
        random_points = self.rng.random((RANDOM_CANDIDATE_COUNT, dimension))
        self.candidates = torch.tensor(np.concatenate([random_points, x]))


class EnsembleThompsonSampling(_EnsembleMethod):
    """EGP-TS: sample a kernel by weight and maximise one (scalarised) posterior sample path."""

    def propose(self) -> np.ndarray:
        members = [
            ensemble.members[self.rng.choice(KERNEL_COUNT, p=ensemble.weights.numpy())]
            for ensemble in self.ensembles
        ]
        free_columns = tuple(range(self.problem.dimension))
        search = PathSearch(1, _PAPER.feature_count, _PAPER.scalarisation, free_columns)
        seed = int(self.rng.integers(2**63))
        cpu = torch.device("cpu")
        with isolate_torch():
            return sample_optima(self.candidates, members, search, seed, device=cpu).x[0].numpy()


class ParetoFrontDisagreement(_EnsembleMethod):
    """KENDO-MO-PF: eq. 12, with each posterior conditioned on a whole sampled Pareto front."""

    def propose(self) -> np.ndarray:
        with isolate_torch():
            self._fronts = [self._sample_fronts(index) for index in range(KERNEL_COUNT)]
            return maximise_acquisition(
                lambda x: self._compute_acquisition(torch.tensor(x)).numpy(),
                self.candidates[:RANDOM_CANDIDATE_COUNT].numpy(),
                self._sample_neighbours,
                SAMPLES_PER_ROUND,
            )

    def _sample_fronts(self, kernel_index: int) -> list[tuple[Tensor, Tensor]]:
        """Return a kernel's sampled fronts, each as `(P, d)` points and `(P, K)` values."""
        members = [ensemble.members[kernel_index] for ensemble in self.ensembles]
        paths = [
            Paths.sample(member, _PAPER.path_count, _PAPER.feature_count, self.rng)
            for member in members
        ]
        fronts = []
        for values in torch.stack([path(self.candidates).T for path in paths], -1):
            pareto_rows = np.flatnonzero(is_non_dominated(values.numpy()))
            rows = self.rng.permutation(pareto_rows)[:MAX_FRONT_SIZE]
            fronts.append((self.candidates[rows], values[rows]))
        return fronts

    def _compute_acquisition(self, x: Tensor) -> Tensor:
        total = x.new_zeros(len(x))
        for objective_index, ensemble in enumerate(self.ensembles):
            prediction = ensemble.predict(x)
            mean, variance = prediction.marginal
            marginal = Gaussian(mean, variance + ensemble.noise)
            for weight, member, member_prediction, fronts in zip(
                ensemble.weights, ensemble.members, prediction.members, self._fronts, strict=True
            ):
                for points, values in fronts:
                    conditional = _condition_on_front(
                        member, member_prediction, points, values[:, objective_index]
                    )
                    distance = compute_hellinger_distance(marginal, conditional)
                    total += weight / len(fronts) * distance
        return total

    def _sample_neighbours(
        self, centres: np.ndarray, count: int, radius_range: tuple[float, float]
    ) -> np.ndarray:
        radii = self.rng.uniform(*radius_range, (count, 1))
        steps = radii * self.rng.standard_normal((count, self.problem.dimension))
        return (self.rng.choice(centres, count) + steps).clip(0, 1)


def _condition_on_front(
    member: GPPosterior, prediction: GPPrediction, points: Tensor, values: Tensor
) -> Gaussian:
    """Return the distribution of new observations, given exact `values` at `points`."""
    front = member.predict(points)
    factor = compute_cholesky(member.compute_covariance(front, front), 1e-8, member.outputscale)
    cross_covariance = member.compute_covariance(front, prediction)
    gain = torch.cholesky_solve(cross_covariance, factor)
    mean = prediction.mean + (values - front.mean) @ gain
    variance = (prediction.variance - (gain * cross_covariance).sum(0)).clamp_min(0)
    return Gaussian(mean, variance + member.noise)


ENSEMBLE_BASELINES = {"EGP-TS": EnsembleThompsonSampling, "KENDO-MO-PF": ParetoFrontDisagreement}
