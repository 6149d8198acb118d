"""Summary jobs as Ray tasks, and the choice of a GPU from measured times."""

import os

import pytest

from kendo_tune.execution import Job
from kendo_tune.ray_adapter.dispatcher import Dispatcher
from kendo_tune.ray_adapter.worker import JobResult
from tests.models.test_summaries import evaluate_metrics, make_large_search, update_models
from tests.searcher_helpers import run_trials
from tests.tune_helpers import wait_until


@pytest.fixture
def cpu_workers(reserve_resources):
    reserve_resources({"GPU": 2})


@pytest.mark.usefixtures("cpu_workers")
def test_sequential_search_is_identical_on_the_driver_and_in_tasks():
    remote, local = (make_large_search(200, dispatch=mode) for mode in ("ray", "local"))
    assert run_trials(remote, evaluate_metrics, 26) == run_trials(local, evaluate_metrics, 26)
    assert remote.dispatcher.places == {"ray": 2}


@pytest.mark.usefixtures("cpu_workers")
def test_auto_summarises_in_a_task_without_blocking():
    search = make_large_search()
    wait_until(lambda: update_models(search, blocking=False).summary)
    assert len(search.dispatcher.worker_pids) >= 1
    assert search.dispatcher._job_duration_s.keys() == {"fit", "large summary"}


def fail_job(_, *, device):
    raise MemoryError


def get_pid(_, *, device):
    return os.getpid()


@pytest.mark.usefixtures("cpu_workers")
def test_failed_large_job_is_replaced_by_its_fallback():
    dispatcher = Dispatcher("auto")
    batch = dispatcher.submit_jobs("job", [Job(fail_job, None, fallback=Job(get_pid, None))])
    wait_until(lambda: dispatcher.is_batch_done(batch))
    assert dispatcher.collect_batch(batch) == [os.getpid()]


@pytest.mark.parametrize(
    ("cpu_s", "startup_s", "gpu_s", "expected"),
    [(4, 3, None, True), (15, 30, None, False), (4, 3, 0.5, True), (4, 3, 2, False)],
)
def test_auto_uses_a_gpu_only_while_measurements_favour_it(cpu_s, startup_s, gpu_s, expected):
    dispatcher = Dispatcher("auto")
    assert not dispatcher._allows_worker_startup("job")
    dispatcher._record_result("job", JobResult(None, cpu_s, 1, False, startup_s))
    if gpu_s is not None:
        dispatcher._record_result("job", JobResult(None, gpu_s, 2, True, startup_s))
    assert dispatcher._allows_worker_startup("job") == expected
    assert not dispatcher._allows_worker_startup("other job")
