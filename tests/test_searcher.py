"""KendoSearch's arguments, warm starts and hooks."""

import math

import numpy as np
import pytest
from ray import tune
from ray.tune.result import DEFAULT_METRIC

import kendo_tune
from kendo_tune import KendoSearch
from kendo_tune.searcher import SearchState
from tests.searcher_helpers import (
    UNIT_SQUARE,
    are_distinct,
    complete_trial,
    make_searcher,
    run_trials,
    suggest_trial,
)
from tests.trainables import evaluate_quadratic

TWO_OBJECTIVES = {"metric": ["a", "b"], "mode": ["min", "max"]}
ONE_POINT = [{"x": 0.5, "y": 0.5}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "maximise"}, "mode must be"),
        ({"metric": ["a", "b"], "mode": ["min", "obs"]}, "'obs'"),
        ({"metric": ["a", "b"]}, "one mode for each metric"),
        ({"metric": ["a", "a"], "mode": ["min", "max"]}, "twice"),
        ({"metric": list("abcdefg"), "mode": ["min"] * 7}, "7 objectives"),
        ({"metric": 3}, "metric must be"),
        ({"seed": 1.5}, "seed"),
        ({"scope": "first"}, "scope"),
        ({"goal": "win"}, "goal"),
        ({"preset": "fast"}, "preset"),
        ({"dispatch": "gpu"}, "dispatch"),
        ({"gpu_share": 2}, "gpu_share"),
        ({"time_attr": None}, "time_attr"),
        ({"constraints": ["x < 1"]}, "constraints must be a list of functions"),
        ({"outcome_constraints": ["ms = 3"]}, "'ms = 3'"),
        ({"outcome_constraints": ["ms < 3", "ms > 4"]}, "No value of 'ms'"),
        (TWO_OBJECTIVES | {"concentration": 0}, "concentration"),
        (TWO_OBJECTIVES | {"scalarisation": "sum"}, "scalarisation"),
        (TWO_OBJECTIVES | {"reference_point": [1]}, "reference_point"),
        (TWO_OBJECTIVES | {"points_to_evaluate": ONE_POINT, "evaluated_rewards": [1]}, "each of"),
        ({"points_to_evaluate": ONE_POINT[0]}, "list of config dicts"),
        ({"points_to_evaluate": [{"x": 2}]}, r"'x' must be in \[0, 1\]; got 2"),
        ({"points_to_evaluate": [{"z": 0}]}, "'z' is not in the space"),
        (
            {"points_to_evaluate": ONE_POINT, "constraints": [lambda c: c["x"] < 0.2]},
            "violates a constraint",
        ),
        ({"points_to_evaluate": ONE_POINT, "evaluated_rewards": [1, 2]}, "one entry for each"),
        ({"points_to_evaluate": ONE_POINT, "evaluated_rewards": ["good"]}, "must be numbers"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_searcher(**options)


def test_suggest_requires_a_space_and_a_metric():
    with pytest.raises(ValueError, match="needs a search space"):
        KendoSearch(metric="loss", mode="min").suggest("a")
    with pytest.raises(ValueError, match="needs a metric and a mode"):
        KendoSearch(UNIT_SQUARE).suggest("a")


def test_set_search_properties_fills_defaults_and_rejects_conflicts():
    search = KendoSearch()
    assert search.set_search_properties(None, "max", UNIT_SQUARE, num_samples=5)
    assert (search.metric, search.mode) == (DEFAULT_METRIC, "max")
    assert make_searcher().set_search_properties("loss", "min", {"constant": 1})
    assert not make_searcher().set_search_properties("loss", "min", {"z": tune.uniform(0, 1)})
    with pytest.raises(ValueError, match="'min' here and 'max' in Tune"):
        make_searcher().set_search_properties("loss", "max", UNIT_SQUARE)


def test_searcher_delegates_concurrency_and_is_not_detected_as_a_wrapper():
    assert make_searcher().set_max_concurrency(2) is False
    assert not hasattr(make_searcher(), "searcher")


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_each_preset_converges_and_reports_kernel_weights(preset):
    search = make_searcher(preset=preset)
    assert min(run_trials(search, evaluate_quadratic, 25)[1]) < 5e-3
    weights = search.kernel_weights()["loss"]
    additional_members = ["additive"] if preset == "default" else []
    assert list(weights) == ["rbf", "matern32", "matern52", *additional_members]
    assert sum(weights.values()) == pytest.approx(1)


def test_kernel_weights_does_not_change_later_suggestions():
    inspected = make_searcher()
    configs = []
    for _ in range(12):
        configs += run_trials(inspected, evaluate_quadratic, 1)[0]
        inspected.kernel_weights()
    assert configs == run_trials(make_searcher(), evaluate_quadratic, 12)[0]


def test_state_follows_configuration_and_restore(tmp_path):
    search = KendoSearch(UNIT_SQUARE, mode="min")
    assert search.study.settings.objectives.metrics == (DEFAULT_METRIC,)
    assert (search.state, search.metric) == (SearchState.CONFIGURING, None)
    assert search.set_search_properties("loss", None, UNIT_SQUARE)
    assert (search.state, search.metric) == (SearchState.ACTIVE, "loss")
    search.save(tmp_path / "state")
    with pytest.raises(FileNotFoundError):
        search.restore(tmp_path / "missing")
    assert search.state is SearchState.RESTORE_FAILED
    search.restore(tmp_path / "state")
    assert search.state is SearchState.ACTIVE


def test_failed_set_search_properties_keeps_the_buffered_inputs():
    search = KendoSearch(points_to_evaluate=[{"x": 1.5}])
    search.add_evaluated_point({"x": 0.5}, 1.0)
    with pytest.raises(ValueError, match="points_to_evaluate"):
        search.set_search_properties("other", "max", {"x": tune.uniform(0, 1)})
    assert search.state is SearchState.CONFIGURING
    assert search.set_search_properties("loss", "min", {"x": tune.uniform(0, 2)})
    assert search.pareto_front()["loss"].tolist() == [1.0]
    assert search.suggest("a") == {"x": 1.5}


def test_package_lists_and_resolves_every_export():
    assert set(kendo_tune.__all__) <= set(dir(kendo_tune))
    assert [getattr(kendo_tune, name).__name__ for name in kendo_tune.__all__] == kendo_tune.__all__
    assert not hasattr(kendo_tune, "BestResult")


def test_partial_initial_points_are_completed_within_constraints():
    constraints = [lambda config: config["x"] + config["y"] < 0.95]
    points = [{"x": 0.9}, {"x": 0.9}, {}, {"y": 0.1, "x": 0.2}]
    configs, _ = run_trials(
        make_searcher(points_to_evaluate=points, constraints=constraints), evaluate_quadratic, 4
    )
    assert [config["x"] for config in configs[:2]] == [0.9, 0.9]
    assert configs[3] == points[3]
    assert all(map(constraints[0], configs))
    assert are_distinct(configs)


@pytest.mark.parametrize("entry_point", ["constructor", "add_evaluated_point"])
def test_evaluated_points_train_the_model_and_are_not_suggested_again(entry_point):
    space = {"net": UNIT_SQUARE}
    evaluated = [{"net": {"x": x, "y": y}} for x, y in np.random.default_rng(0).random((20, 2))]
    values = [evaluate_quadratic(config["net"]) for config in evaluated]
    if entry_point == "constructor":
        search = KendoSearch(
            points_to_evaluate=evaluated, evaluated_rewards=np.array(values), seed=0
        )
    else:
        search = KendoSearch(seed=0)
        for config, value in zip(evaluated, values, strict=True):
            search.add_evaluated_point(config, value)
    search.set_search_properties("loss", "min", space)
    configs, new_values = run_trials(search, lambda config: evaluate_quadratic(config["net"]), 3)
    assert are_distinct(evaluated + configs)
    assert min(new_values) < min(values) / 4


def test_failed_pruned_and_out_of_range_points_are_not_pareto_optimal(get_warnings):
    search = make_searcher()
    search.add_evaluated_point({"x": 0.1, "y": 0.1}, 5.0)
    search.add_evaluated_point({"x": 0.2, "y": 0.1}, 1.0, error=True)
    search.add_evaluated_point({"x": 0.3, "y": 0.1}, 1.0, pruned=True, intermediate_values=[2, 1])
    search.add_evaluated_point({"x": 1.5, "y": 0.1}, 1.0)
    assert search.pareto_front()["loss"].tolist() == [5.0]
    assert "'x' must be in [0, 1]; got 1.5" in get_warnings()[0]


@pytest.mark.parametrize("space", [UNIT_SQUARE, None])
def test_rejected_point_leaves_the_searcher_usable(space):
    search = make_searcher(space, **TWO_OBJECTIVES)
    with pytest.raises(ValueError, match="each of"):
        search.add_evaluated_point(ONE_POINT[0], 1.0)
    search.add_evaluated_point(ONE_POINT[0], [1.0, 2.0])
    search.set_search_properties(None, None, UNIT_SQUARE)
    assert search.pareto_front()[["a", "b"]].to_numpy().tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("scope", "score"),
    [("last", 9), ("all", 1), ("best", 1), ("avg", 5), ("last-5-avg", 5.4), ("last-10-avg", 5)],
)
def test_scope_scores_a_trial_and_counts_each_report_once(scope, score):
    search = make_searcher(scope=scope)
    trial_id, _ = suggest_trial(search)
    reports = [{"loss": v, "training_iteration": i} for i, v in enumerate([3, 1, 5, 5, 7, 9], 1)]
    # A retry repeats steps 2 and 3, and a function's last report reaches both hooks.
    for report in reports[:3] + reports[1:]:
        search.on_trial_result(trial_id, report)
    search.on_trial_complete(trial_id, reports[-1])
    search.on_trial_complete(trial_id, error=True)
    assert search.pareto_front()["loss"].item() == pytest.approx(score)


@pytest.mark.parametrize("result", [{"eval/loss": 2.0}, {"eval": {"loss": 2.0}}])
def test_metric_with_a_slash_matches_nested_and_flat_results(result):
    search = make_searcher(metric="eval/loss")
    search.on_trial_complete(suggest_trial(search)[0], result)
    assert search.pareto_front()["eval/loss"].item() == 2


def test_search_ends_at_max_trials(monkeypatch, get_warnings):
    monkeypatch.setattr("kendo_tune.study.study.MAX_TRIALS", 4)
    assert len(run_trials(make_searcher(), evaluate_quadratic, 9)[0]) == 4
    assert "limit of 4 trials" in get_warnings()[0]


def test_search_improves_on_3000_evaluated_points():
    def compute_loss(config):
        return sum((value - 0.2) ** 2 for value in config.values())

    names = list("abcdef")
    evaluated = [
        dict(zip(names, row, strict=True)) for row in np.random.default_rng(0).random((3000, 6))
    ]
    values = list(map(compute_loss, evaluated))
    space = dict.fromkeys(names, UNIT_SQUARE["x"])
    search = make_searcher(space, points_to_evaluate=evaluated, evaluated_rewards=values)
    configs, new_values = run_trials(search, compute_loss, 40, workers=16)
    assert are_distinct(configs)
    assert min(new_values) < min(values) / 10


def test_256_pending_suggestions_are_distinct():
    search = make_searcher()
    run_trials(search, evaluate_quadratic, 10)
    assert are_distinct([suggest_trial(search)[1] for _ in range(256)])
    assert search.fallback_count == 0


@pytest.mark.parametrize("seed", range(16))
def test_searcher_tolerates_random_hook_sequences(seed, tmp_path):
    rng = np.random.default_rng(seed)

    def choose_option(options):
        return options[rng.integers(len(options))]

    def sample_result():
        edge_values = [math.nan, math.inf, -1e308, 0, None, "text", [1, 2]]
        report = {
            name: choose_option(edge_values) if rng.random() < 0.2 else rng.normal()
            for name in ("a", "b", "ms")
        }
        report["training_iteration"] = choose_option([0, 1, 1, 2, 3, 50, 1e12, math.nan])
        report["config"] = {"x": rng.random(), "y": choose_option([0.5, 7, "text"]), "kind": "p"}
        return {key: value for key, value in report.items() if rng.random() < 0.85}

    options = choose_option([TWO_OBJECTIVES, {"metric": "a"}]) | {
        "outcome_constraints": choose_option([(), ["ms < 0.5"]]),
        "scope": choose_option(["last", "all", "avg", "last-5-avg"]),
    }
    search = make_searcher(UNIT_SQUARE | {"kind": tune.choice(list("pqr"))}, seed, **options)
    trial_ids = ["unknown"]
    for step in range(150):
        hook, trial_id = rng.integers(9), choose_option([*trial_ids[-4:], f"unknown{step}"])
        if hook < 2:
            trial_ids.append(suggest_trial(search)[0])
        elif hook < 5:
            search.on_trial_result(trial_id, sample_result())
        elif hook < 8:
            search.on_trial_complete(
                trial_id,
                choose_option([sample_result(), sample_result(), None]),
                rng.random() < 0.2,
            )
        elif rng.random() < 0.3:
            search.save(tmp_path / "state")
            search = KendoSearch()
            search.restore(tmp_path / "state")
    assert set(suggest_trial(search)[1]) == {"x", "y", "kind"}
    assert search.fallback_count == 0
    assert np.isfinite(search.pareto_front()["a"]).all()
    complete_trial(search, *suggest_trial(search), lambda config: {"a": 0})
