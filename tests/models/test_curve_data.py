"""Trial lengths and the datasets of the learning-curve model."""

import math

import numpy as np
import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from kendo_tune.gp.warping import fit_curve_warp
from kendo_tune.models.curve_data import build_curve_data
from kendo_tune.models.trial_length import fit_trial_length
from kendo_tune.trials.end_reason import EndReason
from tests.scheduler_harness import SchedulerHarness
from tests.searcher_helpers import UNIT_SQUARE, make_searcher

EPOCH_SPACE = UNIT_SQUARE | {"layers": tune.randint(1, 6), "epochs": tune.choice([1, 2, 3, 4])}


def build_history(curves, space=UNIT_SQUARE, configs=None, **options):
    """Record `(reports, end reason)` pairs; a reason of None leaves the trial running."""
    study = make_searcher(space, points_to_evaluate=configs or [{}] * len(curves), **options).study
    for index, (reports, reason) in enumerate(curves):
        study.ask(str(index))
        for step, report in enumerate(reports, 1):
            metrics = report if isinstance(report, dict) else {"loss": report}
            study.report(str(index), metrics | {"training_iteration": step})
        if reason is not None:
            study.tell(str(index), reason)
    return study.history


def predict_lengths(epochs_and_progress, max_t, finished_count):
    curves = [
        ([1.0] * progress, EndReason.COMPLETED if index < finished_count else None)
        for index, (_, progress) in enumerate(epochs_and_progress)
    ]
    configs = [{"epochs": epochs, "layers": 3} for epochs, _ in epochs_and_progress]
    history = build_history(curves, EPOCH_SPACE, configs)
    model = fit_trial_length(history, history.complete_mask, max_t)
    return model.predict_lengths(history["point"]).tolist()


@pytest.mark.parametrize(
    ("trials", "max_t", "finished_count", "expected"),
    [
        ([(1, 1), (3, 2)], 4, 0, [1, 3]),  # max_t is the parameter's upper bound
        ([(1, 2), (3, 2)], 4, 0, [4, 4]),  # but a trial has outrun its value
        ([(2, 10), (3, 1)], 20, 1, [10, 15]),  # five reports an epoch
        ([(2, 10), (1, 5), (4, 1)], None, 2, [10, 5, 20]),
        ([(2, 9), (1, 9), (4, 1)], 100, 2, [9, 9, 9]),  # max_t is never reached
        ([(2, 3), (1, 2)], None, 0, [6, 6]),  # provisional
    ],
)
def test_trial_length_is_inferred(trials, max_t, finished_count, expected):
    assert predict_lengths(trials, max_t, finished_count) == expected


@pytest.mark.parametrize("seed", range(5))
def test_curve_warp_is_increasing_and_resists_exploded_losses(seed):
    y = -np.random.default_rng(seed).lognormal(size=40)
    warped = fit_curve_warp(np.append(y, [-1e30, -1e8]))(np.sort(y))
    assert (np.diff(warped) > 0).all()
    assert np.corrcoef(warped, fit_curve_warp(y)(np.sort(y)))[0, 1] > 0.99


def test_diverged_trials_get_poor_final_scores():
    history = build_history(
        [
            ([3 - step / 4 for step in range(8)], EndReason.COMPLETED),
            ([0.5, 0.4, math.nan], EndReason.COMPLETED),
            ([math.nan], EndReason.COMPLETED),
        ]
    )
    dataset = build_curve_data(history, 8).datasets.outcomes[0]
    finals = {row: dataset.y[dataset.inputs.trial == row][-1] for row in range(3)}
    assert finals[0] > finals[1] >= finals[2] == dataset.y.min()


def test_constant_objective_and_accruing_cost_are_modelled_per_trial():
    curves = [
        ([{"loss": 1 / t + i, "size": i, "s": t * 2.0**i} for t in range(1, 1 + length)], None)
        for i, length in enumerate([27, 1, 3])
    ]
    history = build_history(curves, metric=["loss", "size"], mode=["min", "min"], cost="s")
    datasets = build_curve_data(history, 27).datasets
    assert datasets.outcomes[0].improves
    assert not datasets.outcomes[1].improves
    assert datasets.outcomes[1].inputs.trial.tolist() == [0, 1, 2]
    np.testing.assert_allclose(datasets.cost.y, np.log([0.5, 1, 2]))


def test_large_history_keeps_the_best_the_latest_and_the_deciding_trial():
    losses = np.random.default_rng(0).permutation(600)
    history = build_history([([float(loss)], EndReason.PRUNED) for loss in losses])
    data = build_curve_data(history, 27, required_row=int(losses.argmax()))
    assert len(data.datasets.outcomes[0].y) < 150
    assert {losses.argmin(), losses.argmax(), 599} <= set(data.rows)


def test_searcher_under_asha_avoids_the_extreme_learning_rates():
    def make_reports(config):
        distance = math.log10(config["lr"]) + 2.5
        floor = 2 + distance**2 / 4 + config["x"] / 10
        return [{"loss": floor + 2 / math.sqrt(step)} for step in range(1, 28)]

    learning_rates = []
    for seed in range(3):
        search = make_searcher(UNIT_SQUARE | {"lr": tune.loguniform(1e-5, 1)}, seed=seed)
        asha = ASHAScheduler(metric="loss", mode="min", max_t=27, reduction_factor=3)
        harness = SchedulerHarness(asha, search)
        for _ in range(30):
            harness.run_trial(make_reports)
            learning_rates.append(harness.last_trial.config["lr"])
        assert search.fallback_count == 0
        assert 1e-3 < search.pareto_front()["config/lr"].item() < 1e-2
    assert np.mean(abs(np.log10(learning_rates) + 2.5) > 2) <= 0.2


@pytest.mark.parametrize("offset", [0.0, 1000.0])
@pytest.mark.parametrize(("final_loss", "expected"), [(0.6931, True), (0.6, False)])
def test_best_score_is_a_plateau_until_training_beats_the_first_reports(
    final_loss, expected, offset
):
    first_losses = [0.9, 0.8, 1.2, 0.75, 0.85, *(0.6931 + 1e-6 * np.arange(6))]
    curves = [([offset + loss], EndReason.PRUNED) for loss in first_losses]
    curves.append(([offset + 0.7] * 8 + [offset + final_loss], EndReason.COMPLETED))
    assert build_curve_data(build_history(curves), 9).is_plateau == expected


def test_converged_search_is_no_plateau():
    curves = [([1 + 0.1 * index, 0.5, 0.3], EndReason.COMPLETED) for index in range(12)]
    assert not build_curve_data(build_history(curves), 3).is_plateau
