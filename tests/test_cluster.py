"""Faults on a multi-node Ray cluster. The head has no CPU, so trials run on the workers."""

import subprocess
import sys
import threading
import time

import pytest
import ray
from ray import tune
from ray.cluster_utils import Cluster

from kendo_tune import best_result
from kendo_tune.models import surrogates
from kendo_tune.ray_adapter.experiment import ExperimentReader
from kendo_tune.ray_adapter.placement import Placement
from tests import trainables
from tests.searcher_helpers import UNIT_SQUARE, make_searcher
from tests.test_restarts import load_searcher, restore_and_fit, run_until_killed
from tests.trainables import evaluate_quadratic
from tests.tune_helpers import CONCURRENT, assert_history_matches_results, run_tuner, wait_until


@pytest.fixture(scope="module")
def head():
    # By default Ray takes half a minute to detect a dead node.
    system_config = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
    options = {"num_cpus": 0, "include_dashboard": False, "_system_config": system_config}
    cluster = Cluster(initialize_head=True, head_node_args=options)
    ray.init(cluster.address, log_to_driver=False)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


@pytest.fixture
def head_only_cluster(head):
    yield head
    for node in list(head.worker_nodes):
        head.remove_node(node)


@pytest.fixture
def cluster(head_only_cluster):
    for _ in range(2):
        head_only_cluster.add_node(num_cpus=1, num_gpus=1)
    return head_only_cluster


def has_rescheduled(dead_node_id):
    """Whether Ray has detected a dead node and rescheduled the placement groups that fit.

    Removing a group while it is being placed can block all later ones (ray-project/ray#64693).
    """
    if any(node["Alive"] and node["NodeID"] == dead_node_id for node in ray.nodes()):
        return False
    states = [group["state"] for group in ray.util.placement_group_table().values()]
    placed_count, requested_count = states.count("CREATED"), len(states) - states.count("REMOVED")
    return placed_count >= min(requested_count, ray.cluster_resources()["CPU"])


def test_node_failure_during_refit_falls_back_to_driver(
    head_only_cluster, tmp_path, monkeypatch, get_warnings
):
    cluster, marker_file = head_only_cluster, tmp_path / "refitting"
    original_fit = surrogates.fit_hyperparameters
    cluster.add_node(num_cpus=1)
    gpu_node = cluster.add_node(num_cpus=0, num_gpus=1)

    def hang_on_gpu_node(*arguments, device):
        if ray.get_gpu_ids():
            marker_file.touch()
            time.sleep(600)
        return original_fit(*arguments, device=device)

    def kill_gpu_node():
        wait_until(marker_file.exists)
        cluster.remove_node(gpu_node, allow_graceful=False)

    monkeypatch.setattr(surrogates, "fit_hyperparameters", hang_on_gpu_node)
    monkeypatch.setattr(Placement, "_has_cuda", lambda self, node_id: True)
    threading.Thread(target=kill_gpu_node, daemon=True).start()
    search = make_searcher(dispatch="ray")
    results = run_tuner(trainables.train_one_step, search, tmp_path, 9)
    assert (len(results), results.num_errors, len(cluster.worker_nodes)) == (9, 0, 1)
    assert_history_matches_results(search, results)
    [warning] = get_warnings()
    assert "task failed" in warning


@pytest.mark.parametrize("max_failures", [0, -1])
def test_repeated_preemption_counts_each_report_once(cluster, tmp_path, max_failures):
    preempted_ids = []

    class PreemptNode(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            is_due = len(preempted_ids) < 3 and len(trials) > 4 + 3 * len(preempted_ids)
            if is_due and result["training_iteration"] == 2:
                preempted_ids.append(trial.trial_id)
                [node] = [n for n in cluster.worker_nodes if n.node_id == result["node"]]
                cluster.remove_node(node, allow_graceful=False)
                cluster.add_node(num_cpus=1, num_gpus=1)
                wait_until(lambda: has_rescheduled(node.node_id))

        def __reduce__(self):
            return tune.Callback, ()

    search = make_searcher(scope="avg")
    run_options = {"callbacks": [PreemptNode()], "failure_config": tune.FailureConfig(max_failures)}
    space = UNIT_SQUARE | {"epochs": 4, "seconds": 0.1}
    results = run_tuner(
        trainables.train_epochs, search, tmp_path, 16, space, run_options, max_concurrent_trials=2
    )
    assert (len(results), len(preempted_ids)) == (16, 3)
    assert results.num_errors == (0 if max_failures else 3)
    history = search.study.history
    assert history.complete_mask.sum() == 16 - results.num_errors
    for result in results:
        # The mean over its steps shows whether a report was lost or counted twice.
        steps = range(1, result.metrics["training_iteration"] + 1)
        expected = evaluate_quadratic(result.config) + sum(1 / step for step in steps) / len(steps)
        score = history["scores"][history.row_by_trial_id[result.metrics["trial_id"]], 0]
        assert -score == pytest.approx(expected)
    assert best_result(results).error is None


def test_killed_driver_resumes(cluster, tmp_path):
    path = run_until_killed(tmp_path, "Tuner")
    before = set(ExperimentReader(path).trials)
    results = restore_and_fit(path, resume_errored=True)
    assert before < {result.metrics["trial_id"] for result in results}
    assert_history_matches_results(load_searcher(path), results)


def test_dispatch_progresses_when_trials_hold_all_resources(cluster, tmp_path):
    search = make_searcher(dispatch="ray")
    trainable = trainables.make_one_step_trainable({"CPU": 1, "GPU": 1})
    results = run_tuner(trainable, search, tmp_path, 8, **CONCURRENT)
    assert len(results) == 8
    assert_history_matches_results(search, results)


def test_workers_without_the_package_fall_back_to_driver(head, tmp_path):
    (tmp_path / "kendo_tune.py").write_text("raise ModuleNotFoundError('No module kendo_tune')")
    code = (
        "import ray; from tests.searcher_helpers import *\n"
        "from tests.trainables import evaluate_quadratic as objective\n"
        f"ray.init({head.address!r}, runtime_env={{'env_vars': {{'PYTHONPATH': '{tmp_path}'}}}})\n"
        "expected = run_trials(make_searcher(), objective, 12)\n"
        "print(run_trials(make_searcher(dispatch='ray'), objective, 12) == expected)"
    )
    process = subprocess.run(
        [sys.executable, "-P", "-c", code],
        capture_output=True,
        text=True,
        cwd=tmp_path.parent,
    )
    assert "True" in process.stdout, process.stderr
    [warning] = [line for line in process.stderr.splitlines() if "A KendoSearch task" in line]
    assert "kendo_tune" in warning
