"""Trust-region steps refine a smooth optimum, and are skipped where the local GP is unreliable."""

import numpy as np
import pytest

from kendo_tune.study import strategies
from tests.preset_helpers import use_modified_preset
from tests.searcher_helpers import are_distinct, make_searcher, run_trials


def evaluate_gaussian_well(config):
    x, y = config["x"] - 0.3, config["y"] - 0.6
    return 1 - np.exp(-8 * (x**2 + y**2 + x * y))


@pytest.fixture
def refined_points(monkeypatch):
    """The points that local refinement has proposed."""
    points, refine_incumbent = [], strategies.refine_incumbent

    def record_point(*arguments):
        point = refine_incumbent(*arguments)
        if point is not None:
            points.append(point)
        return point

    monkeypatch.setattr(strategies, "refine_incumbent", record_point)
    return points


def test_refinement_lowers_the_regret_of_a_smooth_objective():
    def compute_mean_log_regret(preset):
        searches = [make_searcher(seed=seed, preset=preset) for seed in range(6)]
        regrets = [min(run_trials(search, evaluate_gaussian_well, 24)[1]) for search in searches]
        return np.mean(np.log10(regrets))

    with use_modified_preset(refinement_interval=None) as preset:
        assert compute_mean_log_regret("default") < compute_mean_log_regret(preset) - 0.5


def test_refinement_stops_after_convergence(refined_points):
    search = make_searcher()
    run_trials(search, evaluate_gaussian_well, 60)
    step_count = len(refined_points)
    run_trials(search, evaluate_gaussian_well, 20)
    assert 0 < step_count == len(refined_points)


def test_refinement_skips_a_noisy_objective(refined_points):
    rng = np.random.default_rng(0)
    run_trials(make_searcher(), lambda c: evaluate_gaussian_well(c) + rng.normal(0, 0.1), 50)
    assert not refined_points


def test_refinement_satisfies_constraints_with_pending_trials(refined_points):
    search = make_searcher(constraints=[lambda config: config["x"] >= 0.35])
    configs, values = run_trials(search, evaluate_gaussian_well, 36, workers=3)
    assert refined_points and are_distinct(configs)
    assert min(config["x"] for config in configs) >= 0.35
    assert min(values) == pytest.approx(evaluate_gaussian_well({"x": 0.35, "y": 0.575}), abs=2e-3)


# At 0.27 the neighbours always include a penalty, so cross-validation rejects every local GP.
@pytest.mark.parametrize(("boundary", "expect_steps"), [(0.27, False), (0.2, True)])
def test_refinement_rejects_a_local_gp_distorted_by_a_penalty(
    refined_points, boundary, expect_steps
):
    def evaluate_with_penalty(config):
        return 1e50 if config["x"] < boundary else evaluate_gaussian_well(config)

    _, values = run_trials(make_searcher(), evaluate_with_penalty, 40)
    assert min(values) < 1e-3
    assert bool(refined_points) == expect_steps
    assert all(evaluate_gaussian_well({"x": x, "y": y}) < 0.01 for x, y in refined_points)
