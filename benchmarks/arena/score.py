"""Compute regret curves, speed-ups and boundary statistics from runs."""

from __future__ import annotations

from typing import Any

import moocore
import numpy as np
from ray.tune.search.sample import Float

from benchmarks.arena.task import Config, to_unit_interval
from benchmarks.arena.tracks import SCALES, Track

RunRecord = dict[str, Any]
RegretCurves = dict[str, np.ndarray]  # task name -> (seeds, grid points)
BOOTSTRAP_SAMPLE_COUNT = 300
CURVE_GRID_SIZE = 200  # points of a regret curve on learning-curve tracks
BOUND_TOLERANCE = 1e-6  # as a fraction of the range


def compute_regret_curve(
    rows: list[list[float]], scale: dict[str, Any], budget: int, grid_size: int | None = None
) -> np.ndarray:
    """Return log10 regret at equal steps up to `budget`; 0 is the median of random search."""
    table = np.array(rows).reshape(-1, 1 + len(scale["best"]))
    losses = (table[:, 1:] - scale["best"]) / (np.array(scale["typical"]) - scale["best"])
    regret = np.ones(grid_size or budget)
    for index, spent in enumerate(np.linspace(0, budget, len(regret) + 1)[1:]):
        observed = losses[table[:, 0] <= spent + 1e-9]
        if len(observed) and "volume" in scale:
            regret[index] = 1 - moocore.hypervolume(observed, ref=1) / scale["volume"]
        elif len(observed):
            regret[index] = observed.min()
    return np.log10(regret.clip(0, 1) + scale["floor"])


def collect_curves(runs: list[RunRecord], track: Track, budget: int) -> dict[str, RegretCurves]:
    """Return each searcher's regret curves. A scale without "best" gets the runs' lowest loss."""
    grid_size = CURVE_GRID_SIZE if track.curves else budget
    curves: dict[str, RegretCurves] = {}
    for task_name in track.tasks:
        task_runs = [run for run in runs if run["task"] == task_name]
        lowest_loss = min((row[1] for run in task_runs for row in run["rows"]), default=0.0)
        scale = {"best": [lowest_loss]} | SCALES[task_name]
        for name in {run["searcher"] for run in task_runs}:
            tables = [run["rows"] for run in task_runs if run["searcher"] == name]
            curves.setdefault(name, {})[task_name] = np.array(
                [compute_regret_curve(rows, scale, budget, grid_size) for rows in tables]
            )
    return curves


def measure_boundary_shares(space: Config, configs: list[Config]) -> dict[str, Any]:
    """Return the share of continuous values on a bound, and by parameter in the outer tenths."""
    margins = {}  # parameter -> each value's distance to the nearer bound, in the unit interval
    for key, domain in space.items():
        if isinstance(domain, Float):
            positions = np.array([to_unit_interval(domain, config[key]) for config in configs])
            margins[key] = np.minimum(positions, 1 - positions)
    if not margins:
        return {}
    return {
        "on_bound": np.mean(np.array(list(margins.values())) <= BOUND_TOLERANCE),
        "in_outer_tenths": {key: np.mean(margin < 0.1) for key, margin in margins.items()},
    }


def compute_speedup(candidate: np.ndarray, baseline: np.ndarray) -> float:
    """Return the ratio of the budgets at which two curves reach the higher final regret."""
    target = max(candidate[-1], baseline[-1]) + 1e-12
    candidate_budget = int(np.argmax(candidate <= target)) + 1
    baseline_budget = int(np.argmax(baseline <= target)) + 1
    return baseline_budget / candidate_budget


def bootstrap_speedup(
    candidate: RegretCurves, baseline: RegretCurves
) -> tuple[float, float, float]:
    """Return the speed-up over the common tasks, and its 10% and 90% bootstrap quantiles."""
    task_names = sorted(candidate.keys() & baseline.keys())
    rng = np.random.default_rng(0)

    def average_curves(curves: RegretCurves) -> np.ndarray:
        return np.mean([curves[name].mean(0) for name in task_names], 0)

    def resample_seeds(curves: RegretCurves) -> RegretCurves:
        return {name: rng.choice(curves[name], len(curves[name])) for name in task_names}

    samples = [
        compute_speedup(
            average_curves(resample_seeds(candidate)), average_curves(resample_seeds(baseline))
        )
        for _ in range(BOOTSTRAP_SAMPLE_COUNT)
    ]
    lower, upper = np.quantile(samples, [0.1, 0.9])
    return compute_speedup(average_curves(candidate), average_curves(baseline)), lower, upper


def find_significantly_worse_tasks(candidate: RegretCurves, baseline: RegretCurves) -> list[str]:
    """Return the tasks where the candidate's final regret is over two standard errors higher."""
    task_names = []
    for name in sorted(candidate.keys() & baseline.keys()):
        first, second = candidate[name][:, -1], baseline[name][:, -1]
        if min(len(first), len(second)) < 2:
            continue
        variance = first.var(ddof=1) / len(first) + second.var(ddof=1) / len(second)
        if first.mean() - second.mean() > 2 * np.sqrt(variance):
            task_names.append(name)
    return task_names
