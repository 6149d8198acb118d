"""Whole searches on difficult problems. Quality thresholds apply to the median of three seeds."""

import collections
import math
import random
import subprocess
import sys

import moocore
import numpy as np
import pytest
import torch
from botorch.test_functions import Hartmann
from ray import tune

from tests.searcher_helpers import (
    UNIT_SQUARE,
    are_distinct,
    complete_trial,
    make_searcher,
    run_trials,
    suggest_trial,
)
from tests.trainables import evaluate_quadratic

SEEDS = range(3)


def get_best_finite(values):
    return min(value for value in values if value is not None and math.isfinite(value))


def compute_median_best(space, function, count, **options):
    return np.median(
        [
            get_best_finite(run_trials(make_searcher(space, s, **options), function, count)[1])
            for s in SEEDS
        ]
    )


def test_crashes_are_avoided_and_not_repeated():
    def compute_loss(config):
        if config["batch"] * config["width"] > 9000:
            raise RuntimeError("out of memory")
        return 1 / config["batch"] + 1 / config["width"]

    space = {"batch": tune.lograndint(8, 1024), "width": tune.lograndint(8, 1024)}
    runs = [run_trials(make_searcher(space, seed), compute_loss, 60) for seed in SEEDS]
    for configs, _ in runs:
        assert max(collections.Counter(map(repr, configs)).values()) <= 2
    assert np.median([values[30:].count(None) for _, values in runs]) < 10
    assert np.median([get_best_finite(values) for _, values in runs]) < 0.025


@pytest.mark.parametrize("rate", [0.25, 0.5])
def test_random_crashes_do_not_exclude_the_optimum(rate):
    def evaluate_or_crash(config):
        if rng.random() < rate:
            raise RuntimeError("node lost")
        return evaluate_quadratic(config)

    rng = np.random.default_rng(0)
    assert compute_median_best(UNIT_SQUARE, evaluate_or_crash, round(30 / (1 - rate))) < 1e-3


def test_promising_crashed_config_is_retried_once():
    search = make_searcher()
    run_trials(search, evaluate_quadratic, 14)
    trial_id, config = suggest_trial(search)
    search.on_trial_result(trial_id, {"loss": evaluate_quadratic(config), "training_iteration": 1})
    search.on_trial_complete(trial_id, error=True)
    retry_id, retry = suggest_trial(search)
    assert retry == config
    search.on_trial_complete(retry_id, error=True)
    assert config not in run_trials(search, evaluate_quadratic, 10)[0]


@pytest.mark.parametrize(
    "invalid_values", [(math.nan, math.inf), (-math.inf, "broken"), (1e50, sys.float_info.max)]
)
def test_nan_inf_and_penalties_are_never_pareto_optimal(invalid_values):
    def compute_loss(config):
        return (
            invalid_values[0]
            if config["x"] > 0.8
            else invalid_values[1]
            if config["y"] < 0.15
            else evaluate_quadratic(config)
        )

    best_losses = []
    for seed in SEEDS:
        run_trials(search := make_searcher(seed=seed), compute_loss, 40)
        best_losses.append(search.pareto_front()["loss"].item())
    assert min(best_losses) >= 0
    assert np.median(best_losses) < 0.005


def test_search_converges_when_most_of_the_space_fails():
    def compute_loss(config):
        return evaluate_quadratic(config) if config["x"] < 0.35 and config["y"] > 0.6 else math.nan

    assert compute_median_best(UNIT_SQUARE, compute_loss, 45) < 0.005


@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1e-3), (0, 1e-200), (-5, 1e140)])
def test_search_converges_at_any_offset_and_scale(offset, scale):
    runs = [
        run_trials(make_searcher(seed=s), lambda c: offset + scale * evaluate_quadratic(c), 25)[0]
        for s in SEEDS
    ]
    assert np.median([min(map(evaluate_quadratic, configs)) for configs in runs]) < 2e-3


@pytest.mark.parametrize(
    "convert", [np.float32, np.array, torch.tensor, lambda v: torch.tensor([v], requires_grad=True)]
)
def test_metrics_may_be_numpy_or_torch_scalars(convert):
    configs, _ = run_trials(make_searcher(), lambda config: convert(evaluate_quadratic(config)), 20)
    assert min(map(evaluate_quadratic, configs)) < 2e-3


def test_noisy_search_concentrates_near_the_optimum():
    rng = np.random.default_rng(0)
    runs = [
        run_trials(
            make_searcher(seed=s), lambda c: evaluate_quadratic(c) + rng.normal(0, 0.03), 50
        )[0]
        for s in SEEDS
    ]
    assert (
        np.median([np.median(list(map(evaluate_quadratic, configs[30:]))) for configs in runs])
        < 0.03
    )


def test_noisy_search_escapes_a_local_optimum():
    def compute_regret(seed):
        def evaluate_with_noise(config):
            true_values.append(float(problem.evaluate_true(torch.tensor([*config.values()]))))
            return true_values[-1] + rng.normal(0, 0.1)

        rng, true_values = np.random.default_rng(seed), []
        run_trials(
            make_searcher({name: tune.uniform(0, 1) for name in "xyz"}, seed),
            evaluate_with_noise,
            60,
        )
        return min(true_values) - problem.optimal_value

    problem = Hartmann(3)
    assert sum(compute_regret(seed) > 0.3 for seed in range(8)) <= 1  # local optimum: regret 0.77


def test_finite_space_is_exhausted_without_duplicates(get_warnings):
    space = {"depth": tune.randint(1, 11), "act": tune.choice(list("abcd"))}
    search = make_searcher(space)
    configs, _ = run_trials(
        search, lambda c: abs(c["depth"] - 6) + (c["act"] != "c"), 45, workers=4
    )
    assert len(configs) == 40
    assert are_distinct(configs)
    assert "exhausted" in get_warnings()[0]


def test_nonlinear_constraint_is_satisfied():
    constraints = [lambda config: config["x"] * config["y"] <= 0.12]
    runs = [
        run_trials(make_searcher(seed=seed, constraints=constraints), evaluate_quadratic, 40)
        for seed in SEEDS
    ]
    assert all(constraints[0](config) for configs, _ in runs for config in configs)
    assert np.median([get_best_finite(values) for _, values in runs]) < 0.02


def test_integer_constraint_is_satisfied():
    space = {name: tune.randint(1, 16) for name in "abc"}
    options = {"mode": "max", "constraints": [lambda config: sum(config.values()) <= 19]}
    runs = [
        run_trials(make_searcher(space, s, **options), lambda c: math.prod(c.values()), 40)
        for s in SEEDS
    ]
    assert all(sum(config.values()) <= 19 for configs, _ in runs for config in configs)
    assert np.median([max(values) for _, values in runs]) == 252


def test_constraint_with_a_tiny_feasible_region_is_satisfied():
    def is_near_diagonal(config):
        return abs(config["x"] - config["y"]) < 0.0005

    configs, values = run_trials(
        make_searcher(constraints=[is_near_diagonal]), evaluate_quadratic, 25, workers=2
    )
    assert len(configs) == 25
    assert all(map(is_near_diagonal, configs))
    assert get_best_finite(values) < 0.085


def test_search_converges_to_an_outcome_constraint_boundary():
    def evaluate_metrics(config):
        return {"loss": evaluate_quadratic(config), "latency_ms": 40 * config["y"]}

    best_losses = []
    for seed in SEEDS:
        search = make_searcher(seed=seed, outcome_constraints=["latency_ms <= 20"])
        run_trials(search, evaluate_metrics, 30)
        [row] = search.pareto_front().to_dict("records")
        assert row["latency_ms"] <= 20
        assert set(search.kernel_weights()) == {"loss", "latency_ms"}
        best_losses.append(row["loss"])
    assert np.median(best_losses) < 0.045  # the constrained minimum is 0.04


def test_search_finds_a_feasible_point_after_an_infeasible_design():
    search = make_searcher(outcome_constraints=["size < 0.004"])
    run_trials(
        search, lambda c: {"loss": c["x"], "size": (c["x"] - 0.9) ** 2 + (c["y"] - 0.1) ** 2}, 30
    )
    assert search.pareto_front()["loss"].min() < 0.87  # the constrained minimum is 0.837


def test_conditional_space_is_optimised():
    sgd = {"kind": "sgd", "mom": tune.uniform(0, 1)}
    space = {"opt": tune.choice([sgd, {"kind": "adam", "eps": tune.loguniform(1e-9, 1e-3)}])}

    def compute_loss(config):
        opt = config["opt"]
        assert set(opt) == {"kind", "mom" if opt["kind"] == "sgd" else "eps"}
        assert {type(value) for value in opt.values()} == {str, float}
        return (opt["mom"] - 0.8) ** 2 if opt["kind"] == "sgd" else 0.3

    assert compute_median_best(space, compute_loss, 30) < 0.001


def test_quantised_values_lie_on_their_grid():
    space = {"drop": tune.quniform(0.1, 0.7, 0.05), "units": tune.qlograndint(16, 512, 16)}
    configs, _ = run_trials(
        make_searcher(space), lambda c: (c["drop"] - 0.33) ** 2 + (c["units"] / 100 - 1) ** 2, 40
    )
    assert {config["drop"] for config in configs} <= {k / 100 for k in range(10, 71, 5)}
    assert all(type(c["units"]) is int and c["units"] in range(16, 513, 16) for c in configs)
    assert {"drop": 0.35, "units": 96} in configs


def test_list_options_are_optimised():
    stacks = [[48], [96, 24], [64, 64, 8]]
    space = {"stack": tune.choice(stacks), "x": tune.uniform(0, 1)}
    configs, _ = run_trials(make_searcher(space), lambda c: abs(len(c["stack"]) - 2) + c["x"], 30)
    assert all(config["stack"] in stacks for config in configs)
    assert [config["stack"] for config in configs[15:]].count([96, 24]) > 7


def test_nested_initial_point_is_suggested_first():
    space = {"net": {"drop": tune.uniform(0, 0.6), "norm": tune.choice(["bn", "ln"])}}
    first = {"net": {"drop": 0.25, "norm": "ln"}}
    search = make_searcher(space, points_to_evaluate=[first])
    assert run_trials(search, lambda config: config["net"]["drop"], 1)[0] == [first]
    assert search.pareto_front()["config/net/drop"].item() == 0.25
    assert get_best_finite(run_trials(search, lambda config: config["net"]["drop"], 40)[1]) < 0.01


def test_result_of_an_unknown_trial_is_used_only_with_its_config(tmp_path):
    search = make_searcher()
    _, values = run_trials(search, evaluate_quadratic, 8)
    search.save(tmp_path / "state")
    (first, _), (second, config) = suggest_trial(search), suggest_trial(search)
    restored = make_searcher()
    restored.restore(tmp_path / "state")
    restored.on_trial_complete(first, {"loss": -2.0})
    assert restored.pareto_front()["loss"].item() == min(values)
    restored.on_trial_complete(
        second, {"loss": -1.0, "config/x": config["x"], "config/y": config["y"]}
    )
    assert restored.pareto_front()["trial_id"].item() == second
    assert len(run_trials(restored, evaluate_quadratic, 3)[0]) == 3


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_trial_pruned_without_progress_does_not_affect_the_exploration_scale():
    search = make_searcher()
    run_trials(search, evaluate_quadratic, 6)
    search.add_evaluated_point({"x": 0.9, "y": 0.1}, 1.0, pruned=True)
    assert are_distinct(run_trials(search, evaluate_quadratic, 2)[0])


def test_pending_trial_does_not_block_suggestions():
    search = make_searcher()
    _, slow_config = suggest_trial(search)
    configs, values = run_trials(search, evaluate_quadratic, 30, workers=3)
    assert len(configs) == 30
    assert are_distinct([slow_config, *configs])
    assert get_best_finite(values) < 1e-3


@pytest.mark.parametrize("seed", SEEDS)
def test_search_is_space_filling_until_results_vary(seed):
    search = make_searcher(seed=seed)
    configs, _ = run_trials(search, lambda config: 0.125, 40)
    cells = {(int(config["x"] * 4), int(config["y"] * 4)) for config in configs}
    assert are_distinct(configs)
    assert len(cells) >= 14
    assert get_best_finite(run_trials(search, evaluate_quadratic, 20)[1]) < 1e-3


def test_hypervolume_is_invariant_to_objective_scales():
    def compute_hypervolume(seed, scales):
        def evaluate_objectives(config):
            return np.array([config["x"] + config["y"], (1 - config["x"]) ** 2 + config["y"]])

        search = make_searcher(seed=seed, metric=["a", "b"], mode=["min", "min"])
        configs, _ = run_trials(
            search, lambda c: dict(zip("ab", evaluate_objectives(c) * scales, strict=True)), 40
        )
        return moocore.hypervolume(list(map(evaluate_objectives, configs)), ref=[1.1, 1.1])

    unscaled, scaled = (
        np.median([compute_hypervolume(s, scales) for s in SEEDS]) for scales in (1, [1e-10, 1e13])
    )
    assert scaled == pytest.approx(unscaled, rel=0.03)
    assert unscaled > 0.84  # the true front has 0.877


@pytest.mark.parametrize("seed", SEEDS)
def test_pending_suggestions_are_distinct_and_avoid_corners(seed):
    search = make_searcher(UNIT_SQUARE | {"z": tune.uniform(0, 1), "temp": 40}, seed)
    run_trials(search, lambda config: evaluate_quadratic(config) + (config["z"] - 0.5) ** 2, 8)
    configs = [suggest_trial(search)[1] for _ in range(8)]
    assert are_distinct(configs)
    assert all(config["temp"] == 40 for config in configs)
    assert sum(all(min(c[k], 1 - c[k]) < 0.02 for k in "xyz") for c in configs) <= 2


def test_seed_gives_the_same_sequence_in_another_process():
    code = (
        "import random, numpy, torch; random.seed(1); numpy.random.seed(2); torch.manual_seed(3)\n"
        "from tests.searcher_helpers import *; from tests.trainables import evaluate_quadratic\n"
        "print(run_trials(make_searcher(seed=7), evaluate_quadratic, 25)[0])"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    )
    configs, _ = run_trials(make_searcher(seed=7), evaluate_quadratic, 25)
    assert process.stdout.strip() == str(configs)
    # Different seeds can share the four corners of the space.
    assert (
        sum(
            config in configs
            for config in run_trials(make_searcher(seed=8), evaluate_quadratic, 25)[0]
        )
        <= 4
    )


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_search_ignores_and_preserves_global_state(context, preset):
    def get_global_state():
        generators = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), np.geterr()
        return (
            generators,
            modes,
            torch.get_default_dtype(),
            torch.get_default_device(),
            torch.get_num_threads(),
        )

    expected, _ = run_trials(make_searcher(preset=preset), evaluate_quadratic, 9)
    torch.set_default_device("cuda" if torch.cuda.is_available() else "meta")
    torch.set_default_dtype(torch.float16)
    torch.set_num_threads(3)
    try:
        with context():
            before = get_global_state()
            search = make_searcher(preset=preset)
            assert run_trials(search, evaluate_quadratic, 9)[0] == expected
            search.kernel_weights()
            assert get_global_state() == before
    finally:
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(1)


def test_numerical_error_falls_back_and_warns_once(monkeypatch, get_warnings):
    def raise_linalg_error(*args, **kwargs):
        raise torch.linalg.LinAlgError("not positive definite")

    search = make_searcher()
    run_trials(search, evaluate_quadratic, 8)
    with monkeypatch.context() as patch:
        patch.setattr(torch.linalg, "cholesky_ex", raise_linalg_error)
        for _ in range(2):
            complete_trial(search, *suggest_trial(search), evaluate_quadratic)
    assert (
        min(complete_trial(search, *suggest_trial(search), evaluate_quadratic) for _ in range(12))
        < 1e-3
    )
    assert search.fallback_count == 2
    assert len(get_warnings()) == 1


def test_programming_error_propagates(monkeypatch):
    def raise_key_error(*args, **kwargs):
        raise KeyError("missing key")

    search = make_searcher()
    run_trials(search, evaluate_quadratic, 8)
    monkeypatch.setattr(torch.linalg, "cholesky_ex", raise_key_error)
    with pytest.raises(KeyError, match="missing key"):
        suggest_trial(search)
    assert (search.fallback_count, len(search.study.history)) == (0, 8)


def test_cost_penalty_prefers_the_cheapest_of_equally_good_configs():
    def evaluate_metrics(config):
        loss = np.sin(9 * config["x"]) + 0.1 * config["y"] ** 2
        return {"loss": loss, "gpu_h": 100 ** config["z"]}

    def compute_total_cost(**options):
        space = UNIT_SQUARE | {"z": tune.uniform(0, 1)}
        searches = [make_searcher(space, seed, **options) for seed in SEEDS]
        runs = [run_trials(search, evaluate_metrics, 18)[1] for search in searches]
        assert max(min(result["loss"] for result in results) for results in runs) < -0.97
        return sum(result["gpu_h"] for results in runs for result in results[5:])

    assert compute_total_cost(cost="gpu_h") < compute_total_cost() / 2
