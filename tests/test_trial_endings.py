"""End reasons, repeats and run identity on a real Ray cluster."""

import random

import pytest
from ray import tune
from ray.tune.schedulers import (
    ASHAScheduler,
    FIFOScheduler,
    HyperBandScheduler,
    MedianStoppingRule,
)
from ray.tune.search import BasicVariantGenerator, Repeater

from kendo_tune import KendoSearch, ParetoScheduler, best_result
from kendo_tune.trials.end_reason import EndReason
from tests.ending_trainables import (
    VALID_ENDINGS,
    RisingLoss,
    train_container,
    train_repeat,
    train_until_ending,
)
from tests.tune_helpers import CONCURRENT, run_tuner

pytestmark = pytest.mark.usefixtures("local_ray")
OBJECTIVE = {"metric": "loss", "mode": "min"}
MAX_T = 6


class FlagStopper(tune.Stopper):
    """Stops a trial at a `converged` report, and the experiment after a `timeout` report."""

    is_timed_out = False

    def __call__(self, trial_id, result):
        self.is_timed_out |= result["timeout"]
        return result["converged"]

    def stop_all(self):
        return self.is_timed_out


class TokenASHA(ASHAScheduler):
    def __init__(self):
        super().__init__("tokens", max_t=100 * MAX_T, grace_period=100)

    def on_trial_result(self, tune_controller, trial, result):
        return super().on_trial_result(tune_controller, trial, result)


class ThresholdScheduler(FIFOScheduler):
    """A user's scheduler, whose limit is not an attribute."""

    def on_trial_result(self, tune_controller, trial, result):
        should_stop = result["loss"] > 50 or result["training_iteration"] >= MAX_T
        return self.STOP if should_stop else self.CONTINUE


# By name: the factory, and the end reasons of a full-length trial and of one with a poor loss.
SCHEDULERS = {
    "fifo": (FIFOScheduler, "COMPLETED", "COMPLETED"),
    "asha": (lambda: ASHAScheduler(max_t=MAX_T), "MAX_T", "PRUNED"),
    "asha_subclass": (TokenASHA, "MAX_T", "PRUNED"),
    "median": (
        lambda: MedianStoppingRule("training_iteration", grace_period=1),
        "COMPLETED",
        "PRUNED",
    ),
    "pareto": (lambda: ParetoScheduler(max_t=MAX_T), "MAX_T", "PRUNED"),
    "custom": (ThresholdScheduler, "SCHEDULER_STOP", "SCHEDULER_STOP"),
}


@pytest.mark.parametrize("searcher_class", [KendoSearch, BasicVariantGenerator])
@pytest.mark.parametrize(("seed", "scheduler_name"), list(enumerate(SCHEDULERS)))
def test_best_result_for_each_ending(searcher_class, seed, scheduler_name, tmp_path):
    is_kendo = searcher_class is KendoSearch
    build_scheduler, full_reason, poor_reason = SCHEDULERS[scheduler_name]
    uses_stopper = (seed + is_kendo) % 2
    order = random.Random(seed).sample([*VALID_ENDINGS, "diverge"], 6)
    order += ["poor", "timeout" if uses_stopper else "crash"]  # a crash costs a new process
    # A cut trial with the best score can be excluded only if its end reason was recorded.
    is_cut_known = scheduler_name == "pareto" or (is_kendo and scheduler_name != "fifo")
    space = {
        "ending": tune.choice(order),
        "order": order,
        "poor_score": -1 if is_cut_known else 2,
        "with_checkpoints": seed % 3 == 1,
    }
    options = {} if is_kendo else {"max_concurrent": 1}
    search = searcher_class(points_to_evaluate=[{"ending": ending} for ending in order], **options)
    stop = FlagStopper() if uses_stopper else {"converged": True}
    results = run_tuner(
        train_until_ending,
        search,
        tmp_path,
        len(order),
        space,
        {"stop": stop},
        scheduler=build_scheduler(),
        max_concurrent_trials=1 if is_kendo else None,
        **OBJECTIVE,
    )
    for ending in VALID_ENDINGS:
        best = best_result(results.experiment_path, f"score_{ending}", "min")
        assert best.config["ending"] == ending
    assert best_result(results).config["ending"] == order[-3]  # the lowest loss of a valid trial
    if is_kendo:
        expected = dict.fromkeys(["return", "done", "diverge"], "COMPLETED") | {
            "full": full_reason,
            "gaps": full_reason,
            "criterion": "STOP_CRITERION",
            "crash": "CRASHED",
            "poor": poor_reason,
            "timeout": "INTERRUPTED",
        }
        assert list_end_reasons(search) == [expected[ending] for ending in order]


def list_end_reasons(search):
    return [EndReason(code).name for code in search.study.history["end_reason"]]


def test_hyperband_bracket_that_ends_below_max_t_is_fully_trained(tmp_path):
    search = KendoSearch(points_to_evaluate=[{"x": x} for x in range(6)])
    # Two brackets: two trials of 5 iterations, and three of which one continues from 1 to 4.
    scheduler = HyperBandScheduler(max_t=5, reduction_factor=4)
    trainable, space = tune.with_resources(RisingLoss, {"CPU": 2}), {"x": tune.uniform(0, 9)}
    results = run_tuner(
        trainable, search, tmp_path, 6, space, scheduler=scheduler, **OBJECTIVE, **CONCURRENT
    )
    assert list_end_reasons(search) == ["MAX_T"] * 3 + ["PRUNED"] * 3
    assert best_result(results).config["x"] == 2


def test_repeats_are_one_observation_and_a_second_run_is_refused(tmp_path):
    variants = ["stable", "unstable", "crashing"]
    points, space = [{"variant": v} for v in variants], {"variant": tune.choice(variants)}
    search = KendoSearch(points_to_evaluate=points, time_attr="epoch", cost="seconds", **OBJECTIVE)
    results = run_tuner(train_repeat, Repeater(search, 3), tmp_path, 9, space)
    history = search.study.history
    assert (-history["scores"][:, 0]).tolist() == pytest.approx([0.3, 0.6, 0.2])
    assert (history["cost"].tolist(), history["progress"].tolist()) == ([10] * 3, [2] * 3)
    assert best_result(results).config == {"variant": "crashing", "__trial_index__": 1}
    with pytest.raises(ValueError, match="holds the trials of an earlier run"):
        run_tuner(train_repeat, search, tmp_path / "second", 1, space)


def test_object_options_of_param_space_keep_their_results_in_another_order(tmp_path):
    def build_space(*options):
        return {"container": tune.choice(options), "x": tune.uniform(0, 1)}

    search = KendoSearch(points_to_evaluate=[{"container": c} for c in (list, set, dict)])
    first = run_tuner(
        train_container, search, tmp_path, 3, build_space(set, list, dict), **OBJECTIVE
    )
    path = first.experiment_path
    restored = tune.Tuner.restore(path, train_container, param_space=build_space(dict, set, list))
    assert {r.config["container"]: r.metrics["loss"] for r in restored.fit()} == {
        set: 0,
        list: 1,
        dict: 2,
    }
    warm_started = KendoSearch()
    warm_started.restore_from_dir(path)
    run_tuner(train_container, warm_started, tmp_path / "next", 1, build_space(list, dict, set))
    assert set(warm_started.pareto_front()["config/container"]) == {set}
    assert list(warm_started.study.parent_experiments) == [path]


class InterruptAfter(tune.Callback):
    """Raises once, at the first step after `trial_count` trials have finished."""

    def __init__(self, trial_count, marker_path):
        self.trial_count, self.marker_path = trial_count, marker_path

    def on_step_end(self, iteration, trials, **info):
        finished_count = sum(trial.is_finished() for trial in trials)
        if finished_count == self.trial_count and not self.marker_path.exists():
            self.marker_path.touch()
            raise InterruptedError


def test_restore_within_a_group_keeps_one_observation_per_config(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "0")
    space = {"variant": tune.choice(["stable", "unstable"])}
    search = KendoSearch(points_to_evaluate=[{"variant": "unstable"}], **OBJECTIVE)
    options = {"callbacks": [InterruptAfter(2, tmp_path / "marker")]}
    with pytest.raises(InterruptedError):
        run_tuner(train_repeat, Repeater(search, 3), tmp_path, 6, space, options)
    results = tune.Tuner.restore(str(tmp_path / "run"), train_repeat, param_space=space).fit()
    history = KendoSearch.from_experiment(results).study.history
    assert (-history["scores"][:, 0]).tolist() == pytest.approx([0.6, 0.3])
    assert best_result(results).config["variant"] == "stable"
