"""Searches with several objectives."""

import math

import moocore
import numpy as np
import pytest
from ray import tune

from tests.searcher_helpers import (
    UNIT_SQUARE,
    make_searcher,
    run_trials,
)

TWO_OBJECTIVES = {"metric": ["a", "b"], "mode": ["min", "min"]}
GRID = [{"x": x, "y": 0} for x in np.linspace(0, 1, 2001)]


def evaluate_concave(config):
    return {"a": config["x"], "b": 1 - config["x"] ** 2 + 2 * config["y"]}


def evaluate_disconnected(config):
    x = config["x"]
    return {"a": x, "b": 1 - x + 0.2 * math.sin(6 * math.pi * x) + 2 * config["y"]}


def compute_hypervolume(results, reference=(1.1, 1.1)):
    return moocore.hypervolume([[r["a"], r["b"]] for r in results if r], ref=reference)


@pytest.mark.parametrize("objective", [evaluate_concave, evaluate_disconnected])
@pytest.mark.parametrize("workers", [1, 4])
def test_concave_and_disconnected_fronts_are_covered(objective, workers):
    hypervolumes = [
        compute_hypervolume(
            run_trials(make_searcher(seed=s, **TWO_OBJECTIVES), objective, 40, workers)[1]
        )
        for s in range(5)
    ]
    assert np.median(hypervolumes) > 0.93 * compute_hypervolume(map(objective, GRID))


def test_search_covers_front_when_one_objective_reaches_its_minimum():
    def evaluate_zdt2(config):
        x, *others = config.values()
        height = 1 + 9 * np.mean(others)
        return {"a": x, "b": height * (1 - (x / height) ** 2)}

    space = {name: tune.uniform(0, 1) for name in "vwxyz"}
    hypervolumes = [
        compute_hypervolume(
            run_trials(make_searcher(space, seed, **TWO_OBJECTIVES), evaluate_zdt2, 40)[1]
        )
        for seed in range(3)
    ]
    assert np.median(hypervolumes) > 0.37  # 0.11 at a = 0 alone; 0.54 for the true front


def test_reference_point_focuses_the_search():
    def compute_fraction_within_reference(**options):
        _, results = run_trials(make_searcher(**TWO_OBJECTIVES, **options), evaluate_concave, 35)
        return np.mean([result["a"] < 0.4 for result in results[15:]])

    assert (
        compute_fraction_within_reference(reference_point={"a": 0.4, "b": 1.1})
        > 0.8
        > compute_fraction_within_reference()
    )


@pytest.mark.parametrize("scalarisation", ["linear", "chebyshev"])
def test_paper_preset_approximates_the_pareto_front(scalarisation):
    search = make_searcher(
        **TWO_OBJECTIVES, preset="paper", scalarisation=scalarisation, concentration=2
    )
    run_trials(
        search, lambda c: {"a": (c["x"] - 0.2) ** 2 + c["y"], "b": (c["x"] - 0.8) ** 2 + c["y"]}, 25
    )
    assert search.hypervolume([0.4, 0.4]) > 0.1  # 0.138 for the true front
    assert set(search.kernel_weights()) == {"a", "b"}


def test_search_with_six_objectives_finds_many_pareto_optimal_trials():
    centres = np.random.default_rng(0).random((6, 2))
    names = list("abcdef")

    def compute_squared_distances(config):
        squares = np.square(centres - [config["x"], config["y"]]).sum(1)
        return dict(zip(names, squares, strict=True))

    search = make_searcher(metric=names, mode=["min"] * 6)
    run_trials(search, compute_squared_distances, 30)
    assert len(search.pareto_front()) > 20


def test_front_contains_only_valid_trials_and_hypervolume_matches_moocore():
    def evaluate_or_crash(config):
        if 0.4 < config["x"] < 0.5:
            raise RuntimeError("crash")
        return evaluate_concave(config) | {"b": -evaluate_concave(config)["b"], "ms": config["x"]}

    search = make_searcher(
        UNIT_SQUARE, metric=["a", "b"], mode=["min", "max"], outcome_constraints=["ms <= 0.8"]
    )
    _, results = run_trials(search, evaluate_or_crash, 40, workers=2)
    valid = np.array([[r["a"], -r["b"]] for r in results if r and r["ms"] <= 0.8])
    front = search.pareto_front()
    assert list(front) == ["trial_id", "a", "b", "ms", "config/x", "config/y"]
    assert front["a"].tolist() == sorted(moocore.filter_dominated(valid)[:, 0])
    assert search.hypervolume([1, -2]) == pytest.approx(moocore.hypervolume(valid, ref=[1, 2]))
    assert len(front) > 10
