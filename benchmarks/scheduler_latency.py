"""Time KendoScheduler's hooks with many live trials, and a pause on a local Ray cluster."""

from __future__ import annotations

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray import tune

from benchmarks.arena.controller import SimulatedController, SimulatedTrial
from kendo_tune import KendoScheduler, KendoSearch

EPOCHS = 100
SPACE = {f"x{index}": tune.uniform(0, 1) for index in range(8)}
_WARM_UP_REPORT_COUNT = 64  # excluded, since the first fit of the model blocks


def build_result(config: dict[str, float], epoch: int, rng: np.random.Generator) -> dict[str, Any]:
    """Return a noisy learning curve's report, flattened as Tune passes it."""
    distance = sum((value - 0.4) ** 2 for value in config.values())
    return {
        "loss": distance + (1 + config["x0"]) / epoch**0.5 + rng.normal(0, 0.02),
        "training_iteration": epoch,
        "time_this_iter_s": 600.0,
        "should_checkpoint": True,
    } | {f"config/{name}": value for name, value in config.items()}


def build_large_run(
    running_count: int, paused_count: int, rng: np.random.Generator
) -> tuple[KendoSearch, SimulatedController]:
    """Return a run that is restored with the given numbers of trials."""
    points = rng.random((running_count + paused_count, len(SPACE))).tolist()
    configs = [dict(zip(SPACE, point, strict=True)) for point in points]
    search = KendoSearch(SPACE, "loss", "min", configs, seed=0)
    scheduler, study = KendoScheduler(EPOCHS), search.study
    controller = SimulatedController(search, scheduler, running_count)
    study.scheduler_state.resume_evidence = 2  # the trainable is known to load its checkpoints
    for index, config in enumerate(configs):
        trial = SimulatedTrial(f"{index:05d}", config)
        search.suggest(trial.trial_id)
        is_paused = index < paused_count
        for epoch in range(1, rng.integers(2, 6 if is_paused else EPOCHS)):
            trial.last_result = build_result(config, epoch, rng)
            study.report(trial.trial_id, trial.last_result)
        study.scheduler_state.decided_at[index] = trial.last_result["training_iteration"]
        if is_paused:
            study.pause_trial(trial.trial_id)
        else:
            trial.status = "RUNNING"
        controller.get_trials().append(trial)
    for trial in controller.get_trials():
        scheduler.on_trial_add(controller, trial)
    return search, controller


def measure_hooks(
    running_count: int, paused_count: int, report_count: int
) -> dict[str, list[float]]:
    """Return the driver thread's CPU time in milliseconds, by kind of event."""
    rng = np.random.default_rng(0)
    search, controller = build_large_run(running_count, paused_count, rng)
    history, decided_at = search.study.history, search.study.scheduler_state.decided_at
    running = [trial for trial in controller.get_trials() if trial.status == "RUNNING"]
    durations_ms = defaultdict(list)
    for count in range(_WARM_UP_REPORT_COUNT + report_count):
        if count == _WARM_UP_REPORT_COUNT:
            durations_ms.clear()
        trial = running[count % running_count]
        epoch = trial.last_result.get("training_iteration", 0) + 1
        result, start = build_result(trial.config, epoch, rng), time.thread_time()
        controller.process_result(trial, result, is_last=epoch == EPOCHS)
        duration_ms = 1000 * (time.thread_time() - start)
        has_decided = decided_at.get(history.row_by_trial_id[trial.trial_id]) == epoch
        has_decided |= trial.status != "RUNNING"
        kind = "report with a decision" if has_decided else "report without a decision"
        durations_ms[kind].append(duration_ms)
        if trial.status != "RUNNING":
            start = time.thread_time()
            successor = controller.start_next_trial()
            durations_ms["assignment of a free worker"].append(1000 * (time.thread_time() - start))
            assert successor is not None
            running[count % running_count] = successor
    assert not search.fallback_count
    return durations_ms


def measure_pause(reuse_actors: bool, pause_count: int = 4) -> float:
    """Return the median seconds that a pause and resume adds between two reports."""
    report_times = []

    class AlternatingScheduler(tune.schedulers.FIFOScheduler):
        def on_trial_result(self, tune_controller: Any, trial: Any, result: Any) -> str:
            report_times.append(time.monotonic())
            return self.CONTINUE if result["training_iteration"] % 2 else self.PAUSE

    def train(config: dict[str, Any]) -> None:
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "weights").write_bytes(bytes(2**20))
            while True:
                tune.report({}, checkpoint=tune.Checkpoint.from_directory(directory))

    with tempfile.TemporaryDirectory() as storage_path:
        tune.run(
            train,
            num_samples=2,  # Tune reuses no actor after it has created the last trial.
            search_alg=tune.search.ConcurrencyLimiter(KendoSearch(SPACE, "loss", "min"), 1),
            scheduler=AlternatingScheduler(),
            stop=tune.stopper.FunctionStopper(lambda *_: len(report_times) > 2 * pause_count),
            reuse_actors=reuse_actors,
            storage_path=storage_path,
            verbose=0,
        )
    intervals = np.diff(report_times)
    return float(np.median(intervals[1::2]) - np.median(intervals[::2]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--running", type=int, default=64)
    parser.add_argument("--paused", type=int, default=2000)
    parser.add_argument("--reports", type=int, default=1500)
    parser.add_argument("--skip-pause", action="store_true", help="time only the hooks")
    args = parser.parse_args()
    ray.init(log_to_driver=False, include_dashboard=False)  # Refits run as Ray tasks.
    durations_ms = measure_hooks(args.running, args.paused, args.reports)
    pause_seconds = {} if args.skip_pause else {r: measure_pause(r) for r in (True, False)}
    for kind, ms in sorted(durations_ms.items()):
        median, p99 = np.percentile(ms, [50, 99])
        print(
            f"{kind} ({len(ms)}): mean {np.mean(ms):.3f} ms, median {median:.3f} ms, "
            f"p99 {p99:.3f} ms, max {max(ms):.3f} ms"
        )
    for reuse_actors, seconds in pause_seconds.items():
        print(f"pause and resume with {reuse_actors=}: {seconds:.2f} s")


if __name__ == "__main__":
    main()
