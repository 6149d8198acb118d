"""Searches with more results than an exact GP on the driver can hold."""

import math

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch

from kendo_tune.execution import LocalExecutor, isolate_torch
from kendo_tune.models.best_trial import estimate_best_trial
from kendo_tune.models.presets import PRESETS, get_preset
from kendo_tune.models.summaries import MAX_STALE_RESULTS
from kendo_tune.models.summary_job import DRIVER_SIZE, select_job_size
from kendo_tune.models.surrogates import Surrogates
from kendo_tune.models.training_data import build_inputs
from tests.searcher_helpers import (
    UNIT_SQUARE,
    are_distinct,
    make_searcher,
    run_trials,
    suggest_trial,
)
from tests.test_execution import DeferredExecutor
from tests.trainables import evaluate_quadratic


def evaluate_metrics(config):
    """Return a noisy loss that is a function of `config`, so that runs can be compared."""
    noise = 0.2 * math.sin(1e4 * round(config["x"] + 2 * config["y"], 4))
    return {"loss": evaluate_quadratic(config) + noise, "price": 1 + config["x"]}


def make_table(count, seed=0):
    frame = pd.DataFrame(np.random.default_rng(seed).random((count, 2)), columns=list(UNIT_SQUARE))
    return frame.join(pd.DataFrame(map(evaluate_metrics, frame.to_dict("records"))))


def make_large_search(count=300, **options):
    search = make_searcher(**options)
    search.add_evaluated_trials(make_table(count))
    return search


def update_models(search, surrogates=None, *, blocking=True):
    with isolate_torch():
        return (surrogates or search.study.optimizer.surrogates).update_models(blocking=blocking)


def predict_losses(search, models, points):
    x = torch.from_numpy(build_inputs(search.study.space, np.array(points)))
    return -models.data.warps[0].inverse(
        models.ensembles.outcomes[0].predict(x).marginal.mean.numpy()
    )


LARGE_SEARCH_OPTIONS = {
    "default": {},
    "multi-objective": {"metric": ["loss", "price"], "mode": ["min", "min"]},
    "outcome constraint": {"outcome_constraints": ["price <= 1.2"], "cost": "price"},
    "constraint": {"constraints": [lambda config: config["x"] < 0.9]},
    "related": {"related": [make_table(30, seed=1)]},
    "kernel": {"kernels": [gpytorch.kernels.RQKernel(ard_num_dims=2), "rbf"]},
}


@pytest.mark.parametrize(
    ("count", "options", "is_summarised"),
    [(192, {}, False), (193, {}, True), (193, {"preset": "paper"}, False)],
)
def test_summaries_start_above_192_results(count, options, is_summarised):
    models = update_models(make_large_search(count, **options))
    assert (models.summary is not None) == is_summarised


def test_summary_is_more_accurate_than_the_subsample():
    search, points = make_large_search(1500), np.random.default_rng(1).random((200, 2))
    preset = PRESETS["default"].override(use_summaries=False)
    subsampled = Surrogates(search.study.history, preset, LocalExecutor(), [])
    expected = [evaluate_quadratic({"x": x, "y": y}) for x, y in points]
    errors = [
        np.abs(predict_losses(search, update_models(search, surrogates), points) - expected).mean()
        for surrogates in (None, subsampled)
    ]
    assert errors[0] < errors[1] / 3


def test_noisy_trials_are_ranked_by_posterior_mean():
    search = make_large_search(1000)
    rows = update_models(search).data.ranked_rows
    history = search.study.history
    true_losses = np.array([evaluate_quadratic({"x": x, "y": y}) for x, y in history["point"]])
    observed_best_rows = np.argsort(-history["scores"][:, 0])[:10]
    assert true_losses[rows[:10]].mean() < true_losses[observed_best_rows].mean()
    assert sorted(rows) == list(range(1000))


def test_best_trial_estimate_of_a_large_history_is_not_optimistic():
    history = make_large_search(2000).study.history
    estimate = estimate_best_trial(history, np.arange(2000))
    true_loss = evaluate_quadratic(history.space.to_config(history["point"][estimate.row]))
    assert true_loss < 0.005
    assert estimate.interval[0] < -true_loss < estimate.interval[1]


def test_recent_results_change_the_prediction_without_a_new_summary():
    search = make_large_search()
    before = update_models(search)
    for index in range(10):
        search.add_evaluated_point({"x": 0.9, "y": 0.1 + index / 1000}, 0.0)
    after = update_models(search)
    assert after.summary is before.summary
    losses = [predict_losses(search, models, [[0.9, 0.1]])[0] for models in (before, after)]
    assert losses[1] < losses[0] - 0.05


@pytest.mark.parametrize(("loss", "is_refreshed"), [(1e100, False), (-1e3, True)])
def test_extreme_recent_result_is_clipped_or_summarised_at_once(loss, is_refreshed):
    search = make_large_search()
    before = update_models(search)
    search.add_evaluated_point({"x": 0.9, "y": 0.1}, loss)
    after = update_models(search)
    assert (after.summary is not before.summary) == is_refreshed
    assert after.data.datasets.outcomes[0].y.abs().max() < 20


@pytest.mark.parametrize("name", LARGE_SEARCH_OPTIONS)
def test_restored_search_continues_exactly(name, tmp_path):
    search = make_large_search(200, **LARGE_SEARCH_OPTIONS[name])
    run_trials(search, evaluate_metrics, 18)
    search.save(tmp_path / "state")
    restored = make_searcher(**LARGE_SEARCH_OPTIONS[name])
    restored.restore(tmp_path / "state")
    expected, _ = run_trials(search, evaluate_metrics, 8)
    assert run_trials(restored, evaluate_metrics, 8)[0] == expected
    assert are_distinct(expected)
    assert restored.study.optimizer.surrogates.state.summary.job_index == 1


def test_concurrent_search_with_crashes_and_partial_results_summarises_its_results():
    def evaluate_or_crash(config):
        if config["x"] > 0.95:
            raise RuntimeError("out of memory")
        return evaluate_metrics(config)

    search = make_large_search(200)
    search.on_trial_complete(suggest_trial(search)[0], error=True)
    trial_id, config = suggest_trial(search)
    search.on_trial_result(trial_id, evaluate_metrics(config) | {"training_iteration": 1})
    configs, _ = run_trials(search, evaluate_or_crash, 40, workers=8)
    progress = update_models(search).summary.progress
    assert are_distinct(configs)
    assert np.isnan(progress[200:202]).all()
    assert np.isfinite(progress).sum() > 220


def test_summary_ignores_the_default_dtype_and_device():
    expected = run_trials(make_large_search(), evaluate_metrics, 2)
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"), torch.inference_mode():
            assert run_trials(make_large_search(), evaluate_metrics, 2) == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_summary_of_other_kernels_is_replaced():
    search = make_large_search()
    update_models(search)
    preset = get_preset("optimize", "default", ["rbf", gpytorch.kernels.RQKernel()])
    surrogates = Surrogates(search.study.history, preset, LocalExecutor(), [])
    surrogates.restore_state(search.study.optimizer.surrogates.state)
    members = update_models(search, surrogates).summary.outcomes[0].members
    assert list(members) == ["rbf", "RQKernel"]


def test_pending_task_is_awaited_until_the_summary_is_stale():
    search, executor = make_large_search(), DeferredExecutor()
    surrogates = Surrogates(search.study.history, PRESETS["default"], executor, [])

    def count_summarised_rows(added_count):
        for row in make_table(added_count, seed=added_count).to_dict("records"):
            search.add_evaluated_point({"x": row["x"], "y": row["y"]}, row["loss"])
        summary = update_models(search, surrogates, blocking=False).summary
        return len(summary.progress) if summary else 0

    assert count_summarised_rows(1) == 0  # the subsample is used until the first task ends
    executor.is_done = True
    assert count_summarised_rows(2) == 301
    executor.is_done = False
    assert count_summarised_rows(MAX_STALE_RESULTS - 2) == 301
    assert count_summarised_rows(3) == 304 + MAX_STALE_RESULTS
    executor.is_done = True  # the older task's result is discarded
    assert count_summarised_rows(4) == 304 + MAX_STALE_RESULTS


@pytest.mark.parametrize(
    ("budget", "max_block_size", "expected_block_size"),
    [(3000, 20_000, 10_000), (2999, 20_000, 5000), (3000, 2048, 2000), (30, 20_000, 1000)],
)
def test_job_size_is_the_largest_within_budget(budget, max_block_size, expected_block_size):
    size = select_job_size([10_000] * 3, budget, 1000, max_block_size)
    assert size.block_size == expected_block_size
    assert size.fit_count >= 10_000


def test_job_without_budget_has_the_driver_size():
    assert select_job_size([10_000] * 3, 0.0, 1000, 20_000) == DRIVER_SIZE
