import logging
import os
from pathlib import Path

import pytest
import torch

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_AUTH_MODE", "disabled")
# Idle OpenMP threads busy-wait and would starve Ray's workers, which run at a low priority.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Workers import the trainables from the test modules.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")])
)
torch.set_num_threads(1)


@pytest.fixture(scope="module")
def local_ray():
    """A single-node Ray cluster with two logical GPUs, which need no hardware."""
    import ray  # the tests of `gp` and `acquisition` also run where Ray is not installed

    ray.init(address="local", num_cpus=2, num_gpus=2, include_dashboard=False, log_to_driver=False)
    yield
    ray.shutdown()


@pytest.fixture
def reserve_resources(local_ray):
    """A function that reserves resources, which must include both GPUs, until the test ends."""
    import ray

    from tests.tune_helpers import count_free_gpus, wait_until

    groups = []

    def reserve_bundle(resources):
        groups.append(ray.util.placement_group([resources]))
        ray.get(groups[-1].ready())
        wait_until(lambda: count_free_gpus() == 0)

    yield reserve_bundle
    for group in groups:
        ray.util.remove_placement_group(group)
    wait_until(lambda: count_free_gpus() == 2)


@pytest.fixture
def default_storage(tmp_path, monkeypatch):
    """Redirect Tune's default `storage_path` to the test's temporary directory."""
    for module in ("ray.train.constants", "ray.tune.experiment.experiment"):
        monkeypatch.setattr(f"{module}.DEFAULT_STORAGE_PATH", str(tmp_path))
    return tmp_path


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device(request.param)


@pytest.fixture
def get_warnings(caplog):
    """A function that returns the warnings that the package has logged so far."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name.startswith("kendo_tune") and record.levelno >= logging.WARNING
    ]
