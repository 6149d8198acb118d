"""The expected gain of doubling a search, and `min_gain`."""

import math

import numpy as np
import pytest

from kendo_tune import KendoSearch
from kendo_tune.study.termination import describe_gain, estimate_doubling_gain
from tests.saved_runs import copy_by_pickle, write_run
from tests.searcher_helpers import make_searcher, run_trials

TWO_OBJECTIVES = {"metric": ["loss", "size"], "mode": ["min", "min"]}
MIN_TRIALS = 28  # for two parameters


def estimate_gain(values, **options):
    search = make_searcher(**options)
    for index, value in enumerate(values):
        search.add_evaluated_point({"x": index / len(values), "y": 0.5}, value)
    return estimate_doubling_gain(search.study.history, options.get("reference_point"))


def test_gain_is_in_the_metrics_units_for_either_mode():
    losses = 1 / np.arange(1, 41)
    gain = estimate_gain(losses)
    assert losses[-1] / 2 < gain < 2 * losses[-1]  # doubling gains losses[-1] / 2
    assert estimate_gain(5 - 100 * losses, mode="max") == pytest.approx(100 * gain)


def test_gain_vanishes_on_a_plateau_but_not_for_an_isolated_best_trial():
    assert estimate_gain([1e50, 3, 2] + [1] * 37) == 0
    assert estimate_gain([0] + [1] * 39) == 0.25


def test_gain_needs_enough_valid_trials():
    assert estimate_gain([1] * 7 + [math.nan] * 20) is None
    results = [{"loss": 1, "size": 1}] * 20 + [{"loss": 0, "size": 9}]
    assert estimate_gain(results, outcome_constraints=["size < 5"]) == 0
    assert estimate_gain(results, outcome_constraints=["size > 5"]) is None


def test_gain_of_several_objectives_is_a_share_of_the_hypervolume():
    values = np.random.default_rng(0).random((40, 2))
    gain = estimate_gain(values, **TWO_OBJECTIVES)
    assert 0 < gain < 1
    assert estimate_gain(values * [1e3, 1e-3], **TWO_OBJECTIVES) == pytest.approx(gain)
    assert estimate_gain(values, reference_point=[-1, -1], **TWO_OBJECTIVES) is None
    objectives = make_searcher(**TWO_OBJECTIVES).study.history.objectives
    assert describe_gain(0.008, objectives) == "0.8% of the hypervolume"


def test_converged_search_ends_and_logs_the_cause(get_warnings):
    search = make_searcher(min_gain=0.01)
    _, losses = run_trials(search, lambda c: (c["x"] - 0.3) ** 2 + (c["y"] - 0.6) ** 2, 50)
    assert MIN_TRIALS <= len(losses) < 50
    assert min(losses) < 0.01
    assert "in 'loss', less than min_gain=0.01" in get_warnings()[0]


def test_initial_points_run_before_the_search_ends():
    points = [{"x": x} for x in np.linspace(0, 1, MIN_TRIALS + 5)]
    search = make_searcher(min_gain=0.01, points_to_evaluate=points, **TWO_OBJECTIVES)
    configs, _ = run_trials(search, lambda config: {"loss": 1, "size": 1}, 50, workers=3)
    assert len(configs) == len(points)


def test_restored_search_ends_but_an_extension_runs_its_own_trials(tmp_path):
    search = make_searcher(min_gain=0.01)
    write_run(tmp_path / "run", search, lambda config: {"loss": 1, "size": 1}, MIN_TRIALS)
    restored = KendoSearch()
    restored.restore_from_dir(str(tmp_path / "run"))
    assert restored.suggest("a") == copy_by_pickle(search).suggest("a") == search.FINISHED
    extended = KendoSearch.from_experiment(tmp_path / "run")
    assert len(run_trials(extended, lambda config: 1, 50)[0]) == MIN_TRIALS
    other_metric = KendoSearch.from_experiment(tmp_path / "run", metric="size", mode="min")
    assert other_metric.study.settings.min_gain is None


@pytest.mark.parametrize(
    "options",
    [
        *({"min_gain": value} for value in (0, -1, math.nan, math.inf, "1%", True)),
        {"min_gain": 2} | TWO_OBJECTIVES,
        {"min_gain": 0.1, "goal": "learn"},
    ],
)
def test_invalid_min_gain_raises(options):
    with pytest.raises(ValueError, match="min_gain"):
        make_searcher(**options)
