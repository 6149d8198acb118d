"""Job placement and failure handling, on a real Ray cluster with logical GPUs."""

import os
import time

import psutil
import pytest
import ray
import torch
from ray import tune

from kendo_tune.execution import Job
from kendo_tune.models import surrogates
from kendo_tune.ray_adapter.dispatcher import Dispatcher
from kendo_tune.ray_adapter.placement import Placement
from kendo_tune.ray_adapter.worker import GPUWorker, execute_job
from tests import trainables
from tests.searcher_helpers import (
    are_distinct,
    complete_trial,
    make_searcher,
    run_trials,
    suggest_trial,
)
from tests.trainables import evaluate_quadratic
from tests.tune_helpers import (
    CONCURRENT,
    assert_history_matches_results,
    count_free_gpus,
    run_tuner,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("local_ray")
TASK_TIMEOUT_PATH = "kendo_tune.ray_adapter.dispatcher.TASK_TIMEOUT_S"


@pytest.fixture
def full_cluster(reserve_resources):
    reserve_resources({"CPU": 2, "GPU": 2})


@pytest.fixture
def assume_cuda(monkeypatch):
    """Let tasks request the logical GPUs, which the CUDA probe would reject."""
    monkeypatch.setattr(Placement, "_has_cuda", lambda self, node_id: True)


def evaluate_two_objectives(config):
    return {"a": evaluate_quadratic(config), "b": config["x"]}


@pytest.mark.usefixtures("full_cluster")
@pytest.mark.parametrize(
    ("options", "objective"),
    [
        ({}, evaluate_quadratic),
        ({"preset": "paper"}, evaluate_quadratic),
        ({"metric": ["a", "b"], "mode": ["min", "min"]}, evaluate_two_objectives),
    ],
)
def test_remote_jobs_on_a_full_cluster_give_the_local_suggestions(options, objective):
    remote, local = (make_searcher(dispatch=mode, **options) for mode in ("ray", "local"))
    configs, _ = run_trials(remote, objective, 14)
    expected, _ = run_trials(local, objective, 14)
    assert configs == [pytest.approx(config, abs=1e-6) for config in expected]
    assert remote.dispatcher.places == {"ray": local.dispatcher.places["driver"]}
    assert remote.dispatcher.worker_pids
    assert os.getpid() not in remote.dispatcher.worker_pids


def describe_worker(_, *, device):
    return os.getpid(), ray.get_gpu_ids(), device.type


@pytest.mark.usefixtures("assume_cuda")
def test_gpu_task_releases_its_gpu_and_its_worker_exits():
    dispatcher = Dispatcher("ray")
    workers = dispatcher.run_jobs("job", [Job(describe_worker, None)] * 3)
    assert dispatcher.places == {"ray-gpu": 2, "ray": 1}
    assert [len(gpus) for _, gpus, _ in workers] == [1, 1, 0]
    assert workers[2][2] == "cpu"
    gpu_pids = [pid for pid, _, _ in workers[:2]]
    wait_until(lambda: count_free_gpus() == 2 and not any(map(psutil.pid_exists, gpu_pids)))


@pytest.mark.usefixtures("assume_cuda")
def test_cpu_only_job_does_not_borrow_a_free_gpu():
    dispatcher = Dispatcher("ray")
    dispatcher.run_jobs("job", [Job(describe_worker, None, is_cpu_only=True)])
    assert dispatcher.places == {"ray": 1}


def test_task_uses_cuda_only_if_ray_assigned_it_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for gpu_ids, expected in [([], "cpu"), (["1"], "cuda")]:
        monkeypatch.setattr(ray, "get_gpu_ids", lambda gpu_ids=gpu_ids: gpu_ids)
        assert execute_job(60, describe_worker, None).value[2] == expected


def fail_in_worker(failure_mode, driver_pid, *, device):
    if os.getpid() != driver_pid:
        if failure_mode == "hang":
            time.sleep(600)
        elif failure_mode == "die":
            os._exit(1)
        elif failure_mode == "memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
    return os.getpid()


@pytest.mark.usefixtures("full_cluster")
@pytest.mark.parametrize(
    ("failure_mode", "expected_message"),
    [("hang", "timed out"), ("die", "died"), ("memory", "out of memory")],
)
def test_failed_task_reruns_on_the_driver_with_one_warning(
    failure_mode, expected_message, monkeypatch, get_warnings
):
    if failure_mode == "hang":
        monkeypatch.setattr(TASK_TIMEOUT_PATH, 1.0)
    dispatcher, jobs = Dispatcher("ray"), [Job(fail_in_worker, failure_mode, (os.getpid(),))]
    assert dispatcher.run_jobs("job", jobs) + dispatcher.run_jobs("job", jobs) == [os.getpid()] * 2
    [warning] = get_warnings()
    assert expected_message in warning


@pytest.mark.usefixtures("assume_cuda")
def test_hung_task_terminates_and_frees_its_gpu_without_cancellation(monkeypatch):
    cancelled = []  # ray.cancel can abort the driver
    monkeypatch.setattr(ray, "cancel", cancelled.append)
    monkeypatch.setattr(TASK_TIMEOUT_PATH, 1.0)
    dispatcher = Dispatcher("ray")
    batch = dispatcher.submit_jobs("job", [Job(fail_in_worker, "hang", (os.getpid(),))])
    wait_until(lambda: count_free_gpus() == 1)
    assert dispatcher.collect_batch(batch) == [os.getpid()]
    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(batch.refs)
    wait_until(lambda: count_free_gpus() == 2)
    assert not cancelled


def test_timeout_of_a_finished_job_does_not_terminate_the_worker():
    worker = ray.remote(GPUWorker).remote()
    first = ray.get(worker.execute_job.remote(0.5, describe_worker, None))
    time.sleep(1)
    assert ray.get(worker.execute_job.remote(0.5, describe_worker, None)).pid == first.pid


@pytest.mark.usefixtures("full_cluster")
def test_auto_submits_only_jobs_longer_than_the_remote_overhead():
    def sleep_and_get_pid(seconds, *, device):
        time.sleep(seconds)
        return os.getpid()

    dispatcher = Dispatcher("auto")
    wait_until(
        lambda: os.getpid() not in dispatcher.run_jobs("slow", [Job(sleep_and_get_pid, 0.2)] * 2)
    )
    for _ in range(5):
        assert dispatcher.run_jobs("quick", [Job(sleep_and_get_pid, 0)] * 2) == [os.getpid()] * 2


@pytest.mark.usefixtures("full_cluster")
def test_hung_background_refit_blocks_suggestions_only_once_the_fit_is_stale(monkeypatch):
    original_fit, driver_pid = surrogates.fit_hyperparameters, os.getpid()

    def fit_slowly_in_worker(*arguments, device):
        time.sleep(0 if os.getpid() == driver_pid else 20)
        return original_fit(*arguments, device=device)

    search = make_searcher(dispatch="ray")
    run_trials(search, evaluate_quadratic, 8)
    running = [suggest_trial(search) for _ in range(8)]
    monkeypatch.setattr(surrogates, "fit_hyperparameters", fit_slowly_in_worker)
    fit_count, refit_result_counts = search.study.optimizer.surrogates.state.fit_count, []
    for result_count in range(1, 20):
        complete_trial(search, *running.pop(0), evaluate_quadratic)
        running.append(suggest_trial(search))
        if search.study.optimizer.surrogates.state.fit_count > fit_count:
            refit_result_counts.append(result_count)
    assert 10 < refit_result_counts[0] <= 17
    assert are_distinct(running)
    assert search.fallback_count == 0


def test_experiment_finishes_while_trials_hold_every_cpu_and_gpu(tmp_path):
    search = make_searcher(dispatch="ray")
    trainable = trainables.make_one_step_trainable({"CPU": 1, "GPU": 1})
    results = run_tuner(trainable, search, tmp_path, 9, **CONCURRENT)
    assert_history_matches_results(search, results)
    assert len(results) == 9
    assert search.dispatcher.places["ray"] > 0


def test_gpu_share_runs_jobs_and_is_released(tmp_path):
    class WaitForGPUWorker(tune.Callback):
        def on_trial_complete(self, **info):
            if (
                ready_ref := search.dispatcher._placement.ready_ref
            ):  # None before the second suggestion
                ray.wait([ready_ref])

    search = make_searcher(dispatch="ray", gpu_share=0.5)
    trainable = trainables.make_one_step_trainable({"GPU": 1})
    results = run_tuner(
        trainable, search, tmp_path, 12, run_options={"callbacks": [WaitForGPUWorker()]}
    )
    assert_history_matches_results(search, results)
    assert search.dispatcher.places["ray-gpu"] > 5
    wait_until(lambda: count_free_gpus() == 2)


def test_gpu_share_that_would_starve_trials_is_not_reserved(tmp_path, get_warnings):
    search = make_searcher(gpu_share=0.1)
    assert len(run_tuner(trainables.make_one_step_trainable({"GPU": 2}), search, tmp_path, 7)) == 7
    [warning] = get_warnings()
    assert "too few GPUs for a trial" in warning
