"""The `prior` argument, and normal domains as priors."""

import numpy as np
import pytest
import torch
from ray import tune

from kendo_tune import KendoScheduler, KendoSearch
from kendo_tune.models.training_data import build_inputs
from tests.saved_runs import copy_by_pickle, write_run
from tests.searcher_helpers import UNIT_SQUARE, are_distinct, make_searcher, run_trials
from tests.simulated_tune import EPOCHS, SimulatedTune
from tests.space.test_function_space import define_space
from tests.test_pickling import list_pickled_names
from tests.trainables import Norm

SPACE = {
    "lr": tune.loguniform(1e-6, 1),
    "decay": tune.loguniform(1e-6, 0.1),
    "width": tune.qrandint(16, 512, 16),
    "batch": tune.choice([16, 32, 64, 128]),
    "optimizer": tune.choice(
        [
            {"kind": "sgd", "eps": tune.uniform(0, 1), "momentum": tune.uniform(0, 1)},
            {"kind": "adam", "eps": tune.uniform(0, 1), "beta2": tune.uniform(0.9, 1)},
        ]
    ),
    "epochs": 3,
}
DEFAULT = {
    "lr": 3e-4,
    "decay": 1e-6,
    "width": 64,
    "batch": 32,
    "optimizer": {"kind": "adam", "eps": 0.5, "beta2": 0.95},
    "epochs": 3,
}
CUBE = {name: tune.uniform(0, 1) for name in "abcd"}


def suggest_configs(search, count):
    return [search.suggest(str(index)) for index in range(count)]


def compute_distance(config, centre=0.8):
    return sum((config[name] - centre) ** 2 for name in CUBE)


def test_prior_config_runs_first_and_fills_initial_points():
    points = [{"lr": 0.1}, DEFAULT, {"optimizer": {"kind": "sgd"}}, {"width": 64}]
    configs = suggest_configs(make_searcher(SPACE, prior=DEFAULT, points_to_evaluate=points), 4)
    assert configs[:2] == [DEFAULT, DEFAULT | {"lr": 0.1}]
    assert configs[2] | {"optimizer": DEFAULT["optimizer"]} == DEFAULT
    assert configs[2]["optimizer"]["kind"] == "sgd"
    assert are_distinct(configs)


def test_prior_config_is_not_repeated_after_a_warm_start():
    search = make_searcher(
        SPACE, prior=DEFAULT, points_to_evaluate=[DEFAULT], evaluated_rewards=[1]
    )
    assert search.suggest("a") != DEFAULT


def test_initial_design_is_drawn_from_the_prior():
    prior = {"lr": tune.loguniform(1e-3, 1e-1), "batch": tune.randint(30, 70), "width": 448}
    configs = suggest_configs(make_searcher(SPACE, prior=prior | {"optimizer/beta2": 0.99}), 3)
    assert configs[0]["lr"] == pytest.approx(1e-2)
    assert configs[0]["optimizer"]["beta2"] == 0.99
    assert all(1e-3 <= c["lr"] <= 1e-1 and c["batch"] in (32, 64) for c in configs)
    assert all(config["width"] > 256 for config in configs)
    assert np.ptp(np.log10([config["decay"] for config in configs])) > 2


def test_value_applies_to_every_branch_that_has_its_key():
    searches = [make_searcher(SPACE, seed, prior={"optimizer": {"eps": 0.25}}) for seed in range(8)]
    optimizers = [search.suggest("a")["optimizer"] for search in searches]
    assert {(o["kind"], o["eps"]) for o in optimizers} == {("sgd", 0.25), ("adam", 0.25)}


@pytest.mark.parametrize(
    ("entry", "expected"), [(0, 0), (1e-3, 1e-3), (tune.uniform(0.2, 0.8), 0.5)]
)
def test_choice_of_zero_and_a_log_range_takes_either(entry, expected):
    space = {"decay": tune.choice([0, tune.loguniform(1e-6, 1)])}
    assert make_searcher(space, prior={"decay": entry}).suggest("a") == {"decay": expected}


def test_design_leaves_a_prior_whose_results_are_all_equal():
    search = make_searcher(prior={"x": tune.uniform(0, 0.1)})
    configs, _ = run_trials(search, lambda config: 1, 25)
    assert 5 < sum(config["x"] > 0.1 for config in configs) < 16


def test_normal_domain_is_a_prior():
    search = make_searcher({name: tune.randn(2, 1) for name in CUBE})
    configs, _ = run_trials(search, lambda config: compute_distance(config, 2), 5)
    assert np.std([list(config.values()) for config in configs]) < 1.2  # 1.7 if uniform
    assert "prior" in search.kernel_weights()["loss"]


@pytest.mark.parametrize("centre", [0.8, 0.4, 0.1])
def test_evidence_overrules_the_prior(centre):
    search = make_searcher(CUBE, prior=dict.fromkeys(CUBE, centre))
    for values in np.random.default_rng(0).random((16, 4)):
        config = dict(zip(CUBE, values, strict=True))
        search.add_evaluated_point(config, compute_distance(config))
    ensemble = search.study.optimizer.fit_current_ensembles().outcomes[0]
    points = np.array([[0.8], [0.4], [0.1]]).repeat(4, 1)
    x = torch.from_numpy(build_inputs(search.study.space, points))
    assert ensemble.predict(x).marginal.mean.argsort().tolist() == [2, 1, 0]


def test_prior_member_outweighs_the_others_only_if_it_locates_a_narrow_optimum():
    def compute_weight(centre):
        search = make_searcher(CUBE, prior=dict.fromkeys(CUBE, centre))
        for values in np.random.default_rng(0).random((16, 4)):
            loss = np.minimum(abs(values - 0.7), 0.4).sum()
            search.add_evaluated_point(dict(zip(CUBE, values, strict=True)), loss)
        return search.kernel_weights()["loss"]["prior"]

    assert compute_weight(0.4) < 0.25 and compute_weight(0.7) > 0.5


def test_search_recovers_from_a_wrong_prior():
    search = make_searcher(CUBE, prior=dict.fromkeys(CUBE, 0.1))
    assert min(run_trials(search, compute_distance, 25)[1]) < 0.02


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_prior_with_constraints_and_several_objectives(preset):
    options = {"constraints": [lambda config: config["x"] > 0.25], "preset": preset}
    prior = {"x": tune.uniform(0, 0.3)}  # its centre violates the constraint
    search = make_searcher(metric=["a", "b"], mode=["min", "max"], prior=prior, **options)
    configs, _ = run_trials(search, lambda config: {"a": config["x"], "b": config["y"]}, 7)
    assert all(0.25 < config["x"] <= 0.3 for config in configs[:5])
    assert configs[-1]["x"] > 0.25


def test_prior_and_min_gain_with_the_scheduler(get_warnings):
    search = make_searcher(prior={"x": 0.3, "y": 0.6}, min_gain=10)
    run = SimulatedTune(search, KendoScheduler(EPOCHS), num_samples=200).run()
    assert run.trials[0].config == {"x": 0.3, "y": 0.6}
    assert len(run.trials) < 200 and not run.history.live_mask.any()
    assert "less than min_gain=10" in get_warnings()[0]


def test_prior_of_a_define_by_run_function():
    config = make_searcher(define_space, prior={"momentum": 0.9, "lr": 0.1}).suggest("a")
    assert (config["kind"], config["momentum"], config["lr"]) == ("sgd", 0.9, 0.1)
    with pytest.raises(ValueError, match="'lr' is outside the range that the define-by-run"):
        make_searcher(define_space, prior={"kind": "adam", "lr": 0.1})


def test_pickle_keeps_the_prior_until_tune_passes_the_space():
    space = UNIT_SQUARE | {"norm": tune.choice(list(Norm))}
    norm = list(Norm)[1]
    search = make_searcher(None, prior={"x": tune.uniform(0.25, 0.75), "norm": tune.choice([norm])})
    assert list_pickled_names(search) == {"kendo_tune.searcher.KendoSearch"}
    search = copy_by_pickle(search)
    search.set_search_properties(None, None, space)
    config = search.suggest("a")
    assert (config["x"], config["norm"]) == (0.5, norm)


def test_prior_is_restored_and_inherited(tmp_path):
    search, path = make_searcher(CUBE, prior={"a": 0.9, "b": tune.uniform(0.5, 1)}), tmp_path / "a"
    write_run(path, search, lambda config: {"loss": compute_distance(config)}, 7)
    restored = KendoSearch()
    restored.restore_from_dir(str(path))
    assert restored.suggest("a") == copy_by_pickle(search).suggest("a") == search.suggest("a")
    narrower = KendoSearch.from_experiment(path, CUBE | {"a": tune.uniform(0, 0.5)})
    assert list(narrower.study.optimizer.prior.marginals) == [1]
    assert not narrower.study.optimizer.queue
    assert KendoSearch.from_experiment(path, prior=None).study.optimizer.prior is None
    extended = KendoSearch.from_experiment(path, prior={"e": 0.25}, previous_values={"e": 0.5})
    extended.set_search_properties(None, None, CUBE | {"e": tune.uniform(0, 1)})
    assert extended.suggest("a")["e"] == 0.25


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({"decay": 0}, r"nearest bound, 1e-06, or search tune.choice\(\[0, tune.loguniform"),
        ({"lr": 2}, "nearest bound, 1, or widen"),
        ({"lr": tune.uniform(0.5, 2)}, "'lr' must be in"),
        ({"lr": tune.randn(5, 1)}, "'lr' must be in"),
        ({"lr": "high"}, "'lr' must be a number"),
        ({"lr": tune.choice([0.1, "high"])}, "'lr' must be a number"),
        ({"width": 100}, "multiple of 16; got 100. Use 96"),
        ({"batch": 24}, "none of the options of 'batch'"),
        ({"batch": tune.uniform(1, 2)}, "no value of 'batch'"),
        ({"optimizer": {"kind": "sgd", "beta2": 0.95}}, "none of the options of 'optimizer'"),
        ({"rate": 0.1}, "'rate' is not in the space"),
        ({"epochs": 4}, "'epochs' must equal the constant"),
        (DEFAULT | {"width": 512}, "violates a constraint"),
        ({"lr": tune.sample_from(lambda config: 1)}, "sample_from"),
        ({"lr": tune.grid_search([0.1])}, "grid_search"),
        ([DEFAULT], "must be a dict"),
    ],
)
def test_invalid_prior_raises_before_any_trial(prior, message):
    with pytest.raises((TypeError, ValueError), match=f"prior.*{message}"):
        make_searcher(SPACE, prior=prior, constraints=[lambda config: config["width"] < 500])


def test_learning_goal_rejects_a_prior():
    with pytest.raises(ValueError, match="does not use a prior"):
        make_searcher(prior={"x": 0.5}, goal="learn")
