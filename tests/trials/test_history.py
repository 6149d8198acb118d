"""End reasons, gaps, pauses and repeats in a study's history, without a Ray cluster."""

from math import inf, nan

import numpy as np
import pytest
from ray.tune.search import Repeater

from kendo_tune import KendoSearch
from kendo_tune.trials.end_reason import EndReason, Status
from kendo_tune.trials.objectives import SCOPES
from kendo_tune.trials.repeats import RepeatGroup
from kendo_tune.trials.warm_start import ExternalTrial
from tests.searcher_helpers import UNIT_SQUARE, make_searcher


def to_results(losses):
    return [{"loss": loss, "training_iteration": step} for step, loss in enumerate(losses, 1)]


def run_trial(study, losses, reason=None):
    """Report `losses` in a new trial, and end it if there is a `reason`. Return its row."""
    row = len(study.history)
    study.ask(str(row))
    for result in to_results(losses):
        study.report(str(row), result)
    if reason:
        study.tell(str(row), reason)
    return row


def get_losses(study):
    return (-study.history["scores"][:, 0]).tolist()


@pytest.mark.parametrize("scope", SCOPES)
def test_gaps_do_not_change_the_score(scope):
    study = make_searcher(scope=scope).study
    run_trial(study, [nan, 4, nan, nan, 1, inf, 2], EndReason.COMPLETED)
    run_trial(study, [4, 1, 2], EndReason.COMPLETED)
    assert get_losses(study)[0] == get_losses(study)[1] < inf
    assert study.history.valid_mask.all()


@pytest.mark.parametrize("scope", SCOPES)
def test_nan_at_a_repeated_step_is_a_gap(scope):
    study = make_searcher(scope=scope).study
    run_trial(study, [2, 2, 2])
    for result in to_results([2, nan, nan])[1:]:
        study.report("0", result)
    study.tell("0", EndReason.COMPLETED)
    assert get_losses(study) == [2]


@pytest.mark.parametrize(
    ("losses", "reason", "is_failed"),
    [
        ([1, nan, 1, nan], EndReason.COMPLETED, True),
        ([1, nan, 1, nan], EndReason.MAX_T, False),
        ([1, nan, 1, nan], EndReason.STOP_CRITERION, False),
        ([nan, nan, nan, 1, 1, nan], EndReason.MAX_T, True),
        ([nan, nan], EndReason.MAX_T, True),
        ([1, 1, nan, nan], EndReason.PRUNED, False),
        ([nan], EndReason.PRUNED, False),
        ([1, 1, nan], EndReason.INTERRUPTED, False),
        ([1, 1, *[nan] * 6], EndReason.PRUNED, True),
        ([1, inf], EndReason.PRUNED, True),
        ([1, 1, nan], EndReason.UNKNOWN, True),
    ],
)
def test_final_nan_is_divergence_unless_the_trial_was_stopped_in_a_gap(losses, reason, is_failed):
    study = make_searcher().study
    run_trial(study, losses, reason)
    assert study.history.failed_mask.tolist() == [is_failed]


def test_nan_run_is_divergence_only_if_clearly_longer_than_any_gap():
    study = make_searcher().study
    history = study.history
    assert not history.has_diverged(run_trial(study, [1, *[nan] * 20]))  # no interval is known
    run_trial(study, [1, nan, nan, nan, 1])
    assert history.has_diverged(0)
    row = run_trial(study, [nan] * 9)
    assert history.is_in_gap(row) and not history.has_diverged(row)


def test_curves_carry_the_last_finite_score_through_a_gap():
    study = make_searcher().study
    run_trial(study, [3, nan, inf, nan, 3, nan, nan, nan], EndReason.COMPLETED)
    history = study.history
    assert {history.get_curve_scores(level)[0, 0] for level in history.curve_levels} == {-3}


@pytest.mark.parametrize(
    ("reason", "loss", "scope", "is_valid"),
    [
        (EndReason.COMPLETED, 2, "last", True),
        (EndReason.MAX_T, 2, "last", True),
        (EndReason.PRUNED, 0, "last", False),
        (EndReason.SCHEDULER_STOP, 0, "last", False),
        (EndReason.INTERRUPTED, 0, "last", False),
        (EndReason.UNKNOWN, 0, "last", True),
        (EndReason.UNKNOWN, 1, "last", False),
        (EndReason.PRUNED, 0, "all", True),
        (EndReason.INTERRUPTED, 0, "all", True),
        (EndReason.CRASHED, 0, "all", False),
    ],
)
def test_validity_of_a_short_trial_depends_on_its_end_reason(reason, loss, scope, is_valid):
    study = make_searcher(scope=scope).study
    run_trial(study, [1] * 4, EndReason.COMPLETED)
    run_trial(study, [loss] * 2, reason)
    assert study.history.valid_mask.tolist() == [True, is_valid]


def test_without_a_controller_only_a_final_result_without_done_is_classified_by_length():
    search = make_searcher()
    run_trial(search.study, [1] * 4, EndReason.COMPLETED)
    for is_done in (True, False):
        row = run_trial(search.study, [0])
        search.on_trial_complete(str(row), {"loss": 0, "training_iteration": 2, "done": is_done})
    assert search.study.history.complete_mask.tolist() == [True, True, False]


def test_final_result_at_the_last_step_replaces_its_score():
    search = make_searcher(scope="avg")
    run_trial(search.study, [4, 9])
    search.on_trial_complete("0", {"loss": 2, "training_iteration": 2})
    assert get_losses(search.study) == [3]


def test_pause_and_recorded_reason_survive_a_repeated_result_and_a_restore(tmp_path):
    search = make_searcher(scope="avg")
    run_trial(search.study, [4, 2])
    search.study.pause_trial("0")
    search.study.record_end_reason("0", EndReason.MAX_T)
    search.on_trial_result("0", to_results([4, 2])[-1])
    search.save(tmp_path / "state")
    restored = KendoSearch()
    restored.restore(tmp_path / "state")
    assert restored.study.history["status"].tolist() == [Status.PAUSED]
    restored.on_trial_complete("0")
    assert restored.pareto_front()["loss"].tolist() == [3]
    search.on_trial_result("0", to_results([4, 2, 0])[-1])
    assert search.study.history["status"].tolist() == [Status.RUNNING]
    assert search.study.pending_reasons == {}


def test_group_restored_between_repeats_is_one_observation(tmp_path):
    search, group = make_searcher(), RepeatGroup("a", 3)
    config = search.suggest("a")
    search.study.add_repeat("a", group)
    search.study.tell("a", EndReason.COMPLETED, {"loss": 1})
    search.save(tmp_path / "state")
    search.restore(tmp_path / "state")
    study = search.study
    study.abandon_running_trials()
    assert not study.history.valid_mask.any()
    study.add_external_trials([ExternalTrial("b", config, [0], EndReason.CRASHED, group=group)])
    study.add_repeat("c", group)
    study.tell("c", EndReason.COMPLETED, {"loss": 5})
    assert search.pareto_front()["loss"].tolist() == [3]
    assert study.repeats.get_trial_ids("a") == ["a", "c"]


def test_repeater_without_a_controller_keeps_the_mean_if_the_last_repeat_crashes():
    repeater = Repeater(make_searcher(), 2)
    for trial_id in "ab":
        repeater.suggest(trial_id)
    repeater.on_trial_complete("a", {"loss": 1})
    repeater.on_trial_complete("b", error=True)
    assert repeater.searcher.pareto_front()["loss"].tolist() == [1]


@pytest.mark.parametrize(("upper_bound", "expected_x"), [(0.3, 0.2), (1, 0.9)])
def test_new_constraints_at_a_restore_apply_to_trials_and_queue(upper_bound, expected_x, tmp_path):
    search = make_searcher(constraints=[lambda c: c["x"] < 0.7], points_to_evaluate=[{"x": 0.6}])
    for x in (0.2, 0.5, 0.9, 1.5):
        search.add_evaluated_point({"x": x, "y": 0}, -x)
    search.save(tmp_path / "state")
    restored = KendoSearch(constraints=[lambda config: config["x"] < upper_bound])
    restored.restore(tmp_path / "state")
    assert restored.pareto_front()["config/x"].tolist() == [expected_x]
    assert (restored.suggest("a")["x"] == 0.6) == (upper_bound > 0.6)


def test_invalid_buffered_point_raises_once_and_keeps_the_others():
    search = KendoSearch()
    for value in (3, [1, 2], 2):
        search.add_evaluated_point({"x": np.sum(value) / 10, "y": 0}, value)
    with pytest.raises(ValueError, match=r"got \[1, 2\]"):
        search.set_search_properties("loss", "min", UNIT_SQUARE)
    assert search.set_search_properties("loss", "min", UNIT_SQUARE)
    assert get_losses(search.study) == [3, 2]
