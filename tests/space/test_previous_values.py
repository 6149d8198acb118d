"""`from_experiment(previous_values=...)` extends a run with new parameters."""

import pytest
from ray import tune

from benchmarks.synthetic_experiment import write_experiment
from kendo_tune import KendoSearch
from kendo_tune.ray_adapter.domains import build_search_space
from kendo_tune.space.previous_values import complete_config, fill_previous_values
from tests.saved_runs import copy_by_pickle, write_run
from tests.searcher_helpers import UNIT_SQUARE, make_searcher

WIDER = UNIT_SQUARE | {"dropout": tune.uniform(0, 0.5)}
CONSTRAINTS = [lambda config: config["dropout"] < 0.3]
PREVIOUS = {"previous_values": {"dropout": 0.1}}


def evaluate(config):
    return {"loss": config["x"], "size": 1 - config["x"]}


def get_column(search, name):
    history = search.study.history
    assert history["in_search_space"].all()
    return [history.space.to_config(point)[name] for point in history["point"]]


@pytest.fixture
def run_path(tmp_path):
    search = make_searcher(metric=["loss", "size"], mode=["min", "min"])
    write_run(tmp_path / "run", search, evaluate, 4)
    return tmp_path / "run"


def test_earlier_trials_are_ranked_in_the_new_space(run_path, tmp_path, get_warnings):
    search = KendoSearch.from_experiment(run_path, WIDER, constraints=CONSTRAINTS, **PREVIOUS)
    assert search.pareto_front()["config/dropout"].tolist() == [0.1] * 4
    search.save(tmp_path / "state")
    restored = KendoSearch()
    restored.restore(tmp_path / "state")
    assert get_column(restored, "dropout") == [0.1] * 4
    assert get_warnings() == []


def test_values_survive_pickling_until_param_space_is_known(run_path):
    search = copy_by_pickle(
        KendoSearch.from_experiment(run_path, constraints=CONSTRAINTS, **PREVIOUS)
    )
    assert len(search.pareto_front()) == 4
    assert search.set_search_properties(None, None, WIDER)
    assert get_column(search, "dropout") == [0.1] * 4
    assert max(search.suggest(str(index))["dropout"] for index in range(4)) < 0.3


def test_run_of_another_searcher_keeps_the_values_that_its_trials_have(tmp_path, get_warnings):
    configs = [{"x": 0.1, "y": 0.2}, {"x": 0.3, "y": 0.4, "dropout": 0.4}]
    path = write_experiment(tmp_path / "run", configs, lambda config: [evaluate(config)])
    search = KendoSearch.from_experiment(path, WIDER, metric="loss", mode="min", **PREVIOUS)
    assert get_column(search, "dropout") == [0.1, 0.4]
    assert get_warnings() == []


def test_later_extension_fills_values_that_an_earlier_one_lacked(run_path):
    study = KendoSearch.from_experiment(run_path, WIDER).study
    assert not study.history.valid_mask.any()
    study.replace_space(study.space, {"dropout": 0.1})
    assert study.history.valid_mask.all()


def test_config_of_an_earlier_trial_is_completed_from_its_point():
    space = build_search_space(WIDER)
    point, _ = space.parse_config({"x": 0.5, "dropout": 0.1})
    assert complete_config({"x": 0.5, "seed": 1}, space, point) == {
        "x": 0.5,
        "seed": 1,
        "dropout": 0.1,
    }


def test_values_apply_only_to_active_parameters():
    adam = {"kind": "adam", "beta2": tune.uniform(0.9, 1)}
    sgd = {"kind": "sgd", "nesterov": tune.choice([True, False])}
    decay = tune.choice([None, {"gamma": tune.uniform(0, 1)}])
    space = build_search_space({"optimizer": tune.choice([adam, sgd]), "decay": decay})
    previous = {"optimizer": {"beta2": 0.95}, "optimizer/nesterov": False, "decay": {"gamma": 0.5}}
    configs = [{"optimizer": {"kind": "adam"}}, {"optimizer": {"kind": "sgd"}, "decay": None}]
    assert fill_previous_values(configs, space, previous) == [
        {"optimizer": {"kind": "adam", "beta2": 0.95}, "decay": {"gamma": 0.5}},
        {"optimizer": {"kind": "sgd", "nesterov": False}, "decay": None},
    ]


@pytest.mark.parametrize(
    ("previous_values", "message"),
    [
        ({"drop": 0.1}, "'drop' is not in the space"),
        ({"dropout": "low"}, "'dropout' must be a number"),
        ({"dropout": tune.uniform(0, 1)}, "'dropout' must be a number"),
        ({"norm": "group"}, "none of the options of 'norm'"),
        ({"epochs": 3}, "'epochs' is a constant"),
        ([0.1], "must be a config dict"),
    ],
)
def test_invalid_values_raise(run_path, previous_values, message):
    space = WIDER | {"norm": tune.choice(["batch", "layer"]), "epochs": 3}
    with pytest.raises((TypeError, ValueError), match=f"previous_values.*{message}"):
        KendoSearch.from_experiment(run_path, space, previous_values=previous_values)


def test_value_of_a_searched_parameter_is_ignored_with_a_warning(run_path, get_warnings):
    search = KendoSearch.from_experiment(run_path, UNIT_SQUARE, previous_values={"x": 0.5})
    assert 0.5 not in get_column(search, "x")
    assert "previous_values is not used for ['x']" in get_warnings()[0]
