"""`fidelity`: explore at low values of one parameter, and confirm at its upper bound."""

import logging
import math

import numpy as np
import pytest
from ray import tune

from kendo_tune import KendoScheduler, KendoSearch, best_result, hypervolume, pareto_front
from tests.saved_runs import copy_by_pickle, write_run
from tests.searcher_helpers import UNIT_SQUARE, make_searcher, run_trials
from tests.simulated_tune import EPOCHS, SimulatedTune, Training

SPACE = UNIT_SQUARE | {"width": tune.choice([16, 64, 256])}


def evaluate_config(config):
    """The best x moves from 0.7 at width 16 to 0.4 at width 256. Proxies have the lowest losses."""
    gap = math.log(256 / config["width"], 16)
    loss = (config["x"] - 0.4 - 0.3 * gap) ** 2 + (config["y"] - 0.8) ** 2 - gap
    return {"loss": loss, "size": config["x"] * config["width"], "time_total_s": config["width"]}


def make_fidelity_searcher(space=SPACE, **options):
    return make_searcher(space, fidelity="width", **options)


def list_widths(configs):
    return [config["width"] for config in configs]


def test_search_follows_a_moving_optimum_at_a_fraction_of_the_cost():
    configs, results = run_trials(make_fidelity_searcher(), evaluate_config, 24)
    widths = list_widths(configs)
    assert widths[0] == 256
    assert set(widths) == {16, 64, 256}
    hits = [i for i, result in enumerate(results) if widths[i] == 256 and result["loss"] < 1e-3]
    assert sum(widths[: hits[0] + 1]) < 8 * 256


def test_misleading_proxy_is_logged_once_and_costs_little(caplog):
    def evaluate_mirrored(config):
        loss = (config["x"] - 0.2) ** 2 + (config["y"] - 0.8) ** 2
        if config["width"] < 256:
            loss = math.sin(7 * config["x"]) - 3 * loss
        return {"loss": loss, "time_total_s": config["width"]}

    with caplog.at_level(logging.WARNING):
        configs, results = run_trials(make_fidelity_searcher(), evaluate_mirrored, 45)
    assert caplog.text.count("do not predict those at its upper bound") == 1
    widths = np.array(list_widths(configs))
    assert widths[widths < 256].sum() < widths.sum() / 3
    assert np.array([result["loss"] for result in results])[widths == 256].min() < 1e-3


def test_search_without_progress_spends_little_on_proxies():
    def evaluate_saturating(config):
        result = evaluate_config(config)
        return result | {
            "loss": max(result["loss"], 0.1) if config["width"] == 256 else result["loss"]
        }

    widths = np.array(list_widths(run_trials(make_fidelity_searcher(), evaluate_saturating, 30)[0]))
    assert widths[widths < 256].sum() < 0.25 * widths.sum()


@pytest.mark.parametrize("cost", [None, "flops"])
def test_cost_defaults_to_the_training_time(cost):
    search = make_fidelity_searcher(cost=cost)
    configs, _ = run_trials(search, lambda config: evaluate_config(config) | {"flops": 7}, 3)
    assert search.study.history["cost"].tolist() == ([7] * 3 if cost else list_widths(configs))


def define_space(trial):
    trial.suggest_int("width", 16, 256, step=16)
    trial.suggest_float("y", 0, 1)
    trial.suggest_float("x", 0, 1 if trial.suggest_categorical("wide", [True, False]) else 0.5)


@pytest.mark.parametrize(
    "space",
    [
        UNIT_SQUARE | {"width": tune.loguniform(2.5, 256)},
        UNIT_SQUARE | {"width": tune.randint(16, 257)},
        UNIT_SQUARE | {"width": tune.quniform(32, 256, 32)},
        UNIT_SQUARE | {"width": tune.choice([256, 20.5])},
        define_space,
    ],
)
def test_each_numeric_domain_has_its_upper_bound_as_the_target(space):
    search = make_fidelity_searcher(space)
    widths = np.array(list_widths(run_trials(search, evaluate_config, 12, workers=3)[0]))
    assert (widths < 256).sum() > 5
    assert widths[0] == widths.max() == 256
    assert (search.study.history.valid_mask == (widths == 256)).all()


def test_levels_satisfy_the_constraints_and_avoid_crashes():
    def evaluate_or_crash(config):
        if config["y"] < 0.4:
            raise RuntimeError
        return evaluate_config(config)

    space = UNIT_SQUARE | {"width": tune.randint(10, 257)}
    search = make_fidelity_searcher(space, constraints=[lambda config: config["width"] % 8 == 0])
    configs, results = run_trials(search, evaluate_or_crash, 22)
    assert {width % 8 for width in list_widths(configs)} == {0}
    assert len(set(list_widths(configs))) >= 3
    assert results[-10:].count(None) <= 1


def test_full_scale_trial_is_repeated_until_one_does_not_fail():
    search = make_fidelity_searcher()
    assert search.suggest("crashed")["width"] == 256
    search.on_trial_complete("crashed", error=True)
    assert list_widths([search.suggest("second"), search.suggest("third")]) == [256, 16]


def test_last_trials_of_a_budget_are_at_full_scale():
    search = make_fidelity_searcher()
    run_trials(search, evaluate_config, 3)
    configs = [search.study.ask(str(remaining), remaining) for remaining in (3, 2, 1)]
    assert list_widths(configs) == [16, 256, 256]


def test_prior_and_partial_points_run_at_full_scale():
    points = [{"x": 0.1}, {"x": 0.2, "width": 64}]
    search = make_fidelity_searcher(prior={"x": 0.4, "y": 0.8}, points_to_evaluate=points)
    configs, _ = run_trials(search, evaluate_config, 12)
    assert [(c["x"], c["width"]) for c in configs[:3]] == [(0.4, 256), (0.1, 256), (0.2, 64)]


def test_finite_space_ends_with_every_full_scale_config():
    space = SPACE | {"x": tune.choice([0.1, 0.4, 0.9]), "y": 0.8}
    configs, _ = run_trials(make_fidelity_searcher(space), evaluate_config, 20)
    assert sorted(c["x"] for c in configs if c["width"] == 256) == [0.1, 0.4, 0.9]


def test_only_full_scale_trials_are_results(tmp_path):
    search = make_fidelity_searcher(
        metric=["loss", "size"], mode=["min", "min"], outcome_constraints=["size <= 200"]
    )
    configs = write_run(tmp_path, search, evaluate_config, 20)
    assert search.fallback_count == 0
    assert min(list_widths(configs)) == 16
    for front in (pareto_front(tmp_path), search.pareto_front()):
        assert len(front) > 1
        assert set(front["config/width"]) == {256}
    assert hypervolume(tmp_path, [1, 200]) < 200  # a proxy alone would dominate twice as much
    assert best_result(tmp_path, "loss").config["width"] == 256


def test_best_result_names_the_proxies_if_nothing_else_ran(tmp_path):
    search = make_fidelity_searcher(points_to_evaluate=[{"width": 16}])
    write_run(tmp_path, search, evaluate_config, 1)
    with pytest.raises(ValueError, match="1 are below the upper bound of 'width'"):
        best_result(tmp_path)


def test_restored_search_makes_the_same_suggestions(tmp_path):
    search, restored = make_fidelity_searcher(), KendoSearch()
    run_trials(search, evaluate_config, 16)
    search.save(tmp_path / "state")
    restored.restore(tmp_path / "state")
    copies = [restored, copy_by_pickle(search)]
    expected = run_trials(search, evaluate_config, 3)
    assert [run_trials(copy, evaluate_config, 3) for copy in copies] == [expected] * 2


def test_from_experiment_adds_widens_and_removes_the_fidelity(tmp_path):
    def evaluate_at_64(config):
        return evaluate_config({"width": 64} | config)

    write_run(tmp_path / "fixed", make_searcher(), evaluate_at_64, 6)
    options = {"fidelity": "width", "previous_values": {"width": 64}}
    search = KendoSearch.from_experiment(tmp_path / "fixed", SPACE, **options)
    assert search.study.history.proxy_mask.all()
    assert search.study.history["cost"].tolist() == [64] * 6
    assert search.suggest("first")["width"] == 256

    write_run(tmp_path / "scaled", make_fidelity_searcher(), evaluate_config, 6)
    assert KendoSearch.from_experiment(tmp_path / "scaled").study.history.valid_mask.sum() == 1
    search = KendoSearch.from_experiment(tmp_path / "scaled", SPACE, fidelity=None)
    assert search.study.history.valid_mask.all()
    with pytest.raises(ValueError, match="fidelity='width' must be one of"):
        KendoSearch.from_experiment(tmp_path / "scaled", UNIT_SQUARE)


def test_scheduler_trains_proxies_to_the_end_and_selects_a_full_scale_trial():
    def report_epoch(config, epoch):
        result = evaluate_config(config)
        cost = epoch * config["width"]
        return {"loss": result["loss"] + 1 / epoch, "time_total_s": cost, "epoch": epoch}

    search = make_fidelity_searcher()
    run = SimulatedTune(search, KendoScheduler(max_t=EPOCHS), Training(report_epoch), 24).run()
    proxies = run.select_trials(run.history.proxy_mask)
    assert len(proxies) > 8
    assert all(len(trial.epochs) == EPOCHS for trial in proxies)
    best = run.get_best_trial()
    assert best.config["width"] == 256
    assert evaluate_config(best.config)["loss"] < 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fidelity": "depth"}, r"must be one of the space's parameters, \['x', 'y', 'width'\]"),
        ({"fidelity": ["width"]}, "the name of one parameter"),
        ({"space": SPACE | {"width": 64}}, "must be one of the space's parameters"),
        ({"space": SPACE | {"width": tune.choice(["s", "l"])}}, "a choice of numbers"),
        ({"space": SPACE | {"width": tune.choice([64])}}, "at least two values"),
        ({"space": SPACE | {"width": tune.randn()}}, "a bounded range"),
        (
            {
                "space": {"net": tune.choice([{"width": SPACE["width"]}, 0])},
                "fidelity": "net/width",
            },
            "it is conditional",
        ),
        ({"constraints": [lambda config: config["width"] < 99]}, "No config with width=256"),
        ({"goal": "learn"}, "does not use fidelity"),
    ],
)
def test_invalid_fidelity_raises_before_any_trial(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_searcher(**{"space": SPACE, "fidelity": "width"} | options)
