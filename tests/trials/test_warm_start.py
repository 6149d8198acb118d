"""Every value of an initial or evaluated point is used or rejected."""

import pytest
import torch
from ray import tune

from kendo_tune import KendoSearch
from tests.searcher_helpers import UNIT_SQUARE, make_searcher, run_trials, suggest_trial


class Scaler:
    def __init__(self, factor):
        self.factor = factor


SPACE = {
    "opt": {"lr": tune.uniform(0, 1), "decay": tune.uniform(0, 1)},
    "seed": tune.sample_from(lambda config: 0),
    "criterion": torch.nn.L1Loss(),
    "scaler": Scaler(1),
    "output": tune.choice([Scaler(2), Scaler(3)]),
}


def test_initial_point_with_equal_objects_and_mixed_key_styles_is_suggested():
    point = {"opt": {"lr": 0.25}, "opt/decay": 0.5, "criterion": torch.nn.L1Loss()}
    point |= {"scaler": Scaler(1), "output": Scaler(3)}
    _, config = suggest_trial(make_searcher(SPACE, points_to_evaluate=[point]))
    assert config["opt"] == {"lr": 0.25, "decay": 0.5} and config["output"].factor == 3


@pytest.mark.parametrize(
    ("point", "message"),
    [
        ({"seed": 7}, "'seed' is computed by sample_from"),
        ({"criterion": torch.nn.MSELoss()}, "'criterion' must equal the constant"),
        ({"scaler": Scaler(5)}, "'scaler' has other attributes"),
        ({"output": Scaler(5)}, "matches several of the options of 'output'"),
        ({"opt": {"lr": 0.1}, "opt/momentum": 0.9}, "'opt/momentum' is not in the space"),
        ({"opt": {"lr": 0.1, "lr/min": 0.9}}, "'opt/lr/min' is not in the space"),
        ({"opt": {"lr": 0.95}}, "the config violates a constraint"),
    ],
)
def test_initial_value_that_a_trial_would_not_receive_raises(point, message):
    constraints = [lambda config: config["opt"]["lr"] < 0.9]
    with pytest.raises(ValueError, match=rf"points_to_evaluate\[1\] is invalid: .*{message}"):
        make_searcher(SPACE, points_to_evaluate=[{}, point], constraints=constraints)


def test_partial_point_keeps_its_values_after_all_completions_are_tried():
    space = {"depth": tune.randint(0, 50), "bias": tune.choice([True, False])}
    search = make_searcher(space, points_to_evaluate=[{"depth": 7}] * 3)
    configs, _ = run_trials(search, lambda config: 1.0, 3)
    assert [config["depth"] for config in configs] == [7] * 3
    assert configs[0]["bias"] != configs[1]["bias"]


def test_buffered_point_is_unaffected_by_later_changes_to_its_dict():
    search, config = KendoSearch(metric="loss", mode="min"), {"y": 0.5}
    for x in (0.1, 0.2):
        config["x"] = x
        search.add_evaluated_point(config, x)
    search.set_search_properties(None, None, UNIT_SQUARE)
    assert search.pareto_front()["config/x"].item() == 0.1
