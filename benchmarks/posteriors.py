"""Compare exact, inducing-point and random-feature posteriors of one Matérn-5/2 GP.

All have the same hyperparameters and a zero prior mean. The error of the mean is relative to the
exact posterior's standard deviation.
"""

from __future__ import annotations

import argparse
import math
import timeit
from collections.abc import Callable
from functools import partial

import gpytorch
import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu import DIMENSION, MODEL, make_dataset, sample_points
from kendo_tune.execution import isolate_torch
from kendo_tune.gp.dataset import Dataset
from kendo_tune.gp.fitting import fit_hyperparameters
from kendo_tune.gp.kernels import Matern52
from kendo_tune.gp.posterior import Gaussian, GPPosterior
from kendo_tune.gp.summary import summarise_posterior
from kendo_tune.models.subsampling import MAX_TRAINING_POINTS

QUERY_COUNT = 256
KERNEL = Matern52()
Predictor = Callable[[Tensor], Gaussian]


def build_exact(data: Dataset, theta: np.ndarray, count: int | None = None) -> Predictor:
    posterior = GPPosterior.build(KERNEL, data.select_rows(slice(count)), theta)
    return lambda x: posterior.predict(x).marginal


def build_summary(data: Dataset, theta: np.ndarray, block_size: int) -> Predictor:
    summary = summarise_posterior(KERNEL, data, theta, MAX_TRAINING_POINTS, block_size)
    posterior = summary.build_posterior(KERNEL, data.select_rows(slice(MAX_TRAINING_POINTS)))
    return lambda x: posterior.predict(x).marginal


def build_random_features(data: Dataset, theta: np.ndarray, count: int) -> Predictor:
    """Return Bayesian linear regression on `count` random Fourier features."""
    rng, (outputscale, noise) = np.random.default_rng(0), np.exp(theta[-2:])
    frequencies = KERNEL.sample_frequencies(rng, count, DIMENSION) / np.exp(theta[:-2])
    projection = data.x.new_tensor(frequencies.T)
    phases = data.x.new_tensor(rng.uniform(0, 2 * math.pi, count))

    def compute_features(x: Tensor) -> Tensor:
        return math.sqrt(2 * outputscale / count) * torch.addmm(phases, x, projection).cos_()

    features = compute_features(data.x)
    precision = features.T @ features / noise
    precision.diagonal().add_(1)
    factor = torch.linalg.cholesky(precision)
    weights = torch.cholesky_solve(features.T @ data.y[:, None] / noise, factor)[:, 0]

    def predict(x: Tensor) -> Gaussian:
        features = compute_features(x)
        whitened = torch.linalg.solve_triangular(factor, features.T, upper=False)
        return Gaussian(features @ weights, whitened.square().sum(0))

    return predict


class GPyTorchModel(gpytorch.models.ExactGP):
    def __init__(self, data: Dataset, theta: np.ndarray, inducing_count: int) -> None:
        super().__init__(data.x, data.y, gpytorch.likelihoods.GaussianLikelihood())
        matern = gpytorch.kernels.MaternKernel(2.5, ard_num_dims=DIMENSION)
        self.kernel = gpytorch.kernels.ScaleKernel(matern)
        self.to(data.x)
        values = data.x.new_tensor(np.exp(theta))
        matern.lengthscale = values[:-2]
        self.kernel.outputscale, self.likelihood.noise = values[-2], values[-1]
        if inducing_count:
            inducing_x = data.x[:inducing_count].clone()
            self.kernel = gpytorch.kernels.InducingPointKernel(
                self.kernel, inducing_x, self.likelihood
            )

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


def build_gpytorch(data: Dataset, theta: np.ndarray, inducing_count: int = 0) -> Predictor:
    """Return GPyTorch's exact GP or SGPR, with conjugate gradients and cached variances."""
    model = GPyTorchModel(data, theta, inducing_count).eval()

    def predict(x: Tensor) -> Gaussian:
        with gpytorch.settings.fast_pred_var():
            prediction = model(x)
            return Gaussian(prediction.mean, prediction.variance)

    predict(data.x[:1] / 2)  # fills the caches
    return predict


METHODS: dict[str, Callable[[Dataset, np.ndarray], Predictor]] = {
    "exact": build_exact,
    "exact, GPyTorch": build_gpytorch,
    "192 results only": partial(build_exact, count=MAX_TRAINING_POINTS),
    "192 inducing points, blocks of 256": partial(build_summary, block_size=256),
    "192 inducing points, one block": partial(build_summary, block_size=10**6),
    "192 inducing points, GPyTorch": partial(build_gpytorch, inducing_count=MAX_TRAINING_POINTS),
    "192 random features": partial(build_random_features, count=MAX_TRAINING_POINTS),
    "2048 random features": partial(build_random_features, count=2048),
}


def measure_call(function: Callable[[], object], device: torch.device) -> tuple[object, float]:
    """Return the result and duration of a call; on a GPU, of the second one."""
    if device.type == "cuda":
        function()
        torch.cuda.synchronize()
    start_time = timeit.default_timer()
    result = function()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return result, timeit.default_timer() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", type=torch.device, help="cpu or cuda")
    parser.add_argument("--count", type=int, default=10_000, help="of the observations")
    args = parser.parse_args()
    data = make_dataset(args.count)._replace(learn_mean=False, quadratic_mean=None).to(args.device)
    queries = data.x.new_tensor(sample_points(QUERY_COUNT, np.random.default_rng(1)))
    priors = MODEL.build_priors(np.zeros(DIMENSION, bool), DIMENSION, has_fidelity_gap=False)
    with isolate_torch():
        subsample = data.subsample(1024)
        theta = fit_hyperparameters(subsample, KERNEL, priors, [priors.mode], 1, device=args.device)
        exact = None
        for name, build in METHODS.items():
            predict, build_s = measure_call(partial(build, data, theta), args.device)
            (mean, variance), predict_s = measure_call(partial(predict, queries), args.device)
            exact = exact or Gaussian(mean, variance)
            error = ((mean - exact.mean).square() / exact.variance).mean().sqrt()
            std_ratio = (variance / exact.variance).sqrt().median()
            print(
                f"{name:36} build {1000 * build_s:8.1f} ms  predict {1000 * predict_s:7.2f} ms  "
                f"error of the mean {error:.2f}  std ratio {std_ratio:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
