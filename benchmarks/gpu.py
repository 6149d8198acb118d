"""Time a search's jobs on one CPU core or on a GPU, with 10 parameters and three kernels."""

from __future__ import annotations

import argparse
import timeit
from functools import partial

import numpy as np
import torch

from benchmarks.driver import rippled_quadratic
from kendo_tune.acquisition.optima import PathSearch, sample_optima
from kendo_tune.execution import Job, isolate_torch
from kendo_tune.gp.dataset import Dataset, build_quadratic_mean
from kendo_tune.gp.fitting import fit_hyperparameters
from kendo_tune.gp.kernels import Matern52
from kendo_tune.gp.posterior import GPPosterior
from kendo_tune.models.presets import PRESETS
from kendo_tune.models.subsampling import MAX_TRAINING_POINTS
from kendo_tune.models.summary_job import (
    DRIVER_SIZE,
    FULL_SIZE,
    OutcomeProblem,
    SummaryRequest,
    summarise_outcomes,
)

DIMENSION, CANDIDATE_COUNT, NOISE_STD = 10, 1024, 0.3
MODEL, ACQUISITION = PRESETS["default"].model, PRESETS["default"].acquisition
SIZES = {"driver": DRIVER_SIZE, "blocks": FULL_SIZE._replace(block_size=2048), "exact": FULL_SIZE}
MAX_REPEATED_S = 10  # a longer job is timed once


def sample_points(count: int, rng: np.random.Generator) -> np.ndarray:
    """Return unit-cube points as a search leaves them, denser near the optimum."""
    optimum = (np.linspace(-0.6, 0.7, DIMENSION) + 1) / 2
    return optimum + rng.uniform(0.1, 1, (count, 1)) * (rng.random((count, DIMENSION)) - optimum)


def make_dataset(count: int, seed: int = 0) -> Dataset:
    rng = np.random.default_rng(seed)
    x = sample_points(count, rng)
    y = -np.array([rippled_quadratic(2 * row - 1) for row in x]) + rng.normal(0, NOISE_STD, count)
    quadratic_mean = build_quadratic_mean(np.ones(DIMENSION, bool))
    return Dataset.from_arrays(x, MODEL.fit_warp(y)(y))._replace(quadratic_mean=quadratic_mean)


def build_jobs(count: int, size_names: list[str]) -> dict[str, Job]:
    data, is_unordered = make_dataset(count), np.zeros(DIMENSION, bool)
    candidates = torch.from_numpy(sample_points(CANDIDATE_COUNT, np.random.default_rng(1)))
    if count <= MAX_TRAINING_POINTS:
        priors = MODEL.build_priors(is_unordered, DIMENSION, has_fidelity_gap=False)
        members = [GPPosterior.build(Matern52(), data, priors.mode)]
        search = PathSearch(
            ACQUISITION.path_count, ACQUISITION.feature_count, ACQUISITION.scalarisation
        )
        fit_arguments = (Matern52(), priors, [priors.mode], MODEL.fit_tolerance)
        return {
            "one kernel's refit": Job(fit_hyperparameters, data, fit_arguments),
            "one kernel's optima": Job(sample_optima, candidates[:64], (members, search, 0)),
        }
    kernel_set = MODEL.build_kernel_set(is_unordered, DIMENSION, has_fidelity_gap=False)
    thetas = kernel_set.fit_members(data, {}, 0, MODEL.fit_tolerance)
    problem = OutcomeProblem(data, MAX_TRAINING_POINTS, kernel_set, thetas)
    request = SummaryRequest({0: problem}, 1, candidates, ACQUISITION.scalarisation, job_index=1)
    return {name: Job(summarise_outcomes, request, (SIZES[name],)) for name in size_names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", type=torch.device, help="cpu or cuda")
    parser.add_argument("--counts", type=int, nargs="+", default=[192, 1000, 5000, 10_000])
    parser.add_argument("--sizes", choices=SIZES, nargs="+", default=list(SIZES))
    args = parser.parse_args()
    with isolate_torch():
        for count in args.counts:
            for name, job in build_jobs(count, args.sizes).items():
                # A job returns host arrays, so it includes the transfers and waits for the device.
                timer = timeit.Timer(partial(job.run_on, args.device))
                duration_s = timer.timeit(1)
                if duration_s < MAX_REPEATED_S:
                    duration_s = np.median(timer.repeat(3, 1))
                line = f"{count:6} results, {name} on {args.device}: {duration_s:.4g} s"
                if args.device.type == "cuda":
                    line += f", peak {torch.cuda.max_memory_allocated() / 1e9:.2f} GB"
                    torch.cuda.reset_peak_memory_stats()
                print(line, flush=True)


if __name__ == "__main__":
    main()
