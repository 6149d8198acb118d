import numpy as np
import pytest
import scipy.optimize
import scipy.stats

from tests.gp.reference_models import PRIORS, THETA


def test_priors_match_scipy():
    def compute_expected(theta):
        values = np.exp(theta)
        return (
            scipy.stats.gamma(3, scale=1 / 6).logpdf(values[:3]).sum()
            + scipy.stats.gamma(2, scale=1 / 0.15).logpdf(values[3])
            + scipy.stats.norm(np.log(0.01), 2).logpdf(theta[4])
        )

    change = PRIORS.compute_log_density(THETA) - PRIORS.compute_log_density(THETA - 0.5)
    assert change == pytest.approx(compute_expected(THETA) - compute_expected(THETA - 0.5))
    expected_gradient = scipy.optimize.approx_fprime(THETA, compute_expected)
    np.testing.assert_allclose(PRIORS.compute_derivatives(THETA)[0], expected_gradient, atol=1e-5)
