"""Time suggestions from 100 to 10,000 results, with 10 parameters and 64 running trials."""

from __future__ import annotations

import argparse
import tempfile
import timeit
import warnings

import numpy as np
import psutil
import ray

from benchmarks.driver import SearchDriver

RESULT_COUNTS = (100, 300, 1000, 2000, 5000, 10_000)
WORKER_COUNT = 64


def measure_scaling(name: str, timeout_s: float) -> None:
    driver = SearchDriver(name, 10)
    initial_rss = psutil.Process().memory_info().rss
    for result_count in RESULT_COUNTS:
        # The first WORKER_COUNT suggestions precede any result, so they use no model.
        first_index = max(WORKER_COUNT, len(driver.latencies_s))
        driver.run_trials(result_count, WORKER_COUNT, timeout_s)
        ms = 1000 * np.array(driver.latencies_s[first_index:])
        print(
            f"{name:12}{len(driver.losses):7} results  best {min(driver.losses):8.2g}  ms: median "
            f"{np.median(ms):6.1f}  mean {ms.mean():6.1f}  p99 {np.quantile(ms, 0.99):6.1f}",
            flush=True,
        )
        if len(driver.losses) < result_count:
            return
    if name.startswith("kendo"):
        growth_mb = (psutil.Process().memory_info().rss - initial_rss) / 1e6
        with tempfile.TemporaryDirectory() as directory:
            times_s = timeit.repeat(lambda: driver.searcher.save(f"{directory}/state"), number=1)
        print(f"Memory grew by {growth_mb:.0f} MB; the slowest save took {max(times_s):.3f} s.")
        print("Jobs ran on", dict(driver.searcher.dispatcher.places))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("searchers", nargs="+", help="names as in benchmarks.arena")
    parser.add_argument("--ray", action="store_true", help="start a local Ray")
    parser.add_argument("--minutes", type=float, default=10, help="timeout for each searcher")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.ray:
        ray.init(address="local", include_dashboard=False)
    for name in args.searchers:
        measure_scaling(name, 60 * args.minutes)


if __name__ == "__main__":
    main()
