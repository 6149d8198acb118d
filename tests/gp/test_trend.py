"""A GP with linear trend features."""

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import torch
from torch.testing import assert_close

from kendo_tune.gp.fitting import compute_evidence_derivatives
from kendo_tune.gp.kernels import Matern52
from kendo_tune.gp.paths import Paths
from kendo_tune.gp.posterior import GPPosterior
from kendo_tune.gp.trend import Trend
from tests.gp.reference_models import THETA, ReferenceGP, make_dataset, make_points


@pytest.mark.parametrize("has_source", [False, True])
def test_posterior_with_a_trend_matches_a_dense_gp(has_source, device):
    trend = Trend.from_columns(np.ones(3, bool), np.array([True, False, False]), [np.array([1, 2])])
    if has_source:
        trend = Trend.from_source(GPPosterior.build(Matern52(), make_dataset(1), THETA), trend)
    data, query_x = make_dataset()._replace(trend=trend).to(device), make_points(5, device)
    posterior, x = GPPosterior.build(Matern52(), data, THETA), torch.cat([data.x, query_x])
    features = data.trend.compute_features(x)
    assert features.shape[1] == (7 if has_source else 6)
    with torch.no_grad():
        kernel = ReferenceGP(posterior, data.x, data.y, posterior.point_noise).kernel(x).to_dense()
    joint, n = kernel + features @ features.T, len(data.y)
    mean = torch.full_like(x[:, 0], posterior.constant_mean)
    mean += data.trend.compute_prior_mean(features)
    train_covariance = joint[:n, :n] + posterior.point_noise.diag()
    gain = torch.linalg.solve(train_covariance, joint[:n, n:]).T
    prediction = posterior.predict(query_x)
    covariance = posterior.compute_covariance(prediction, prediction)
    assert_close(prediction.mean, mean[n:] + gain @ (data.y - mean[:n]))
    assert_close(covariance, joint[n:, n:] - gain @ joint[:n, n:])
    assert_close(prediction.variance, covariance.diagonal())
    likelihood = scipy.stats.multivariate_normal(mean[:n].cpu(), train_covariance.cpu())
    assert posterior.log_evidence == pytest.approx(likelihood.logpdf(data.y.cpu()))

    gradient = scipy.optimize.approx_fprime(
        THETA, lambda theta: GPPosterior.build(Matern52(), data, theta).log_evidence
    )
    np.testing.assert_allclose(compute_evidence_derivatives(posterior)[0], gradient, atol=1e-4)
    rng = np.random.default_rng(0)
    samples = torch.cat([Paths.sample(posterior, 100, 512, rng)(query_x) for _ in range(100)], 1)
    assert ((samples.mean(1) - prediction.mean) / prediction.variance.sqrt()).abs().max() < 0.05
    assert_close(samples.var(1), prediction.variance, rtol=0.1, atol=0)
