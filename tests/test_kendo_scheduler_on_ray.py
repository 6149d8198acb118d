"""KendoScheduler on a real Ray cluster. `test_kendo_scheduler` covers more cases without one."""

import json
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import ray
from ray import tune

from kendo_tune import KendoScheduler, KendoSearch, best_result
from tests.checkpointing_trainables import (
    EPOCHS,
    CheckpointingTrainable,
    compute_loss,
    read_checkpoint_epoch,
    read_trained_epochs,
    train_with_checkpoints,
)
from tests.paused_driver import TRIAL_COUNT
from tests.searcher_helpers import UNIT_SQUARE, make_searcher
from tests.tune_helpers import run_tuner

pytestmark = pytest.mark.usefixtures("local_ray")
ALL_EPOCHS = list(range(1, EPOCHS + 1))


class RunMonitor(tune.Callback):
    def __init__(self):
        self.start_counts, self.process_ids, self.peak_running_count = Counter(), set(), 0

    def on_trial_start(self, iteration, trials, trial, **info):
        self.start_counts[trial.trial_id] += 1

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.process_ids.add(result["pid"])

    def on_step_end(self, iteration, trials, **info):
        running_count = sum(trial.status == "RUNNING" for trial in trials)
        self.peak_running_count = max(self.peak_running_count, running_count)

    @property
    def resume_count(self):
        return self.start_counts.total() - len(self.start_counts)


def run_experiment(
    trainable, path, scheduler, num_samples=8, constants=None, points=None, stop=None, **options
):
    """Return the results, the epochs that each trial has trained, and a `RunMonitor`."""
    space = UNIT_SQUARE | {"log_directory": str(path)} | (constants or {})
    search, monitor = make_searcher(None, points_to_evaluate=points), RunMonitor()
    run_options = {"callbacks": [monitor], "stop": stop}
    results = run_tuner(
        trainable, search, path, num_samples, space, run_options, scheduler=scheduler, **options
    )
    assert not search.study.history.live_mask.any() and search.fallback_count == 0
    return results, read_trained_epochs(path), monitor


def assert_best_result_is_fully_trained(results, epochs):
    """Assert that it is the best of the trials that reached the end, and return it."""
    trained = [r for r in results if epochs.get(r.metrics.get("trial_id"), [0])[-1] == EPOCHS]
    expected = min(trained, key=lambda result: compute_loss(result.config, EPOCHS))
    best = best_result(results)
    assert (best.path, best.estimate) == (expected.path, compute_loss(expected.config, EPOCHS))
    assert read_checkpoint_epoch(best.checkpoint) == EPOCHS
    return best


def list_trials_with_checkpoints(results):
    return {result.path for result in results if any(Path(result.path).glob("checkpoint_*"))}


def test_function_is_paused_and_resumed_in_one_actor(tmp_path, get_warnings):
    scheduler = KendoScheduler(keep_checkpoints=2)
    results, epochs, monitor = run_experiment(train_with_checkpoints, tmp_path, scheduler)
    best = assert_best_result_is_fully_trained(results, epochs)
    assert all(trained == ALL_EPOCHS[: len(trained)] for trained in epochs.values())
    assert sum(map(len, epochs.values())) < EPOCHS * len(results)
    assert monitor.resume_count > 0 and get_warnings() == []
    logged = {r.metrics["trial_id"]: r.metrics_dataframe["epoch"].tolist() for r in results}
    assert logged == epochs
    assert (monitor.peak_running_count, len(monitor.process_ids)) == (1, 1)
    kept = list_trials_with_checkpoints(results)
    assert best.path in kept and len(kept) == 2
    assert {result.path for result in results if result.checkpoint} == kept


def test_class_is_paused_under_a_concurrency_limit_and_failures_are_recorded(tmp_path):
    results, epochs, monitor = run_experiment(
        CheckpointingTrainable,
        tmp_path,
        KendoScheduler(EPOCHS),
        num_samples=6,
        points=[{"x": 0.0}, {"x": 1.0}],
        max_concurrent_trials=2,
    )
    assert_best_result_is_fully_trained(results, epochs)
    assert all(trained == ALL_EPOCHS[: len(trained)] for trained in epochs.values())
    assert monitor.resume_count > 0 and monitor.peak_running_count <= 2
    assert list_trials_with_checkpoints(results) == {r.path for r in results if not r.error}
    history = KendoSearch.from_experiment(results).study.history
    assert history.failed_mask.tolist() == [x in (0, 1) for x in history["point"][:, 0]]


def test_function_that_never_loads_is_trained_past_the_stop_dict(tmp_path, get_warnings):
    results, epochs, monitor = run_experiment(
        train_with_checkpoints,
        tmp_path,
        KendoScheduler(),
        num_samples=5,
        constants={"loads": False, "epochs": 100},
        points=[{"x": 0.3, "y": 0.7}],
        stop={"training_iteration": EPOCHS},
        max_concurrent_trials=None,
    )
    [restarted] = [trained for trained in epochs.values() if trained.count(1) > 1]
    assert restarted[-EPOCHS:] == ALL_EPOCHS
    assert (monitor.resume_count, len(get_warnings())) == (1, 1)
    assert assert_best_result_is_fully_trained(results, epochs).config["x"] == 0.3


def test_leader_is_trained_and_checkpoints_are_pruned_within_the_time_budget(tmp_path):
    results, epochs, _ = run_experiment(
        CheckpointingTrainable,
        tmp_path,
        KendoScheduler(EPOCHS, keep_checkpoints=1),
        num_samples=-1,
        constants={"seconds": 0.1},
        time_budget_s=15,
    )
    best = assert_best_result_is_fully_trained(results, epochs)
    assert best.path in list_trials_with_checkpoints(results)
    assert len(list_trials_with_checkpoints(results)) <= 2  # with the best by posterior mean


def test_killed_driver_restores_with_the_same_trials_paused(tmp_path):
    address = ray.get_runtime_context().gcs_address
    command = [sys.executable, "-m", "tests.paused_driver", address, str(tmp_path)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == -signal.SIGKILL, process.stderr
    results = tune.Tuner.restore(str(tmp_path / "run"), train_with_checkpoints).fit()
    paused_ids = json.loads((tmp_path / "killed.json").read_text())
    assert json.loads((tmp_path / "restored.json").read_text()) == paused_ids
    epochs = read_trained_epochs(tmp_path)
    assert all(epochs[i] == ALL_EPOCHS[: len(epochs[i])] for i in paused_ids)
    assert (len(results), results.num_terminated) == (TRIAL_COUNT, TRIAL_COUNT)
    assert_best_result_is_fully_trained(results, epochs)
