"""Resource requests of Ray tasks, and the reservation of `gpu_share`.

Tune frees resources only in the loop that `suggest` blocks, so a task that waits for resources
would deadlock. Every task therefore starts or fails immediately, and none triggers the
autoscaler. Only the actor for `gpu_share` may be pending.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice
from numbers import Real
from typing import Any

import ray
import torch

from kendo_tune.ray_adapter.gpu_packing import find_reservable_nodes
from kendo_tune.ray_adapter.internals import build_node_affinity, list_free_gpu_nodes
from kendo_tune.ray_adapter.worker import (
    TASK_TIMEOUT_S,
    GPUWorker,
    JobResult,
    execute_job,
    execute_job_and_keep_alive,
    warm_up_worker,
)

logger = logging.getLogger(__name__)
# "DEFAULT" keeps a task out of the placement group that the driver may be running in.
_NO_RESOURCES = {"num_cpus": 0, "scheduling_strategy": "DEFAULT"}
# Ray pools workers by runtime environment, so this keeps trials from taking warmed-up workers.
_DEDICATED_POOL: dict[str, Any] = {"runtime_env": {"env_vars": {"KENDO_TUNE_WORKER": "1"}}}


class Placement:
    """Chooses the remote function, and so the resources, for each job."""

    def __init__(self, gpu_share: float | None) -> None:
        if gpu_share is not None and not (isinstance(gpu_share, Real) and 0 < gpu_share <= 1):
            raise ValueError(f"gpu_share must be above 0 and at most 1; got {gpu_share!r}.")
        self.gpu_share = gpu_share
        # An actor, so that the CUDA context is destroyed when the share is released.
        self._gpu_worker: Any = None
        self.ready_ref: Any = None  # resolves once that actor has warmed up
        self._has_warned = False
        self._cuda_by_node: dict[str, bool] = {}
        self._probe_refs: dict[str, ray.ObjectRef[JobResult]] = {}

    def reserve_gpu(self, trial_bundles: Sequence[float]) -> None:
        """Reserve `gpu_share`, unless a trial with these GPU bundles could then never start."""
        if self.gpu_share is None or self._gpu_worker is not None:
            return
        gpu_counts = {
            node["NodeID"]: int(node["Resources"].get("GPU", 0))
            for node in ray.nodes()
            if node["Alive"]
        }
        if node_ids := find_reservable_nodes(gpu_counts, self.gpu_share, trial_bundles):
            actor_class: Any = ray.remote(GPUWorker)
            selector = {"ray.io/node-id": f"in({','.join(node_ids)})"}
            options = _NO_RESOURCES | {"num_gpus": self.gpu_share, "label_selector": selector}
            self._gpu_worker = actor_class.options(**options).remote()
            self.ready_ref = self._gpu_worker.execute_job.remote(
                TASK_TIMEOUT_S, warm_up_worker, None
            )
        elif not self._has_warned:
            self._has_warned = True
            logger.warning(
                "gpu_share=%s would leave too few GPUs for a trial, so KendoSearch does not "
                "reserve it until the cluster has more GPUs.",
                self.gpu_share,
            )

    def release_gpu(self) -> None:
        gpu_worker, self._gpu_worker = self._gpu_worker, None
        if gpu_worker is not None and ray.is_initialized():
            ray.kill(gpu_worker)

    def get_remote_functions(self, job_count: int, use_free_gpus: bool) -> list[Any]:
        """Return a remote `execute_job` for each job, those with a GPU first."""
        if self._gpu_worker is not None and ray.wait([self.ready_ref], timeout=0)[0]:
            return [self._gpu_worker.execute_job] * job_count
        node_ids = list_free_gpu_nodes() if use_free_gpus else []
        cuda_node_ids = islice(filter(self._has_cuda, node_ids), job_count)
        gpu_functions = [_make_gpu_function(node_id) for node_id in cuda_node_ids]
        cpu_function = _make_remote_function(execute_job_and_keep_alive, max_calls=0)
        return gpu_functions + [cpu_function] * (job_count - len(gpu_functions))

    def _has_cuda(self, node_id: str) -> bool:
        """Return whether the node is known to support CUDA; probe it asynchronously if unknown.

        A "GPU" resource does not imply CUDA: it may be an Apple GPU or a logical one, or torch may
        be a CPU build. The probe requests a GPU, since Ray can hide GPUs from other tasks.
        """
        if node_id in self._cuda_by_node:
            return self._cuda_by_node[node_id]
        if node_id == ray.get_runtime_context().get_node_id() and torch.cuda.device_count():
            self._cuda_by_node[node_id] = True
        elif node_id not in self._probe_refs:
            probe = _make_gpu_function(node_id)
            self._probe_refs[node_id] = probe.remote(TASK_TIMEOUT_S, _is_cuda_device, None)
        elif ray.wait([self._probe_refs[node_id]], timeout=0)[0]:
            try:
                self._cuda_by_node[node_id] = ray.get(self._probe_refs.pop(node_id)).value
            except ray.exceptions.TaskUnschedulableError:
                pass  # a trial took the GPU first, so the next call probes again
            except ray.exceptions.RayError:
                self._cuda_by_node[node_id] = False
        return self._cuda_by_node.get(node_id, False)


def _make_gpu_function(node_id: str) -> Any:
    # A CUDA context outlives its tensors, so the worker must exit after one task.
    single_use = _make_remote_function(execute_job, max_calls=1)
    return single_use.options(num_gpus=1, scheduling_strategy=build_node_affinity(node_id))


@cache
def _make_remote_function(function: Callable[..., Any], max_calls: int) -> Any:
    options: dict[str, Any] = _NO_RESOURCES | {"max_calls": max_calls, "max_retries": 0}
    return ray.remote(**options, **_DEDICATED_POOL)(function)


def _is_cuda_device(_: None, *, device: torch.device) -> bool:
    return device.type == "cuda"
