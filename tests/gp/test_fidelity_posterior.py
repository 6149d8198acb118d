"""The multi-fidelity GP, against SciPy's Gaussian conditioning and data with a known shift."""

import numpy as np
import pytest
import torch
from scipy import linalg

from kendo_tune.execution import isolate_torch
from kendo_tune.gp.fidelity_posterior import FidelityDataset, FidelityPosterior, fit_fidelity_gp

LEVEL_GAPS = np.array([0, 0.5, 1])
NO_PENDING = np.empty((0, 2)), np.empty(0), np.empty((0, 0))


def fit_posterior(function, pending=NO_PENDING):
    x, gaps = np.random.default_rng(0).random((45, 2)), LEVEL_GAPS.repeat([10, 10, 25])
    data = FidelityDataset(
        x, gaps, function(x, gaps), np.zeros(45), x[:, :0], LEVEL_GAPS, np.ones(2, bool)
    )
    with isolate_torch():
        return FidelityPosterior(data, fit_fidelity_gp(data, None), pending)


def evaluate_shifted(x, gaps):
    return -((x[:, 0] + 0.25 * gaps - 0.6) ** 2) - (x[:, 1] - 0.4) ** 2 - 3 * gaps**2


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_fit_recovers_the_shift_of_the_optimum_in_any_unit(unit):
    posterior = fit_posterior(lambda x, gaps: unit * evaluate_shifted(x, gaps))
    assert posterior.compute_shifts(np.ones(1))[0] == pytest.approx([0.25, 0], abs=0.04)
    assert posterior.compute_proxy_correlation() > 0.95


def test_unrelated_proxies_get_a_low_correlation():
    def evaluate_unrelated(x, gaps):
        return np.where(gaps > 0, np.sin(6 * x[:, 0]) * x[:, 1], evaluate_shifted(x, gaps))

    assert fit_posterior(evaluate_unrelated).compute_proxy_correlation() ** 2 < 0.5


def test_prediction_equals_direct_conditioning():
    posterior, x = fit_posterior(evaluate_shifted), np.random.default_rng(1).random((5, 2))
    prediction = posterior.predict(x, np.zeros(5), x[:, :0])
    inputs, covariance, residuals, _ = posterior.build_system()
    cross = posterior.compute_covariance(inputs, prediction.inputs, paired=False).numpy()
    prior = posterior.compute_covariance(prediction.inputs, prediction.inputs, paired=False).numpy()
    weights = linalg.solve(covariance.numpy(), cross, assume_a="pos")
    mean = posterior.compute_prior_mean(prediction.inputs).numpy() + residuals.numpy() @ weights
    np.testing.assert_allclose(prediction.marginal.mean, mean, atol=1e-7)
    variance = np.diag(prior - cross.T @ weights)
    np.testing.assert_allclose(prediction.marginal.variance, variance, atol=1e-8)
    raw = posterior.build_target_warp().inverse(mean)
    np.testing.assert_allclose(raw, evaluate_shifted(x, 0), atol=0.02)


def test_explained_variance_is_what_a_pending_proxy_removes():
    x = np.array([[0.95, 0.02]])
    target, proxy = ((x, np.array([gap]), x[:, :0]) for gap in (0.0, 0.5))
    before, after = fit_posterior(evaluate_shifted), fit_posterior(evaluate_shifted, proxy)
    explained = before.compute_explained_variance(before.predict(*target), before.predict(*proxy))
    old, new = (posterior.predict(*target).marginal for posterior in (before, after))
    torch.testing.assert_close(old.variance - new.variance, explained)
    torch.testing.assert_close(old.mean, new.mean)
