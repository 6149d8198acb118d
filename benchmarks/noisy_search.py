"""Measure the true regret of long searches on noisy functions, with 32 trials running."""

from __future__ import annotations

import argparse
import json
import time
import warnings

import numpy as np
import ray

from benchmarks.driver import SearchDriver, rippled_quadratic
from kendo_tune.models.best_trial import estimate_best_trial

DIMENSION, WORKER_COUNT = 10, 32
LATE_FRACTION = 0.2  # of the trials, over which the true regret is averaged


def evaluate_ellipsoid(x: np.ndarray) -> float:
    """A shifted, separable quadratic whose curvatures span a factor of 10; minimum 0."""
    return float(np.geomspace(0.3, 3, len(x)) @ np.square(x - np.linspace(0.5, -0.4, len(x))))


def evaluate_styblinski_tang(x: np.ndarray) -> float:
    """Has two basins per parameter; the worse one adds 0.35 to the minimum of 0."""
    return float(np.sum((5 * x) ** 4 - 16 * (5 * x) ** 2 + 25 * x + 78.33233) / 80)


FUNCTIONS = {
    "rippled": rippled_quadratic,
    "ellipsoid": evaluate_ellipsoid,
    "styblinski-tang": evaluate_styblinski_tang,
}


def run_search(args: argparse.Namespace, seed: int) -> None:
    """Print one JSON line for each of `args.trials`."""
    rng, true_losses = np.random.default_rng([seed, 1]), []

    def evaluate_with_noise(x: np.ndarray) -> float:
        time.sleep(args.result_interval)
        true_losses.append(FUNCTIONS[args.function](x))
        return true_losses[-1] + rng.normal(0, args.noise)

    driver = SearchDriver(args.searcher, DIMENSION, evaluate_with_noise, seed)
    driver.searcher.dispatcher.reserve_gpu([])  # as Tune's hooks do, if there is a gpu_share
    for trial_count in args.trials:
        driver.run_trials(trial_count, WORKER_COUNT)
        late = slice(-int(LATE_FRACTION * trial_count), None)
        latencies_ms = 1000 * np.array(driver.latencies_s[late])
        history = driver.searcher.study.history
        best_row = estimate_best_trial(history, np.flatnonzero(history.valid_mask)).row
        record = {
            "mean_regret": np.mean(true_losses[late]),
            "median_regret": np.median(true_losses[late]),
            "selected_regret": FUNCTIONS[args.function](history["point"][best_row]),
            "lowest_regret": min(true_losses),
            "median_ms": np.median(latencies_ms),
            "mean_ms": latencies_ms.mean(),
        }
        record = {key: float(f"{value:.4g}") for key, value in record.items()}
        run = {"searcher": args.searcher, "function": args.function, "noise": args.noise}
        run |= {"seed": seed, "trials": trial_count, "jobs": driver.searcher.dispatcher.places}
        print(json.dumps(run | record), flush=True)
    driver.searcher.dispatcher.release_gpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("searcher", help="a KendoSearch variant, named as in benchmarks.arena")
    parser.add_argument("--function", choices=FUNCTIONS, default="rippled")
    parser.add_argument("--noise", type=float, default=0.3, help="standard deviation")
    parser.add_argument("--trials", type=int, nargs="+", default=[1000, 5000])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--result-interval", type=float, default=0, help="seconds per result")
    parser.add_argument("--ray", action="store_true", help="start a local Ray")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.ray:
        ray.init(address="local", num_cpus=1, include_dashboard=False)
    for seed in args.seeds:
        run_search(args, seed)


if __name__ == "__main__":
    main()
