"""The benchmarks import internal modules, so check that they run against the current package."""

from pathlib import Path

import numpy as np
import pytest
from ray import tune

from benchmarks.arena.ablations import ABLATIONS
from benchmarks.arena.searchers import make_scheduler, make_searcher
from benchmarks.arena.simulate import simulate_search
from benchmarks.arena.task import Task
from benchmarks.arena.tracks import Track
from benchmarks.paper.plan import Run
from benchmarks.paper.runner import execute_run

# The trend is only used in a space with a log-scale or integer parameter.
SPACE = {"x": tune.uniform(0, 1), "y": tune.loguniform(0.1, 1)}


@pytest.mark.parametrize(
    ("setting", "problem", "method"),
    [
        ("single", "Branin", "uniform"),
        ("single", "RobotPush", "EGP-TS"),
        ("single", "Borehole", "NEI"),
        ("multi", "ZDT2", "KENDO-MO-PF"),
        ("active", "Higdon", "paper"),
        ("active", "Higdon", "uniform"),
    ],
)
def test_paper_methods_share_the_initial_design(setting, problem, method):
    record = execute_run(Run(setting, problem, method, 0, 2), Path())
    default_record = execute_run(Run(setting, problem, "default", 0, 2), Path())
    assert record["values"][:-2] == default_record["values"][:-2]
    assert np.isfinite(record["values"]).all()
    assert "fit" in default_record["steps"][0]["phases"]
    if method == "uniform":
        assert record["steps"][-1]["weights"] == [[0.333] * 3]


def evaluate_config(config, epoch):
    loss = (config["x"] - 0.3) ** 2 + (config["y"] - 0.6) ** 2 + 1 / epoch
    return {"loss": loss, "seconds": epoch * (1 + config["x"])}


def evaluate_two_objectives(config, epoch):
    return {"loss": np.exp(8 * (config["y"] - config["x"])), "size": max(config["x"], 0.5)}


def run_ablation_scenario(searcher_name, ablation):
    """Return the configs of a short search in which the ablated component is active."""
    task = Task.from_function(SPACE, {"loss": "min"}, evaluate_config, epochs=9)
    scheduler, cost, kernels, budget, workers = None, None, None, 12, 1
    if ablation == "tie_discount":
        task = task.add_initial_plateau(12, [0.5])
        budget = 20
    elif ablation in ("warp_selection", "ideal_point", "disagreement"):
        task = Task.from_function(SPACE, {"loss": "min", "size": "min"}, evaluate_two_objectives)
        budget = 20
    elif ablation == "refinement":
        budget = 24
    elif ablation == "summaries":
        budget, workers = 230, 16
    elif ablation == "curve_model":
        scheduler = make_scheduler("asha", task)
    elif ablation in ("exploration_scale", "cost_penalty", "accrued_cost"):
        scheduler = make_scheduler("asha", task)
        cost, kernels = "time_total_s", ["matern52"]  # with `kernels`, the curve model is off
    searcher = make_searcher(searcher_name, task.space, task.modes, 0, cost=cost, kernels=kernels)
    log = simulate_search(searcher, scheduler, task, Track(budget, workers, [], cost=cost), 0)
    assert searcher.fallback_count == 0
    return log.configs


@pytest.mark.parametrize("ablation", ABLATIONS)
def test_each_ablation_changes_the_search(ablation):
    default_configs = run_ablation_scenario("kendo", ablation)
    assert run_ablation_scenario(f"kendo without {ablation}", ablation) != default_configs
