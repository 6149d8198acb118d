import moocore
import numpy as np
import pytest
import torch
from botorch.acquisition.multi_objective.analytic import ExpectedHypervolumeImprovement
from botorch.utils.multi_objective.box_decompositions import NondominatedPartitioning
from botorch.utils.testing import MockModel, MockPosterior
from torch.testing import assert_close

from kendo_tune.acquisition.improvement import (
    Improvement,
    infer_ideal_point,
    infer_reference_point,
    partition_nondominated_region,
)
from kendo_tune.gp.posterior import Gaussian
from kendo_tune.gp.warping import Warp
from tests.gp.reference_models import make_points


@pytest.mark.parametrize("objective_count", range(1, 7))
def test_box_volumes_sum_to_nondominated_volume(objective_count):
    front = np.random.default_rng(objective_count).dirichlet(np.ones(objective_count), 5) * 0.9
    lower, upper = partition_nondominated_region(front, np.zeros(objective_count))
    expected_volume = 1 - moocore.hypervolume(front, ref=np.zeros(objective_count), maximise=True)
    assert (upper.clip(max=1) - lower).prod(1).sum() == pytest.approx(expected_volume)


@pytest.mark.parametrize("objective_count", [2, 3])
def test_hypervolume_improvement_is_proportional_to_botorch_ehvi(objective_count):
    front = np.random.default_rng(0).dirichlet(np.ones(objective_count), 6)
    means = make_points(8)[:, :objective_count]
    variances = 0.1 * make_points(8, seed=1)[:, :objective_count]
    reference = torch.zeros(objective_count, dtype=torch.float64)
    expected = ExpectedHypervolumeImprovement(
        MockModel(MockPosterior(mean=means[:, None], variance=variances[:, None])),
        reference.tolist(),
        NondominatedPartitioning(reference, torch.from_numpy(front)),
    )(means[:, None])
    identity = Warp(np.array([0.0, 1.0]), np.array([0.0, 1.0]))
    improvement = Improvement(front, reference.numpy(), [identity] * objective_count)
    actual = improvement(list(map(Gaussian, means.T, variances.T)))
    assert_close(actual / actual.sum(), expected / expected.sum())


def test_reference_point_ignores_outliers():
    scores = np.array([[0.0, 3.0], [1.0, 2.0], [2.0, 1.0], [3.0, 0.0], [-1e9, 4.0]])
    np.testing.assert_allclose(infer_reference_point(scores, scores), [-0.4 * 3, -0.4 * 4])


def test_ideal_point_is_the_best_score_once_scores_accumulate_there():
    scores = np.array([[0, 1], [0, 2], [0, 3], [0, 4], [-5, np.nan]])
    assert infer_ideal_point(scores, gap_ratio=2).tolist() == [0, 10]


def test_volume_beyond_the_ideal_point_is_discounted():
    warps = [Warp(np.array([0.0, 1.0]), np.array([0.0, 1.0]))] * 2
    improvement = Improvement(np.ones((1, 2)), np.zeros(2), warps, ideal=np.array([2.0, 2.0]))
    means = torch.tensor([[1.5, 2, 12], [1, 1, 1]], dtype=torch.float64)
    values = improvement([Gaussian(mean, torch.full_like(mean, 1e-20)) for mean in means])
    assert (values / values[1]).tolist() == pytest.approx([0.5, 1, 1 + 0.02 * 10])
