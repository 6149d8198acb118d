"""Time suggestions after 10,000 noisy results, with 10 parameters and 64 running trials."""

from __future__ import annotations

import argparse
import resource
import time

import numpy as np
import ray

from benchmarks.driver import SearchDriver, rippled_quadratic

DIMENSION, WORKER_COUNT, NOISE_STD = 10, 64, 0.3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=int, default=10_000, help="added before the search")
    parser.add_argument("--suggestions", type=int, default=1000)
    parser.add_argument("--ray", action="store_true", help="start a local Ray")
    args = parser.parse_args()
    if args.ray:
        ray.init(address="local", include_dashboard=False)
    rng, cpu_times_s = np.random.default_rng(0), []

    def evaluate_with_noise(x: np.ndarray) -> float:
        cpu_times_s.append(time.thread_time())
        return rippled_quadratic(x) + rng.normal(0, NOISE_STD)

    driver = SearchDriver("kendo", DIMENSION, evaluate_with_noise)
    for x in rng.uniform(-1, 1, (args.results, DIMENSION)):
        config = {f"x{index}": value for index, value in enumerate(x)}
        driver.searcher.add_evaluated_point(config, evaluate_with_noise(x))
    first_ms, *ms = 1000 * np.array(driver.run_trials(args.suggestions, WORKER_COUNT).latencies_s)
    cpu_ms = 1000 * np.diff(cpu_times_s[args.results :])  # between consecutive results
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(
        f"ms: first {first_ms:.0f}, then median {np.median(ms):.1f}, mean {np.mean(ms):.1f}, "
        f"p99 {np.quantile(ms, 0.99):.0f}, max {max(ms):.0f}; peak memory {peak_mb:.0f} MB; "
        f"CPU ms per trial: median {np.median(cpu_ms):.1f}, p99 {np.quantile(cpu_ms, 0.99):.0f}; "
        f"jobs ran on {dict(driver.searcher.dispatcher.places)}"
    )


if __name__ == "__main__":
    main()
