"""Run one method on one problem with one seed."""

from __future__ import annotations

import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import norm

from benchmarks.paper.baselines import BASELINES
from benchmarks.paper.ensemble_methods import ENSEMBLE_BASELINES
from benchmarks.paper.kendo_methods import make_kendo_factories
from benchmarks.paper.plan import Run
from benchmarks.paper.problems import RELATIVE_NOISE_STD, load_problem


def execute_run(run: Run, data_directory: Path) -> dict[str, Any]:
    """Return the observed values, and each iteration's CPU seconds and test-set scores."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(run.seed)
    rng = np.random.default_rng([run.seed, 2])
    problem = load_problem(run.problem, data_directory)
    x, test_x, pool = problem.sample_points(run.seed)
    is_active_learning = run.setting == "active"
    noise_std = 0.0
    if is_active_learning:
        test_y = problem(test_x)[:, 0]
        if pool is None:  # A pool's labels are measurements, which are already noisy.
            noise_std = RELATIVE_NOISE_STD * test_y.std()
        test_y = test_y + noise_std * rng.standard_normal(len(test_y))

    def observe_values(points: np.ndarray) -> np.ndarray:
        values = problem(points)
        return values + noise_std * rng.standard_normal(values.shape)

    factories = BASELINES | ENSEMBLE_BASELINES | make_kendo_factories(is_active_learning)
    method = factories[run.method](problem, run.seed, pool)
    y = observe_values(x)
    steps = []
    # Active learning has one more step, which scores the model after the last label.
    step_count = run.iterations + 1 if is_active_learning else run.iterations
    for iteration in range(step_count):
        start = time.process_time()
        method.fit(x, y)
        point = method.propose()[None] if iteration < run.iterations else None
        step = {"seconds": time.process_time() - start} | method.get_diagnostics()
        if is_active_learning:
            mean, std = method.predict(test_x)
            # In units of the labels' standard deviation, so that problems can be averaged.
            step["loss"] = -norm.logpdf(test_y, mean, std).mean() - np.log(test_y.std())
            step["coverage"] = np.mean(abs(test_y - mean) <= 1.96 * std)
        steps.append(step)
        if point is not None:
            x = np.concatenate([x, point])
            y = np.concatenate([y, observe_values(point)])
    return run._asdict() | {"values": y.tolist(), "steps": steps}
