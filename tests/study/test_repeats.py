"""`repeats`: rerun the configs whose rank is in doubt, and rank configs by their means."""

from collections import defaultdict

import numpy as np
import pytest
from ray import tune
from scipy import stats

from kendo_tune import KendoScheduler, KendoSearch, best_result, pareto_front
from kendo_tune.models.best_trial import estimate_best_trial
from tests.saved_runs import copy_by_pickle, write_run
from tests.searcher_helpers import UNIT_SQUARE, make_searcher, run_trials
from tests.simulated_tune import EPOCHS, SimulatedTune, Training

INDEX = "__trial_index__"


def compute_true_loss(config):
    return (config["x"] - 0.3) ** 2 + (config["y"] - 0.6) ** 2


def evaluate_config(config):
    rng = np.random.default_rng([int(1e9 * config["x"]), int(1e9 * config["y"]), config[INDEX]])
    return {"loss": rng.normal(compute_true_loss(config), 0.03), "size": config["x"]}


def group_indices(configs):
    indices = defaultdict(list)
    for config in configs:
        indices[config["x"], config["y"]].append(config[INDEX])
    return indices


def add_results(search, losses_by_x):
    for x, losses in losses_by_x.items():
        for loss in losses:
            search.add_evaluated_point({"x": x}, loss)
    return search.study.history


@pytest.mark.parametrize("workers", [1, 4])
def test_only_contenders_are_repeated_with_consecutive_indices(workers):
    configs, _ = run_trials(make_searcher(repeats=3), evaluate_config, 45, workers)
    groups = group_indices(configs).values()
    assert all(indices == [0, 1, 2][: len(indices)] for indices in groups)
    repeats = [config for config in configs if config[INDEX]]
    assert 3 <= len(repeats) <= 12
    assert max(map(compute_true_loss, repeats)) < 0.1


def test_exact_scores_are_repeated_only_to_detect_noise():
    search = make_searcher(repeats=5)
    configs, losses = run_trials(search, compute_true_loss, 35)
    assert sum(config[INDEX] > 0 for config in configs) == 2
    estimate = estimate_best_trial(search.study.history, np.arange(35))
    assert (estimate.score, estimate.interval) == (-min(losses), None)


def test_exhausted_space_repeats_close_configs_and_then_ends():
    space = {"x": tune.choice([0.29, 0.31, 1.0]), "y": 0.6}
    groups = group_indices(run_trials(make_searcher(space, repeats=4), evaluate_config, 20)[0])
    assert groups[1.0, 0.6] == [0]
    assert min(len(groups[0.29, 0.6]), len(groups[0.31, 0.6])) >= 2


def test_best_config_has_the_best_mean_and_not_the_luckiest_trial():
    search = make_searcher({"x": tune.uniform(0, 1)}, repeats=5)
    losses = {0.2: [0.0, 2.0, 2.2, 1.8, 2.0], 0.8: [1.1, 0.9, 1.0, 1.2, 0.8]}
    row, score, (low, high) = estimate_best_trial(add_results(search, losses), np.arange(10))
    assert row == 9
    assert score == pytest.approx(-1, abs=0.05)
    # Without a GP, the interval is near Student's, with the variance pooled over both configs.
    pooled_std = np.sqrt(np.mean([np.var(values, ddof=1) for values in losses.values()]))
    expected_width = 2 * stats.t.ppf(0.975, 8) * pooled_std / np.sqrt(5)
    assert high - low == pytest.approx(expected_width, rel=0.25)


def test_front_and_outcome_constraints_use_each_configs_mean():
    search = make_searcher(
        {"x": tune.uniform(0, 1)},
        metric=["a", "b"],
        mode=["min", "min"],
        outcome_constraints=["b <= 5"],
        repeats=2,
    )
    results = {0.1: [[0, 0], [8, 8]], 0.2: [[1, 4], [3, 2]], 0.3: [[0, 4], [0, 8]], 0.4: [[5, 1]]}
    add_results(search, results)
    assert search.pareto_front()[["config/x", "a", "b"]].to_numpy().tolist() == [
        [0.2, 2, 3],
        [0.4, 5, 1],
    ]
    assert search.hypervolume([6, 5]) == 4 * 2 + 1 * 2


def test_several_objectives_repeat_configs_near_the_front(tmp_path):
    search = make_searcher(metric=["loss", "size"], mode=["min", "min"], repeats=3)
    configs = write_run(tmp_path, search, evaluate_config, 36)
    assert sum(config[INDEX] > 0 for config in configs) > 2
    front = pareto_front(tmp_path)
    assert f"config/{INDEX}" not in front
    assert not front.duplicated(["config/x", "config/y"]).any()


def test_restore_and_from_experiment_continue_the_indices(tmp_path):
    search, restored = make_searcher(repeats=4), KendoSearch()
    configs = write_run(tmp_path, search, evaluate_config, 28)
    restored.restore(next(tmp_path.glob("searcher-state-*")))
    copies = [restored, copy_by_pickle(search)]
    expected = run_trials(search, evaluate_config, 6)
    assert [run_trials(copy, evaluate_config, 6) for copy in copies] == [expected] * 2
    configs += run_trials(KendoSearch.from_experiment(tmp_path), evaluate_config, 12)[0]
    assert any(config[INDEX] for config in configs[28:])
    assert all(indices == list(range(len(indices))) for indices in group_indices(configs).values())

    best = best_result(tmp_path)
    assert best.interval[0] < compute_true_loss(best.config) < best.interval[1]
    assert make_searcher(prior=best.config).suggest("first") | {INDEX: 0} == best.config | {
        INDEX: 0
    }


def test_scheduler_trains_repeats_to_the_end():
    def report_epoch(config, epoch):
        return {"loss": evaluate_config(config)["loss"] + 1 / epoch, "epoch": epoch}

    search = make_searcher(repeats=3)
    run = SimulatedTune(search, KendoScheduler(max_t=EPOCHS), Training(report_epoch), 70).run()
    repeats = [trial for trial in run.trials if trial.config[INDEX]]
    assert repeats
    assert all(len(trial.epochs) == EPOCHS for trial in repeats)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"repeats": value}, "a positive integer") for value in (0, 2.5, True, "3")),
        ({"repeats": 2, "goal": "learn"}, "does not use repeats"),
        ({"repeats": 2, "space": UNIT_SQUARE | {INDEX: tune.randint(0, 3)}}, "remove it"),
    ],
)
def test_invalid_repeats_raise_before_any_trial(options, message):
    with pytest.raises(ValueError, match=message):
        make_searcher(**options)
