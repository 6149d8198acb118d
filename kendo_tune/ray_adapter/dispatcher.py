"""An `Executor` that runs jobs on the driver or as Ray tasks, whichever is faster.

A task that times out is never cancelled; it finishes or terminates its own worker. `ray.cancel`
can race with the task's reply, and Ray then aborts the driver ("Tried to complete task that was
not pending").
"""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
import torch

from kendo_tune.execution import Job
from kendo_tune.ray_adapter.placement import Placement
from kendo_tune.ray_adapter.worker import (
    TASK_TIMEOUT_S,
    WORKER_IDLE_TIMEOUT_S,
    JobResult,
    warm_up_worker,
)

logger = logging.getLogger(__name__)

DISPATCH_MODES = ("auto", "local", "ray")
# After a failure no task is submitted for this long; consecutive failures multiply the interval.
_INITIAL_BACKOFF_S, _MAX_BACKOFF_S, _BACKOFF_FACTOR = 10.0, 3600.0, 4
_INITIAL_OVERHEAD_S = 0.01  # assumed overhead of a remote batch, until one is measured
_AUTO_TIMEOUT_MARGIN_S = 0.2  # replaces TASK_TIMEOUT_S when "auto" waits for short jobs
_SMOOTHING = 0.2  # weight of a new measurement in the moving averages of durations
_MAX_WARM_UP_WORKERS = 3  # workers that "auto" starts before it submits jobs


@dataclass
class Batch:
    """Jobs of one kind that have been submitted as Ray tasks."""

    kind: str
    jobs: Sequence[Job]
    refs: list[ray.ObjectRef[JobResult]]
    start_time: float

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.start_time


class Dispatcher:
    """Runs jobs as `mode` selects, and on the driver when a task fails or times out.

    Attributes:
        places: The number of jobs run on "driver", "ray" and "ray-gpu".
        worker_pids: The process IDs of the Ray workers that have run jobs.
    """

    def __init__(self, mode: str, gpu_share: float | None = None) -> None:
        if mode not in DISPATCH_MODES:
            raise ValueError(f"dispatch must be one of {DISPATCH_MODES}; got {mode!r}.")
        if mode == "local" and gpu_share is not None:
            raise ValueError("gpu_share is for Ray tasks, which dispatch='local' never starts.")
        self.mode, self._placement = mode, Placement(gpu_share)
        self.places: Counter[str] = Counter()
        self.worker_pids: set[int] = set()
        # Moving averages by kind: of a job on a CPU, and of one on a GPU with its worker's startup.
        self._job_duration_s: dict[str, float] = {}
        self._gpu_latency_s: dict[str, float] = {}
        self._worker_startup_s = math.inf  # as last measured
        self._overhead_s = _INITIAL_OVERHEAD_S
        self._warm_up_batch: Batch | None = None
        self._warm_until = 0.0
        self._has_warned = False
        self._backoff_s, self._backoff_until = _INITIAL_BACKOFF_S, 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy only the options: tasks and timings are valid in this process alone."""
        return Dispatcher, (self.mode, self.gpu_share)

    @property
    def gpu_share(self) -> float | None:
        return self._placement.gpu_share

    def reserve_gpu(self, trial_bundles: Sequence[float] | None) -> None:
        """Reserve `gpu_share` once a trial's GPU bundles are known."""
        if trial_bundles is not None and time.monotonic() >= self._backoff_until:
            self._placement.reserve_gpu(trial_bundles)

    def release_gpu(self) -> None:
        self._placement.release_gpu()

    def run_jobs(self, kind: str, jobs: Sequence[Job]) -> list[Any]:
        batch = self._try_submit(kind, jobs, local_cost_s=self._job_duration_s.get(kind, 0.0))
        if batch is None:
            return self.run_locally(kind, jobs)
        # "auto" uses Ray only to save time, so it waits little longer than a local run takes.
        margin_s = TASK_TIMEOUT_S if self._allows_worker_startup(kind) else _AUTO_TIMEOUT_MARGIN_S
        values = self.collect_batch(batch, self._estimate_timeout(kind, jobs) + margin_s)
        overhead_s = batch.elapsed_s - self._job_duration_s.get(kind, 0.0)
        self._overhead_s += _SMOOTHING * (overhead_s - self._overhead_s)
        return values

    def run_locally(self, kind: str, jobs: Sequence[Job]) -> list[Any]:
        return [self._run_job_locally(kind, job) for job in jobs]

    def submit_jobs(self, kind: str, jobs: Sequence[Job]) -> Batch | None:
        if any(job.fallback for job in jobs):
            # The driver cannot run these, and they take longer than their fallbacks of this kind.
            return self._try_submit(f"large {kind}", jobs, local_cost_s=None)
        local_cost_s = len(jobs) * self._job_duration_s.get(kind, 0.0)
        return self._try_submit(kind, jobs, local_cost_s)

    def is_batch_done(self, batch: Batch) -> bool:
        if batch.elapsed_s > TASK_TIMEOUT_S:
            return True
        return len(self._wait_for_refs(batch, 0)) == len(batch.refs)

    def collect_batch(self, batch: Batch, timeout_s: float = 0) -> list[Any]:
        """Return a batch's results, rerunning locally each job whose task failed or timed out."""
        results = self._fetch_results(batch, timeout_s)
        for result in results:
            if result is not None:
                self._record_result(batch.kind, result)
        return [
            self._run_job_locally(batch.kind, job) if result is None else result.value
            for job, result in zip(batch.jobs, results, strict=True)
        ]

    def _estimate_timeout(self, kind: str, jobs: Sequence[Job]) -> float:
        """Return twice the expected duration of running the jobs sequentially, in seconds."""
        return 2 * len(jobs) * self._job_duration_s.get(kind, 0.0)

    def _allows_worker_startup(self, kind: str) -> bool:
        """Return whether jobs of this kind may wait for a new worker process, as a GPU needs.

        Under "auto" they may if that has been faster than a CPU. Until one of them has run on a
        GPU, a worker's startup is the lower bound on that latency.
        """
        gpu_latency_s = self._gpu_latency_s.get(kind, self._worker_startup_s)
        return self.mode == "ray" or self._job_duration_s.get(kind, 0.0) > gpu_latency_s

    def _run_job_locally(self, kind: str, job: Job) -> Any:
        start_time = time.perf_counter()
        value = (job.fallback or job).run_on(torch.device("cpu"))
        _update_average(self._job_duration_s, kind, time.perf_counter() - start_time)
        self.places["driver"] += 1
        return value

    def _record_result(self, kind: str, result: JobResult) -> None:
        if result.has_gpu:
            _update_average(self._gpu_latency_s, kind, result.startup_s + result.duration_s)
        else:
            _update_average(self._job_duration_s, kind, result.duration_s)
        self._worker_startup_s = result.startup_s
        self.places["ray-gpu" if result.has_gpu else "ray"] += 1
        self.worker_pids.add(result.pid)

    def _try_submit(
        self, kind: str, jobs: Sequence[Job], local_cost_s: float | None
    ) -> Batch | None:
        """Submit jobs, or return None if they should run on the driver.

        Args:
            local_cost_s: The time that submitting saves, or None to submit whenever possible.
        """
        is_backing_off = time.monotonic() < self._backoff_until
        if self.mode == "local" or not ray.is_initialized() or is_backing_off:
            return None
        try:
            if (
                self.mode == "auto"
                and local_cost_s is not None
                and (local_cost_s <= self._overhead_s or not self._ensure_warm_workers(len(jobs)))
            ):
                return None
            return self._submit_batch(kind, jobs)
        except Exception as error:  # the driver can run the jobs after any cluster failure
            self._start_backoff(f"could not be submitted ({error!r})")
            return None

    def _submit_batch(self, kind: str, jobs: Sequence[Job]) -> Batch:
        start_time = time.monotonic()
        shared_values = {id(job.shared): job.shared for job in jobs}
        shared_refs = {key: ray.put(value) for key, value in shared_values.items()}
        timeout_s = self._estimate_timeout(kind, jobs) + TASK_TIMEOUT_S
        # Each task on a free GPU runs in a new process.
        is_cpu_only = all(job.is_cpu_only for job in jobs)
        remote_functions = self._placement.get_remote_functions(
            len(jobs), use_free_gpus=not is_cpu_only and self._allows_worker_startup(kind)
        )
        refs = [
            function.remote(timeout_s, job.function, shared_refs[id(job.shared)], *job.arguments)
            for job, function in zip(jobs, remote_functions, strict=True)
        ]
        return Batch(kind, jobs, refs, start_time)

    def _ensure_warm_workers(self, job_count: int) -> bool:
        """Return whether workers are warm; if not, start warming them up asynchronously."""
        if self._warm_up_batch and self.is_batch_done(self._warm_up_batch):
            batch, self._warm_up_batch = self._warm_up_batch, None
            if None in self._fetch_results(batch, 0):
                return False
        is_warm = time.monotonic() < self._warm_until
        if not is_warm and self._warm_up_batch is None:
            jobs = [Job(warm_up_worker, None)] * min(job_count, _MAX_WARM_UP_WORKERS)
            self._warm_up_batch = self._submit_batch("warm_up", jobs)
        return is_warm

    def _wait_for_refs(self, batch: Batch, timeout_s: float) -> list[ray.ObjectRef[JobResult]]:
        if not ray.is_initialized():
            return batch.refs  # none can complete any more, so do not wait
        return ray.wait(batch.refs, num_returns=len(batch.refs), timeout=timeout_s)[0]

    def _fetch_results(self, batch: Batch, timeout_s: float) -> list[JobResult | None]:
        """Return each task's result, or None if it failed or timed out, and update the backoff."""
        results: list[JobResult | None] = [None] * len(batch.refs)
        ready_refs = self._wait_for_refs(batch, timeout_s)
        error_line = None
        for index, ref in enumerate(batch.refs):
            if ref in ready_refs and ray.is_initialized():
                try:
                    results[index] = ray.get(ref, timeout=TASK_TIMEOUT_S)
                except ray.exceptions.RayError as error:
                    error_line = str(error).strip().splitlines()[-1]
        if error_line is not None:
            self._start_backoff(f"failed ({error_line})")
        elif None in results:
            # An early timeout usually means that a worker is still starting.
            self._start_backoff("timed out", is_routine=batch.elapsed_s < TASK_TIMEOUT_S)
        else:
            self._backoff_s = _INITIAL_BACKOFF_S
            self._warm_until = batch.start_time + WORKER_IDLE_TIMEOUT_S
        return results

    def _start_backoff(self, reason: str, *, is_routine: bool = False) -> None:
        self._backoff_until, self._warm_until = time.monotonic() + self._backoff_s, 0.0
        self._backoff_s = min(_BACKOFF_FACTOR * self._backoff_s, _MAX_BACKOFF_S)
        if is_routine:
            return
        self.release_gpu()  # its node may have failed; it is reserved again after the backoff
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "A KendoSearch task %s. Jobs run on the driver until Ray is retried after a "
                "backoff; no result is lost.",
                reason,
            )


def _update_average(averages: dict[str, float], kind: str, value: float) -> None:
    average = averages.get(kind, value)
    averages[kind] = average + _SMOOTHING * (value - average)
