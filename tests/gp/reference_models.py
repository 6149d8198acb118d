"""Small test GPs, and reference implementations in GPyTorch and SciPy."""

import math

import gpytorch
import numpy as np
import pytest
import scipy.integrate
import scipy.stats
import torch

from kendo_tune.gp.dataset import Dataset
from kendo_tune.gp.ensemble import Ensemble
from kendo_tune.gp.kernels import KERNELS
from kendo_tune.gp.posterior import Gaussian, GPPosterior
from kendo_tune.gp.priors import Priors, make_gamma_prior, make_log_normal_prior

THETA = np.log([0.4, 0.7, 1.1, 1.3, 0.02])
PRIORS = Priors(
    [make_gamma_prior(3, 6)] * 3, make_gamma_prior(2, 0.15), make_log_normal_prior(0.01, 2)
)
TOLERANCE = {"rtol": 1e-6, "atol": 1e-6}
parametrize_kernels = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)


def make_dataset(seed=0, count=14, device="cpu", learn_mean=True):
    rng = np.random.default_rng(seed)
    x = rng.random((count, 3))
    y = np.sin(5 * x[:, 0] + seed) + x[:, 1] ** 2 + 0.05 * rng.standard_normal(count)
    data = Dataset.from_arrays(x, y, 0.01 * rng.random(count))._replace(learn_mean=learn_mean)
    return data.to(torch.device(device))


def make_points(count, device="cpu", seed=9):
    return torch.from_numpy(np.random.default_rng(seed).random((count, 3))).to(device)


def make_ensemble(data):
    return Ensemble.from_members([GPPosterior.build(kernel, data, THETA) for kernel in KERNELS])


def make_gaussian(mean, variance):
    return Gaussian(*torch.tensor([[mean], [variance]], dtype=torch.float64))


class ReferenceGP(gpytorch.models.ExactGP):
    """A GPyTorch GP with the hyperparameters of `posterior`, parametrised by their logarithms."""

    def __init__(self, posterior, x, y, point_noise):
        super().__init__(x, y, gpytorch.likelihoods.FixedNoiseGaussianLikelihood(point_noise))
        log_transform = {"transform": torch.exp, "inv_transform": torch.log}
        options = {
            "ard_num_dims": 3,
            "lengthscale_constraint": gpytorch.constraints.Positive(**log_transform),
        }
        if posterior.kernel.name == "rbf":
            base = gpytorch.kernels.RBFKernel(**options)
        else:
            base = gpytorch.kernels.MaternKernel(posterior.kernel.smoothness, **options)
        positive = gpytorch.constraints.Positive(**log_transform)
        self.kernel = gpytorch.kernels.ScaleKernel(base, outputscale_constraint=positive).to(x)
        self.kernel.base_kernel.lengthscale = posterior.lengthscales
        self.kernel.outputscale = x.new_tensor(posterior.outputscale)
        self.constant = posterior.constant_mean

    def forward(self, x):
        mean = x.new_full((len(x),), self.constant)
        return gpytorch.distributions.MultivariateNormal(mean, self.kernel(x))


def compute_reference_posterior(posterior, x, y, point_noise, query_x):
    with gpytorch.settings.min_fixed_noise(double_value=0), torch.no_grad():
        prediction = ReferenceGP(posterior, x, y, point_noise).eval()(query_x)
        return prediction.mean, prediction.covariance_matrix


def integrate_hellinger_distance(mean_a, variance_a, mean_b, variance_b):
    grid = np.linspace(-30, 30, 60001)
    a = scipy.stats.norm.pdf(grid, mean_a, math.sqrt(variance_a))
    b = scipy.stats.norm.pdf(grid, mean_b, math.sqrt(variance_b))
    return math.sqrt(scipy.integrate.simpson((np.sqrt(a) - np.sqrt(b)) ** 2, x=grid) / 2)
