"""The additive member of an ensemble."""

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel
from torch.testing import assert_close

from kendo_tune.gp.dataset import Dataset
from kendo_tune.gp.trend import compute_additive_basis
from kendo_tune.models.presets import get_preset
from tests.gp.reference_models import make_points


def make_kernel_set(unordered_columns, **options):
    config = get_preset("optimize", "default", **options).model
    columns = np.array(unordered_columns)
    return config.build_kernel_set(columns, len(columns), has_fidelity_gap=False)


def test_additive_basis_approximates_gpytorch_kernels(device):
    x, kernel = make_points(30, device), RBFKernel().double().to(device)
    kernel.lengthscale = 1.25 / 9
    expected = 3 * torch.stack([kernel(column).to_dense() for column in x.T]).mean(0)
    features = compute_additive_basis(x)
    assert_close(features @ features.T, expected.detach(), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("function", "expected"),
    [(lambda x: np.sin(9 * x).sum(1), 1), (lambda x: np.sin(3 * x.sum(1)), 0)],
)
def test_additive_member_has_the_weight_only_on_an_additive_function(function, expected, device):
    x = np.random.default_rng(0).random((50, 3))
    data = Dataset.from_arrays(x, function(x) / function(x).std()).to(device)
    kernel_set = make_kernel_set([False] * 3)
    ensemble = kernel_set.build_ensemble(data, kernel_set.fit_members(data, {}, 0, 0.1))
    assert ensemble.get_kernel_weights()["additive"] == pytest.approx(expected, abs=0.01)


def test_additive_member_needs_two_ordered_columns_and_the_default_kernels():
    assert "additive" in make_kernel_set([False, False, True]).kernels
    assert "additive" not in make_kernel_set([False, True, True]).kernels
    assert list(make_kernel_set([False, False], kernels=["rbf"]).kernels) == ["rbf"]
