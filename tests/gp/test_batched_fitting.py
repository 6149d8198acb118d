import numpy as np
import pytest
import scipy.optimize
import torch

from kendo_tune.gp.batched_fitting import (
    BatchedNewton,
    FitProblem,
    refit_hyperparameters,
    split_blocks,
)
from kendo_tune.gp.dataset import build_quadratic_mean
from kendo_tune.gp.kernels import KERNELS
from kendo_tune.gp.posterior import GPPosterior
from kendo_tune.gp.trend import Trend
from tests.gp.reference_models import PRIORS, THETA, make_dataset

ALL_COLUMNS = np.ones(3, bool)


@pytest.mark.parametrize("block_count", [1, 3])
def test_refit_reaches_the_scipy_optimum_of_the_composite_likelihood(block_count, device):
    trend = Trend.from_columns(ALL_COLUMNS, ALL_COLUMNS, [])
    data = make_dataset(count=90, learn_mean=False)._replace(trend=trend)
    blocks = [data.select_rows(slice(start, None, block_count)) for start in range(block_count)]

    def compute_loss(theta, kernel):
        log_evidence = sum(GPPosterior.build(kernel, block, theta).log_evidence for block in blocks)
        return -log_evidence - PRIORS.compute_log_density(theta)

    problems = [FitProblem(data.to(device), kernel, PRIORS, THETA) for kernel in KERNELS]
    thetas = refit_hyperparameters(problems, 90 // block_count, step_count=12)
    bounds = scipy.optimize.Bounds(PRIORS.lower, PRIORS.upper)
    for kernel, theta in zip(KERNELS, thetas, strict=True):
        expected = scipy.optimize.minimize(compute_loss, THETA, (kernel,), bounds=bounds)
        assert compute_loss(theta, kernel) < expected.fun + 0.01


def test_batched_problems_give_the_results_of_separate_cpu_refits(device):
    quadratic_mean = build_quadratic_mean(ALL_COLUMNS)
    datasets = [
        make_dataset(seed, count)._replace(quadratic_mean=quadratic_mean)
        for seed, count in enumerate([61, 40, 61])
    ]
    problems = [FitProblem(d, kernel, PRIORS, THETA) for d in datasets for kernel in KERNELS]
    expected = [refit_hyperparameters([problem], 32, 3)[0] for problem in problems]
    on_device = [problem._replace(data=problem.data.to(device)) for problem in problems]
    np.testing.assert_allclose(refit_hyperparameters(on_device, 32, 3), expected, atol=1e-8)
    assert not np.isclose(expected, THETA).all(1).any()


def test_indefinite_covariance_keeps_its_start_and_does_not_affect_the_batch(device):
    data = make_dataset(count=30, device=device)
    valid = FitProblem(data, KERNELS[0], PRIORS, THETA)
    indefinite = valid._replace(data=data._replace(extra_noise=data.extra_noise - 100))
    failed_theta, theta = refit_hyperparameters([indefinite, valid], 30, 2)
    np.testing.assert_array_equal(failed_theta, THETA)
    np.testing.assert_allclose(theta, refit_hyperparameters([valid], 30, 2)[0], atol=1e-8)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("block_size", [200, 1000, 3000])
def test_newton_steps_never_synchronise_cuda_with_the_host(block_size):
    data = make_dataset(count=3000, device="cuda")
    problems = [FitProblem(data, kernel, PRIORS, THETA) for kernel in KERNELS]
    optimiser = BatchedNewton(problems, [split_blocks(data, block_size)] * len(KERNELS))
    torch.cuda.set_sync_debug_mode("error")
    try:
        thetas = optimiser.run_steps(2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (thetas[:, -1] < THETA[-1]).all()  # the data have less noise than THETA
