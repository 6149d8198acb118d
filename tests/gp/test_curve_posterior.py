"""The learning-curve GP, against GPyTorch's kernels and SciPy's normal density."""

import gpytorch
import numpy as np
import pytest
import torch
from scipy.optimize import approx_fprime
from scipy.stats import multivariate_normal

from kendo_tune.gp import curve_posterior
from kendo_tune.gp.curve_ensemble import PROGRESS_EXPONENTS, CurveEnsemble, PendingTrials
from kendo_tune.gp.curve_posterior import (
    CurveDataset,
    CurveInputs,
    CurvePosterior,
    fit_curve_hyperparameters,
)

FRACTIONS = np.array([1 / 27, 1 / 3, 1.0])


def make_dataset(trial_count=9, early_weight=1.0, seed=0):
    """`early_weight` is the share of the final score's variation that the first report has."""
    rng = np.random.default_rng(seed)
    x, trial = rng.random((trial_count, 3)).repeat(3, 0), np.arange(trial_count).repeat(3)
    fraction = np.tile(FRACTIONS, trial_count)
    weight = np.where(fraction < 0.1, early_weight, 1)
    y = weight * np.sin(5 * x[:, 0]) + (1 - weight) * np.cos(7 * x[:, 1]) + np.log(fraction) / 3
    inputs = CurveInputs(x, trial, np.log(rng.uniform(0.5, 1, trial_count)).repeat(3))
    is_ordered, lengthscales = np.array([True, True, False]), np.full(3, 0.5)
    return CurveDataset(inputs, fraction, y, is_ordered, lengthscales, FRACTIONS[0], improves=True)


def sample_theta(data, seed=0):
    mean, std = data.get_theta_prior()
    return mean + std * np.random.default_rng(seed).normal(0, 0.5, len(mean))


def build_reference_model(posterior, theta, inputs, fractions):
    """Return the covariance without the mean's uncertainty, and the mean's features."""

    def evaluate_matern(nu, x, lengthscales):
        kernel = gpytorch.kernels.MaternKernel(nu, ard_num_dims=x.shape[1]).double()
        kernel.lengthscale = torch.tensor(lengthscales, dtype=torch.float64)
        return kernel(torch.from_numpy(x)).to_dense().detach().numpy()

    kernel_variance, _, trial_variance, config_rate, trial_rate, _ = np.exp(theta[-7:-1])
    u, features = posterior._scale_progress(fractions), posterior._build_trend_features(inputs.x)
    config = kernel_variance * evaluate_matern(2.5, inputs.x, np.exp(theta[:3]))
    covariance = config * evaluate_matern(0.5, u[:, None], 1 / config_rate)
    covariance += features @ features.T * evaluate_matern(0.5, u[:, None], 2 / config_rate)
    same_trial = inputs.trial[:, None] == inputs.trial
    covariance += same_trial * trial_variance * evaluate_matern(0.5, u[:, None], 1 / trial_rate)
    scale = np.exp(theta[-1] * (u - 0.5))
    covariance = covariance * np.outer(scale, scale) + np.diag(posterior._compute_noise(u))
    return covariance, posterior._build_mean_features(inputs, fractions)


@pytest.mark.parametrize("exponent", PROGRESS_EXPONENTS.values())
def test_evidence_matches_the_normal_density(exponent):
    data = make_dataset()
    theta = sample_theta(data)
    posterior = CurvePosterior(data, exponent, theta)
    covariance, features = build_reference_model(posterior, theta, data.inputs, data.fraction)
    mean, std = curve_posterior._MEAN_PRIOR.T
    normal = multivariate_normal(features @ mean, covariance + (features * std**2) @ features.T)
    constant = len(data.y) * np.log(2 * np.pi) / 2
    assert posterior.log_evidence - constant == pytest.approx(normal.logpdf(data.y), abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_gradient_matches_finite_differences(seed):
    data = make_dataset(seed=seed)
    theta = sample_theta(data, seed)
    expected = approx_fprime(theta, lambda t: CurvePosterior(data, 0.5, t).log_evidence, 1e-6)
    gradient = CurvePosterior(data, 0.5, theta).compute_evidence_gradient()
    np.testing.assert_allclose(gradient, expected, atol=1e-3)


def test_forecast_and_explained_variance_match_dense_conditioning():
    full = make_dataset()
    kept = np.arange(len(full.y) - 2)  # the last trial has only its first report
    data = full._replace(
        inputs=full.inputs.select(kept), fraction=full.fraction[kept], y=full.y[kept]
    )
    theta = sample_theta(data)
    posterior = CurvePosterior(data, 0.05, theta)
    covariance, features = build_reference_model(posterior, theta, full.inputs, full.fraction)
    prior_mean, prior_std = curve_posterior._MEAN_PRIOR.T
    marginal, mean = covariance + (features * prior_std**2) @ features.T, features @ prior_mean
    expected_mean = mean[-1] + marginal[-1, :-2] @ np.linalg.solve(
        marginal[:-2, :-2], data.y - mean[:-2]
    )
    cross = covariance[-2:, :-2]
    expected = covariance[-2:, -2:] - cross @ np.linalg.solve(covariance[:-2, :-2], cross.T)

    query = full.inputs.select([-1])
    final = posterior.predict_scores(query)
    assert final.mean[0] == pytest.approx(expected_mean, abs=1e-5)
    assert final.variance[0] == pytest.approx(expected[1, 1], abs=1e-5)
    explained = posterior.compute_explained_variance(query, FRACTIONS[None, 1:])
    squared_correlation = expected[0, 1] ** 2 / expected[0, 0] / expected[1, 1]
    np.testing.assert_allclose(explained[0], [squared_correlation, 1], atol=1e-4)


def test_fit_learns_how_far_early_scores_can_be_trusted():
    def compute_explained_share(early_weight):
        data, theta = make_dataset(24, early_weight), None
        for _ in range(4):
            theta = fit_curve_hyperparameters(data, 0.05, theta, device=torch.device("cpu"))
        distant = CurveInputs(np.full((1, 3), 9.0), np.array([-1]), np.zeros(1))
        posterior = CurvePosterior(data, 0.05, theta)
        return posterior.compute_explained_variance(distant, FRACTIONS[None, :1])[0, 0]

    assert compute_explained_share(1.0) > 0.8
    assert compute_explained_share(0.0) < 0.4


def test_pending_trial_reduces_only_the_variance_of_conditioned_neighbours():
    data = make_dataset()
    ensemble = CurveEnsemble(data, dict.fromkeys(PROGRESS_EXPONENTS, data.get_theta_prior()[0]))
    queries = CurveInputs(np.full((2, 3), 0.95), np.array([-1, -1]), np.zeros(2))
    pending = PendingTrials(queries.select([0])._replace(trial=np.array([99])), np.zeros(1))
    mean, std = ensemble.predict_final(queries)
    new_mean, new_std = ensemble.predict_final(queries, pending, np.array([[True, False]]))
    np.testing.assert_allclose(new_mean, mean)
    assert new_std[0] < 0.95 * std[0]
    assert new_std[1] == pytest.approx(std[1])
    assert sum(ensemble.get_kernel_weights().values()) == pytest.approx(1)
