"""Measure the speed-ups from `cost` and `related` on LCBench, against a search without them."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.arena.score import RegretCurves, bootstrap_speedup, compute_regret_curve
from benchmarks.arena.tasks import load_task
from benchmarks.arena.tracks import SCALES, TRACKS
from kendo_tune import KendoSearch

TRIAL_COUNT = 60
METRIC = "val_accuracy"
SOURCE_TASK_COUNT, SOURCE_SEED = 3, 1000  # The runs that are passed as `related`.
LCBENCH_TASKS = [name for name in SCALES if name.startswith("lcbench") and "multi" not in name]


def iter_trials(
    data_directory: Path, task_name: str, seed: int, **options: Any
) -> Iterator[dict[str, Any]]:
    """Yield the config and result of each trial of a sequential search."""
    task = load_task(data_directory, task_name)
    search = KendoSearch(task.space, METRIC, "max", seed=seed, **options)
    for trial_id in map(str, itertools.count()):
        config = search.suggest(trial_id)
        result = task.evaluate(config)
        search.on_trial_complete(trial_id, result)
        yield config | result


@cache
def run_baseline(data_directory: Path, task_name: str, seed: int) -> pd.DataFrame:
    return pd.DataFrame(itertools.islice(iter_trials(data_directory, task_name, seed), TRIAL_COUNT))


def compute_curve(task_name: str, table: pd.DataFrame, budget_used: np.ndarray) -> np.ndarray:
    rows = np.column_stack([budget_used, -table[METRIC]]).tolist()
    return compute_regret_curve(rows, SCALES[task_name], TRIAL_COUNT)


def measure_cost(data_directory: Path, task_name: str, seed: int) -> dict[str, np.ndarray]:
    """Return regret against training time, in units of the baseline's mean trial duration."""
    baseline = run_baseline(data_directory, task_name, seed)
    budget_s = baseline["seconds"].sum()
    rows = []
    elapsed_s = 0.0
    for row in iter_trials(data_directory, task_name, seed, cost="seconds"):
        rows.append(row)
        elapsed_s += row["seconds"]
        if elapsed_s >= budget_s:
            break
    return {
        variant: compute_curve(task_name, table, table["seconds"].cumsum() * TRIAL_COUNT / budget_s)
        for variant, table in (("baseline", baseline), ("cost", pd.DataFrame(rows)))
    }


def measure_transfer(data_directory: Path, task_name: str, seed: int) -> dict[str, np.ndarray]:
    """Return regret against trial count, with informative and with misleading source tasks."""
    other_names = [name for name in LCBENCH_TASKS if name != task_name]
    source_names = np.random.default_rng(seed).choice(other_names, SOURCE_TASK_COUNT, replace=False)
    sources = [run_baseline(data_directory, name, SOURCE_SEED) for name in source_names]
    space = load_task(data_directory, task_name).space
    reflected_sources = [reflect_parameters(table, space) for table in sources]
    tables = {"baseline": run_baseline(data_directory, task_name, seed)}
    for variant, related in (("related", sources), ("misleading", reflected_sources)):
        trials = iter_trials(data_directory, task_name, seed, related=related)
        tables[variant] = pd.DataFrame(itertools.islice(trials, TRIAL_COUNT))
    trial_counts = np.arange(TRIAL_COUNT) + 1
    return {key: compute_curve(task_name, table, trial_counts) for key, table in tables.items()}


def reflect_parameters(table: pd.DataFrame, space: dict[str, Any]) -> pd.DataFrame:
    """Reflect each parameter about the centre of its range, which moves the run's optimum."""
    table = table.copy()
    for key, domain in space.items():
        is_integer = isinstance(domain.lower, int)
        low = domain.lower
        high = domain.upper - 1 if is_integer else domain.upper  # Integer bounds are exclusive.
        is_log = "Log" in type(domain.get_sampler()).__name__
        reflected = low * high / table[key] if is_log else low + high - table[key]
        reflected = reflected.clip(low, high)
        table[key] = reflected.round() if is_integer else reflected
    return table


def print_speedup(variant: str, curves: dict[str, RegretCurves], budget: int) -> None:
    candidate = {name: curve[:, :budget] for name, curve in curves[variant].items()}
    baseline = {name: curve[:, :budget] for name, curve in curves["baseline"].items()}
    speedup, lower, upper = bootstrap_speedup(candidate, baseline)
    candidate_regret = np.mean([curve[:, -1] for curve in candidate.values()])
    baseline_regret = np.mean([curve[:, -1] for curve in baseline.values()])
    print(
        f"{variant}, with a budget of {budget} trials: {speedup:.2f}x ({lower:.2f}-{upper:.2f}); "
        f"regret {candidate_regret:.2f} against {baseline_regret:.2f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tracks", nargs="+", choices=TRACKS, help="their LCBench tasks are run")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    task_names = [name for track in args.tracks for name in TRACKS[track].tasks]
    task_names = [name for name in task_names if name in LCBENCH_TASKS]
    for measure in (measure_cost, measure_transfer):
        curves: dict[str, RegretCurves] = {}
        for name in task_names:
            runs = [measure(args.data, name, seed) for seed in range(args.seeds)]
            for variant in runs[0]:
                curves.setdefault(variant, {})[name] = np.array([run[variant] for run in runs])
        for variant, budget in itertools.product(curves, (20, TRIAL_COUNT)):
            if variant != "baseline":
                print_speedup(variant, curves, budget)


if __name__ == "__main__":
    main()
