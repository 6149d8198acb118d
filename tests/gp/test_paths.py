import numpy as np
import torch
from torch.testing import assert_close

from kendo_tune.gp.paths import Paths
from kendo_tune.gp.posterior import GPPosterior
from tests.gp.reference_models import (
    THETA,
    TOLERANCE,
    compute_reference_posterior,
    make_dataset,
    make_points,
    parametrize_kernels,
)


@parametrize_kernels
def test_paths_match_posterior_mean_and_covariance(kernel, device):
    data, query_x = make_dataset(device=device), make_points(5, device)
    posterior = GPPosterior.build(kernel, data, THETA)
    rng = np.random.default_rng(0)
    samples = torch.cat([Paths.sample(posterior, 100, 512, rng)(query_x) for _ in range(200)], 1)
    mean, covariance = compute_reference_posterior(
        posterior, data.x, data.y, posterior.point_noise, query_x
    )
    std = covariance.diagonal().sqrt()
    assert ((samples.mean(1) - mean) / std).abs().max() < 0.04
    assert ((samples.cov() - covariance) / std.outer(std)).abs().max() < 0.08


@parametrize_kernels
def test_path_gradients_match_autograd(kernel, device):
    posterior = GPPosterior.build(kernel, make_dataset(device=device), THETA)
    paths = Paths.sample(posterior, 4, 64, np.random.default_rng(0))
    query_x = make_points(4, device).requires_grad_()
    [expected] = torch.autograd.grad(paths(query_x).diagonal().sum(), query_x)
    assert_close(paths.compute_gradients(query_x.detach()), expected, **TOLERANCE)
