"""Complete searches on a physical GPU, and the release of its memory."""

import time

import gpytorch
import pandas as pd
import psutil
import pytest
import ray
import torch
from ray import tune

from kendo_tune.execution import GPU_SHARE, Job
from kendo_tune.models.summary_job import FULL_SIZE, summarise_within_budget
from kendo_tune.ray_adapter.dispatcher import Dispatcher
from tests.models.test_summaries import (
    LARGE_SEARCH_OPTIONS,
    evaluate_metrics,
    make_large_search,
    update_models,
)
from tests.searcher_helpers import UNIT_SQUARE, make_searcher, run_trials
from tests.trainables import evaluate_quadratic
from tests.tune_helpers import (
    CONCURRENT,
    assert_history_matches_results,
    count_free_gpus,
    run_tuner,
    wait_until,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = torch.device("cuda")
TABLE = pd.DataFrame(
    torch.rand(20, 2, generator=torch.Generator()).numpy(), columns=list(UNIT_SQUARE)
)
SEARCH_OPTIONS = {
    "default": {},
    "paper": {"preset": "paper"},
    "learn": {"goal": "learn"},
    "multi-objective": {"metric": ["loss", "price"], "mode": ["min", "min"]},
    "multi-objective, paper": {
        "metric": ["loss", "price"],
        "mode": ["min", "min"],
        "preset": "paper",
    },
    "mixed": {
        "space": UNIT_SQUARE | {"act": tune.choice(["a", "b", "c"]), "n": tune.randint(1, 9)}
    },
    "cost": {"cost": "price"},
    "related": {"related": [TABLE.assign(loss=TABLE.apply(evaluate_quadratic, axis=1))]},
    "kernel": {"kernels": [gpytorch.kernels.RQKernel(ard_num_dims=2), "rbf"]},
}


@pytest.fixture(scope="module")
def single_gpu_ray():
    ray.init(address="local", num_cpus=2, num_gpus=1, include_dashboard=False, log_to_driver=False)
    yield
    ray.shutdown()


def evaluate_loss_and_price(config):
    return {"loss": evaluate_quadratic(config), "price": 1 + config["x"]}


@pytest.mark.parametrize("name", SEARCH_OPTIONS)
def test_gpu_jobs_give_the_cpu_suggestions(name, monkeypatch):
    expected, _ = run_trials(make_searcher(**SEARCH_OPTIONS[name]), evaluate_loss_and_price, 12)
    job_kinds = []

    def run_on_gpu(self, kind, job):
        job_kinds.append(kind)
        return job.run_on(CUDA)

    monkeypatch.setattr(Dispatcher, "_run_job_locally", run_on_gpu)
    configs, _ = run_trials(make_searcher(**SEARCH_OPTIONS[name]), evaluate_loss_and_price, 12)
    assert configs == [pytest.approx(config, abs=1e-4) for config in expected]
    assert job_kinds


@pytest.mark.parametrize("name", LARGE_SEARCH_OPTIONS)
def test_gpu_summaries_give_exactly_the_cpu_suggestions(name, monkeypatch):
    searches = [make_large_search(400, **LARGE_SEARCH_OPTIONS[name]) for _ in range(2)]
    expected = run_trials(searches[0], evaluate_metrics, 50)
    monkeypatch.setattr(Dispatcher, "_run_job_locally", lambda self, kind, job: job.run_on(CUDA))
    assert run_trials(searches[1], evaluate_metrics, 50) == expected
    assert update_models(searches[1]).summary.job_index == 1


def test_summary_job_is_exact_on_a_gpu_unless_its_share_is_too_small(monkeypatch):
    jobs = []
    monkeypatch.setattr(Dispatcher, "submit_jobs", lambda self, kind, batch: jobs.extend(batch))
    update_models(make_large_search(5000), blocking=False)
    size = summarise_within_budget(jobs[0].shared, 1000, device=CUDA).size
    assert size == FULL_SIZE._replace(block_size=5000)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    token = GPU_SHARE.set(2**29 / torch.cuda.mem_get_info()[1])
    try:
        assert summarise_within_budget(jobs[0].shared, 1000, device=CUDA).size.block_size < 5000
    finally:
        GPU_SHARE.reset(token)
    assert torch.cuda.max_memory_allocated() < 2**29


def allocate_bytes(size, *, device):
    if device.type == "cuda":
        torch.empty(size, dtype=torch.uint8, device=device)
    return device.type


@pytest.mark.usefixtures("single_gpu_ray")
def test_gpu_task_releases_its_memory():
    free_bytes, dispatcher = torch.cuda.mem_get_info()[0], Dispatcher("ray")
    assert dispatcher.run_jobs("job", [Job(allocate_bytes, 2**30)] * 2) == ["cuda", "cpu"]
    wait_until(lambda: count_free_gpus() == 1 and torch.cuda.mem_get_info()[0] > free_bytes - 2**26)


@pytest.mark.usefixtures("single_gpu_ray")
def test_job_that_exceeds_gpu_memory_reruns_on_the_driver(get_warnings):
    byte_count = 2 * torch.cuda.mem_get_info()[1]
    assert Dispatcher("ray").run_jobs("job", [Job(allocate_bytes, byte_count)]) == ["cpu"]
    [warning] = get_warnings()
    assert "out of memory" in warning
    wait_until(lambda: count_free_gpus() == 1)


@pytest.mark.usefixtures("single_gpu_ray")
def test_gpu_share_runs_alongside_trials_on_the_same_gpu(tmp_path, get_warnings):
    def train(config):
        return {
            "loss": torch.tensor(
                evaluate_quadratic(config), dtype=torch.float64, device=CUDA
            ).item()
        }

    class WaitForGPUWorker(tune.Callback):
        def on_trial_complete(self, **info):
            if ready_ref := search.dispatcher._placement.ready_ref:
                worker_pids.add(ray.get(ready_ref).pid)

    search, worker_pids = make_searcher(dispatch="ray", gpu_share=0.25), set()
    trainable = tune.with_resources(train, {"GPU": 0.5})
    results = run_tuner(
        trainable, search, tmp_path, 15, run_options={"callbacks": [WaitForGPUWorker()]}
    )
    assert_history_matches_results(search, results)
    assert search.dispatcher.places["ray-gpu"] > 5
    assert not get_warnings()
    [worker_pid] = worker_pids
    wait_until(lambda: count_free_gpus() == 1 and not psutil.pid_exists(worker_pid))


@pytest.mark.usefixtures("single_gpu_ray")
def test_large_search_summarises_on_the_gpu_that_its_trials_share(tmp_path, get_warnings):
    def train(config):
        time.sleep(0.2)
        return {"loss": torch.tensor(evaluate_metrics(config)["loss"], device=CUDA).item()}

    search = make_large_search(3000, gpu_share=0.25)
    trainable = tune.with_resources(train, {"CPU": 0.4, "GPU": 0.15})
    results = run_tuner(trainable, search, tmp_path, 300, **CONCURRENT)
    assert "large summary" in search.dispatcher._gpu_latency_s
    assert len(update_models(search).summary.progress) > 3000
    assert (len(results), results.num_errors, search.fallback_count) == (300, 0, 0)
    assert not get_warnings()
    wait_until(lambda: count_free_gpus() == 1)
