"""KendoScheduler through its hooks, without Ray. The tests assert behaviour, not decisions."""

import math
import pickle
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from ray import cloudpickle, tune
from ray.tune.search import Repeater

from kendo_tune import KendoScheduler, KendoSearch
from kendo_tune.models.best_trial import estimate_best_trial
from kendo_tune.trials.end_reason import EndReason, Status
from kendo_tune.trials.objectives import SCOPES
from kendo_tune.trials.resume_check import SchedulerState
from tests.searcher_helpers import UNIT_SQUARE, are_distinct, make_searcher
from tests.simulated_tune import (
    EPOCHS,
    SimulatedTune,
    Training,
    report_loss,
    report_loss_and_epoch,
)
from tests.test_pickling import list_pickled_names
from tests.trainables import evaluate_quadratic

ALL_EPOCHS = list(range(1, EPOCHS + 1))
CORNERS = [{"x": 1.0, "y": 0.0}, {"x": 0.0, "y": 0.0}, {"x": 1.0, "y": 1.0}, {"x": 0.0, "y": 1.0}]
TWO_OBJECTIVES = {"metric": ["loss", "size"], "mode": ["min", "min"]}


class ResumableTrainable(tune.Trainable):
    def save_checkpoint(self, checkpoint_dir):
        pass

    def load_checkpoint(self, checkpoint):
        pass


def report_fraction(config, epoch):
    return {"loss": evaluate_quadratic(config), "fraction": epoch / EPOCHS}


def make_tune(training=None, search=None, scheduler=None, **options):
    search, scheduler = search or make_searcher(), scheduler or KendoScheduler(EPOCHS)
    return SimulatedTune(search, scheduler, training or Training(), **options)


def run_tune(*arguments, **options):
    run = make_tune(*arguments, **options).run()
    assert not run.history.live_mask.any()
    return run


def assert_saves_training(run):
    """Assert that a good trial is fully trained and selected, and that others are not trained."""
    best = run.get_best_trial()
    assert best.epochs == ALL_EPOCHS
    losses = sorted(evaluate_quadratic(trial.config) for trial in run.trials)
    assert evaluate_quadratic(best.config) <= losses[len(losses) // 4]
    assert run.epoch_count < 0.8 * EPOCHS * len(run.trials)


def assert_repeats_no_epoch(run):
    assert all(trial.epochs == ALL_EPOCHS[: len(trial.epochs)] for trial in run.trials)


@pytest.mark.parametrize(
    "training",
    [
        Training(),
        Training(report_loss),
        Training(report_fraction),
        Training(trainable_class=ResumableTrainable),
        Training(checkpoint_interval=3),
    ],
    ids=["function", "no counter", "fractional counter", "class", "sparse checkpoints"],
)
def test_resumable_trials_are_paused_without_losing_training(training, get_warnings):
    run = run_tune(training)
    assert_saves_training(run)
    assert_repeats_no_epoch(run)
    assert sum(bool(trial.pause_epochs) for trial in run.trials) > 1
    assert get_warnings() == []


@pytest.mark.parametrize(
    "training",
    [Training(checkpoint_interval=math.inf), Training(trainable_class=tune.Trainable)],
    ids=["function", "class"],
)
def test_trials_without_checkpoints_are_stopped_instead(training):
    run = run_tune(training)
    assert_saves_training(run)
    assert run.pause_count == 0


@pytest.mark.parametrize(
    ("worker_count", "limit", "expected"), [(4, 1, 1), (4, 2, 2), (1, 3, 1), (4, None, 4)]
)
def test_concurrency_limit_counts_running_trials_but_not_paused_ones(worker_count, limit, expected):
    run = run_tune(worker_count=worker_count, max_concurrent_trials=limit)
    assert (len(run.list_trials("TERMINATED")), run.peak_concurrency) == (14, expected)
    assert run.pause_count > expected
    assert_saves_training(run)


@pytest.mark.parametrize("num_samples", [1, 2, 4])
def test_leader_is_fully_trained_when_num_samples_ends_within_the_initial_design(num_samples):
    run = run_tune(num_samples=num_samples, max_concurrent_trials=1)
    assert run.get_best_trial() is min(run.trials, key=lambda t: evaluate_quadratic(t.config))
    assert run.get_best_trial().epochs == ALL_EPOCHS


@pytest.mark.parametrize(
    ("time_budget_s", "start_seconds"), [(20, 0), (45, 0), (30, 2), (40, 2), (90, 10)]
)
@pytest.mark.parametrize("limit", [1, None])
def test_leader_is_fully_trained_within_the_time_budget(time_budget_s, start_seconds, limit):
    space = {name: tune.uniform(0, 1) for name in "xyabcdef"}  # a long initial design
    run = run_tune(
        Training(start_seconds=start_seconds),
        make_searcher(space),
        num_samples=math.inf,
        time_budget_s=time_budget_s,
        worker_count=1,
        max_concurrent_trials=limit,
    )
    assert run.get_best_trial().epochs == ALL_EPOCHS
    assert len(run.trials) > 1


@pytest.mark.parametrize(
    ("epochs", "max_t", "stop"),
    [
        (EPOCHS, None, {}),
        (math.inf, EPOCHS, {}),
        (math.inf, None, {"training_iteration": EPOCHS}),
        (math.inf, 100, {"training_iteration": EPOCHS}),
        (math.inf, None, {"epoch": EPOCHS}),
    ],
)
def test_each_way_to_end_a_trial_counts_as_fully_trained(epochs, max_t, stop):
    run = run_tune(Training(epochs=epochs), scheduler=KendoScheduler(max_t), stop=stop)
    assert_saves_training(run)
    expected = [trial for trial in run.trials if trial.epochs == ALL_EPOCHS]
    assert run.select_trials(run.history.complete_mask) == expected


@pytest.mark.parametrize("max_t", [None, EPOCHS])
def test_length_can_be_a_hyperparameter(max_t):
    search = make_searcher(UNIT_SQUARE | {"epochs": tune.randint(3, EPOCHS + 1)})
    run = run_tune(search=search, scheduler=KendoScheduler(max_t), num_samples=20)
    complete = run.select_trials(run.history.complete_mask)
    assert all(len(trial.epochs) == trial.config["epochs"] for trial in complete)
    assert run.get_best_trial() is min(complete, key=lambda trial: trial.last_result["loss"])
    assert run.epoch_count < sum(trial.config["epochs"] for trial in run.trials)
    assert_repeats_no_epoch(run)


def test_no_trial_is_paused_or_stopped_within_the_grace_period():
    run = run_tune(scheduler=KendoScheduler(EPOCHS, grace_period=5))
    assert min(epoch for trial in run.trials for epoch in trial.pause_epochs) >= 5
    assert min(len(trial.epochs) for trial in run.trials) >= 5
    assert_saves_training(run)


def report_with_gaps(config, epoch):
    return report_loss(config, epoch) if epoch % 2 == 0 else {"loss": math.nan}


def report_flat_loss_and_epoch(config, epoch):
    return {"loss": evaluate_quadratic(config), "epoch": np.int64(epoch)}


def report_own_iteration(config, epoch):
    return {"loss": evaluate_quadratic(config) + 1 / epoch, "training_iteration": epoch}


@pytest.mark.parametrize(
    ("report", "time_attr", "epochs", "max_t", "stop"),
    [
        (report_loss_and_epoch, "training_iteration", EPOCHS, None, {}),
        (report_loss_and_epoch, "training_iteration", math.inf, EPOCHS, {}),
        (report_loss_and_epoch, "epoch", math.inf, EPOCHS, {}),
        (report_loss_and_epoch, "epoch", math.inf, None, {"training_iteration": EPOCHS}),
        (report_flat_loss_and_epoch, "training_iteration", math.inf, EPOCHS, {}),
        (report_fraction, "training_iteration", math.inf, EPOCHS, {}),
        (report_loss, "training_iteration", math.inf, EPOCHS, {}),
        (report_loss, "training_iteration", math.inf, None, {"training_iteration": EPOCHS}),
        (report_loss, "time_total_s", math.inf, EPOCHS, {}),
        (report_with_gaps, "training_iteration", math.inf, EPOCHS, {}),
        (report_own_iteration, "training_iteration", math.inf, None, {"training_iteration": 12}),
    ],
)
def test_trainable_that_never_loads_is_paused_once_and_trained_to_its_real_end(
    report, time_attr, epochs, max_t, stop, get_warnings
):
    training = Training(report, epochs, loads_checkpoint=False)
    run = run_tune(training, make_searcher(time_attr=time_attr), KendoScheduler(max_t), stop=stop)
    [restarted] = [trial for trial in run.trials if trial.pause_epochs]
    [pause_epoch] = restarted.pause_epochs
    assert restarted.epochs == ALL_EPOCHS[:pause_epoch] + ALL_EPOCHS
    [warning] = get_warnings()
    assert "does not load" in warning
    assert run.history["progress"].max() == EPOCHS
    assert restarted in run.select_trials(run.history.complete_mask)
    assert run.get_best_trial().epochs[-EPOCHS:] == ALL_EPOCHS
    assert any(run.get_end_reason(trial) == EndReason.PRUNED for trial in run.trials)


def test_trainable_whose_resume_cannot_be_verified_is_never_paused():
    training = Training(lambda config, _: {"loss": evaluate_quadratic(config)})
    assert run_tune(training).pause_count == 0


def test_expensive_resumes_are_avoided():
    def count_resumes(start_seconds, seed):
        training = Training(start_seconds=start_seconds)
        run = run_tune(training, make_searcher(seed=seed), num_samples=30, max_concurrent_trials=1)
        assert_saves_training(run)
        return sum(trial.start_count - 1 for trial in run.trials)

    assert all(count_resumes(100, seed) < count_resumes(0, seed) for seed in range(2))


@pytest.mark.parametrize("limit", [1, 3, None])
@pytest.mark.parametrize("start_seconds", [0, 2])
def test_measured_resume_cost_excludes_waiting_for_a_worker(start_seconds, limit):
    training = Training(start_seconds=start_seconds)
    run = make_tune(training, worker_count=1, max_concurrent_trials=limit)
    run.run(until=lambda: any(t.pause_epochs and t.epochs[-1] > 2 for t in run.trials))
    assert run.scheduler._allocator._timer.resume_cost == pytest.approx(start_seconds)


@pytest.mark.parametrize("limit", [2, None])
def test_restore_keeps_the_same_trials_paused(limit, tmp_path):
    run = make_tune(max_concurrent_trials=limit)

    def is_quiescent():
        """Whether several trials are paused, and none is being paused or resumed."""
        paused = run.list_trials("PAUSED")
        return len(paused) > 2 and paused == run.select_trials(
            run.history["status"] == Status.PAUSED
        )

    run.run(until=is_quiescent)
    assert is_quiescent()
    run.search.save(tmp_path / "state")
    search = KendoSearch()
    search.restore(tmp_path / "state")
    restored = run.restore(search, pickle.loads(cloudpickle.dumps(run.scheduler)))
    paused_ids = [[trial.trial_id for trial in r.list_trials("PAUSED")] for r in (run, restored)]
    assert paused_ids[0] == paused_ids[1]
    assert search.study.scheduler_state == run.search.study.scheduler_state
    assert_saves_training(restored.run())
    assert_repeats_no_epoch(restored)


def test_state_format_3_holds_the_scheduler_state():
    search = KendoSearch()
    search.restore(Path(__file__).parent / "fixtures" / "state-3.bin")
    expected = SchedulerState(decided_at={0: 2.0}, resume_evidence=-2, lost_progress={10: 3.0})
    assert search.study.scheduler_state == expected


def test_restore_remembers_that_the_trainable_never_loads(tmp_path, get_warnings):
    training = Training(epochs=math.inf, loads_checkpoint=False)
    run = make_tune(training, scheduler=KendoScheduler(), stop={"training_iteration": EPOCHS})
    run.run(until=get_warnings).search.save(tmp_path / "state")
    search = KendoSearch()
    search.restore(tmp_path / "state")
    restored = run.restore(search, KendoScheduler()).run()
    assert (restored.pause_count, len(get_warnings())) == (1, 1)
    assert search.study.optimizer.curve_surrogates.max_t == EPOCHS


@pytest.mark.parametrize("max_failures", [0, 1])
def test_crashed_trials_release_their_worker(max_failures):
    def report_or_crash(config, epoch):
        if config["x"] > 0.7:
            raise RuntimeError("out of memory")
        return report_loss_and_epoch(config, epoch)

    search = make_searcher(points_to_evaluate=CORNERS)
    run = run_tune(
        Training(report_or_crash), search, max_concurrent_trials=1, max_failures=max_failures
    )
    expected = [trial for trial in run.trials if trial.config["x"] > 0.7]
    assert run.list_trials("ERROR") == run.select_trials(run.history.failed_mask) == expected
    assert run.get_best_trial().epochs == ALL_EPOCHS


def test_retried_trials_continue_from_their_checkpoints():
    attempt_counts = Counter()

    def crash_once(config, epoch):
        attempt_counts[config["x"], config["y"], epoch] += 1
        if epoch == 6 and attempt_counts[config["x"], config["y"], epoch] == 1:
            raise RuntimeError("the node was preempted")
        return report_loss_and_epoch(config, epoch)

    run = run_tune(Training(crash_once, checkpoint_interval=2), max_failures=1)
    assert run.get_best_trial().epochs == ALL_EPOCHS[:5] + ALL_EPOCHS[4:]
    assert not run.history.failed_mask.any()


@pytest.mark.parametrize("max_failures", [0, 1])
@pytest.mark.parametrize("pause_count", [1, 3], ids=["probe", "decision"])
def test_trial_can_crash_while_it_is_being_paused(pause_count, max_failures):
    run = make_tune(max_concurrent_trials=1, max_failures=max_failures)
    [trial] = run.run(until=lambda: run.pause_count == pause_count).list_trials("RUNNING")
    run.fail_trial(trial)
    assert run.run().list_trials("ERROR") == ([] if max_failures else [trial])
    assert run.get_best_trial().epochs[-1] == EPOCHS
    assert run.pause_count > pause_count


@pytest.mark.parametrize("gap_report", [{"loss": math.nan}, {}], ids=["NaN", "absent"])
def test_gaps_are_no_failures_and_do_not_prevent_pausing(gap_report):
    run = run_tune(Training(lambda c, epoch: gap_report if epoch % 2 else report_loss(c, epoch)))
    assert not run.history.failed_mask.any()
    assert run.pause_count > 1
    assert_saves_training(run)


def make_diverging_report(value, first_epoch, report=report_loss_and_epoch):
    """Return a report function under which the configs with x = 0.3 lead, and then diverge."""

    def report_until_divergence(config, epoch):
        result = report(config, epoch)
        if config["x"] == 0.3:
            result["loss"] = value if epoch >= first_epoch else 0.1 / epoch
        return result

    return report_until_divergence


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e6])
@pytest.mark.parametrize("index", [0, 4], ids=["first trial", "later trial"])
@pytest.mark.parametrize("checkpoint_interval", [1, math.inf])
def test_diverged_trial_is_stopped_and_counts_as_failed(value, index, checkpoint_interval):
    points = [*CORNERS[:index], {"x": 0.3, "y": 0.7}]
    training = Training(make_diverging_report(value, 3), checkpoint_interval=checkpoint_interval)
    run = run_tune(
        training, make_searcher(points_to_evaluate=points), num_samples=8, max_concurrent_trials=1
    )
    assert run.select_trials(run.history.failed_mask) == [run.trials[index]]
    assert len(run.trials[index].epochs) < EPOCHS
    assert run.get_best_trial().epochs == ALL_EPOCHS


def test_loss_far_above_the_other_trials_diverges_only_if_it_persists():
    def report_spike(config, epoch):
        is_high = epoch == 4 or (epoch > 4 and config["y"] == 0.5)
        is_leader = config["x"] == 0.3
        return {"loss": 50.0} if is_leader and is_high else report_loss_and_epoch(config, epoch)

    points = [*CORNERS, {"x": 0.3, "y": 0.7}, {"x": 0.3, "y": 0.5}]
    search, scheduler = make_searcher(points_to_evaluate=points), KendoScheduler(12, grace_period=8)
    run = run_tune(Training(report_spike), search, scheduler, num_samples=6)
    assert run.select_trials(run.history.failed_mask) == [run.trials[5]]
    assert run.get_best_trial() is run.trials[4]


def report_loss_and_size(config, epoch):
    return {"loss": 1 - config["x"] + config["y"] + 1 / epoch, "size": config["x"], "epoch": epoch}


def report_size_with_last_epoch(config, epoch):
    result = report_loss_and_size(config, epoch)
    return result if epoch == EPOCHS else {"loss": result["loss"]}


def report_size_after_last_epoch(config, epoch):
    result = report_loss_and_size(config, epoch)
    return {"size": result["size"]} if epoch > EPOCHS else {"loss": result["loss"]}


@pytest.mark.parametrize(
    "training",
    [
        Training(report_loss_and_size),
        Training(report_size_with_last_epoch),
        Training(report_size_after_last_epoch, EPOCHS + 1),
    ],
    ids=["each report", "last report", "after max_t"],
)
def test_front_of_several_objectives_is_fully_trained(training):
    run = run_tune(training, make_searcher(**TWO_OBJECTIVES), num_samples=24)
    front_ids = set(run.search.pareto_front()["trial_id"])
    lengths = [len(trial.epochs) for trial in run.trials if trial.trial_id in front_ids]
    assert len(lengths) >= 2 and set(lengths) == {training.epochs}
    assert run.epoch_count < training.epochs * len(run.trials)
    assert not run.history.failed_mask.any()


def test_dominated_trials_are_not_resumed_because_they_share_a_size_with_the_front():
    search = make_searcher(
        {"x": tune.choice([0.0, 1.0]), "y": tune.uniform(0, 1)}, **TWO_OBJECTIVES
    )
    run = run_tune(Training(report_loss_and_size), search, num_samples=16)
    assert set(run.search.pareto_front()["size"]) == {0.0, 1.0}
    assert run.epoch_count < 0.8 * EPOCHS * len(run.trials)


@pytest.mark.parametrize("metric", [["loss", "size"], ["size", "loss"]])
def test_any_of_several_objectives_can_explode(metric):
    search = make_searcher(metric=metric, mode=["min"] * 2, points_to_evaluate=[{"x": 0.3}])
    training = Training(make_diverging_report(1e9, 2, report_loss_and_size))
    run = run_tune(training, search, num_samples=6)
    assert run.select_trials(run.history.failed_mask) == run.trials[:1]


@pytest.mark.parametrize("objective", ["latency", "time_total_s"])
def test_large_or_accruing_cost_objective_is_no_divergence(objective):
    def report_latency(config, epoch):
        latency = 100 ** config["x"] * (1 + 0.1 * math.sin(epoch - 2.5))
        return report_loss_and_size(config, epoch) | {"latency": latency}

    points = [{"x": x, "y": 0.0} for x in (0.1, 0.2, 0.3, 1.0)]
    search = make_searcher(metric=[objective, "loss"], mode=["min"] * 2, points_to_evaluate=points)
    run = run_tune(
        Training(report_latency), search, KendoScheduler(12, grace_period=8), num_samples=4
    )
    assert not run.history.failed_mask.any()


@pytest.mark.parametrize("report", [report_loss_and_size, report_size_with_last_epoch])
def test_best_trial_meets_the_outcome_constraints(report):
    search = make_searcher(outcome_constraints=["size <= 0.5"])
    run = run_tune(Training(report), search, num_samples=20)
    best = run.get_best_trial()
    assert best.config["x"] <= 0.5 and best.epochs == ALL_EPOCHS
    assert run.epoch_count < EPOCHS * len(run.trials)


def test_cost_shifts_the_training_to_cheap_configs():
    def report_cost(config, epoch):
        loss = (config["x"] - 0.3) ** 2 + 1 / epoch
        return {"loss": loss, "dollars": epoch * 100 ** config["y"], "epoch": epoch}

    def compute_mean_cost(cost):
        run = run_tune(Training(report_cost), make_searcher(cost=cost), num_samples=20)
        return np.mean([100 ** trial.config["y"] for trial in run.trials for _ in trial.epochs])

    assert compute_mean_cost("dollars") < compute_mean_cost(None)


@pytest.mark.parametrize("scope", SCOPES)
def test_trials_are_scored_by_scope_across_pauses(scope):
    def report_overfitting(config, epoch):
        return {"loss": evaluate_quadratic(config) + 1 / epoch + 0.02 * epoch, "epoch": epoch}

    run = run_tune(Training(report_overfitting), make_searcher(scope=scope))
    window = {"last": 1, "last-5-avg": 5, "last-10-avg": 10}.get(scope, EPOCHS)
    aggregate = min if scope == "all" else np.mean
    expected = {
        trial: aggregate([report_overfitting(trial.config, e)["loss"] for e in epochs])
        for trial in run.trials
        for epochs in [trial.epochs[-window:]]
    }
    assert -run.history["scores"][:, 0] == pytest.approx(list(expected.values()))
    candidates = [trial for trial in run.trials if scope == "all" or trial.epochs == ALL_EPOCHS]
    assert run.get_best_trial() is min(candidates, key=expected.get)
    assert run.pause_count > 1


@pytest.mark.parametrize(("start", "step"), [(0, 4096), (-1, 1), (0, 0.125)])
def test_progress_is_measured_in_time_attr(start, step):
    def report_tokens(config, epoch):
        return report_loss(config, epoch) | {"tokens": start + step * epoch}

    scheduler = KendoScheduler(start + step * EPOCHS)
    search = make_searcher(time_attr="tokens")
    run = run_tune(Training(report_tokens, math.inf), search, scheduler)
    assert_saves_training(run)
    assert run.pause_count > 1


def test_metric_can_be_maximised():
    training = Training(lambda config, epoch: {"reward": -report_loss(config, epoch)["loss"]})
    assert_saves_training(run_tune(training, make_searcher(metric="reward", mode="max")))


def test_conditional_space():
    optimizer = tune.choice([{"name": "sgd", "momentum": tune.uniform(0, 1)}, {"name": "adam"}])
    run = run_tune(search=make_searcher(UNIT_SQUARE | {"optimizer": optimizer}), num_samples=20)
    assert_saves_training(run)
    assert {len(trial.config["optimizer"]) for trial in run.trials} == {1, 2}


@pytest.mark.parametrize("x_values", [[0.3], [0.0, 0.3, 0.7, 1.0]])
@pytest.mark.parametrize("limit", [1, None])
def test_exhausted_finite_space_ends_with_its_optimum_trained(x_values, limit):
    search = make_searcher({"x": tune.choice(x_values), "y": tune.choice([0.0, 0.6, 1.0])})
    run = run_tune(search=search, num_samples=100, max_concurrent_trials=limit)
    configs = [trial.config for trial in run.trials]
    assert len(configs) == 3 * len(x_values) and are_distinct(configs)
    assert run.get_best_trial().config == min(configs, key=evaluate_quadratic)


def build_related_table():
    table = pd.DataFrame(np.random.default_rng(0).random((12, 2)), columns=["x", "y"])
    return table.assign(loss=table.apply(evaluate_quadratic, axis=1))


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "paper"},
        {"kernels": ["rbf"]},
        {"related": [build_related_table()]},
        {"points_to_evaluate": CORNERS, "evaluated_rewards": [2.0, 1.5, 1.7, 1.2]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_searcher_options(options):
    run = run_tune(search=make_searcher(**options))
    assert run.get_best_trial().epochs == ALL_EPOCHS
    assert evaluate_quadratic(run.get_best_trial().config) < 0.05
    assert run.epoch_count < EPOCHS * len(run.trials)
    assert_repeats_no_epoch(run)


def run_and_list_kept_trials(*arguments, **options):
    """Return a run, and the trials that still have checkpoints."""
    deleted = []

    def record_deletion(trial):
        assert trial not in deleted
        deleted.append(trial)
        return []

    with patch("kendo_tune.ray_adapter.internals.detach_checkpoints", record_deletion):
        run = run_tune(*arguments, **options)
    return run, [trial for trial in run.trials if trial.checkpoint and trial not in deleted]


def test_no_checkpoint_is_deleted_by_default():
    run, kept = run_and_list_kept_trials()
    assert kept == run.trials


@pytest.mark.parametrize("scope", ["last", "all"])
@pytest.mark.parametrize("keep_count", [0, 1, 3])
@pytest.mark.parametrize(
    "budget", [{}, {"num_samples": math.inf, "time_budget_s": 30}], ids=["samples", "time"]
)
def test_keep_checkpoints_keeps_the_best_trials(keep_count, budget, scope):
    scheduler = KendoScheduler(EPOCHS, keep_checkpoints=keep_count)
    run, kept = run_and_list_kept_trials(None, make_searcher(scope=scope), scheduler, **budget)
    valid = run.select_trials(run.history.valid_mask)
    expected = sorted(valid, key=lambda trial: trial.last_result["loss"])[: max(keep_count, 1)]
    assert len(kept) == max(keep_count, 1)
    assert {run.get_best_trial(), *expected} <= set(kept)


def test_keep_checkpoints_keeps_the_front():
    search, scheduler = make_searcher(**TWO_OBJECTIVES), KendoScheduler(12, keep_checkpoints=0)
    _, kept = run_and_list_kept_trials(Training(report_loss_and_size), search, scheduler)
    assert {trial.trial_id for trial in kept} == set(search.pareto_front()["trial_id"])


def test_keep_checkpoints_keeps_the_best_trial_by_posterior_mean():
    rng = np.random.default_rng(0)
    points = [{"x": x, "y": 0.7} for x in rng.random(30)]

    def report_noisy_loss(config, epoch):
        return {"loss": evaluate_quadratic(config) + rng.normal(0, 0.05)}

    search, scheduler = make_searcher(points_to_evaluate=points), KendoScheduler(keep_checkpoints=1)
    training = Training(report_noisy_loss, epochs=1)
    run, kept = run_and_list_kept_trials(training, search, scheduler, num_samples=30)
    deleted_rows = [row for row, trial in enumerate(run.trials) if trial not in kept]
    best = estimate_best_trial(run.history, np.flatnonzero(run.history.valid_mask), deleted_rows)
    assert best.interval is not None
    assert set(kept) == {run.trials[best.row], run.trials[run.history["scores"].argmax()]}


def test_keep_checkpoints_ignores_better_results_that_have_no_checkpoint():
    search = make_searcher(points_to_evaluate=CORNERS[:1], evaluated_rewards=[-1.0])
    scheduler = KendoScheduler(EPOCHS, grace_period=EPOCHS, keep_checkpoints=0)
    run, kept = run_and_list_kept_trials(None, search, scheduler, num_samples=4)
    assert kept == [min(run.trials, key=lambda trial: trial.last_result["loss"])]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_t": 0}, "max_t must be"),
        ({"max_t": "10"}, "max_t must be"),
        ({"max_t": math.nan}, "max_t must be"),
        ({"grace_period": -1}, "grace_period must be"),
        ({"max_t": 3, "grace_period": 4}, "must not exceed max_t"),
        ({"keep_checkpoints": -1}, "keep_checkpoints must be"),
        ({"keep_checkpoints": 1.5}, "keep_checkpoints must be"),
        ({"keep_checkpoints": True}, "keep_checkpoints must be"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        KendoScheduler(**arguments)


class ConstantSearcher(tune.search.Searcher):
    def suggest(self, trial_id):
        return {"x": 0, "y": 0}


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (ConstantSearcher, "needs search_alg=KendoSearch"),
        (lambda: Repeater(make_searcher(), 2), "Repeater"),
        (lambda: make_searcher(goal="learn"), "goal='learn'"),
    ],
)
def test_unsupported_searcher_raises_before_any_trial_runs(factory, message):
    run = make_tune(search=factory())
    with pytest.raises(ValueError, match=message):
        run.run()
    assert run.epoch_count == 0


def test_pickle_names_only_the_public_class_and_keeps_the_arguments():
    run = make_tune(scheduler=KendoScheduler(EPOCHS, grace_period=2, keep_checkpoints=20))
    run.run(until=lambda: len(run.list_trials("PAUSED")) > 1)
    assert (run.history["status"] == Status.PAUSED).any()
    assert list_pickled_names(run.scheduler) == {"kendo_tune.scheduler.KendoScheduler"}
    assert list_pickled_names(run.search) == {"kendo_tune.searcher.KendoSearch"}
    duplicate = pickle.loads(cloudpickle.dumps(run.scheduler))
    assert duplicate.__getstate__() == run.scheduler.__getstate__()


def test_scheduler_can_be_reused_for_a_new_run():
    scheduler = KendoScheduler(EPOCHS)
    first, second = (run_tune(scheduler=scheduler, num_samples=8) for _ in range(2))
    assert [trial.epochs for trial in first.trials] == [trial.epochs for trial in second.trials]
