import numpy as np
import pytest
import torch
from torch.testing import assert_close

from kendo_tune.gp.dataset import build_quadratic_mean
from kendo_tune.gp.kernels import KERNELS
from kendo_tune.gp.paths import Paths
from kendo_tune.gp.posterior import GPPosterior
from kendo_tune.gp.summary import _factorise_block, summarise_posterior
from kendo_tune.gp.trend import Trend
from tests.gp.reference_models import (
    THETA,
    TOLERANCE,
    compute_reference_posterior,
    make_dataset,
    make_points,
    parametrize_kernels,
)

ALL_COLUMNS = np.ones(3, bool)


def build_summary_posterior(kernel, data, inducing_count, block_size, theta=THETA):
    summary = summarise_posterior(kernel, data, theta, inducing_count, block_size)
    return summary.build_posterior(kernel, data.select_rows(slice(inducing_count)))


@parametrize_kernels
@pytest.mark.parametrize("count", [13, 80])
def test_one_block_gives_the_exact_evidence_and_posterior_at_inducing_points(kernel, count, device):
    source = GPPosterior.build(kernel, make_dataset(seed=1), THETA)
    trend = Trend.from_source(source, Trend.from_columns(ALL_COLUMNS, ALL_COLUMNS, []))
    data = make_dataset(count=count)._replace(
        quadratic_mean=build_quadratic_mean(ALL_COLUMNS), trend=trend
    )
    data = data.to(device)
    posterior = build_summary_posterior(kernel, data, 12, count)
    exact, x = GPPosterior.build(kernel, data, THETA), data.x[:12]
    assert posterior.log_evidence == pytest.approx(exact.log_evidence, abs=1e-5)
    assert_close(posterior.predict(x).marginal, exact.predict(x).marginal, **TOLERANCE)


@parametrize_kernels
def test_blocks_give_the_dense_pitc_posterior(kernel, device):
    data, x = make_dataset(count=42, device=device, learn_mean=False), make_points(5, device)
    posterior = build_summary_posterior(kernel, data, 12, 3)
    embedded = posterior.embed_inputs(torch.cat([data.x, x]))
    prior = posterior.compute_prior_covariance(embedded, embedded)
    low_rank = prior[:, :12] @ torch.linalg.solve(prior[:12, :12], prior[:12])
    block = torch.arange(42, device=device) % 10
    covariance = torch.where(block[:, None] == block, prior[:42, :42], low_rank[:42, :42])
    covariance += torch.diag(data.extra_noise + posterior.noise)
    weights = torch.linalg.solve(covariance, low_rank[:42, 42:])
    variance = prior.diagonal()[42:] - (weights * low_rank[:42, 42:]).sum(0)
    assert_close(tuple(posterior.predict(x).marginal), (data.y @ weights, variance), **TOLERANCE)


@parametrize_kernels
def test_conditioning_on_observations_matches_gpytorch(kernel, device):
    data, x = make_dataset(count=30, device=device, learn_mean=False), make_points(5, device)
    posterior = build_summary_posterior(kernel, data.select_rows(slice(20)), 20, 256)
    posterior = posterior.condition_on_observations(data.select_rows(slice(20, None)))
    exact = GPPosterior.build(kernel, data, THETA)
    mean, covariance = compute_reference_posterior(exact, data.x, data.y, exact.point_noise, x)
    assert_close(tuple(posterior.predict(x).marginal), (mean, covariance.diagonal()), **TOLERANCE)
    assert posterior.log_evidence == pytest.approx(exact.log_evidence, abs=1e-5)


def test_paths_of_a_summary_have_its_mean_and_variance(device):
    data, rng = make_dataset(count=200, device=device), np.random.default_rng(0)
    posterior, x = build_summary_posterior(KERNELS[2], data, 20, 64), data.x[:5]
    samples = torch.cat([Paths.sample(posterior, 100, 256, rng)(x) for _ in range(50)], 1)
    mean, variance = posterior.predict(x).marginal
    assert ((samples.mean(1) - mean) / variance.sqrt()).abs().max() < 0.06
    assert_close(samples.var(1), variance, rtol=0.1, atol=0)


@parametrize_kernels
@pytest.mark.parametrize("noise", [1e-8, 0.1])
def test_duplicate_inducing_points_give_an_accurate_summary(kernel, noise, device):
    data = make_dataset(count=150, device=device)
    data.x[:10], data.x[10:20] = data.x[0].clone(), 0.5 + 1e-7 * data.x[10:20]
    data = data._replace(y=data.x.sum(1).sin(), extra_noise=0 * data.y)
    theta, x = np.log([2, 2, 2, 1, noise]), data.x[:40]
    mean = build_summary_posterior(kernel, data, 40, 150, theta).predict(x).mean
    assert_close(mean, GPPosterior.build(kernel, data, theta).predict(x).mean, rtol=0, atol=1e-4)


def test_indefinite_block_is_taken_as_independent(device):
    covariance = torch.tensor([[3.0, 9.0], [9.0, -1e-12]], dtype=torch.float64, device=device)
    factor = _factorise_block(covariance, covariance.new_ones(2))
    assert factor.tolist() == [[2, 0], [0, 1]]
