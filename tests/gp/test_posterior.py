import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import torch
from torch.testing import assert_close

from kendo_tune.gp.dataset import Dataset, build_quadratic_mean
from kendo_tune.gp.fitting import compute_evidence_derivatives
from kendo_tune.gp.paths import Paths
from kendo_tune.gp.posterior import QUADRATIC_MEAN_PRIOR, GPPosterior
from tests.gp.reference_models import (
    THETA,
    TOLERANCE,
    compute_reference_posterior,
    make_dataset,
    make_points,
    parametrize_kernels,
)


@parametrize_kernels
def test_constant_mean_maximises_likelihood(kernel):
    data = make_dataset()
    posterior = GPPosterior.build(kernel, data, THETA)
    covariance = (posterior.cholesky_factor @ posterior.cholesky_factor.T).numpy()
    result = scipy.optimize.minimize_scalar(
        lambda mean: -scipy.stats.multivariate_normal(cov=covariance).logpdf(data.y.numpy() - mean)
    )
    assert posterior.constant_mean == pytest.approx(result.x, abs=1e-6)


@parametrize_kernels
def test_quadratic_mean_matches_map_estimate_in_predictions_and_gradients(kernel, device):
    def compute_prior_mean(x, mean, scale):
        return mean - scale * 90**0.5 * (x[:, :2] - 0.5).square().sum(1)

    def compute_loss(coefficients):
        residuals = (data.y - compute_prior_mean(data.x, *coefficients)).cpu()
        z_score = (coefficients[1] - QUADRATIC_MEAN_PRIOR[0]) / QUADRATIC_MEAN_PRIOR[1]
        return z_score**2 / 2 - likelihood.logpdf(residuals)

    weights = build_quadratic_mean(np.array([True, True, False]))
    data = make_dataset()._replace(quadratic_mean=weights).to(device)
    posterior, query_x = GPPosterior.build(kernel, data, THETA), make_points(7, device)
    likelihood = scipy.stats.multivariate_normal(
        cov=(posterior.cholesky_factor @ posterior.cholesky_factor.T).cpu()
    )
    result = scipy.optimize.minimize(compute_loss, [0, 0], jac="3-point", tol=1e-10)
    assert posterior.log_evidence == pytest.approx(-result.fun, abs=1e-6)
    detrended_y = data.y - compute_prior_mean(data.x, *result.x) + posterior.constant_mean
    mean, _ = compute_reference_posterior(
        posterior, data.x, detrended_y, posterior.point_noise, query_x
    )
    assert_close(
        posterior.predict(query_x).mean,
        mean - posterior.constant_mean + compute_prior_mean(query_x, *result.x),
        **TOLERANCE,
    )

    gradient = scipy.optimize.approx_fprime(
        THETA, lambda theta: GPPosterior.build(kernel, data, theta).log_evidence
    )
    np.testing.assert_allclose(compute_evidence_derivatives(posterior)[0], gradient, atol=1e-4)
    paths = Paths.sample(posterior, 7, 32, np.random.default_rng(0))
    [expected_gradient] = torch.autograd.grad(
        paths(query_x.requires_grad_()).diagonal().sum(), query_x
    )
    assert_close(paths.compute_gradients(query_x), expected_gradient, **TOLERANCE)


@parametrize_kernels
def test_posterior_matches_gpytorch(kernel, device):
    data, query_x = make_dataset(device=device), make_points(7, device)
    posterior = GPPosterior.build(kernel, data, THETA)
    mean, covariance = compute_reference_posterior(
        posterior, data.x, data.y, posterior.point_noise, query_x
    )
    actual = posterior.predict(query_x)
    assert_close(actual.mean, mean, **TOLERANCE)
    assert_close(actual.variance, covariance.diagonal(), **TOLERANCE)
    assert_close(posterior.compute_covariance(actual, actual), covariance, **TOLERANCE)


@parametrize_kernels
def test_condition_on_pending_matches_gp_trained_on_predicted_means(kernel, device):
    data = make_dataset(device=device)
    pending, query_x = make_points(3, device, seed=1), make_points(7, device)
    posterior = GPPosterior.build(kernel, data, THETA)
    conditioned = posterior.condition_on_pending(pending)
    x, y = torch.cat([data.x, pending]), torch.cat([data.y, posterior.predict(pending).mean])
    mean, covariance = compute_reference_posterior(
        posterior, x, y, conditioned.point_noise, query_x
    )
    assert_close(conditioned.predict(query_x).mean, mean, **TOLERANCE)
    assert_close(conditioned.predict(query_x).variance, covariance.diagonal(), **TOLERANCE)


@parametrize_kernels
def test_extended_posterior_equals_rebuilt_posterior(kernel, device):
    data, query_x = make_dataset(device=device), make_points(7, device)
    prefix = Dataset(data.x[:9], -data.y[:9], data.extra_noise[:9])
    previous = GPPosterior.build(kernel, prefix, THETA)
    extended = GPPosterior.build(kernel, data, THETA, previous)
    rebuilt = GPPosterior.build(kernel, data, THETA)
    assert extended.log_evidence == pytest.approx(rebuilt.log_evidence)
    assert_close(extended.predict(query_x), rebuilt.predict(query_x))


@parametrize_kernels
def test_duplicate_noise_free_points_can_be_factorised(kernel):
    data = Dataset.from_arrays(np.full((50, 3), 0.5), np.zeros(50))
    posterior = GPPosterior.build(kernel, data, np.log([1e3] * 4 + [1e-16]))
    assert posterior.predict(make_points(4)).variance.isfinite().all()
