"""End reasons and reports, read from experiment directories that no KendoSearch wrote."""

import json
import math
from pathlib import Path

import pytest
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.search import ConcurrencyLimiter
from ray.tune.stopper import NoopStopper, TimeoutStopper
from ray.tune.utils.serialization import TuneFunctionEncoder

from benchmarks.synthetic_experiment import write_experiment
from kendo_tune import Report, best_result, pareto_front
from kendo_tune.ray_adapter.experiment import ExperimentReader
from kendo_tune.ray_adapter.internals import set_end_reason
from kendo_tune.ray_adapter.recovery import reconcile_trials
from kendo_tune.ray_adapter.trial_logs import read_reports
from kendo_tune.trials.end_reason import EndReason
from kendo_tune.trials.repeats import RepeatGroup
from tests.searcher_helpers import make_searcher

OBJECTIVE = {"metric": "loss", "mode": "min"}


def write_curves(tmp_path, curves):
    """Write one returned trial per list of losses; `config["index"]` identifies it."""
    configs = [{"index": index} for index in range(len(curves))]
    path = write_experiment(
        tmp_path / "run", configs, lambda config: [{"loss": v} for v in curves[config["index"]]]
    )
    analysis = ExperimentReader(path).analysis
    return analysis, analysis.trials


def rewrite_log(trial, transform):
    path = Path(trial.storage.trial_fs_path, "result.json")
    reports = transform([json.loads(line) for line in path.read_text().splitlines()])
    path.write_text("".join(json.dumps(report) + "\n" for report in reports))


def log_as_stopped(trial):
    """Set `done` in the log, as Tune does for `done=True`, a Stopper and a scheduler alike."""
    rewrite_log(trial, lambda reports: [*reports[:-1], reports[-1] | {"done": True}])


@pytest.mark.parametrize(("recorded_reason", "expected_index"), [(None, 2), (EndReason.PRUNED, 0)])
def test_short_trial_that_beats_full_ones_is_excluded_only_by_a_recorded_cut(
    tmp_path, recorded_reason, expected_index
):
    analysis, trials = write_curves(tmp_path, [[5, 4, 3], [4], [2, 1]])
    for trial in trials[1:]:
        log_as_stopped(trial)
        if recorded_reason:
            set_end_reason(trial, recorded_reason)
    assert best_result(analysis, **OBJECTIVE).config["index"] == expected_index
    assert best_result(analysis, scope="all", **OBJECTIVE).config["index"] == 2


def test_front_keeps_non_dominated_trials_with_an_unknown_end_reason(tmp_path):
    configs = [{"a": 2, "b": 2, "steps": 3}, {"a": 1, "b": 3, "steps": 1}]
    configs.append({"a": 3, "b": 3, "steps": 1})
    path = write_experiment(tmp_path / "run", configs, lambda c: [c] * c["steps"])
    for trial in ExperimentReader(path).trials.values():
        log_as_stopped(trial)
    assert pareto_front(path, ["a", "b"], ["min", "min"])["a"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("stopper", "expected_index"),
    [(NoopStopper(), 1), (TimeoutStopper(3600), 1), (TimeoutStopper(0), 0)],
)
def test_trial_without_done_is_interrupted_only_if_the_run_was_stopped(
    tmp_path, stopper, expected_index
):
    analysis, trials = write_curves(tmp_path, [[5, 4, 3], [2, 1]])
    trials[1].last_result["done"] = False
    [snapshot_path] = (tmp_path / "run").glob("experiment_state-*")
    runner_data = {"_stopper": stopper, "_fail_fast": False, "_should_stop_experiment": False}
    snapshot = json.loads(snapshot_path.read_text()) | {"runner_data": runner_data}
    snapshot_path.write_text(json.dumps(snapshot, cls=TuneFunctionEncoder))
    assert best_result(analysis, **OBJECTIVE).config["index"] == expected_index


@pytest.mark.parametrize("scope", ["last", "avg", "last-5-avg"])
def test_nan_between_finite_reports_is_a_gap_and_a_final_nan_is_divergence(tmp_path, scope):
    curves = [[3, 3, 3, 3], [math.nan, 2, math.nan, 2], [1, 1, 1, math.nan]]
    analysis, _ = write_curves(tmp_path, curves)
    assert best_result(analysis, scope=scope, **OBJECTIVE).estimate == 2
    answers = Report(analysis, scope=scope, **OBJECTIVE).answers
    assert answers["Where do trials crash?"].startswith("1 of 3 trials failed")


@pytest.mark.parametrize("logged_indices", [[0, 3], [0, 0, 2, 3], []])
def test_best_report_survives_lost_and_repeated_log_lines(tmp_path, logged_indices):
    losses = [5, 1, 9, 4]
    analysis, trials = write_curves(tmp_path, [[3, 3, 3, 3], losses])
    trials[1].run_metadata.metric_analysis["loss"] |= {"min": 1, "max": 9}
    rewrite_log(trials[1], lambda reports: [reports[index] for index in logged_indices])
    assert best_result(analysis, scope="all", **OBJECTIVE).estimate == 1
    assert best_result(analysis, scope="last", mode="max", metric="loss").estimate == 4
    iterations = [report["training_iteration"] for report in read_reports(trials[1])]
    assert iterations == sorted(iterations)


def test_stopped_trials_are_not_taken_for_noise_under_scope_all(tmp_path):
    xs = [index / 29 for index in range(30)]

    def train(config):
        step_count = 4 if round(29 * config["x"]) % 3 == 1 else 1
        return [{"loss": abs(config["x"] - 0.35) + 1 / step} for step in range(1, step_count + 1)]

    reader = ExperimentReader(write_experiment(tmp_path / "run", [{"x": x} for x in xs], train))
    for trial in reader.trials.values():
        if trial.last_result["training_iteration"] == 1:
            set_end_reason(trial, EndReason.PRUNED)
    best = best_result(reader.analysis, scope="all", **OBJECTIVE)
    assert (best.config["x"], best.interval) == (xs[10], None)


def test_restore_in_mid_group_gives_one_observation(tmp_path):
    search = make_searcher({"x": tune.uniform(0, 1)})
    study, config = search.study, search.suggest("t00000")
    losses = iter([1, 2])
    path = write_experiment(tmp_path / "run", [config] * 2, lambda _: [{"loss": next(losses)}])
    trials = list(ExperimentReader(path).trials.values())
    group = RepeatGroup("t00000", 3)
    groups = dict.fromkeys(["t00000", "t00001"], group)
    trials[1].status = Trial.PENDING
    watched_ids = reconcile_trials(study, trials, None, groups)
    assert watched_ids == {"t00001"}
    trials[1].status = Trial.TERMINATED
    assert reconcile_trials(study, trials, watched_ids, groups) == set()
    assert study.history.live_mask.tolist() == [True]
    study.add_repeat("third", group)
    study.tell("third", EndReason.COMPLETED, {"loss": 6})
    assert search.pareto_front()["loss"].tolist() == [3]
    assert len(study.history) == 1


def test_trials_added_through_a_concurrency_limiter_keep_their_end_reasons(tmp_path):
    analysis, trials = write_curves(tmp_path, [[1], [5, 4, 3]])
    set_end_reason(trials[0], EndReason.PRUNED)
    search = make_searcher({"index": tune.randint(0, 2)})
    ConcurrencyLimiter(search, 2).add_evaluated_trials(analysis, "loss")
    assert search.study.history["progress"].tolist() == [1, 3]
    assert search.pareto_front()["loss"].item() == 3
