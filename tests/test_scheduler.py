"""ParetoScheduler's decisions, without Ray."""

import math

import numpy as np
import pytest
from ray.tune.schedulers import ASHAScheduler

from kendo_tune import KendoSearch, ParetoScheduler
from kendo_tune.trials.end_reason import EndReason
from kendo_tune.trials.objectives import ObjectiveSpec
from kendo_tune.trials.successive_halving import should_promote
from tests.scheduler_harness import FakeTrial, SchedulerHarness
from tests.searcher_helpers import make_searcher

TWO_OBJECTIVES = {"metric": ["a", "b"], "mode": ["max", "max"]}


def repeat_report(steps=9, **metrics):
    return [metrics] * steps


def make_pareto_scheduler(**options):
    return ParetoScheduler(**{"max_t": 9, "reduction_factor": 3} | options)


def test_single_objective_decisions_match_asha():
    options = {"metric": "loss", "mode": "min", "max_t": 30, "reduction_factor": 3}
    pareto = SchedulerHarness(ParetoScheduler(**options))
    asha = SchedulerHarness(ASHAScheduler(**options))
    curves = [[{"loss": v} for v in row] for row in np.random.default_rng(0).random((200, 40))]
    lengths = list(map(pareto.run_trial, curves))
    assert lengths == list(map(asha.run_trial, curves))
    assert set(lengths) == {1, 3, 9, 27, 30}


def test_dominated_and_crowded_trials_stop_and_isolated_pareto_trials_continue():
    harness = SchedulerHarness(make_pareto_scheduler(**TWO_OBJECTIVES))
    for a in (0, 1, 0.1, 0.12, 0.14, 0.16):
        harness.run_trial(repeat_report(a=a, b=1 - a))
    assert harness.run_trial(repeat_report(a=0.05, b=0.5)) == 1
    assert harness.run_trial(repeat_report(a=0.001, b=0.999)) == 1
    assert harness.run_trial(repeat_report(a=0.6, b=0.4)) > 1
    assert harness.run_trial(repeat_report(a=2, b=-1)) == 9


def test_stopped_trials_are_excluded_from_crowding_distance():
    harness = SchedulerHarness(make_pareto_scheduler(**TWO_OBJECTIVES, max_t=2))
    lengths = [
        harness.run_trial(repeat_report(a=a, b=1 - a)) for a in (0, 1, *np.linspace(0.1, 0.101, 10))
    ]
    assert lengths[2] == 1
    assert 1 <= lengths[3:].count(2) <= 3


@pytest.mark.parametrize("objectives", [TWO_OBJECTIVES, {"metric": "a", "mode": "max"}])
@pytest.mark.parametrize("seed", range(5))
def test_infeasible_trials_never_displace_a_feasible_trial(objectives, seed):
    rng = np.random.default_rng(seed)
    spec = ObjectiveSpec.parse(**objectives, outcome_constraints=["ms <= 1"])
    for count in range(1, 40):
        feasible_scores = np.column_stack(
            [rng.random((count, spec.objective_count)), np.zeros(count)]
        )
        violations = rng.choice([-2, -3, -math.inf], count)
        all_scores = np.vstack(
            [feasible_scores, np.column_stack([1 + feasible_scores[:, :-1], violations])]
        )
        stopped_mask = np.append(False, rng.random(2 * count - 1) < 0.5)
        assert should_promote(all_scores, stopped_mask, spec, 3) >= should_promote(
            feasible_scores, stopped_mask[:count], spec, 3
        )
    harness = SchedulerHarness(make_pareto_scheduler(**objectives, outcome_constraints=["ms <= 1"]))
    harness.run_trial(repeat_report(a=0, b=0, ms=0))
    assert harness.run_trial(repeat_report(a=9, b=9, ms=2)) == 1


@pytest.mark.parametrize("value", [math.inf, -math.inf])
def test_infinite_metric_stops_a_trial_unless_the_whole_rung_is_infinite(value):
    harness = SchedulerHarness(make_pareto_scheduler(**TWO_OBJECTIVES))
    assert harness.run_trial([{"a": value, "b": 0}, *repeat_report(a=1, b=1)]) == 9
    assert harness.run_trial(repeat_report(a=1, b=1)) == 9
    assert harness.run_trial(repeat_report(a=value, b=5)) == 1


def test_gap_is_waited_out_and_longer_nan_run_is_stopped():
    def make_reports(nan_count, loss):
        return [*repeat_report(nan_count, loss=math.nan), *repeat_report(40, loss=loss)]

    harness = SchedulerHarness(make_pareto_scheduler(max_t=40), make_searcher())
    lengths = [
        harness.run_trial(make_reports(nan_count, loss))
        for nan_count, loss in [(0, 2), (4, 1), (4, 3), (40, 0)]
    ]
    assert lengths == [40, 40, 5, 13]
    reasons = [EndReason.MAX_T, EndReason.MAX_T, EndReason.PRUNED, EndReason.DIVERGED]
    assert harness.search.study.history["end_reason"].tolist() == reasons
    assert harness.search.study.history.failed_mask.tolist() == [False, False, False, True]


def test_missing_metrics_and_irregular_report_intervals():
    harness = SchedulerHarness(
        make_pareto_scheduler(**TWO_OBJECTIVES, time_attr="tokens", grace_period=100, max_t=900)
    )
    assert harness.run_trial([{"a": 5, "b": 5, "tokens": t} for t in (50, 120, 310, 950, 999)]) == 4
    assert harness.run_trial([{"tokens": 150}, {"a": 1}, {"a": 1, "b": 1, "tokens": 160}]) == 2
    # This trial skips the first rung, so it is compared at the second only.
    assert harness.run_trial([{"a": 9, "b": 9, "tokens": t} for t in (400, 401, 402, 900)]) == 4
    assert harness.run_trial([{"a": 6, "b": 6, "tokens": t} for t in (100, 300, 900)]) == 2


def test_retried_trial_is_evaluated_once_per_rung():
    harness = SchedulerHarness(make_pareto_scheduler(**TWO_OBJECTIVES))
    retried = FakeTrial("retried", None)
    harness.scheduler.on_trial_add(None, retried)
    report = {"a": 1, "b": 1, "training_iteration": 1}
    assert harness.scheduler.on_trial_result(None, retried, report) == "CONTINUE"
    harness.run_trial(repeat_report(a=2, b=2))
    harness.scheduler.on_trial_error(None, retried)
    harness.scheduler.on_trial_add(None, retried)
    assert harness.scheduler.on_trial_result(None, retried, report) == "CONTINUE"


def test_objectives_and_scope_default_to_those_of_the_searcher():
    search = make_searcher(
        metric="a", mode="max", scope="all", outcome_constraints=["ms < 1"], time_attr="epoch"
    )
    harness = SchedulerHarness(make_pareto_scheduler(grace_period=20, max_t=30), search)

    def make_reports(*values, ms=0):
        return [{"a": a, "ms": ms, "epoch": 10 * i} for i, a in enumerate(values, 1)]

    assert harness.run_trial(make_reports(1, 1, 1, 1)) == 3
    assert harness.run_trial(make_reports(2, 0, 0, 0)) == 3
    assert harness.run_trial(make_reports(5, 5, 5, 5, ms=1)) == 2
    assert search.pareto_front()["a"].tolist() == [2]


def test_rungs_are_saved_with_the_searcher(tmp_path):
    harness = SchedulerHarness(make_pareto_scheduler(), make_searcher(**TWO_OBJECTIVES))
    harness.run_trial(repeat_report(a=5, b=5))
    harness.search.save(tmp_path / "state")
    restored = KendoSearch()
    restored.restore(tmp_path / "state")
    assert (
        SchedulerHarness(make_pareto_scheduler(), restored).run_trial(repeat_report(a=1, b=1)) == 1
    )
    assert (
        SchedulerHarness(make_pareto_scheduler(), make_searcher(**TWO_OBJECTIVES)).run_trial(
            repeat_report(a=1, b=1)
        )
        == 9
    )


def test_brackets_let_some_trials_skip_the_first_rung():
    harness = SchedulerHarness(make_pareto_scheduler(metric="a", mode="max", brackets=2))
    lengths = [harness.run_trial(repeat_report(a=-i)) for i in range(300)]
    assert lengths.count(3) / 300 == pytest.approx(1 / (1 + math.e), abs=0.07)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_t": 0}, "max_t"),
        ({"grace_period": 200}, "grace_period"),
        ({"reduction_factor": 1}, "reduction_factor"),
        ({"brackets": 0.5}, "brackets must be a positive integer"),
        ({"mode": "up"}, "mode must be"),
        ({"metric": "a"}, "needs a metric and a mode"),
    ],
)
def test_invalid_arguments_are_named_in_the_error(options, message):
    with pytest.raises(ValueError, match=message):
        SchedulerHarness(ParetoScheduler(**options)).run_trial(repeat_report(a=1))


def test_objective_reported_after_max_t_is_recorded_and_predicted_at_rungs():
    def make_reports(config):
        accuracy = config["x"] - config["y"]
        return [*repeat_report(a=accuracy), {"a": accuracy, "b": -config["x"]}, {"a": 99}]

    harness = SchedulerHarness(make_pareto_scheduler(), make_searcher(**TWO_OBJECTIVES))
    assert max(harness.run_trial(make_reports) for _ in range(50)) == 10
    sizes = harness.search.pareto_front()["config/x"]
    assert sizes.min() < 0.2
    assert sizes.max() > 0.8
