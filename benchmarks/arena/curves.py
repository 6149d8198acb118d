"""Learning-curve tasks: tables of recorded trainings, and LCBench. Every metric is minimised."""

from __future__ import annotations

import json
import math
from functools import cache
from pathlib import Path

import numpy as np
from ray import tune

from benchmarks.arena.task import (
    Config,
    Result,
    Task,
    Training,
    make_numeric_domain,
    to_unit_interval,
)
from benchmarks.arena.yahpo import LCBENCH_EPOCHS, load_surrogate

NEIGHBOUR_COUNT = 10
MAX_LOG_LENGTH_RATIO = 0.2  # between a config and its table row, if the length is a parameter
_LCBENCH_INPUT_SIZE = 100


def load_curve_task(data_directory: Path, instance: str, objective_count: int) -> Task:
    """Load `lcbench-ID` or the table `curves/INSTANCE.npz`, for one search.

    The second objective, "size", is known from the first report on.
    """
    modes = dict.fromkeys(["loss", "size"][:objective_count], "min")
    if instance.startswith("lcbench-"):
        return _load_lcbench_task(data_directory, instance.removeprefix("lcbench-"), modes)
    return _load_table_task(data_directory / "curves" / f"{instance}.npz", modes)


@cache
def _read_table(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as file:
        return dict(file)


def _load_table_task(path: Path, modes: dict[str, str]) -> Task:
    """Return a task that replays, for each config, the curve of its nearest unused table row."""
    table = _read_table(path)
    header, lengths = json.loads(table["header"].item()), table["lengths"]
    length_key = header["length_parameter"]
    space = {
        spec["name"]: tune.choice(spec["choices"])
        if spec["kind"] == "choice"
        else make_numeric_domain(spec["low"], spec["high"], spec["kind"] == "int", spec["log"])
        for spec in header["parameters"]
    }
    is_used = np.zeros(len(lengths), dtype=bool)

    def start_training(config: Config) -> Training:
        point = np.array([to_unit_interval(domain, config[key]) for key, domain in space.items()])
        distances = np.square(table["unit"] - point) @ table["weights"]
        if length_key:
            distances[np.abs(np.log(lengths / config[length_key])) > MAX_LOG_LENGTH_RATIO] = np.inf
        neighbours = np.argsort(distances)[:NEIGHBOUR_COUNT]
        # Distinct rows give similar configs independent noise. If all are used, take the nearest.
        row = neighbours[np.argmin(is_used[neighbours])]
        is_used[row] = True
        epochs = config[length_key] if length_key else int(lengths[row])

        def evaluate(epoch: int) -> Result:
            # Resample the row's curve to the config's length.
            index = math.ceil(epoch / epochs * lengths[row]) if length_key else epoch
            metrics = {"loss": float(table["curves"][row, index - 1]), "size": float(epochs)}
            return {key: metrics[key] for key in modes}

        return Training(epochs, evaluate)

    return Task(space, modes, start_training, int(lengths.max()), float(lengths.mean()))


def _load_lcbench_task(data_directory: Path, instance: str, modes: dict[str, str]) -> Task:
    surrogate = load_surrogate(data_directory, "lcbench", instance)

    def evaluate(config: Config, epoch: int) -> Result:
        # The size is log10 of the weight count of a funnel-shaped network.
        width, hidden_count = config["max_units"], config["num_layers"] - 1
        size = math.log10(width * (_LCBENCH_INPUT_SIZE + hidden_count * width / 2))
        error = 1 - surrogate.evaluate_epoch(config, epoch)["val_accuracy"] / 100
        metrics = {"loss": error, "size": size}
        return {key: metrics[key] for key in modes}

    return Task.from_function(surrogate.space, modes, evaluate, LCBENCH_EPOCHS)
