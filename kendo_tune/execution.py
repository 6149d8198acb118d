"""Jobs, the executors that run them, and the torch settings that they run under."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch

K = TypeVar("K")
V = TypeVar("V")
GPU_SHARE = ContextVar("GPU_SHARE", default=1.0)  # the fraction of a GPU that this worker holds


@contextmanager
def isolate_torch() -> Iterator[None]:
    """Use one thread and disable autograd, then restore the caller's torch settings.

    The matrices are too small to benefit from threads, which would take cores from trials and
    make rounding depend on the machine.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        torch.set_num_threads(thread_count)


def get_free_gpu_bytes(device: torch.device) -> float:
    """Return the GPU memory that a job may allocate: what is free, within `GPU_SHARE`."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return min(free_bytes + torch.cuda.memory_reserved(device), GPU_SHARE.get() * total_bytes)


class Job(NamedTuple):
    """A pure function, called as `function(shared, *arguments, device=device)`."""

    function: Callable[..., Any]
    shared: Any  # serialised once per batch, however many of its jobs refer to it
    arguments: tuple[Any, ...] = ()
    # For a job that is too large for the driver, the smaller one that runs there in its place.
    fallback: Job | None = None
    is_cpu_only: bool = False  # `function` ignores its device, so the job never borrows a GPU

    def run_on(self, device: torch.device) -> Any:
        return self.function(self.shared, *self.arguments, device=device)


class Executor(Protocol):
    """Runs jobs. `kind` labels jobs of similar duration; results are in the order of `jobs`."""

    def run_jobs(self, kind: str, jobs: Sequence[Job]) -> list[Any]:
        """Run jobs wherever the executor chooses, and block until they finish."""

    def run_locally(self, kind: str, jobs: Sequence[Job]) -> list[Any]:
        """Run jobs in this process."""

    def submit_jobs(self, kind: str, jobs: Sequence[Job]) -> Any | None:
        """Start jobs asynchronously and return a batch handle, or None to decline them."""

    def is_batch_done(self, batch: Any) -> bool:
        """Return whether a batch has finished or timed out."""

    def collect_batch(self, batch: Any) -> list[Any]:
        """Return a batch's results, running any unfinished job in this process."""


class LocalExecutor:
    """An `Executor` that runs every job synchronously on this process's CPU."""

    def run_jobs(self, kind: str, jobs: Sequence[Job]) -> list[Any]:
        return self.run_locally(kind, jobs)

    def run_locally(self, kind: str, jobs: Sequence[Job]) -> list[Any]:
        return [(job.fallback or job).run_on(torch.device("cpu")) for job in jobs]

    def submit_jobs(self, kind: str, jobs: Sequence[Job]) -> None:
        return None

    def is_batch_done(self, batch: Any) -> bool:
        raise ValueError(f"LocalExecutor submits no batches; got batch={batch!r}.")

    def collect_batch(self, batch: Any) -> list[Any]:
        raise ValueError(f"LocalExecutor submits no batches; got batch={batch!r}.")


class _PendingBatch(NamedTuple):
    handle: Any
    keys: list[Any]
    version: int


class BackgroundCache(Generic[K, V]):
    """The results of the newest batch of jobs, with at most one refresh running asynchronously.

    Attributes:
        values: The result of each job of that batch, by the job's key.
        version: The caller's counter, such as a trial count, when that batch was created.
    """

    def __init__(self, executor: Executor, kind: str) -> None:
        self._executor, self._kind = executor, kind
        self._pending: _PendingBatch | None = None
        self.values: dict[K, V] = {}
        self.version = 0

    def __getstate__(self) -> dict[str, Any]:
        # A batch handle is valid only for the executor instance that created it.
        return vars(self) | {"_pending": None}

    @property
    def is_running(self) -> bool:
        return self._pending is not None

    def run_jobs(self, jobs: Mapping[K, Job], version: int, *, local: bool) -> None:
        """Refresh the cache synchronously; `local` keeps the jobs in this process."""
        run = self._executor.run_locally if local else self._executor.run_jobs
        self.values = dict(zip(jobs, run(self._kind, list(jobs.values())), strict=True))
        self.version = version

    def submit_jobs(self, jobs: Mapping[K, Job], version: int) -> bool:
        """Start an asynchronous refresh; return False if the executor declines it."""
        handle = self._executor.submit_jobs(self._kind, list(jobs.values()))
        self._pending = None if handle is None else _PendingBatch(handle, list(jobs), version)
        return self.is_running

    def collect_results(self, *, force: bool = False) -> bool:
        """Store the results of a finished refresh; return whether `values` changed.

        With `force`, unfinished jobs run in this process.
        """
        pending = self._pending
        if pending is None or not (force or self._executor.is_batch_done(pending.handle)):
            return False
        self._pending = None
        results = self._executor.collect_batch(pending.handle)
        if pending.version <= self.version:  # superseded by a synchronous refresh
            return False
        self.values = dict(zip(pending.keys, results, strict=True))
        self.version = pending.version
        return True
