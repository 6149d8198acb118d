"""Convert recorded runs to score curves (lower is better) and to ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import moocore
import numpy as np
from scipy.stats import rankdata

from benchmarks.paper import plan, problems

UNITS = {
    "single": "log10 regret",
    "multi": "log10 hypervolume gap",
    "active": "negative log density",
}
Record = dict[str, Any]


class Scores:
    def __init__(self, records: Iterable[Record], data_directory: Path) -> None:
        # (setting, problem) -> method -> seed -> record
        self.runs: dict[tuple[str, str], dict[str, dict[int, Record]]] = defaultdict(
            lambda: defaultdict(dict)
        )
        self.timing_runs: dict[tuple[str, str], Record] = {}  # by setting and method
        for record in records:
            setting, method = record["setting"], record["method"]
            if record["iterations"] == plan.TIMING_ITERATIONS:
                self.timing_runs[setting, method] = record
            else:
                self.runs[setting, record["problem"]][method][record["seed"]] = record
        for (setting, name), methods in self.runs.items():
            problem_records = [record for seeds in methods.values() for record in seeds.values()]
            if setting == "active":
                for record in problem_records:
                    record["curve"] = np.array([step["loss"] for step in record["steps"]])
            else:
                _add_regrets(problem_records, problems.load_problem(name, data_directory))

    def get_curves(self, setting: str, problem: str, method: str) -> np.ndarray:
        """Return `(seeds, iterations + 1)` scores, starting after the initial design."""
        return np.array(
            [record["curve"] for record in self.runs[setting, problem][method].values()]
        )

    def compute_ranks(self, setting: str, names: list[str], methods: list[str]) -> np.ndarray:
        """Return `(n, methods, iterations + 1)` ranks, for n pairs of a problem and a seed."""
        ranks = []
        for name in names:
            runs = self.runs[setting, name]
            for seed in set.intersection(*(set(runs[method]) for method in methods)):
                ranks.append(rankdata([runs[method][seed]["curve"] for method in methods], axis=0))
        return np.array(ranks)


def get_ranking_groups(setting: str) -> dict[str, tuple[list[str], list[str]]]:
    """Return the problems and methods that can be ranked together."""
    return {
        "all problems": (problems.SETTINGS[setting], plan.CHEAP_METHODS[setting]),
        "small problems": (
            plan.SMALL_PROBLEMS[setting],
            plan.CHEAP_METHODS[setting] + plan.EXPENSIVE_METHODS[setting],
        ),
    }


def _add_regrets(records: list[Record], problem: problems.Problem) -> None:
    def compute_indicator(values: np.ndarray) -> float:
        if problem.reference is None:
            return values.max()
        return moocore.hypervolume(values, ref=problem.reference, maximise=True)

    values = [np.array(record["values"]) for record in records]
    best = compute_indicator(np.concatenate(values))
    # With an unknown optimum the best run has zero regret; the floor limits its log regret.
    floor = 1e-10 if problem.best is not None else 1e-4 * abs(best)
    if problem.best is not None:
        best = max(best, problem.best)
    for record, run_values in zip(records, values, strict=True):
        counts = range(len(run_values) - record["iterations"], len(run_values) + 1)
        record["curve"] = np.log10(
            [best - compute_indicator(run_values[:count]) + floor for count in counts]
        )
