"""The job that fits every kernel to all results, summarises the posteriors and samples optima."""

from __future__ import annotations

import math
import timeit
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kendo_tune.acquisition.optima import Optima, PathSearch, sample_optima
from kendo_tune.acquisition.scalarisation import Scalarisation
from kendo_tune.execution import get_free_gpu_bytes
from kendo_tune.gp.batched_fitting import FitProblem, refit_hyperparameters
from kendo_tune.gp.dataset import Dataset
from kendo_tune.gp.ensemble import Ensemble
from kendo_tune.gp.fitting import fit_hyperparameters
from kendo_tune.gp.kernel_set import KernelSet, Thetas
from kendo_tune.gp.kernels import Matern52, Stationary
from kendo_tune.gp.priors import Priors, make_log_normal_prior
from kendo_tune.gp.summary import Summary, summarise_posterior

MAX_OBSERVATIONS = 20_000
# Larger blocks are exact at the inducing points, but give a worse mean between them.
_SUMMARY_BLOCK_SIZE = 256
_NEWTON_STEP_COUNT = 2  # from the previous job's hyperparameters
_RESTART_OBSERVATIONS = 256  # of a fit from the prior mode, and of any fit of a GPyTorch kernel
_RESTART_TOLERANCE = 0.3  # nats
_PROBE_BLOCK_SIZES = {"cpu": 512, "cuda": 4096}  # large enough to show the device's throughput
_MAX_CPU_BLOCK_SIZE = 2048  # a task reserves no memory, and may share a node with the driver
_BYTES_PER_BLOCK_ELEMENT = 128  # twice a fit's peak of about eight float64 matrices


class JobSize(NamedTuple):
    block_size: int  # of the refit, which is exact if one block holds all results
    fit_count: int  # the most observations to which hyperparameters are fitted
    path_count: int  # sample paths per member
    feature_count: int  # random Fourier features per path


DRIVER_SIZE = JobSize(block_size=256, fit_count=1024, path_count=64, feature_count=256)
FULL_SIZE = JobSize(MAX_OBSERVATIONS, MAX_OBSERVATIONS, path_count=512, feature_count=1024)


class OutcomeProblem(NamedTuple):
    data: Dataset  # the inducing points first
    inducing_count: int
    kernel_set: KernelSet
    thetas: Thetas  # from the previous job, if any


class SummaryRequest(NamedTuple):
    outcomes: Mapping[int, OutcomeProblem]  # by outcome index
    objective_count: int
    candidates: Tensor  # (q, D) over which paths are maximised; if empty, none are sampled
    scalarisation: Scalarisation
    job_index: int  # seeds the paths and schedules restarts


class SummaryResult(NamedTuple):
    summaries: dict[int, dict[str, Summary]]  # by outcome index and member name
    optima: dict[str, Optima]  # by member name
    size: JobSize


def summarise_within_budget(
    request: SummaryRequest, budget_s: float, *, device: torch.device
) -> SummaryResult:
    """Run `summarise_outcomes` at the largest size that should take `budget_s` on `device`."""
    counts = [len(p.data.y) for p in request.outcomes.values() for _ in p.kernel_set.kernels]
    column_count = request.candidates.shape[1]
    max_block_size = _MAX_CPU_BLOCK_SIZE
    if device.type == "cuda":
        max_block_size = math.isqrt(int(get_free_gpu_bytes(device) / _BYTES_PER_BLOCK_ELEMENT))
    probe_size = min(_PROBE_BLOCK_SIZES[device.type], max_block_size, max(counts))
    probe_s = measure_refit_duration(probe_size, column_count, device)
    size = select_job_size(counts, budget_s / probe_s, probe_size, max_block_size)
    return summarise_outcomes(request, size, device=device)


def measure_refit_duration(row_count: int, column_count: int, device: torch.device) -> float:
    """Return the seconds that one kernel's exact refit takes, on random data."""
    x = np.random.default_rng(0).random((row_count, column_count))
    prior = make_log_normal_prior(1, 1)
    priors = Priors([prior] * column_count, prior, prior)
    data = Dataset.from_arrays(x, x[:, 0]).to(device)
    problems = [FitProblem(data, Matern52(), priors, priors.mode)]
    # The first run also loads the device's libraries.
    timer = timeit.Timer(lambda: refit_hyperparameters(problems, row_count, _NEWTON_STEP_COUNT))
    return min(timer.repeat(repeat=2, number=1))


def select_job_size(
    observation_counts: list[int], budget: float, probe_size: int, max_block_size: int
) -> JobSize:
    """Return the largest size within `budget`, in units of one refit on `probe_size` rows."""
    row_count = max(observation_counts)
    for block_count in range(1, math.ceil(row_count / DRIVER_SIZE.block_size) + 1):
        block_size = math.ceil(row_count / block_count)
        ratio = block_size / probe_size
        # Small blocks are limited by their quadratic terms, and large ones by the cubic terms.
        cost = sum(observation_counts) / block_size * max(ratio**2, ratio**3)
        if cost <= budget and block_size <= max_block_size:
            return FULL_SIZE._replace(block_size=block_size)
    return DRIVER_SIZE


def summarise_outcomes(
    request: SummaryRequest, size: JobSize, *, device: torch.device
) -> SummaryResult:
    """Refit and summarise every member of every outcome, and maximise the objectives' paths."""
    outcomes = {q: p._replace(data=p.data.to(device)) for q, p in request.outcomes.items()}
    summaries = _summarise_members(outcomes, size, request.job_index)
    optima = {}
    objectives = range(request.objective_count)
    if len(request.candidates) and all(q in outcomes for q in objectives):
        search = PathSearch(size.path_count, size.feature_count, request.scalarisation)
        posteriors = []
        for q in objectives:
            data, inducing_count, kernel_set, _ = outcomes[q]
            inducing = data.select_rows(slice(inducing_count))
            posteriors.append(kernel_set.build_summary_posteriors(inducing, summaries[q]))
        for index, members in enumerate(zip(*posteriors, strict=True)):
            seed = request.job_index * len(posteriors[0]) + index
            samples = sample_optima(request.candidates, members, search, seed, device=device)
            optima[members[0].name] = samples
    return SummaryResult(summaries, optima, size)


def fit_summary_ensemble(data: Dataset, inducing_count: int, kernel_set: KernelSet) -> Ensemble:
    """Fit and summarise one dataset in this process. Its first rows are the inducing points."""
    problem = OutcomeProblem(data, inducing_count, kernel_set, thetas={})
    summaries = _summarise_members({0: problem}, DRIVER_SIZE, job_index=0)[0]
    inducing = data.select_rows(slice(inducing_count))
    return Ensemble.from_members(kernel_set.build_summary_posteriors(inducing, summaries))


def _summarise_members(
    outcomes: Mapping[int, OutcomeProblem], size: JobSize, job_index: int
) -> dict[int, dict[str, Summary]]:
    summaries: dict[int, dict[str, Summary]] = {q: {} for q in outcomes}
    for (q, name), theta in _fit_members(outcomes, size, job_index).items():
        data, inducing_count, kernel_set, _ = outcomes[q]
        member_data = kernel_set.add_member_trend(name, data).to(data.x.device)
        summaries[q][name] = summarise_posterior(
            kernel_set.kernels[name], member_data, theta, inducing_count, _SUMMARY_BLOCK_SIZE
        )
    return summaries


def _fit_members(
    outcomes: Mapping[int, OutcomeProblem], size: JobSize, job_index: int
) -> dict[tuple[int, str], np.ndarray]:
    thetas, problems = {}, {}
    for q, outcome in outcomes.items():
        device, subsample = outcome.data.x.device, outcome.data.subsample(size.fit_count)
        for data, kernel, priors, starts, tolerance in outcome.kernel_set.build_fit_arguments(
            subsample, outcome.thetas, job_index, _RESTART_TOLERANCE
        ):
            theta, is_stationary = starts[0], isinstance(kernel, Stationary)
            # A fixed number of steps would not converge from the prior mode.
            if np.array_equal(starts[-1], priors.mode) or not is_stationary:
                small = data.subsample(_RESTART_OBSERVATIONS)
                theta = fit_hyperparameters(small, kernel, priors, starts, tolerance, device=device)
            thetas[q, kernel.name] = theta
            if is_stationary:
                problems[q, kernel.name] = FitProblem(data.to(device), kernel, priors, theta)
    refitted = refit_hyperparameters([*problems.values()], size.block_size, _NEWTON_STEP_COUNT)
    return thetas | dict(zip(problems, refitted, strict=True))
