"""A trust-region step around the incumbent, with a GP of its nearest neighbours.

The global ensemble models the whole space through a piecewise-linear warp, which limits its
precision near the optimum. The step applies only to a smooth, noise-free objective.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from kendo_tune.acquisition.maximise import NeighbourSampler, maximise_acquisition
from kendo_tune.acquisition.normal import compute_expected_improvement
from kendo_tune.gp.dataset import Dataset
from kendo_tune.gp.fitting import fit_gp
from kendo_tune.gp.kernels import Matern52
from kendo_tune.gp.posterior import GPPosterior
from kendo_tune.gp.priors import Priors, make_log_normal_prior
from kendo_tune.models.presets import ModelConfig, Preset
from kendo_tune.models.surrogates import FittedModels
from kendo_tune.models.training_data import InputColumns, build_inputs
from kendo_tune.space.search_space import SearchSpace
from kendo_tune.study.proposal import build_pending_inputs, get_ranked_rows_in_space
from kendo_tune.trials.history import History

_MIN_RESULTS = 14  # before the first step
_MAX_NOISE_VARIANCE = 1e-3  # of the global ensemble, for the objective to count as noise-free
_NEIGHBOUR_FRACTION, _MAX_NEIGHBOURS = 0.55, 96  # of the results that train the local GP
_NOISE_PRIOR = make_log_normal_prior(math.exp(-13), 2.5)  # of the local GP
_FIT_TOLERANCE = 1.0  # nats
_MAX_LEAVE_ONE_OUT_RMSE = 0.15  # in standard deviations of the neighbours' scores
_TRUST_REGION_FRACTION = 0.22  # the radius, relative to the distance to the farthest neighbour
_CANDIDATE_COUNT, _CANDIDATE_RADIUS_RANGE = 192, (0.001, 0.3)  # start of the local search
_SAMPLES_PER_ROUND, _ROUND_RADII = 96, (0.1, 0.02, 0.004)  # its later rounds
_MIN_RELATIVE_IMPROVEMENT = 1e-6  # of a step, relative to the gain over the initial design


def is_refinement_due(history: History, preset: Preset, models: FittedModels) -> bool:
    """Return whether a step is scheduled, and the only output is a noise-free final score."""
    interval, space = preset.acquisition.refinement_interval, history.space
    if interval is None or len(history) % interval or len(models.data.datasets) > 1:
        return False
    dataset = models.data.datasets.outcomes[0]
    return bool(
        len(dataset.y) >= max(_MIN_RESULTS, 2 * len(space.parameters))
        and space.encoding.continuous_columns.any()
        and not InputColumns.from_matrix(dataset.x.numpy()).fidelity_gap.any()
        and models.ensembles.outcomes[0].noise <= _MAX_NOISE_VARIANCE
    )


def refine_incumbent(
    history: History, preset: Preset, models: FittedModels, sample_neighbours: NeighbourSampler
) -> np.ndarray | None:
    """Maximise the local expected improvement; return None if it is unreliable or negligible."""
    space, data, dataset = history.space, models.data, models.data.datasets.outcomes[0]
    incumbent = history["point"][get_ranked_rows_in_space(history, data)[:1]]  # (1, P)
    if not len(incumbent):
        return None
    centre = torch.from_numpy(build_inputs(space, incumbent))
    lengthscales = models.ensembles.outcomes[0].select_top_member().members[0].lengthscales

    def compute_distance(x: Tensor) -> Tensor:
        return ((x - centre) / lengthscales).norm(dim=1)

    neighbour_count = max(4 * len(space.parameters) + 4, int(_NEIGHBOUR_FRACTION * len(dataset.y)))
    rows = compute_distance(dataset.x).argsort(stable=True)[: min(neighbour_count, _MAX_NEIGHBOURS)]
    scores = data.warps[0].inverse(dataset.y[rows].numpy())
    score_std = scores.std()
    if not score_std:
        return None
    local = Dataset.from_arrays(dataset.x[rows].numpy(), (scores - scores.mean()) / score_std)
    local = local._replace(quadratic_mean=dataset.quadratic_mean, trend=dataset.trend)
    posterior = _fit_local_gp(local, space, preset.model)
    if posterior is None:
        return None
    pending = build_pending_inputs(history)
    posterior = posterior.condition_on_pending(pending)
    best_mean = posterior.predict(torch.cat([centre, pending])).mean.amax(0, keepdim=True)
    radius = _TRUST_REGION_FRACTION * compute_distance(local.x).max()

    def compute_improvement(points: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(build_inputs(space, points))
        improvement = compute_expected_improvement(posterior.predict(x).marginal, best_mean)[0]
        return score_std * improvement.masked_fill(compute_distance(x) >= radius, 0).numpy()

    candidates = sample_neighbours(incumbent, _CANDIDATE_COUNT, _CANDIDATE_RADIUS_RANGE)
    if not len(candidates):
        return None
    point = maximise_acquisition(
        compute_improvement, candidates, sample_neighbours, _SAMPLES_PER_ROUND, _ROUND_RADII
    )
    all_scores = data.scores[np.sort(data.ranked_rows), 0]
    design_size = preset.acquisition.get_design_size(len(space.parameters))
    total_gain = all_scores.max() - np.median(all_scores[:design_size])
    if compute_improvement(point[None])[0] > _MIN_RELATIVE_IMPROVEMENT * total_gain:
        return point
    return None


def _fit_local_gp(local: Dataset, space: SearchSpace, config: ModelConfig) -> GPPosterior | None:
    """Fit `local` (nearest first); return None if cross-validation fails on the nearer half."""
    global_priors = config.build_priors(
        space.encoding.unordered_columns, len(space.parameters), has_fidelity_gap=True
    )
    priors = Priors(global_priors.lengthscales, global_priors.outputscale, _NOISE_PRIOR)
    posterior, half = fit_gp(local, Matern52(), priors, _FIT_TOLERANCE), len(local.y) // 2
    rmse = posterior.predict_leave_one_out().mean[:half].square().mean().sqrt()
    # One large penalty inflates the overall std, so the nearer half's std also bounds the error.
    max_rmse = local.y[:half].std().clamp_max(_MAX_LEAVE_ONE_OUT_RMSE)
    return posterior if rmse <= max_rmse else None
