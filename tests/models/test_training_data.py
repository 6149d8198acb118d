"""The datasets that are built from a history."""

import itertools

import numpy as np
import pytest
from ray import tune

from kendo_tune.models.presets import PRESETS
from kendo_tune.models.training_data import build_inputs, build_training_data
from tests.searcher_helpers import make_searcher, run_trials, suggest_trial
from tests.trainables import evaluate_quadratic


def test_choices_with_equal_options_share_a_trend():
    space = {f"layer{i}": tune.choice(list("abcdef")) for i in range(8)}

    def compute_loss(config):
        return sum(np.sqrt("cadbfe".index(option)) for option in config.values())

    losses = [min(run_trials(make_searcher(space, seed), compute_loss, 16)[1]) for seed in range(3)]
    assert np.median(losses) <= 2


@pytest.mark.parametrize(
    ("is_accrued", "extrapolate", "expected"),
    [
        (True, True, [0, 0, 0, 0]),
        (False, True, [0, 0, 0, 0]),
        (True, False, np.log([9, 9, 1, 3]) - np.log(27) / 2),
    ],
)
def test_accrued_cost_of_a_stopped_trial_is_extrapolated(is_accrued, extrapolate, expected):
    search = make_searcher(cost="price")
    for length in (9, 9, 1, 3):
        trial_id, _ = suggest_trial(search)
        for step in range(1, length + 1):
            price = 5 * step if is_accrued else 5
            hook = search.on_trial_complete if step == length else search.on_trial_result
            hook(trial_id, {"loss": 1 / step, "price": price, "training_iteration": step})
    preset = PRESETS["default"].override(extrapolate_accrued_cost=extrapolate)
    dataset = build_training_data(search.study.history, preset).datasets.cost
    assert dataset.y.tolist() == pytest.approx(expected)


def test_invalid_costs_are_excluded_and_extreme_costs_are_clipped():
    costs = itertools.cycle([0, -1, np.nan, np.inf, 1e-300, 1e300, None, "free", 2])
    search = make_searcher(cost="price")
    _, values = run_trials(
        search, lambda c: {"loss": evaluate_quadratic(c), "price": next(costs)}, 20
    )
    assert len(values) == 20
    history = search.study.history
    datasets = build_training_data(history, PRESETS["default"]).datasets
    expected_x = build_inputs(history.space, history["point"][[4, 5, 8, 13, 14, 17]])
    np.testing.assert_array_equal(datasets.cost.x, expected_x)
    assert datasets.cost.y.tolist() == [-5, 5, 0, -5, 5, 0]
    assert len(datasets.outcomes[0].y) == 20


@pytest.mark.parametrize(
    ("losses", "expected_noise"),
    [
        ([0.5] * 10 + [0.2, 0.9], [10] * 10 + [0, 0]),
        ([0.2, 0.9] + [0.5] * 10, [0, 0] + [10] * 10),
        ([0.5] * 10 + [0.6, 0.9], [0] * 12),
        ([0.5] * 10 + [0.2, 0.3], [0] * 12),
        ([0.5] * 9 + [0.2, 0.9], [0] * 11),
        ([0.5] * 10 + list(range(31)), [0] * 41),
        (list(range(20)), [0] * 20),
    ],
    ids=["first", "last", "best", "worst", "too few", "small fraction", "no ties"],
)
def test_only_a_dominant_intermediate_tie_gets_extra_noise(losses, expected_noise):
    configs = [{"x": x, "y": x} for x in np.linspace(0, 1, len(losses))]
    history = make_searcher(points_to_evaluate=configs, evaluated_rewards=losses).study.history
    dataset = build_training_data(history, PRESETS["default"]).datasets.outcomes[0]
    assert dataset.extra_noise.tolist() == expected_noise


def test_ties_from_an_irrelevant_parameter_get_no_extra_noise():
    configs = [{"x": x, "y": y / 10} for x in (0.1, 0.5, 0.9) for y in range(10)]
    losses = [config["x"] for config in configs]
    history = make_searcher(points_to_evaluate=configs, evaluated_rewards=losses).study.history
    assert (
        not build_training_data(history, PRESETS["default"]).datasets.outcomes[0].extra_noise.any()
    )
