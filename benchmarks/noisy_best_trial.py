"""Measure the true regret of `best_result`'s trial, and how often its interval covers the truth.

The noise is Gaussian, with a standard deviation that is a share of a random config's regret.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.arena.searchers import make_searcher
from benchmarks.arena.tasks import load_task
from benchmarks.arena.tracks import SCALES
from kendo_tune.models.best_trial import estimate_best_trial
from kendo_tune.trials.history import History

TASKS = ("botorch:Shekel", "botorch:Levy/4", "lcbench:146212", "fcnet:slice_localization")


class Comparison(NamedTuple):
    estimated_best_regret: float
    observed_best_regret: float
    has_interval: bool
    interval_covers_truth: bool


def run_search(args: argparse.Namespace, name: str, seed: int) -> tuple[History, np.ndarray]:
    """Return the history and the true regrets. The loss is the regret plus noise."""
    task, rng = load_task(args.data, name), np.random.default_rng(seed)
    [best], [typical] = SCALES[name]["best"], SCALES[name]["typical"]
    search: Any = make_searcher("kendo", task.space, {"loss": "min"}, seed, repeats=args.repeats)
    regrets = []
    for trial_id in map(str, range(args.trials)):
        config = search.suggest(trial_id)
        [loss] = task.get_losses(task.evaluate({key: config[key] for key in task.space}))
        regrets.append((loss - best) / (typical - best))
        search.on_trial_complete(trial_id, {"loss": rng.normal(regrets[-1], args.noise)})
    return search.study.history, np.array(regrets)


def compare_selections(history: History, regrets: np.ndarray) -> Comparison:
    row, _, interval = estimate_best_trial(history, np.arange(len(history)))
    return Comparison(
        estimated_best_regret=regrets[row],
        observed_best_regret=regrets[history["scores"][:, 0].argmax()],
        has_interval=bool(interval),
        interval_covers_truth=bool(interval and interval[0] < -regrets[row] < interval[1]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the arena's data directory")
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--noise", type=float, default=0.1)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--repeats", type=json.loads, help="by default none")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(20))
    args = parser.parse_args()
    for name in args.tasks:
        runs = [compare_selections(*run_search(args, name, seed)) for seed in args.seeds]
        estimated, observed, has_interval, covers_truth = np.array(runs).T
        standard_error = (estimated - observed).std() / len(runs) ** 0.5
        print(
            f"{name}: regret {estimated.mean():.3f} against {observed.mean():.3f} for the best "
            f"score (difference ±{standard_error:.3f}); {has_interval.sum():.0f} of {len(runs)} "
            f"runs give an interval, and {covers_truth.sum():.0f} of those cover the true value",
            flush=True,
        )


if __name__ == "__main__":
    main()
