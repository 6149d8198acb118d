"""The choice of GPUs for jobs and for `gpu_share`. The test cluster's GPUs are logical."""

import pytest
import ray
import torch

from kendo_tune.execution import Job
from kendo_tune.ray_adapter import placement
from kendo_tune.ray_adapter.dispatcher import Dispatcher
from kendo_tune.ray_adapter.gpu_packing import find_reservable_nodes
from tests.tune_helpers import count_free_gpus, wait_until


@pytest.mark.parametrize(
    ("gpu_counts", "gpu_share", "bundles", "expected_indices"),
    [
        ([2], 0.5, [0.75, 0.75], []),
        ([2], 0.25, [0.75, 0.75], [0]),
        ([2], 0.2, [0.6, 0.6, 0.6], []),
        ([2], 0.5, [0, 1, 0.5], [0]),
        ([2], 0.1, [2], []),
        ([2], 1, [1], [0]),
        ([1], 0.1, [0.3, 0.3, 0.3], [0]),
        ([1], 1, [0], [0]),
        ([0], 0.5, [0], []),
        ([0, 1], 0.5, [2], []),
        ([4, 1], 0.5, [4], [1]),
        ([3, 2], 0.5, [2, 2], [0]),
        ([4, 4], 0.5, [1] * 7, [0, 1]),
        ([4, 4], 0.5, [1] * 8, []),
        ([2, 1], 0.5, [1, 1], []),  # would block STRICT_PACK or STRICT_SPREAD
    ],
)
def test_gpu_share_is_reservable_only_where_bundles_still_fit_per_device(
    gpu_counts, gpu_share, bundles, expected_indices
):
    nodes = dict(enumerate(gpu_counts))
    assert find_reservable_nodes(nodes, gpu_share, bundles) == expected_indices


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize(("gpu_share", "is_reserved"), [(0.5, False), (0.25, True)])
def test_ray_places_fractional_bundles_beside_gpu_share(gpu_share, is_reserved, get_warnings):
    reservation = placement.Placement(gpu_share)
    reservation.reserve_gpu([0.75, 0.75])
    wait_until(lambda: count_free_gpus() == 2 - gpu_share * is_reserved)
    assert len(get_warnings()) == (0 if is_reserved else 1)
    group = ray.util.placement_group([{"GPU": 0.75}] * 2)
    assert group.wait(60)
    ray.util.remove_placement_group(group)
    reservation.release_gpu()
    wait_until(lambda: count_free_gpus() == 2)


@pytest.mark.usefixtures("local_ray")
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
@pytest.mark.parametrize("has_cuda", [False, True])
def test_jobs_use_free_gpus_only_after_one_probe_finds_cuda(has_cuda, monkeypatch):
    def count_assigned_gpus(_, *, device):
        return len(ray.get_gpu_ids())

    if has_cuda:
        monkeypatch.setattr(placement, "_is_cuda_device", lambda _, device: True)
    dispatcher, jobs = Dispatcher("ray"), [Job(count_assigned_gpus, None)]
    assert dispatcher.run_jobs("job", jobs) == [0]
    [probe_ref] = dispatcher._placement._probe_refs.values()
    ray.wait([probe_ref])
    for _ in range(1 if has_cuda else 3):
        wait_until(lambda: count_free_gpus() == 2)
        assert dispatcher.run_jobs("job", jobs) == [int(has_cuda)]
    assert not dispatcher._placement._probe_refs
