"""Load benchmark tasks by name."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from botorch import test_functions
from ray import tune

from benchmarks.arena.curves import load_curve_task
from benchmarks.arena.task import Config, Result, Task
from benchmarks.arena.yahpo import LCBENCH_EPOCHS, load_surrogate

TABULAR_MODES = {
    "fcnet": {"val_loss": "min", "train_time": "min"},
    "nasbench201": {"val_acc": "max", "model_size": "min"},
}


def load_task(data_directory: Path, name: str, device: str = "cpu") -> Task:
    """Load `family:instance`, or `family:instance:multi` with cost as a second objective."""
    if name.endswith("transformer"):
        from benchmarks.arena.transformer import make_transformer_task

        return make_transformer_task(name, device)
    family, instance, *multi = name.split(":")
    objective_count = 2 if multi else 1
    if family == "botorch":
        return _make_synthetic_task(instance)
    if family == "curves":
        return load_curve_task(data_directory, instance, objective_count)
    load = _load_tabular_task if family in TABULAR_MODES else _load_surrogate_task
    return load(data_directory, family, instance, objective_count)


def make_test_problem(instance: str) -> Any:
    """Return the BoTorch problem named `Name` or `Name/dimension`."""
    name, _, dimension = instance.partition("/")
    options = {"dim": int(dimension)} if dimension else {}
    if name == "DTLZ2":
        options["num_objectives"] = 3
    return getattr(test_functions, name)(**options)


def _make_synthetic_task(instance: str) -> Task:
    problem = make_test_problem(instance)
    low, high = problem.bounds.tolist()
    if instance.startswith(("Ackley", "Levy")):  # Move the optimum off the centre of the box.
        low = [0.4 * bound for bound in low]
    space = {f"x{i}": tune.uniform(*bounds) for i, bounds in enumerate(zip(low, high, strict=True))}
    names = [f"y{k}" for k in range(getattr(problem, "num_objectives", 1))]

    def evaluate(config: Config, epoch: int) -> Result:
        x = torch.tensor([[config[key] for key in space]], dtype=torch.float64)
        values = problem.evaluate_true(x.clamp(*problem.bounds)).flatten().tolist()
        return dict(zip(names, values, strict=True), seconds=1.0)

    return Task.from_function(space, dict.fromkeys(names, "min"), evaluate)


@cache
def _load_tabular_task(
    data_directory: Path, family: str, instance: str, objective_count: int
) -> Task:
    axes = json.loads((data_directory / family / "space.json").read_text())["axes"]
    modes = dict(list(TABULAR_MODES[family].items())[:objective_count])
    with np.load(data_directory / family / f"{instance}.npz") as file:
        table = {key: np.nanmean(file[key], axis=-1) for key in {*modes, "train_time"}}

    def evaluate(config: Config, epoch: int) -> Result:
        index = tuple(values.index(config[key]) for key, values in axes.items())
        metrics = {key: float(table[key][index]) for key in modes}
        return {**metrics, "seconds": float(table["train_time"][index])}

    space = {key: tune.choice(values) for key, values in axes.items()}
    return Task.from_function(space, modes, evaluate)


def _load_surrogate_task(
    data_directory: Path, family: str, instance: str, objective_count: int
) -> Task:
    surrogate = load_surrogate(data_directory, family, instance)
    has_curves = family == "lcbench"
    quality, cost = ("val_accuracy", "time") if has_curves else ("logloss", "timetrain")
    modes = dict([(quality, "max" if has_curves else "min"), (cost, "min")][:objective_count])

    def evaluate(config: Config, epoch: int) -> Result:
        result = surrogate.evaluate_epoch(config, epoch) if has_curves else surrogate(config)
        return {**{key: result[key] for key in modes}, "seconds": max(result[cost], 1e-3)}

    return Task.from_function(surrogate.space, modes, evaluate, LCBENCH_EPOCHS if has_curves else 1)
