"""Samples of the optimum's location and value, from maximising posterior sample paths."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kendo_tune.acquisition.scalarisation import Scalarisation
from kendo_tune.gp.kernels import Stationary
from kendo_tune.gp.paths import Paths, sample_joint_values
from kendo_tune.gp.posterior import GPPosterior

_MAX_LOSS_EVALUATIONS = 50  # per L-BFGS-B run


class Optima(NamedTuple):
    x: Tensor  # (S, D) the maximiser of each scalarised path
    values: Tensor  # (K, S) each objective's path at `x`
    z_scores: Tensor  # (K, S) `values`, in posterior standard deviations above the mean

    def select_samples(self, indices: Tensor) -> Optima:
        return Optima(self.x[indices], self.values[:, indices], self.z_scores[:, indices])

    def update_values(self, members: Sequence[GPPosterior]) -> Optima:
        """Return the optima with the same `x` and `z_scores` under the newer posteriors."""
        mean, std = _predict_mean_and_std(members, self.x)
        return self._replace(values=mean + self.z_scores * std)


@dataclass(frozen=True)
class PathSearch:
    path_count: int  # S
    feature_count: int  # F
    scalarisation: Scalarisation
    free_columns: tuple[int, ...] = ()  # the columns that L-BFGS-B optimises
    bounds: tuple[tuple[float, float], ...] = ()  # of each free column; (0, 1) by default


def sample_optima(
    candidates: Tensor,
    members: Sequence[GPPosterior],
    search: PathSearch,
    seed: int,
    *,
    device: torch.device,
) -> Optima:
    """Maximise S scalarised paths of one kernel over `(q, D)` valid candidates.

    Args:
        members: That kernel's posterior for each objective.
    """
    rng = np.random.default_rng(seed)
    candidates = candidates.to(device)
    members = [member.to(device) for member in members]
    if isinstance(members[0].kernel, Stationary):
        paths = [Paths.sample(gp, search.path_count, search.feature_count, rng) for gp in members]
        samples = [path(candidates) for path in paths]
    else:
        paths = []
        samples = [sample_joint_values(gp, candidates, search.path_count, rng) for gp in members]
    values = torch.stack(samples)  # (K, q, S)
    weights = search.scalarisation.sample_weights(rng, len(members), search.path_count).to(device)
    ideal = values.amax(1)  # (K, S)
    scalarised, _ = search.scalarisation(values, weights[:, None], ideal[:, None])
    best = scalarised.argmax(0)
    x, best_values = candidates[best], values[:, best].diagonal(dim1=1, dim2=2)
    if paths and search.free_columns and members[0].trend is None:
        x = _refine_optima(x, paths, search, weights, ideal)
        best_values = _evaluate_pairwise(paths, x)
    mean, std = _predict_mean_and_std(members, x)
    return Optima(x.cpu(), best_values.cpu(), ((best_values - mean) / std).cpu())


def _predict_mean_and_std(members: Sequence[GPPosterior], x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `(K, S)` posterior means and standard deviations."""
    means, variances = zip(*(member.predict(x).marginal for member in members), strict=True)
    return torch.stack(means), torch.stack(variances).sqrt()


def _evaluate_pairwise(paths: list[Paths], x: Tensor) -> Tensor:
    """Return the `(K, S)` values of each objective's path s at `x[s]`."""
    return torch.stack([path(x).diagonal() for path in paths])


def _refine_optima(
    x: Tensor, paths: list[Paths], search: PathSearch, weights: Tensor, ideal: Tensor
) -> Tensor:
    """Maximise all S paths in one L-BFGS-B run, which is valid because their sum is separable."""
    from scipy.optimize import minimize  # slow to import

    free_columns = list(search.free_columns)

    def build_points(free_values: np.ndarray) -> Tensor:
        points = x.clone()
        points[:, free_columns] = x.new_tensor(free_values).view(len(x), -1)
        return points

    def compute_loss(free_values: np.ndarray) -> tuple[float, np.ndarray]:
        points = build_points(free_values)
        values = _evaluate_pairwise(paths, points)
        scalarised, derivatives = search.scalarisation(values, weights, ideal)
        gradients = torch.stack([path.compute_gradients(points) for path in paths])  # (K, S, D)
        gradient = (derivatives[..., None] * gradients).sum(0)[:, free_columns]
        return -float(scalarised.sum()), -gradient.numpy(force=True).ravel()

    start = x[:, free_columns].numpy(force=True).ravel()
    column_bounds = search.bounds or ((0, 1),) * len(free_columns)
    bounds, options = column_bounds * len(x), {"maxfun": _MAX_LOSS_EVALUATIONS}
    result = minimize(
        compute_loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return build_points(result.x)
