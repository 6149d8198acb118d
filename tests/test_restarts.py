"""Kill a real driver process, then resume from its experiment directory."""

import shutil
import signal
import subprocess
import sys

import pytest
import ray
from ray import tune

from kendo_tune import KendoSearch, best_result
from kendo_tune.ray_adapter.experiment import ExperimentReader
from kendo_tune.searcher import SearchState
from kendo_tune.trials.history import Status
from tests import interrupted_driver, trainables
from tests.interrupted_driver import SPACE, TRIAL_COUNT
from tests.searcher_helpers import are_distinct
from tests.tune_helpers import assert_history_matches_results, make_tuner

pytestmark = pytest.mark.usefixtures("local_ray")


def run_until_killed(storage_path, kind):
    address = ray.get_runtime_context().gcs_address
    command = [sys.executable, "-m", "tests.interrupted_driver", address, str(storage_path), kind]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == -signal.SIGKILL, process.stderr
    (storage_path / "crash_disabled").touch()
    return storage_path / "run"


@pytest.fixture(scope="module")
def interrupted_path(tmp_path_factory):
    return run_until_killed(tmp_path_factory.mktemp("interrupted"), "Tuner")


@pytest.fixture
def path(interrupted_path, tmp_path):
    # Tune stages files by experiment name in the Ray session directory, so copies would collide.
    shutil.rmtree(f"{ray._private.worker._global_node.get_session_dir_path()}/artifacts", True)
    return shutil.copytree(interrupted_path.parent, tmp_path / "moved") / "run"


def restore_and_fit(path, **options):
    options = {"param_space": SPACE} | options
    return tune.Tuner.restore(str(path), trainables.train_epochs_or_crash, **options).fit()


def load_searcher(path):
    search = KendoSearch()
    search.restore(max(path.glob("searcher-state-*")))
    return search


@pytest.mark.parametrize(
    "option",
    [{}, {"resume_errored": True}, {"restart_errored": True}, {"resume_unfinished": False}],
)
def test_each_resume_option_keeps_all_results(path, option):
    before = load_searcher(path).study.history
    results = restore_and_fit(path, **option)
    search = load_searcher(path)
    history = search.study.history
    assert (
        len(results) >= TRIAL_COUNT - 1
    )  # Tune may have counted a trial that it had not yet saved
    assert len(results.errors) in ([0] if any(option.values()) else [1, 2])  # 2 with its retry
    assert before.complete_mask.sum() >= 5
    kept = history["scores"][: len(before)][before.complete_mask]
    assert kept.tolist() == before["scores"][before.complete_mask].tolist()
    assert not (history["status"] == Status.RUNNING).any()
    # A trial snapshot saved just before the trainable returned never gets done=True.
    full_length = [r for r in results if r.metrics.get("training_iteration") == SPACE["epochs"]]
    assert_history_matches_results(search, full_length)
    assert history["in_search_space"].all()
    assert are_distinct([r.config for r in full_length if r.config["x"] != 1])  # x=1 may be retried
    assert best_result(results).metrics["loss"] == min(r.metrics["loss"] for r in full_length)


def test_tune_run_resumes(tmp_path):
    path = run_until_killed(tmp_path, "tune.run")
    results = tune.ResultGrid(interrupted_driver.run_experiment(tmp_path, "tune.run", resume=True))
    assert len(results) >= TRIAL_COUNT - 1
    assert_history_matches_results(load_searcher(path), results)


def test_restore_keeps_the_scheduler_rungs(tmp_path):
    path = run_until_killed(tmp_path, "scheduled")
    before = load_searcher(path).study.rungs.scores["0 1.0"]
    results = restore_and_fit(path)
    after = load_searcher(path).study.rungs.scores["0 1.0"]
    assert len(before) >= 5
    assert before.items() <= after.items()
    assert after.keys() >= {r.metrics["trial_id"] for r in results if not r.error}


def test_interrupted_run_can_be_read_and_extended(path):
    search = KendoSearch.from_experiment(path)
    assert search.pareto_front()["loss"].item() == best_result(path).metrics["loss"]
    assert len(search.study.history) >= len(ExperimentReader(path).trials) > 5


def test_restore_with_object_options_requires_param_space(path):
    with pytest.raises(ValueError, match="param_space"):
        restore_and_fit(path, param_space=None)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"kendo-tune state 1\nPK", "damaged"), (b"kendo-tune state 9\n", "newer")],
)
def test_invalid_state_aborts_the_restore_without_overwriting_files(path, content, message):
    [state] = path.glob("searcher-state-*")
    state.write_bytes(content)
    before = {file: file.read_bytes() for file in path.glob("*state-*")}
    with pytest.raises(ValueError, match=message):
        restore_and_fit(path)
    assert {file: file.read_bytes() for file in path.glob("*state-*")} == before


def test_original_searcher_is_superseded_after_a_restore(tmp_path):
    search = KendoSearch(metric="loss", mode="min")
    make_tuner(trainables.train_one_step, search, tmp_path, 3).fit()
    assert len(search.pareto_front()) == 1
    tune.Tuner.restore(str(tmp_path / "run"), trainables.train_one_step).fit()
    assert search.state is SearchState.SUPERSEDED
    for method in (search.pareto_front, search.kernel_weights):
        with pytest.raises(RuntimeError, match="from_experiment"):
            method()
