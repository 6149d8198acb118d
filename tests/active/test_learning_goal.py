"""Active learning through `KendoSearch(goal="learn")`."""

import gpytorch
import numpy as np
import pandas as pd
import pytest
from ray import tune

from kendo_tune import KendoSearch, Report, best_result
from tests.searcher_helpers import UNIT_SQUARE, are_distinct, make_searcher, run_trials
from tests.trainables import evaluate_sinusoid, report_sinusoid
from tests.tune_helpers import run_tuner


@pytest.mark.parametrize("mode", [None, "min", "max"])
def test_search_predicts_in_metric_units_and_restores(mode, tmp_path):
    search = make_searcher(goal="learn", mode=mode)
    configs, _ = run_trials(search, evaluate_sinusoid, 20, workers=3)
    assert np.histogram([c["x"] for c in configs], 4, (0, 1))[0].min() >= 3
    grid = pd.DataFrame(np.random.default_rng(0).random((50, 2)), columns=["x", "y"])
    mean, std = search.predict(grid)
    assert abs(mean - evaluate_sinusoid(grid)).mean() < 2
    assert np.mean(abs(mean - evaluate_sinusoid(grid)) < 2 * std) > 0.9
    assert search.predict(grid.iloc[0].to_dict()) == pytest.approx((mean[0], std[0]))
    assert search.accuracy().r2 > 0.95
    search.save(tmp_path / "state")
    restored = KendoSearch()
    restored.restore(tmp_path / "state")
    assert run_trials(restored, evaluate_sinusoid, 2) == run_trials(search, evaluate_sinusoid, 2)
    with pytest.raises(ValueError, match="'y' is missing"):
        search.predict({"x": 0.5})


def test_search_learns_several_metrics_satisfies_constraints_and_avoids_crashes():
    def evaluate_config(config):
        if config["x"] > 0.8:
            raise RuntimeError("crash")
        return {"a": config["x"] + (config["act"] == "b"), "b": -3 * config["y"]}

    space, constraints = (
        UNIT_SQUARE | {"act": tune.choice(["a", "b"])},
        [lambda config: config["y"] < 0.7],
    )
    search = make_searcher(
        space, metric=["a", "b"], mode=None, goal="learn", constraints=constraints
    )
    configs, values = run_trials(search, evaluate_config, 30)
    assert all(map(constraints[0], configs)) and values[10:].count(None) <= 3
    config = {"x": 0.3, "y": 0.4, "act": "b"}
    assert [search.predict(config, m)[0] for m in "ab"] == pytest.approx([1.3, -1.2], abs=0.05)
    with pytest.raises(ValueError, match=r"metric must be one of \['a', 'b'\]"):
        search.predict(config)


def test_tuner_learns_with_gpytorch_kernel_in_ray_tasks(tmp_path, reserve_resources):
    reserve_resources({"GPU": 2})  # otherwise each job would start a GPU worker process
    kernels = ["matern52", gpytorch.kernels.RQKernel(ard_num_dims=2)]
    search = KendoSearch(metric="loss", goal="learn", kernels=kernels, dispatch="ray", seed=0)
    results = run_tuner(report_sinusoid, search, tmp_path, 14)
    assert are_distinct([result.config for result in results])
    assert search.fallback_count == 0 and search.dispatcher.worker_pids
    with pytest.raises(ValueError, match="pass mode"):
        best_result(results)
    with pytest.raises(ValueError, match="pass mode"):
        KendoSearch.from_experiment(results, goal="optimize")
    assert best_result(results, mode="min").metrics["loss"] < 450
    assert "best" not in Report(results).tables
    resumed = KendoSearch.from_experiment(results.experiment_path)
    assert list(resumed.kernel_weights()["loss"]) == ["matern52", "RQKernel"]
    assert resumed.predict({"x": 0.5, "y": 0.5})[0] == pytest.approx(
        evaluate_sinusoid({"x": 0.5, "y": 0.5}), abs=10
    )
