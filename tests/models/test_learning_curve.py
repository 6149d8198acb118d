"""Learning from the curves of stopped trials, without Ray."""

import pickle

import numpy as np
import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from kendo_tune.models.learning_curve import LearningCurveModel
from kendo_tune.ray_adapter.internals import TuneContext
from tests.scheduler_harness import SchedulerHarness
from tests.searcher_helpers import UNIT_SQUARE, make_searcher, suggest_trial
from tests.trainables import evaluate_quadratic


def make_asha(**options):
    return ASHAScheduler(
        metric="loss", mode="min", **{"max_t": 27, "reduction_factor": 3} | options
    )


def test_final_scores_of_stopped_trials_are_predicted_without_bias(monkeypatch):
    def make_reports(config):
        return [{"loss": 0.1 + evaluate_quadratic(config) + 2 / step} for step in range(1, 28)]

    harness = SchedulerHarness(make_asha(), make_searcher())
    remaining_counts = iter(range(30, 0, -1))  # as under num_samples=30
    monkeypatch.setattr(TuneContext, "estimate_remaining_trials", lambda _: next(remaining_counts))
    lengths, final_losses = np.array(
        [
            (harness.run_trial(make_reports), make_reports(harness.last_trial.config)[-1]["loss"])
            for _ in range(30)
        ]
    ).T
    prediction = LearningCurveModel(harness.search.study.history).predict(0)
    predicted_losses = -prediction.value
    stopped = lengths < 27
    assert stopped.sum() > 10
    last_losses = -harness.search.study.history["scores"][:, 0]
    assert (
        abs(predicted_losses - final_losses)[stopped].mean()
        < 0.1 * abs(last_losses - final_losses)[stopped].mean()
    )
    assert (prediction.low < prediction.high)[stopped].all()
    assert harness.search.pareto_front()["loss"].item() < 0.1 + 2 / 27 + 1e-3


def test_crossing_curves_do_not_bias_the_search_towards_early_scores():
    def make_reports(config):
        early_loss = (config["x"] - 0.9) ** 2 + (config["y"] - 0.7) ** 2
        return [
            {"loss": 1 + evaluate_quadratic(config) * (1 - 1 / step) + (early_loss + 1) / step}
            for step in range(1, 28)
        ]

    def find_best_x(seed):
        harness = SchedulerHarness(make_asha(grace_period=3), make_searcher(seed=seed))
        for _ in range(40):
            harness.run_trial(make_reports)
        return harness.search.pareto_front()["config/x"].item()

    # The best x is 0.5 at the first rung, and 0.32 at the end.
    assert np.median(list(map(find_best_x, range(3)))) < 0.42


@pytest.mark.parametrize("returns", [True, False], ids=["function returns", "reports done"])
def test_epoch_count_hyperparameter_is_not_classified_as_early_stopping(returns):
    search = make_searcher(UNIT_SQUARE | {"epochs": tune.randint(1, 9)})
    for _ in range(15):
        trial_id, config = suggest_trial(search)
        reports = [
            {"loss": evaluate_quadratic(config) + step, "training_iteration": step}
            for step in range(1, config["epochs"] + 1)
        ]
        for report in reports if returns else reports[:-1]:
            search.on_trial_result(trial_id, report)
        search.on_trial_complete(trial_id, reports[-1] | ({} if returns else {"done": True}))
    assert search.study.history.complete_mask.all()
    assert search.pareto_front()["config/epochs"].item() == 1


def test_result_without_progress_stays_complete_when_other_trials_report_progress():
    search = make_searcher()
    (first, _), (second, _) = suggest_trial(search), suggest_trial(search)
    search.on_trial_complete(first, {"loss": 1})
    search.on_trial_result(second, {"loss": 0, "training_iteration": 1})
    assert search.pareto_front()["trial_id"].tolist() == [first]


def test_pickle_size_is_bounded_after_100_000_reports():
    search = make_searcher(scope="last-10-avg")
    trial_id, _ = suggest_trial(search)
    for step in range(1, 100_001):
        search.on_trial_result(trial_id, {"loss": 1 / step, "training_iteration": step})
    assert len(pickle.dumps(search)) < 100_000
