"""Warm starts from the directory or the results of a real Tune experiment."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.fs
import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import ConcurrencyLimiter
from ray.tune.search.optuna import OptunaSearch

from benchmarks.synthetic_experiment import write_experiment
from kendo_tune import KendoSearch, best_result, pareto_front
from kendo_tune.ray_adapter.experiment import ExperimentReader
from tests import trainables
from tests.searcher_helpers import UNIT_SQUARE, are_distinct, make_searcher, run_trials
from tests.trainables import Norm, evaluate_quadratic
from tests.tune_helpers import run_tuner

pytestmark = pytest.mark.usefixtures("local_ray")
OBJECTIVE = {"metric": "loss", "mode": "min"}
NESTED_SPACE = {"net": UNIT_SQUARE | {"norm": tune.choice(list(Norm))}}


@pytest.fixture(scope="module")
def kendo_results(tmp_path_factory):
    search = KendoSearch(seed=0, constraints=[lambda config: config["x"] < 0.9])
    return run_tuner(
        trainables.train_one_step, search, tmp_path_factory.mktemp("finished"), 25, **OBJECTIVE
    )


@pytest.fixture(scope="module")
def random_search_results(tmp_path_factory):
    """Run Tune's random search, in a nested space with objects, under ASHA."""

    def train(config):
        for step in range(1, 10):
            tune.report({"eval": {"loss": evaluate_quadratic(config["net"]) + 1 / step}})

    options = {"metric": "eval/loss", "mode": "min", "scheduler": ASHAScheduler(max_t=9)}
    return run_tuner(train, None, tmp_path_factory.mktemp("foreign"), 20, NESTED_SPACE, **options)


def test_finished_experiment_is_extended(kendo_results, tmp_path):
    search = KendoSearch.from_experiment(kendo_results.experiment_path)
    extension_results = run_tuner(trainables.train_one_step, search, tmp_path, 10, **OBJECTIVE)
    assert are_distinct([result.config for result in [*kendo_results, *extension_results]])
    assert max(result.config["x"] for result in extension_results) < 0.9
    assert best_result(extension_results).metrics["loss"] < min(
        run_trials(make_searcher(), evaluate_quadratic, 10)[1]
    )
    assert len(KendoSearch.from_experiment(extension_results).study.history) == 35


def test_paths_uris_and_filesystems(kendo_results):
    path, expected = kendo_results.experiment_path, best_result(kendo_results).config
    parent, name = path.rsplit("/", 1)
    subtree = pyarrow.fs.SubTreeFileSystem(parent, pyarrow.fs.LocalFileSystem())
    for location, filesystem in [(path, None), (f"file://{path}", None), (name, subtree)]:
        assert best_result(location, storage_filesystem=filesystem).config == expected
        search = KendoSearch.from_experiment(location, storage_filesystem=filesystem)
        for front in search.pareto_front(), pareto_front(location, storage_filesystem=filesystem):
            assert front["config/x"].item() == expected["x"]


def test_invalid_experiment_directory_raises(tmp_path):
    with pytest.raises(FileNotFoundError, match="no experiment at"):
        KendoSearch.from_experiment(tmp_path / "nowhere")
    with pytest.raises(ValueError, match="not a Tune experiment"):
        best_result(tmp_path)


def test_narrowed_space(kendo_results):
    search = KendoSearch.from_experiment(kendo_results, UNIT_SQUARE | {"x": tune.uniform(0.5, 1)})
    configs, values = run_trials(search, evaluate_quadratic, 10)
    assert min(config["x"] for config in configs) >= 0.5
    assert min(values) < 0.045  # The minimum is 0.04.
    assert search.pareto_front()["config/x"].item() >= 0.5


def test_widened_space_with_a_new_parameter(kendo_results):
    wider_space = {
        "x": tune.uniform(-1, 0.9),
        "y": tune.uniform(0, 2),
        "z": tune.choice(["p", "q"]),
    }
    assert (
        min(
            run_trials(
                KendoSearch.from_experiment(kendo_results, wider_space), evaluate_quadratic, 4
            )[1]
        )
        < 2e-3
    )


@pytest.mark.parametrize("is_inspected", [False, True])
def test_results_added_to_an_extension_are_parsed_in_the_replacement_space(
    kendo_results, is_inspected
):
    table = pd.DataFrame({"x": [0.1, 0.2, 0.3], "y": 0.5, "z": [0.7, 0.8, 0.9], "loss": [3, 2, 1]})
    search = KendoSearch.from_experiment(kendo_results, related=[table])
    search.add_evaluated_trials(table)
    if is_inspected:
        assert search.unused_rows.empty
    search.add_evaluated_point({"x": 0.4, "y": 0.5, "z": 0.6}, -4)
    if is_inspected:
        assert search.pareto_front()["loss"].item() == -4
    assert search.set_search_properties(None, None, UNIT_SQUARE | {"z": tune.uniform(0, 1)})
    assert sorted(search.study.history["point"][25:, 2]) == [0.6, 0.7, 0.8, 0.9]
    assert search.study.source_tasks[0].points[:, 2].tolist() == [0.9, 0.8, 0.7]
    inspected = KendoSearch.from_experiment(kendo_results)
    inspected.add_evaluated_point({"x": 0.4, "y": 0.5}, -1)
    assert inspected.pareto_front()["loss"].item() == -1


def test_source_tasks_are_kept_unless_the_objective_changes(kendo_results, tmp_path):
    results = run_tuner(
        trainables.train_one_step, KendoSearch(related=[kendo_results]), tmp_path, 3, **OBJECTIVE
    )
    assert len(KendoSearch.from_experiment(results, scope="best").study.source_tasks) == 1
    assert not KendoSearch.from_experiment(results, mode="max").study.source_tasks


@pytest.mark.parametrize("logged_count", [3, 2, 0])
def test_full_length_trial_without_a_done_record_is_complete(tmp_path, logged_count):
    def train(config):
        return [{"loss": config["loss"]}] * config["steps"]

    configs = [{"steps": 3, "loss": 3}, {"steps": 3, "loss": 2}, {"steps": 2, "loss": 1}]
    experiment = ExperimentReader(write_experiment(tmp_path / "run", configs, train))
    for trial in list(experiment.trials.values())[1:]:
        trial.last_result["done"] = False
        log = Path(trial.storage.trial_fs_path, "result.json")
        log.write_text("".join(log.read_text().splitlines(keepends=True)[:logged_count]))
    assert best_result(experiment.analysis, **OBJECTIVE).config["loss"] == 2
    search = KendoSearch({"loss": tune.uniform(0, 4)}, **OBJECTIVE)
    search.add_evaluated_trials(list(experiment.trials.values()))
    assert search.pareto_front()["loss"].item() == 2


def test_experiment_of_another_searcher(random_search_results, tmp_path):
    search = KendoSearch.from_experiment(random_search_results.experiment_path)
    lengths = {
        r.metrics["trial_id"]: r.metrics["training_iteration"] for r in random_search_results
    }
    history = search.study.history
    assert history.complete_mask.tolist() == [lengths[i] == 9 for i in history.row_by_trial_id]
    assert search.pareto_front()["config/net/norm"].item() in Norm

    def train(config):
        return {"eval": {"loss": evaluate_quadratic(config["net"]) + 1 / 9}}

    extension_results = run_tuner(train, search, tmp_path, 6, NESTED_SPACE)
    assert {result.config["net"]["norm"] for result in extension_results} <= set(Norm)
    assert best_result(extension_results).estimate < 1 / 9 + 0.03


def test_experiment_of_optuna_search(tmp_path):
    results = run_tuner(trainables.train_one_step, OptunaSearch(seed=0), tmp_path, 12, **OBJECTIVE)
    search = KendoSearch.from_experiment(results.experiment_path, seed=0)
    assert search.pareto_front()["loss"].item() == results.get_best_result().metrics["loss"]
    assert min(run_trials(search, evaluate_quadratic, 4)[1]) < 0.005


@pytest.mark.parametrize("form", ["grid", "analysis", "trials"])
def test_add_evaluated_trials(random_search_results, form):
    analysis = tune.ExperimentAnalysis(random_search_results.experiment_path)
    search = make_searcher(NESTED_SPACE, metric="score")
    source = {"grid": random_search_results, "analysis": analysis, "trials": analysis.trials}[form]
    search.add_evaluated_trials(source, "eval/loss")
    [row] = search.pareto_front().to_dict("records")
    assert row["trial_id"] == best_result(random_search_results).metrics["trial_id"]
    assert 0 < search.study.history.complete_mask.sum() < len(search.study.history) == 20
    assert search.study.history["in_search_space"].all()


def test_add_evaluated_trials_through_a_concurrency_limiter(kendo_results):
    search = make_searcher()
    analysis = tune.ExperimentAnalysis(kendo_results.experiment_path)
    ConcurrencyLimiter(search, 2).add_evaluated_trials(analysis, "loss")
    losses = -search.study.history["scores"][:, 0]
    assert np.sort(losses).tolist() == sorted(result.metrics["loss"] for result in kendo_results)
