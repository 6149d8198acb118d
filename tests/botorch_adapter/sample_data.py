"""A two-output training set in non-unit ranges, and models fitted to it."""

from functools import cache

import torch

from kendo_tune import EnsembleGP
from tests.gp.reference_models import make_points

BOUNDS = torch.tensor([[10.0, -1, 0], [20, 1, 1]], dtype=torch.float64)
X = BOUNDS[0] + (BOUNDS[1] - BOUNDS[0]) * make_points(15, seed=0)
Y = torch.stack([100 - (X[:, 0] - 14) ** 2 - 20 * X[:, 1] ** 2, 5 * X[:, 2] + X[:, 1]], 1)
TEST_X = BOUNDS[0] + (BOUNDS[1] - BOUNDS[0]) * make_points(6)


@cache
def fit_models(device):
    """Return a model of the first output and a model of both outputs."""
    x, y = X.to(device), Y.to(device)
    return EnsembleGP(x, y[:, :1], bounds=BOUNDS.to(device)), EnsembleGP(x, y)
