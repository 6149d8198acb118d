"""The methods, problems, seed counts and iteration counts of the experiments."""

from __future__ import annotations

from typing import NamedTuple

from benchmarks.paper.problems import SETTINGS

ITERATIONS = {"single": 30, "multi": 30, "active": 60}
PRESETS = ["default", "paper"]
CHEAP_METHODS = {
    "single": [*PRESETS, "NEI", "EGP-TS"],
    "multi": [*PRESETS, "qNEHVI", "EGP-TS", "KENDO-MO-PF"],
    "active": [*PRESETS, "random", "variance"],
}
EXPENSIVE_METHODS = {
    "single": ["GIBBON", "PES", "JES", "SCoreBO"],
    "multi": ["JESMO", "MESMO", "PESMO"],
    "active": ["BALD", "BQBC", "QBMGP", "SAL"],
}
SMALL_PROBLEMS = {
    "single": ["Branin", "Rosenbrock2", "Hartmann3"],
    "multi": ["ZDT2", "VehicleSafety"],
    "active": ["Higdon", "Branin", "Ishigami"],
}
# Each is the paper's preset with one change.
_ENSEMBLE_ABLATIONS = ["uniform", "rbf", "matern32", "matern52"]
ABLATIONS = {
    "single": _ENSEMBLE_ABLATIONS,
    "multi": [*_ENSEMBLE_ABLATIONS, "chebyshev", "concentration 0.2", "concentration 5"],
    "active": _ENSEMBLE_ABLATIONS,
}
ABLATION_PROBLEMS = {
    "single": ["Branin", "Hartmann6"],
    "multi": ["ZDT2", "DTLZ2"],
    "active": ["Ishigami", "Hartmann6"],
}
TIMING_COMPARISONS = {"single": ("Branin", "stock SCoreBO"), "active": ("Ishigami", "stock SAL")}
TIMING_ITERATIONS = 6  # the first is warm-up


class Run(NamedTuple):
    setting: str
    problem: str
    method: str
    seed: int
    iterations: int


def list_runs(seed_count: int, expensive_seed_count: int) -> list[Run]:
    """List the runs in seed order, so that an interrupted benchmark covers every method."""
    runs = []
    for setting, iterations in ITERATIONS.items():
        groups = [
            (CHEAP_METHODS[setting], SETTINGS[setting], seed_count),
            (EXPENSIVE_METHODS[setting], SMALL_PROBLEMS[setting], expensive_seed_count),
            (ABLATIONS[setting], ABLATION_PROBLEMS[setting], (seed_count + 2) // 2),
        ]
        if setting == "active":
            groups.append((["default, random labels"], SETTINGS[setting], seed_count))
        runs += [
            Run(setting, problem, method, seed, iterations)
            for methods, problems, count in groups
            for problem in problems
            for seed in range(count)
            for method in methods
        ]
    for setting, (problem, baseline) in TIMING_COMPARISONS.items():
        runs += [Run(setting, problem, m, 0, TIMING_ITERATIONS) for m in (*PRESETS, baseline)]
    return sorted(runs, key=lambda run: run.seed)
