import gpytorch
import numpy as np
import pytest
import scipy.optimize
import torch
from gpytorch.kernels import LinearKernel, MaternKernel, PeriodicKernel, ScaleKernel
from torch.testing import assert_close

from kendo_tune.gp.gpytorch_kernel import GPyTorchKernel, _compute_value_and_gradient
from kendo_tune.gp.kernels import Matern52
from kendo_tune.gp.paths import sample_joint_values
from kendo_tune.gp.posterior import GPPosterior
from tests.gp.reference_models import THETA, make_dataset, make_points

pytestmark = pytest.mark.filterwarnings("ignore")


def test_gpytorch_matern_posterior_matches_builtin_matern(device):
    module = MaternKernel(2.5, ard_num_dims=3).double()
    module.lengthscale = torch.from_numpy(np.exp(THETA[:3]))
    data, test_x = make_dataset(device=device), make_points(5, device)
    wrapped = GPPosterior.build(
        GPyTorchKernel("matern", module, 3), data, np.append(np.zeros(3), THETA[3:])
    )
    builtin = GPPosterior.build(Matern52(), data, THETA)
    assert wrapped.log_evidence == pytest.approx(builtin.log_evidence)
    prediction = builtin.predict(test_x)
    assert_close(wrapped.predict(test_x).marginal, prediction.marginal)
    samples = sample_joint_values(wrapped, test_x, 20_000, np.random.default_rng(0))
    assert_close(
        samples.cov(), builtin.compute_covariance(prediction, prediction), atol=0.01, rtol=0.05
    )


def test_gradient_includes_module_priors():
    module = ScaleKernel(PeriodicKernel(period_length_prior=gpytorch.priors.GammaPrior(2, 3)))
    kernel, theta = GPyTorchKernel("sum", module + LinearKernel(), 3), np.linspace(-0.5, 0.5, 6)

    def evaluate_posterior(theta):
        return _compute_value_and_gradient(GPPosterior.build(kernel, make_dataset(), theta))

    expected = scipy.optimize.approx_fprime(theta, lambda theta: evaluate_posterior(theta)[0])
    np.testing.assert_allclose(evaluate_posterior(theta)[1], expected, atol=1e-4)
