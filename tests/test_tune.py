"""The searcher, the scheduler and the result functions in real Tune experiments."""

import math

import numpy as np
import pytest
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler, HyperBandForBOHB, MedianStoppingRule
from ray.tune.search import ConcurrencyLimiter, Repeater

from kendo_tune import KendoSearch, ParetoScheduler, best_result, hypervolume, pareto_front
from tests import trainables
from tests.searcher_helpers import UNIT_SQUARE, are_distinct, make_searcher
from tests.trainables import Norm, evaluate_quadratic, read_checkpoint
from tests.tune_helpers import CONCURRENT, assert_history_matches_results, run_tuner

pytestmark = pytest.mark.usefixtures("local_ray")
MINIMIZE_LOSS = {"metric": "loss", "mode": "min"}


def test_tune_run_with_default_arguments(tmp_path):
    search = KendoSearch()
    analysis = tune.run(
        trainables.train_one_step,
        config=UNIT_SQUARE,
        search_alg=search,
        num_samples=25,
        storage_path=str(tmp_path),
        reuse_actors=True,
        verbose=0,
        **MINIMIZE_LOSS,
    )
    assert analysis.best_result["loss"] < 0.01
    assert best_result(analysis).config == analysis.best_config
    assert are_distinct([trial.config for trial in analysis.trials])
    assert_history_matches_results(search, tune.ResultGrid(analysis))


def test_constructor_space_with_a_mode_and_no_metric(tmp_path):
    search = KendoSearch(UNIT_SQUARE | {"norm": tune.choice(list(Norm))}, mode="max")
    results = run_tuner(lambda config: config["x"], search, tmp_path, 7, space={}, mode="max")
    assert best_result(results).config["x"] == max(r.config["x"] for r in results)
    assert {result.config["norm"] for result in results} <= set(Norm)


def test_trials_receive_objects_conditional_parameters_and_sampled_values(tmp_path):
    def train(config):
        assert config["twice"] == 2 * config["x"]
        assert config["stack"] in ([48], (96, 24), None)
        assert config["act"] in (math.sin, int)
        assert config["layers"][0] is Norm.BATCH
        assert 1 <= config["layers"][1] < 4
        assert set(config["opt"]) == {"kind", "eps" if config["opt"]["kind"] == "adam" else "norm"}
        assert config["opt"].get("norm", Norm.LAYER) in Norm
        assert config["size"] in (8, 16)
        return {"eval": {"loss": evaluate_quadratic(config)}}

    sgd = {"kind": "sgd", "norm": tune.choice(list(Norm))}
    space = UNIT_SQUARE | {
        "twice": tune.sample_from(lambda config: 2 * config["x"]),
        "stack": tune.choice([[48], (96, 24), None]),
        "act": tune.choice([math.sin, int]),
        "layers": [Norm.BATCH, tune.randint(1, 4)],
        "opt": tune.choice([sgd, {"kind": "adam", "eps": tune.loguniform(1e-9, 1e-3)}]),
        "size": tune.choice(np.array([8, 16])),
    }
    search = KendoSearch(seed=0)
    results = run_tuner(train, search, tmp_path, 12, space, metric="eval/loss", mode="min")
    assert not results.errors
    [row] = search.pareto_front().to_dict("records")
    assert row["config/act"] is best_result(results).config["act"]
    assert search.fallback_count == 0


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        ({"k": tune.grid_search([1, 2])}, {}, "'k' uses grid_search"),
        (
            {"k": tune.sample_from(lambda: 1)},
            {"constraints": [lambda c: c["k"] != 1]},
            "contains a sample_from value",
        ),
        ({}, {"points_to_evaluate": [{"x": 7}]}, r"'x' must be in \[0, 1\]; got 7"),
    ],
)
def test_invalid_arguments_raise_before_the_first_trial(extra, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run_tuner(
            trainables.train_one_step,
            KendoSearch(**options),
            tmp_path,
            3,
            UNIT_SQUARE | extra,
            **MINIMIZE_LOSS,
        )
    assert not list(tmp_path.rglob("result.json"))


def test_constraints_and_initial_points_use_objects_of_the_constructor_space(tmp_path):
    space = UNIT_SQUARE | {"norm": tune.choice(list(Norm))}
    initial_config = {"x": 0.9, "y": 0.5, "norm": Norm.BATCH}
    search = KendoSearch(
        space,
        points_to_evaluate=[initial_config],
        constraints=[lambda config: config["norm"] is Norm.LAYER or config["x"] > 0.8],
    )
    configs = [
        r.config
        for r in run_tuner(trainables.train_one_step, search, tmp_path, 8, space, **MINIMIZE_LOSS)
    ]
    assert initial_config in configs
    assert all(config["norm"] is Norm.LAYER or config["x"] > 0.8 for config in configs)


def test_exhausted_space_ends_the_experiment(tmp_path):
    space = {"x": tune.choice([0, 1]), "y": tune.randint(0, 4)}
    results = run_tuner(
        trainables.train_one_step, KendoSearch(), tmp_path, 50, space, **MINIMIZE_LOSS
    )
    assert len({repr(result.config) for result in results}) == len(results) == 8


def test_best_result_is_complete_finite_and_feasible(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNE_DISABLE_STRICT_METRIC_CHECKING", "1")  # one trial reports nothing
    scripts = [
        [{"loss": 0.0, "ms": 1}, "crash"],
        [{"loss": 0.1, "ms": 99}],
        [{"loss": 0.2, "ms": 1}, {"loss": math.nan, "ms": 1}],
        [{"loss": -math.inf, "ms": 1}],
        [],
        [{"loss": 0.5, "ms": 1}, {"loss": 3.0, "ms": 1}],
        [{"loss": 4.0, "ms": 1}, "crash once", {"loss": 2.0, "ms": 1}],
    ]
    space = {"script": tune.choice(scripts), "directory": str(tmp_path)}
    search = KendoSearch(outcome_constraints=["ms <= 20"], seed=0)
    retry = {"failure_config": tune.FailureConfig(max_failures=1)}
    results = run_tuner(trainables.run_script, search, tmp_path, 20, space, retry, **MINIMIZE_LOSS)
    for source in (results, tmp_path / "run"):
        best = best_result(source)
        assert isinstance(best, tune.Result)
        assert (best.estimate, read_checkpoint(best.checkpoint)["loss"]) == (2, 2)
    assert search.pareto_front()["loss"].tolist() == [2]
    assert best_result(results, outcome_constraints=[]).estimate == 0.1
    with pytest.raises(ValueError, match=r"[1-9] violate outcome_constraints"):
        best_result(results, outcome_constraints=["ms < 0"])


def test_scope_selects_the_trial_and_its_checkpoint(tmp_path):
    scripts = [[{"loss": v} for v in values] for values in ([3, 0, 9], [2, 2, 2], [9, 9, 1])]
    space = {"script": tune.choice(scripts)}
    results = run_tuner(
        trainables.run_script, KendoSearch(scope="all"), tmp_path, 3, space, **MINIMIZE_LOSS
    )
    assert read_checkpoint(best_result(results).checkpoint) == {"step": 2, "loss": 0}
    assert best_result(results, scope="avg").estimate == 2
    assert best_result(results, scope="last").estimate == 1


def test_torch_scalar_metrics_with_the_driver_in_inference_mode(tmp_path):
    class Train(tune.Trainable):  # tune.report rejects tensors
        def step(self):
            loss = torch.tensor(
                evaluate_quadratic(self.config) + self.iteration + 1, dtype=torch.float64
            )
            return {"loss": loss, "done": self.iteration == 1}

        def reset_config(self, config):
            return True

    no_checkpoint = {"checkpoint_config": tune.CheckpointConfig(checkpoint_at_end=False)}
    with torch.inference_mode():
        search = make_searcher()
        results = run_tuner(Train, search, tmp_path, 8, run_options=no_checkpoint)
    expected = min(evaluate_quadratic(result.config) + 1 + 1 for result in results)  # as in step
    assert search.pareto_front()["loss"].item() == expected
    assert best_result(tmp_path / "run", scope="avg").estimate == pytest.approx(
        expected - 0.5, 1e-3
    )


def test_concurrency_limiter_in_batch_mode(tmp_path):
    search = make_searcher()
    limiter = ConcurrencyLimiter(search, 2, batch=True)
    results = run_tuner(trainables.train_one_step, limiter, tmp_path, 8, **CONCURRENT)
    assert_history_matches_results(search, results)


def test_repeater_supports_a_single_objective_only(tmp_path):
    search = make_searcher()
    results = run_tuner(trainables.train_one_step, Repeater(search, 2), tmp_path, 16, **CONCURRENT)
    assert len({result.config["x"] for result in results}) == 8
    assert search.study.history.complete_mask.sum() == 8
    assert best_result(results).metrics["loss"] == search.pareto_front()["loss"].item()
    multi_objective = Repeater(make_searcher(metric=["a", "b"], mode=["min", "min"]), 2)
    with pytest.raises(ValueError, match="Repeater forwards only one metric"):
        run_tuner(trainables.train_one_step, multi_objective, tmp_path / "multi_objective", 4)


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda: ASHAScheduler(max_t=9, reduction_factor=3),
        lambda: MedianStoppingRule("training_iteration", grace_period=1, min_samples_required=2),
        lambda: HyperBandForBOHB(max_t=9),
        lambda: ParetoScheduler(max_t=9, reduction_factor=3),
    ],
    ids=["asha", "median", "bohb", "pareto"],
)
def test_early_stopped_trials_are_not_complete(scheduler, tmp_path):
    search = KendoSearch(seed=0)
    options = {"scheduler": scheduler()} | CONCURRENT | MINIMIZE_LOSS
    results = run_tuner(trainables.train_epochs, search, tmp_path, 14, **options)
    lengths = {r.metrics["trial_id"]: r.metrics["training_iteration"] for r in results}
    history = search.study.history
    assert min(lengths.values()) < 9
    assert {i for i, row in history.row_by_trial_id.items() if history.complete_mask[row]} == {
        i for i, length in lengths.items() if length == 9
    }
    assert best_result(results).metrics["training_iteration"] == 9
    assert search.fallback_count == 0


@pytest.mark.parametrize("scheduler", [None, ASHAScheduler, ParetoScheduler])
@pytest.mark.parametrize("end_reason", ["return", "done", "stop"])
def test_trial_that_stops_itself_is_complete(scheduler, end_reason, tmp_path):
    def train(config):
        for step in range(1, 30):
            converged = step == (3 if config["x"] else 7)
            done = {"done": True} if converged and end_reason == "done" else {}
            tune.report({"loss": -config["x"], "converged": int(converged)} | done)
            if converged and end_reason == "return":
                return

    stop = {"stop": {"converged": 1}} if end_reason == "stop" else {}
    search = KendoSearch(points_to_evaluate=[{"x": 0}])
    options = {"scheduler": scheduler and scheduler()} | MINIMIZE_LOSS
    results = run_tuner(train, search, tmp_path, 2, {"x": tune.choice([0, 1])}, stop, **options)
    assert best_result(results).config == {"x": 1}


@pytest.mark.parametrize("is_noisy", [True, False])
def test_best_result_ranks_noisy_trials_by_posterior_mean(tmp_path, is_noisy):
    xs = np.linspace(0, 1, 31)
    noise = np.zeros(len(xs))
    if is_noisy:
        noise = np.random.default_rng(0).normal(0, 0.03, len(xs))
        noise[18] = -0.2  # an outlier at x = 0.6, whose true loss is 0.09

    def train(config):
        return {"loss": (config["x"] - 0.3) ** 2 + float(noise[round(30 * config["x"])])}

    search = KendoSearch(points_to_evaluate=[{"x": x} for x in xs.tolist()])
    results = run_tuner(
        train, search, tmp_path, len(xs), {"x": tune.uniform(0, 1)}, **MINIMIZE_LOSS
    )
    best = best_result(results)
    if is_noisy:
        assert results.get_best_result().config["x"] == pytest.approx(0.6)
        assert abs(best.config["x"] - 0.3) < 0.15
        assert best.interval[0] < (best.config["x"] - 0.3) ** 2 < best.interval[1]
    else:
        assert best.config == results.get_best_result().config
        assert (best.estimate, best.interval) == (best.metrics["loss"], None)


class ProgressStopper(tune.Stopper):
    """Stops all trials like `time_budget_s`, but on their progress, not on elapsed time."""

    def __init__(self):
        self.has_done_trial = self.has_longer_trial = False

    def __call__(self, trial_id, result):
        self.has_done_trial |= result["done"]
        self.has_longer_trial |= result["training_iteration"] > 3
        return False

    def stop_all(self):
        return self.has_done_trial and self.has_longer_trial


def test_best_result_excludes_trials_interrupted_by_a_time_budget(tmp_path):
    space = {"x": tune.choice([0.3, 0.9]), "y": 0.7, "seconds": 0.05}
    space["epochs"] = tune.sample_from(lambda config: 10_000 if config["x"] == 0.3 else 2)
    options = {"run_options": {"stop": ProgressStopper()}} | CONCURRENT | MINIMIZE_LOSS
    results = run_tuner(trainables.train_epochs, KendoSearch(), tmp_path, 2, space, **options)
    assert results.get_best_result().config["x"] == 0.3
    assert best_result(results).config["x"] == 0.9


def test_early_stopping_on_two_objectives(tmp_path):
    def train(config):
        size, overhead = config["size"], config["overhead"]
        for step in range(1, 28):
            metrics = {"acc": size - overhead - 1 / step, "ms": size + overhead}
            if step == 27:
                trainables.report_with_checkpoint(metrics, step)
            else:
                tune.report(metrics)

    space = {"size": tune.uniform(0, 1), "overhead": tune.uniform(0, 1)}
    search = KendoSearch(metric=["acc", "ms"], mode=["max", "min"], seed=0)
    scheduler = ParetoScheduler(max_t=27)
    results = run_tuner(train, search, tmp_path, 40, space, scheduler=scheduler, **CONCURRENT)
    assert sum(result.metrics["training_iteration"] for result in results) < 40 * 27 / 2
    front = pareto_front(results)
    assert front["ms"].min() < 0.2
    assert front["acc"].max() > 0.75
    assert {read_checkpoint(checkpoint)["step"] for checkpoint in front["checkpoint"]} == {27}
    assert front.drop(columns="checkpoint").equals(search.pareto_front())
    assert hypervolume(results, [-1, 2]) == search.hypervolume([-1, 2]) > 2


@pytest.mark.parametrize("use_scheduler", [False, True])
def test_objective_reported_only_in_the_last_result(use_scheduler, tmp_path):
    def train(config):
        for step in range(1, 5):
            tune.report({"loss": config["x"] + config["y"] / step})
        tune.report({"ms": 1 - config["x"]})

    search = KendoSearch(metric=["loss", "ms"], mode=["min", "min"], seed=0)
    scheduler = ParetoScheduler(max_t=4, reduction_factor=2) if use_scheduler else None
    front = pareto_front(run_tuner(train, search, tmp_path, 12, scheduler=scheduler))
    assert len(front) > 1
    assert front["ms"].tolist() == (1 - front["config/x"]).tolist()


def test_pareto_scheduler_works_with_another_searcher(tmp_path):
    objectives = {"metric": ["loss", "x"], "mode": ["min", "max"]}
    results = run_tuner(
        trainables.train_epochs,
        None,
        tmp_path,
        14,
        scheduler=ParetoScheduler(max_t=9, **objectives),
    )
    lengths = {r.metrics["trial_id"]: r.metrics["training_iteration"] for r in results}
    assert min(lengths.values()) == 1
    assert {lengths[i] for i in pareto_front(results, **objectives)["trial_id"]} == {9}


def test_misspelt_objective_ends_the_experiment_early(tmp_path):
    search = KendoSearch(metric=["loss", "latncy"], mode=["min", "min"])
    with pytest.raises(ValueError, match="none has reported 'latncy'"):
        run_tuner(trainables.train_one_step, search, tmp_path, 50)
