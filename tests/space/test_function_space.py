"""Define-by-run functions and dicts of Optuna distributions as the search space."""

import numpy as np
import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from ray import tune

from kendo_tune import KendoSearch, Report, best_result
from kendo_tune.ray_adapter.domains import build_search_space
from kendo_tune.space.sampler import Sampler
from tests.saved_runs import copy_by_pickle, write_run
from tests.searcher_helpers import are_distinct, make_searcher, run_trials


def define_space(trial):
    if trial.suggest_categorical("kind", ["sgd", "adam"]) == "sgd":
        trial.suggest_float("lr", 1e-3, 1, log=True)
        if trial.suggest_float("momentum", 0, 1) > 0.5:
            trial.suggest_categorical("nesterov", [True, False])
    else:
        trial.suggest_float("lr", 1e-5, 1e-2, log=True)
    widths = [128]
    for layer in range(trial.suggest_int("depth", 1, 3)):
        widths.append(trial.suggest_int(f"width_{layer}", 8, widths[-1], step=8))
    trial.suggest_int("kernel", 1, 8, step=2)
    trial.suggest_categorical("batch", [64, 16, 32])
    return {"epochs": 3, "widths": widths[1:]}


def evaluate(config):
    loss = (np.log10(config["lr"]) + 1) ** 2 + (config.get("momentum", 0) - 0.8) ** 2
    return {"loss": loss, "size": sum(config["widths"])}


def assert_optuna_accepts(config):
    """`FixedTrial` warns about a value outside its distribution, and raises for a missing one."""
    trial = optuna.trial.FixedTrial(config)
    assert define_space(trial) | trial.params == config


@pytest.mark.filterwarnings("error:The value .* is out of the range", "ignore:The distribution")
def test_samples_are_valid_in_optuna_and_parse_back():
    space = build_search_space(define_space)
    sampler, rng = Sampler(space, (), 0), np.random.default_rng(0)
    points = sampler.sample_uniform(200, rng)
    points = np.concatenate([points, sampler.sample_local(points, 200, (0.01, 1), rng)])
    configs = [space.to_suggestion(point) for point in points]
    for config in configs:
        assert_optuna_accepts(config)
    assert {config["kernel"] for config in configs} == {1, 3, 5, 7}
    assert len(space.parameters) == len({key for config in configs for key in config}) - 2
    parsed_points, results = space.parse_configs(configs)
    np.testing.assert_array_equal(parsed_points, points)
    assert not any(r.errors or r.out_of_range or r.unexpected or r.replaced for r in results)


def test_slice_has_only_points_in_which_the_parameter_is_active():
    space = build_search_space(define_space)
    names = [parameter.name for parameter in space.parameters]
    unit = np.random.default_rng(0).random((32, len(names)))
    unit[:, names.index("momentum")] = 0.25
    points = space.encoding.build_slice(unit, np.full(len(names), np.nan), names.index("momentum"))
    assert {(c["kind"], c["momentum"]) for c in map(space.to_config, points)} == {("sgd", 0.25)}


def test_search_finds_the_optimum_in_a_branch():
    _, results = run_trials(make_searcher(define_space), evaluate, 30)
    assert min(result["loss"] for result in results) < 0.02


def test_constraints_read_returned_values_with_several_objectives():
    constraints = [lambda config: sum(config["widths"]) < 100]
    search = make_searcher(define_space, 0, ["loss", "size"], ["min"] * 2, constraints=constraints)
    _, results = run_trials(search, evaluate, 8, workers=2)
    assert max(result["size"] for result in results) < 100


def test_finite_function_is_exhausted_without_duplicates():
    def define_finite(trial):
        for layer in range(trial.suggest_int("net/depth", 1, 2)):
            trial.suggest_categorical(f"net/act_{layer}", [abs, None])
        return {"index": trial.number}

    configs, _ = run_trials(make_searcher(define_finite), lambda config: config["index"], 10)
    assert [config["index"] for config in configs] == list(range(6))
    assert are_distinct([config["net"] for config in configs])


def test_function_that_fails_on_a_bound_gets_a_value_just_inside():
    def define_inverse(trial):
        return {"inverse": 1 / trial.suggest_float("x", 0, 1)}

    config = make_searcher(define_inverse, points_to_evaluate=[{"x": 1e-6}]).suggest("a")
    assert config == build_search_space(define_inverse).to_suggestion(np.zeros(1))


def test_parameter_of_an_undiscovered_branch_is_sampled():
    def define_rare(trial):
        if trial.suggest_float("x", 0, 1) == 0.25:
            trial.suggest_int("rare", 3, 4)

    assert make_searcher(define_rare, points_to_evaluate=[{"x": 0.25}]).suggest("a")["rare"] > 2


def test_partial_points_select_a_branch_that_keeps_their_values():
    points = [{"nesterov": True, "width_1": 96}, {"lr": 1e-4}]
    configs, _ = run_trials(make_searcher(define_space, points_to_evaluate=points), evaluate, 2)
    assert [config | point for config, point in zip(configs, points, strict=True)] == configs


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.5}, r"'lr' must be in \[1e-05, 0.01\]"),
        ({"kernel": 2}, "in steps of 2"),
        ({"epochs": 4}, "returns epochs=3"),
        ({"decay": 0}, "'decay' is not in the space"),
    ],
)
def test_invalid_initial_point_raises(change, message):
    point = {"kind": "adam", "lr": 1e-3, "depth": 1, "width_0": 8, "kernel": 1, "batch": 16}
    with pytest.raises(ValueError, match=message):
        make_searcher(define_space, points_to_evaluate=[point | change])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda t: t.suggest_float("x", 0, 1), "must return None or a dict"),
        (lambda t: {"a": t.suggest_float("x", 0, 1, log=True)}, "positive if log=True"),
        (lambda t: {"a": t.suggest_int("x", 2, 1)}, "low <= high"),
        (lambda t: {"a": 1 / (t.suggest_int("n", 1, 500) - 77)}, r"{'n': 77}: ZeroDivision"),
        (
            lambda t: {"a": t.suggest_categorical("c", range(t.suggest_int("n", 1, 2)))},
            "'c' with different choices",
        ),
    ],
)
def test_invalid_function_raises_before_any_trial(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_searcher(function)


def test_param_space_may_hold_constants_but_no_domains():
    assert make_searcher(define_space).set_search_properties(None, None, {"data": "cifar"})
    assert not make_searcher(define_space).set_search_properties(None, None, {"x": tune.randn()})


def test_saved_run_is_restored_reported_and_extended(tmp_path):
    search = make_searcher(define_space)
    configs = write_run(tmp_path / "run", search, evaluate, 12)
    restored = KendoSearch()
    restored.restore_from_dir(str(tmp_path / "run"))
    assert copy_by_pickle(search).suggest("a") == restored.suggest("a") == search.suggest("a")
    assert best_result(tmp_path / "run").config in configs
    assert "momentum" in Report(tmp_path / "run").html()

    def define_wider(trial):
        trial.suggest_float("dropout", 0, 0.5)
        return define_space(trial)

    previous = {"dropout": 0.1}
    extended = KendoSearch.from_experiment(tmp_path / "run", define_wider, previous_values=previous)
    assert extended.study.history.valid_mask.sum() == 12


@pytest.mark.filterwarnings("ignore:The distribution")
def test_table_of_an_optuna_study_is_imported():
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    study.optimize(lambda trial: evaluate(define_space(trial) | trial.params)["loss"], 2)
    search = make_searcher(define_space)
    search.add_evaluated_trials(study.trials_dataframe())
    assert search.study.history.valid_mask.sum() == 2


def test_dict_of_distributions_has_optunas_values():
    distributions = {
        "lr": FloatDistribution(1e-4, 1, log=True),
        "net/kernel": IntDistribution(1, 7, step=2),
        "net": {"depth": IntDistribution(1, 3)},
        "rate": FloatDistribution(0.05, 0.25, step=0.1),
        "kind": CategoricalDistribution([None, "a"]),
    }
    search = copy_by_pickle(make_searcher(distributions))
    configs = [search.suggest(str(index)) for index in range(32)]
    nets = {(kernel, depth) for kernel in (1, 3, 5, 7) for depth in (1, 2, 3)}
    assert {(config["net"]["kernel"], config["net"]["depth"]) for config in configs} == nets
    assert {config["rate"] for config in configs} == {0.05, 0.15, 0.25}
    assert {config["kind"] for config in configs} == {None, "a"}
    assert 1e-3 < np.median([config["lr"] for config in configs]) < 1e-1
