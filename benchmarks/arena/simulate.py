"""Run a searcher and a scheduler on a simulated clock, and account for the training they use."""

from __future__ import annotations

import heapq
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from benchmarks.arena.controller import SimulatedController, SimulatedTrial
from benchmarks.arena.task import Config, Task, Training
from benchmarks.arena.tracks import Track

START_COST = 0.005  # full trainings per start or resume, on learning-curve tracks
# If a task does not model time, each epoch reports this duration. The clock adds a relative
# jitter, so that workers do not report simultaneously.
EPOCH_DURATION_S, DURATION_JITTER = 600.0, 0.2


@dataclass
class SearchLog:
    # `[budget used, *losses]` of each scored report that no earlier one dominates
    rows: list[list[float]] = field(default_factory=list)
    configs: list[Config] = field(default_factory=list)
    start_count: int = 0  # starts and resumes
    cpu_s: float = 0.0  # spent in the searcher's and scheduler's hooks


class _Report(NamedTuple):
    time_s: float
    trial_id: str  # breaks ties in the heap
    trial: SimulatedTrial
    result: dict[str, Any]
    cost: float  # in epochs, or in seconds if the track has a `cost`


def simulate_search(
    searcher: Searcher, scheduler: TrialScheduler | None, task: Task, track: Track, seed: int
) -> SearchLog:
    """Run trials until they have used the track's budget, which idle workers also consume."""
    controller = SimulatedController(searcher, scheduler or FIFOScheduler(), track.workers)
    epochs_per_report = 1 if scheduler or track.curves else task.max_epochs
    training_cost = task.estimate_training_time() if track.cost else task.mean_epochs
    start_cost = START_COST * training_cost if track.curves else 0.0
    rng, log = np.random.default_rng(seed), SearchLog()
    trainings: dict[str, Training] = {}
    reports: list[_Report] = []  # a heap, with the next report of each running trial
    now_s = total_cost = 0.0

    def call_timed(method: Callable[..., Any], *arguments: Any) -> Any:
        start_time = time.process_time()
        value = method(*arguments)
        log.cpu_s += time.process_time() - start_time
        return value

    def schedule_report(trial: SimulatedTrial, previous: dict[str, Any]) -> None:
        epoch = previous.get("training_iteration", 0) + epochs_per_report
        previous_s = previous.get("time_total_s", 0.0)
        result: dict[str, Any] = trainings[trial.trial_id].evaluate(epoch)
        if "seconds" in result:
            duration_s = clock_s = max(result.pop("seconds") - previous_s, 1e-3)
        else:
            duration_s = EPOCH_DURATION_S * epochs_per_report
            clock_s = duration_s * rng.uniform(1 - DURATION_JITTER, 1 + DURATION_JITTER)
        result |= {
            "training_iteration": epoch,
            "iterations_since_restore": previous.get("iterations_since_restore", 0) + 1,
            "time_total_s": previous_s + duration_s,
            "time_this_iter_s": duration_s,
            "should_checkpoint": track.checkpoints,
        }
        cost = duration_s if track.cost else epochs_per_report
        heapq.heappush(reports, _Report(now_s + clock_s, trial.trial_id, trial, result, cost))

    while total_cost < track.budget * training_cost:
        while len(reports) < track.workers and (trial := call_timed(controller.start_next_trial)):
            if trial.trial_id not in trainings:
                trainings[trial.trial_id] = task.start_training(trial.config)
                log.configs.append(trial.config)
            log.start_count += 1
            total_cost += start_cost
            restored = trial.last_result if trial.has_checkpoint() else {}
            schedule_report(trial, restored | {"iterations_since_restore": 0})
        if not reports:
            break  # The searcher has ended the search.
        idle_s = (track.workers - len(reports)) * (reports[0].time_s - now_s)
        now_s, trial_id, trial, result, cost = heapq.heappop(reports)
        total_cost += cost * (1 + idle_s / result["time_this_iter_s"])
        losses = task.get_losses(result)
        has_diverged = not all(map(math.isfinite, losses))
        is_last = has_diverged or result["training_iteration"] >= trainings[trial_id].epochs
        is_scored = not has_diverged and (is_last or track.scope == "all")
        if is_scored and not any(np.less_equal(row[1:], losses).all() for row in log.rows):
            log.rows.append([total_cost / training_cost, *losses])
        call_timed(controller.process_result, trial, result, is_last)
        if trial.status == Trial.RUNNING:
            schedule_report(trial, result)
    return log
