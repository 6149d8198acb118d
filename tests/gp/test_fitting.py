import math

import numpy as np
import pytest
import scipy.optimize
import torch

from kendo_tune.gp.fitting import compute_evidence_derivatives, fit_gp, fit_hyperparameters
from kendo_tune.gp.kernels import KERNELS
from kendo_tune.gp.posterior import GPPosterior
from tests.gp.reference_models import (
    PRIORS,
    THETA,
    TOLERANCE,
    ReferenceGP,
    make_dataset,
    parametrize_kernels,
)


@parametrize_kernels
@pytest.mark.parametrize("learn_mean", [True, False])
def test_evidence_and_its_gradient_match_gpytorch(kernel, learn_mean, device):
    data = make_dataset(device=device, learn_mean=learn_mean)
    posterior = GPPosterior.build(kernel, data, THETA)
    reference = ReferenceGP(posterior, data.x, data.y, posterior.point_noise)
    log_noise = data.y.new_tensor(THETA[-1], requires_grad=True)
    marginal = reference.likelihood(reference(data.x), noise=data.extra_noise + log_noise.exp())
    evidence = marginal.log_prob(data.y)
    parameters = [
        reference.kernel.base_kernel.raw_lengthscale,
        reference.kernel.raw_outputscale,
        log_noise,
    ]
    gradient = torch.cat([g.flatten() for g in torch.autograd.grad(evidence, parameters)])
    assert posterior.log_evidence == pytest.approx(evidence.item(), abs=1e-6)
    np.testing.assert_allclose(
        compute_evidence_derivatives(posterior)[0], gradient.cpu(), **TOLERANCE
    )


@parametrize_kernels
def test_fit_hyperparameters_reaches_scipy_optimum(kernel, device):
    data = make_dataset(count=30)

    def compute_loss(theta):
        posterior = GPPosterior.build(kernel, data, theta)
        return -posterior.log_evidence - PRIORS.compute_log_density(theta)

    bounds = scipy.optimize.Bounds(PRIORS.lower, PRIORS.upper)
    expected = scipy.optimize.minimize(compute_loss, PRIORS.mode, bounds=bounds)
    theta = fit_hyperparameters(data, kernel, PRIORS, [PRIORS.mode], 1e-6, device=device)
    assert compute_loss(theta) < expected.fun + 1e-3


@parametrize_kernels
def test_fit_gp_returns_posterior_at_stationary_point(kernel, device):
    posterior = fit_gp(make_dataset(count=30, device=device), kernel, PRIORS, 1e-9)
    theta = np.log([*posterior.lengthscales.tolist(), posterior.outputscale, posterior.noise])
    gradient = compute_evidence_derivatives(posterior)[0] + PRIORS.compute_derivatives(theta)[0]
    np.testing.assert_allclose(gradient, 0, atol=1e-2)


def test_fit_gp_raises_numerical_error_for_nan_targets():
    data = make_dataset()
    data.y[0] = math.nan
    with pytest.raises((FloatingPointError, np.linalg.LinAlgError, torch.linalg.LinAlgError)):
        fit_gp(data, KERNELS[0], PRIORS, 0.1)


def test_low_rank_newton_step_matches_the_dense_one(monkeypatch):
    data = make_dataset(count=4)
    expected = fit_hyperparameters(data, KERNELS[2], PRIORS, [THETA], 1e-3, device=data.x.device)
    monkeypatch.setattr("kendo_tune.gp.fitting._MIN_LOW_RANK_SIZE", 0)
    theta = fit_hyperparameters(data, KERNELS[2], PRIORS, [THETA], 1e-3, device=data.x.device)
    np.testing.assert_allclose(theta, expected, atol=1e-9)
