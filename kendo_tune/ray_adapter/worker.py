"""Code that runs inside a Ray worker."""

from __future__ import annotations

import faulthandler
import os
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import ray
import torch

from kendo_tune.execution import GPU_SHARE, isolate_torch

# Added to a task's expected duration: a new worker first imports torch and may initialise CUDA.
TASK_TIMEOUT_S = 60.0
# How long an idle worker is kept alive. Its replacement would take seconds to import torch.
WORKER_IDLE_TIMEOUT_S = 120.0
_STDERR_FD = 2
_keep_alive: list[Any] = []  # empty, or a timer and the ObjectRef that it will release


class JobResult(NamedTuple):
    value: Any
    duration_s: float
    pid: int
    has_gpu: bool
    startup_s: float  # what this worker spent before its first job


@cache
def _measure_startup_duration() -> float:
    """Return the CPU seconds until the first call: starting Python, Ray and torch."""
    return time.process_time()


def execute_job(timeout_s: float, function: Callable[..., Any], *arguments: Any) -> JobResult:
    """Run a job, or terminate this worker after `timeout_s`, which frees its GPU."""
    # This watchdog does not need the GIL, so it also terminates a job blocked in native code.
    faulthandler.dump_traceback_later(timeout_s, exit=True, file=_STDERR_FD)
    try:
        # A task without a GPU assignment sees all GPUs of its node, so check Ray before CUDA.
        has_gpu = bool(ray.get_gpu_ids())
        use_cuda = has_gpu and torch.cuda.is_available()
        device = torch.device("cuda", 0) if use_cuda else torch.device("cpu")
        startup_s, start_time = _measure_startup_duration(), time.perf_counter()
        with isolate_torch():
            value = function(*arguments, device=device)
        return JobResult(value, time.perf_counter() - start_time, os.getpid(), has_gpu, startup_s)
    finally:
        faulthandler.cancel_dump_traceback_later()


def execute_job_and_keep_alive(
    timeout_s: float, function: Callable[..., Any], *arguments: Any
) -> JobResult:
    """Run a job, and keep this worker alive for `WORKER_IDLE_TIMEOUT_S`."""
    # On a full cluster Ray terminates a worker after one idle second, unless it owns an object.
    timer = threading.Timer(WORKER_IDLE_TIMEOUT_S, _keep_alive.clear)
    timer.daemon = True
    for previous_timer in _keep_alive[:1]:  # a slice, since that timer may clear the list
        previous_timer.cancel()
    _keep_alive[:] = [timer, ray.put(None)]
    timer.start()
    return execute_job(timeout_s, function, *arguments)


def warm_up_worker(_: None, *, device: torch.device) -> None:
    """Import the modules that jobs use, and initialise `device`."""
    import kendo_tune.models.summary_job  # noqa: F401

    torch.ones(1, device=device)


class GPUWorker:
    """The actor that holds the reserved `gpu_share`."""

    def execute_job(
        self, timeout_s: float, function: Callable[..., Any], *arguments: Any
    ) -> JobResult:
        GPU_SHARE.set(ray.get_runtime_context().get_assigned_resources().get("GPU", 1.0))
        try:
            return execute_job(timeout_s, function, *arguments)
        finally:
            torch.cuda.empty_cache()  # trials on the same GPU cannot use cached memory
