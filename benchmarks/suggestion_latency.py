"""Time KendoSearch's hooks on one core, without Ray."""

from __future__ import annotations

import heapq
import time

import numpy as np
import psutil

from benchmarks.driver import SearchDriver


def measure_memory() -> None:
    driver = SearchDriver("kendo", 10)
    initial_rss = psutil.Process().memory_info().rss
    driver.run_trials(100)
    print(f"100 trials add {(psutil.Process().memory_info().rss - initial_rss) / 1e6:.0f} MB")


def measure_low_dimension() -> None:
    driver = SearchDriver("kendo", 6, lambda x: float(x @ x))
    for count in (50, 2000):
        ms = 1000 * np.array(driver.run_trials(count + 32).latencies_s[-32:])
        print(f"6 parameters, {count} results: mean {ms.mean():.1f} ms, max {ms.max():.1f} ms")


def measure_high_dimension() -> None:
    def compute_loss(x: np.ndarray) -> float:
        return float(np.square(x[::22] - 0.4).sum())  # 5 of the 110 parameters have an effect.

    for name in ("kendo", "optuna-tpe", "random"):
        drivers = [SearchDriver(name, 110, compute_loss, seed).run_trials(100) for seed in range(3)]
        ms = 1000 * np.array([driver.latencies_s for driver in drivers])
        best_loss = np.median([min(driver.losses) for driver in drivers])
        print(
            f"110 parameters, {name}: best of 100 {best_loss:.2g}, mean {ms.mean():.0f} ms, "
            f"max {ms.max():.0f} ms"
        )


def measure_burst() -> None:
    for count in (50, 1000):
        driver = SearchDriver("kendo", 10).run_trials(count)
        for _ in range(256):
            driver.start_trial()
        distinct_count = len(np.unique(list(driver.running_points.values()), axis=0))
        total_s = sum(driver.latencies_s[-256:])
        print(f"256 suggestions after {count} results: {distinct_count} distinct, {total_s:.1f} s")


def measure_reports(report_count: int = 100_000) -> None:
    driver = SearchDriver("kendo", 10)
    trial_id = driver.start_trial()
    start = time.perf_counter()
    for step in range(1, report_count + 1):
        driver.searcher.on_trial_result(trial_id, {"loss": 1 / step, "training_iteration": step})
    print(f"A report takes {1000 * (time.perf_counter() - start) / report_count:.3f} ms")


def measure_utilisation(
    worker_count: int = 1000, trial_duration_s: float = 300, horizon_s: float = 1200
) -> None:
    """Simulate workers that wait for one driver; measured latencies advance the clock."""
    driver = SearchDriver("kendo", 10)
    rng = np.random.default_rng(0)
    completions = [(0.0, "")] * worker_count  # A heap of (end time, trial ID).
    now = busy_s = 0.0
    while completions[0][0] < horizon_s:
        completion_time, completed_id = heapq.heappop(completions)
        start = time.perf_counter()
        if completed_id:
            driver.complete_trial(completed_id)
        trial_id = driver.start_trial()
        now = max(now, completion_time) + time.perf_counter() - start
        end_time = now + trial_duration_s * rng.uniform(0.8, 1.2)
        busy_s += min(end_time, horizon_s) - min(now, horizon_s)
        heapq.heappush(completions, (end_time, trial_id))
    utilisation = busy_s / worker_count / horizon_s
    print(f"{worker_count} workers are {utilisation:.2%} busy over {horizon_s:.0f} s")


def main() -> None:
    measure_memory()
    measure_low_dimension()
    measure_high_dimension()
    measure_burst()
    measure_reports()
    measure_utilisation()


if __name__ == "__main__":
    main()
