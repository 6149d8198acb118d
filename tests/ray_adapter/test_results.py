"""Which run and which trial the result functions return, in real Tune experiments."""

import shutil

import pytest
from ray import tune
from ray.tune.search import Repeater
from ray.tune.search.optuna import OptunaSearch

from kendo_tune import KendoSearch, Report, best_result, hypervolume, pareto_front
from kendo_tune.ray_adapter.experiment import ExperimentReader
from tests.trainables import read_checkpoint, report_with_checkpoint
from tests.tune_helpers import run_tuner

pytestmark = pytest.mark.usefixtures("local_ray")
OBJECTIVE = {"metric": "loss", "mode": "min"}
SPACE = {"x": tune.uniform(0, 1)}


def train(config):
    for step, offset in enumerate([0, 1], 1):
        report_with_checkpoint({"loss": config["x"] + offset, "size": 1 - config["x"]}, step)


def run_experiment(search, storage_path, name, num_samples, trainable=train, **options):
    return tune.run(
        trainable,
        search_alg=search,
        num_samples=num_samples,
        name=name,
        storage_path=str(storage_path),
        reuse_actors=True,
        max_concurrent_trials=1,
        raise_on_failed_trial=False,
        verbose=0,
        **{"config": SPACE} | OBJECTIVE | options,
    )


def make_points(*values):
    return [{"x": value} for value in values]


@pytest.fixture(scope="module")
def chain_directory(tmp_path_factory):
    """Three runs, each extending the previous one. The last two are both named "second"."""
    directory = tmp_path_factory.mktemp("chain")
    search = KendoSearch(points_to_evaluate=make_points(0.1, 0.5))
    search.add_evaluated_point({"x": 0.0}, 0.0)
    results = run_experiment(search, directory, "first", 2)
    for x in (0.9, 0.7):
        search = KendoSearch.from_experiment(
            results.experiment_path, points_to_evaluate=make_points(x)
        )
        results = run_experiment(search, directory, "second", 1)
    return directory


@pytest.mark.parametrize(("scope", "loss", "step"), [(None, 1.1, 2), ("all", 0.1, 1)])
def test_best_trial_of_an_extended_run_may_be_inherited(chain_directory, scope, loss, step):
    best = best_result(chain_directory / "second", scope=scope)
    assert (best.config, best.estimate) == ({"x": 0.1}, loss)
    assert read_checkpoint(best.checkpoint) == {"step": step, "loss": loss, "size": 0.9}
    assert best.metrics_dataframe["loss"].tolist() == [0.1, 1.1]


def test_front_and_report_of_an_extended_run_include_every_earlier_run(chain_directory):
    path, objectives = chain_directory / "second", (["loss", "size"], ["min", "min"])
    front = pareto_front(path, *objectives)
    assert front["config/x"].tolist() == [0.1, 0.5, 0.7, 0.9]
    assert [read_checkpoint(c)["loss"] for c in front["checkpoint"]] == front["loss"].tolist()
    assert hypervolume(path, [2, 1], *objectives) == pytest.approx(0.04 + 0.1 + 0.14 + 0.09)
    report = Report(path)
    assert report.tables["best"]["config/x"].item() == 0.1
    assert report.tables["progress"].iloc[-1].tolist() == [4, 1.1]


def test_extension_with_another_scope_keeps_inherited_and_evaluated_trials(chain_directory):
    search = KendoSearch.from_experiment(chain_directory / "second", scope="all")
    assert (-search.study.history["scores"][:, 0]).tolist() == [0, 0.1, 0.5, 0.9, 0.7]


def test_earlier_run_may_be_moved_or_deleted(chain_directory, tmp_path, get_warnings):
    moved_directory = chain_directory.rename(tmp_path / "moved")
    try:
        best = best_result(moved_directory / "second")
        assert best.checkpoint.path.startswith(str(moved_directory / "first"))
        assert not get_warnings()
        copy_path = shutil.copytree(moved_directory / "second", tmp_path / "alone/second")
        for scope in ("last", "last-5-avg"):
            best = best_result(copy_path, scope=scope, outcome_constraints=[])
            assert (best.config, best.metrics["loss"], best.checkpoint) == ({"x": 0.1}, 1.1, None)
        assert "has no checkpoint" in get_warnings()[0]
    finally:
        moved_directory.rename(chain_directory)


def test_runs_with_the_same_name_are_read_separately(tmp_path):
    search = KendoSearch(points_to_evaluate=make_points(0.2, 0.8))
    first = run_tuner(train, search, tmp_path, 2, SPACE, **OBJECTIVE)
    grid = {"x": tune.grid_search([0.4, 0.6])}
    second = run_experiment(None, tmp_path, "run", 1, config=grid, mode="max")
    assert best_result(first).config == {"x": 0.2}
    assert best_result(second).config == {"x": 0.6}
    assert best_result(tmp_path / "run", **OBJECTIVE).config == {"x": 0.4}
    assert not ExperimentReader(second).files.may_have_been_stopped
    # Only the first run saved a mode, in tuner.pkl.
    with pytest.raises(ValueError, match="pass metric and mode"):
        best_result(tmp_path / "run")


def test_repeats_under_another_searcher_are_one_observation(tmp_path):
    def train_repeat(config):
        markers = list(tmp_path.glob("started-*"))
        (tmp_path / f"started-{len(markers)}").touch()
        loss = [0.1, 0.9, 0.5, None, 0.2, 0.4, 0.0][len(markers)]
        if loss is None:
            raise RuntimeError("scripted crash")
        report_with_checkpoint({"loss": loss}, 1)

    search = OptunaSearch(points_to_evaluate=make_points(0.1, 0.2, 0.3))
    results = run_experiment(Repeater(search, 3, set_index=False), tmp_path, "run", 7, train_repeat)
    # The second group has the lowest mean. The third has only one of its three repeats.
    for source in (results, tmp_path / "run"):
        best = best_result(source, **OBJECTIVE)
        assert (best.config, best.estimate) == ({"x": 0.2}, pytest.approx(0.3))
        assert read_checkpoint(best.checkpoint)["loss"] == best.metrics["loss"]
    report = Report(results)
    assert "mean of 2 repeats" in report.answers["What is the best config?"]
    assert report.tables["errors"].to_numpy().tolist() == [["RuntimeError: scripted crash", 1]]
    from_trials = KendoSearch(SPACE, **OBJECTIVE)
    from_trials.add_evaluated_trials(results.trials)
    for warm_started in (KendoSearch.from_experiment(results), from_trials):
        assert len(warm_started.study.history) == 3
        assert warm_started.pareto_front()["loss"].item() == pytest.approx(0.3)
