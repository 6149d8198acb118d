"""Measure trials per second on a real Ray, with eight concurrent one-second trials."""

from __future__ import annotations

import tempfile
import time

import ray
from ray import tune

from benchmarks.arena.searchers import make_searcher

SPACE = {f"x{i}": tune.uniform(-1, 1) for i in range(10)}
TRIAL_COUNT, WARMUP_TRIAL_COUNT = 300, 40


def main() -> None:
    def train(config: dict[str, float]) -> dict[str, float]:
        time.sleep(1)
        return {"loss": sum((x - 0.3) ** 2 for x in config.values()), "end_time": time.time()}

    ray.init(address="local", num_cpus=8, include_dashboard=False, log_to_driver=False)
    for name in ("Tune's random search", "kendo", "optuna-tpe"):
        search = None if name.startswith("Tune") else make_searcher(name, SPACE, {"loss": "min"}, 0)
        with tempfile.TemporaryDirectory() as directory:
            analysis = tune.run(
                train,
                config=None if search else SPACE,
                search_alg=search,
                num_samples=TRIAL_COUNT,
                max_concurrent_trials=8,
                reuse_actors=True,
                storage_path=directory,
                verbose=0,
            )
        end_times = sorted(trial.last_result["end_time"] for trial in analysis.trials)[
            WARMUP_TRIAL_COUNT:
        ]
        throughput = (len(end_times) - 1) / (end_times[-1] - end_times[0])
        print(f"{name}: {throughput:.2f} trials per second", flush=True)


if __name__ == "__main__":
    main()
