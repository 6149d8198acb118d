"""The paper's problems, in its three settings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from botorch import test_functions
from botorch.test_functions.sensitivity_analysis import Ishigami
from scipy.stats import qmc
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import log_loss

from benchmarks.arena.yahpo import Surrogate
from benchmarks.paper.robot import simulate_push

_NAMES = {
    "single": "Branin Rosenbrock2 Rosenbrock4 Hartmann3 Hartmann4 Hartmann6 Borehole RobotPush "
    "Forest",
    "multi": "ZDT2 DTLZ2 VehicleSafety CarSideImpact Penicillin LCBench",
    "active": "Higdon Branin Ishigami Hartmann6 RobotPush Boosting Airfoil",
}
SETTINGS = {setting: names.split() for setting, names in _NAMES.items()}
RELATIVE_NOISE_STD = 0.05  # of active-learning labels, relative to the function's std
_TEST_POINT_COUNT = 500


@dataclass(frozen=True)
class Problem:
    dimension: int
    function: Callable[[np.ndarray], Any]  # maps one point to one value or to K values
    best: float | None = None  # the optimum or its hypervolume; None if unknown
    reference: np.ndarray | None = None  # (K,) for the hypervolume
    rows: np.ndarray | None = None  # the finite domain of a tabular problem

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Return `(n, K)` values."""
        return np.array([self.function(point) for point in x]).reshape(len(x), -1)

    def sample_points(self, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return the 2(d + 1) initial points shared by all methods, test points and a pool."""
        rng, count = np.random.default_rng(seed), 2 * (self.dimension + 1)
        if self.rows is None:
            initial_points = qmc.Sobol(self.dimension, seed=seed).random(32)[:count]
            return initial_points, rng.random((_TEST_POINT_COUNT, self.dimension)), None
        test_points, pool = np.split(rng.permutation(self.rows), [_TEST_POINT_COUNT])
        return pool[:count], test_points, pool


@cache
def load_problem(name: str, data_directory: Path) -> Problem:
    factories: dict[str, Callable[[], Problem]] = {
        "Branin": lambda: _wrap_botorch_problem(test_functions.Branin()),
        "Rosenbrock2": lambda: _wrap_botorch_problem(test_functions.Rosenbrock(2)),
        "Rosenbrock4": lambda: _wrap_botorch_problem(test_functions.Rosenbrock(4)),
        "Hartmann3": lambda: _wrap_botorch_problem(test_functions.Hartmann(3)),
        "Hartmann4": lambda: _wrap_botorch_problem(test_functions.Hartmann(4)),
        "Hartmann6": lambda: _wrap_botorch_problem(test_functions.Hartmann(6)),
        "Ishigami": lambda: _wrap_botorch_problem(Ishigami()),
        "ZDT2": lambda: _wrap_botorch_problem(test_functions.ZDT2(6)),
        "DTLZ2": lambda: _wrap_botorch_problem(test_functions.DTLZ2(6, 3)),
        "VehicleSafety": lambda: _wrap_botorch_problem(test_functions.VehicleSafety()),
        "CarSideImpact": lambda: _wrap_botorch_problem(
            test_functions.CarSideImpact(), objective_count=3
        ),
        "Penicillin": lambda: _wrap_botorch_problem(test_functions.Penicillin()),
        "Borehole": lambda: Problem(
            8, _compute_borehole_flow, _compute_borehole_flow(np.array([1, 0, 1, 1, 1, 0, 0, 1]))
        ),
        "Higdon": lambda: Problem(1, _compute_higdon),
        "RobotPush": lambda: Problem(
            3, lambda u: -simulate_push(*(u * [10, 10, 29] - [5, 5, -1])), 0
        ),
        "Forest": lambda: _load_forest(data_directory),
        "LCBench": lambda: _load_lcbench(data_directory),
        "Boosting": lambda: _load_boosting(data_directory),
        "Airfoil": lambda: _load_airfoil(data_directory),
    }
    return factories[name]()


def _wrap_botorch_problem(source: Any, objective_count: int | None = None) -> Problem:
    low, high = source.bounds

    def function(unit: np.ndarray) -> np.ndarray:
        x = (low + (high - low) * torch.tensor(unit)).clamp(low, high)
        return -source.evaluate_true(x[None]).numpy().ravel()[:objective_count]

    if hasattr(source, "ref_point"):
        volume = None if objective_count else source.max_hv
        return Problem(source.dim, function, volume, -source.ref_point.numpy()[:objective_count])
    minimum = None if isinstance(source, Ishigami) else source._optimal_value
    return Problem(source.dim, function, None if minimum is None else -minimum)


def _compute_borehole_flow(unit: np.ndarray) -> float:
    """Return the water flow through a borehole, in m³ per year."""
    low = np.array([0.05, 100, 63070, 990, 63.1, 700, 1120, 9855])
    high = np.array([0.15, 50000, 115600, 1110, 116, 820, 1680, 12045])
    radius, influence, upper, head, lower, tail, length, conductivity = low + (high - low) * unit
    log_ratio = np.log(influence / radius)
    resistance = 1 + 2 * length * upper / (log_ratio * radius**2 * conductivity) + upper / lower
    return float(2 * np.pi * upper * (head - tail) / (log_ratio * resistance))


def _compute_higdon(unit: np.ndarray) -> float:
    x = 20 * unit[0]
    return np.sin(np.pi * x / 5) + 0.2 * np.cos(4 * np.pi * x / 5) if x <= 9.6 else x / 10 - 1


def _interpolate_log(low: float, high: float, unit: float) -> float:
    """Map `unit` from [0, 1] to [`low`, `high`] on a log scale."""
    return float(low * (high / low) ** unit)


def _load_forest(data_directory: Path) -> Problem:
    table = pd.read_csv(data_directory / "adult/adult.data.gz", header=None, nrows=6000)
    for column in table.select_dtypes(exclude="number"):
        table[column] = table[column].astype("category").cat.codes
    x, y = table.to_numpy()[:, :-1], table.to_numpy()[:, -1]

    def function(unit: np.ndarray) -> float:
        forest = RandomForestClassifier(
            n_estimators=round(_interpolate_log(4, 32, unit[0])),
            max_depth=round(_interpolate_log(2, 32, unit[1])),
            min_samples_split=round(_interpolate_log(2, 128, unit[2])),
            max_features=0.1 + 0.9 * unit[3],
            random_state=0,
        ).fit(x[:2000], y[:2000])
        return -log_loss(y[2000:], forest.predict_proba(x[2000:]))

    return Problem(4, function)


def _load_lcbench(data_directory: Path) -> Problem:
    surrogate = Surrogate(data_directory, "lcbench", "167152")

    def function(unit: np.ndarray) -> list[float]:
        result = surrogate(_decode_config(surrogate.space, unit) | {"epoch": 51})
        return [result["val_accuracy"], -result["time"]]

    return Problem(7, function, reference=np.array([50.0, -120.0]))


def _load_boosting(data_directory: Path) -> Problem:
    surrogate = Surrogate(data_directory, "rbv2_xgboost", "31")
    space = {key: surrogate.space[key] for key in ("nrounds", "eta", "max_depth", "subsample")}
    fixed = {"booster": "gbtree", "num.impute.selected.cpo": "impute.mean", "gamma": 0.01}
    fixed |= {"lambda": 1, "alpha": 0.01, "min_child_weight": 3}
    fixed |= {"colsample_bytree": 1, "colsample_bylevel": 1}
    return Problem(4, lambda unit: -surrogate(fixed | _decode_config(space, unit))["logloss"])


def _decode_config(space: dict[str, Any], unit: np.ndarray) -> dict[str, float]:
    config = {}
    for (key, domain), fraction in zip(space.items(), unit, strict=True):
        is_integer = isinstance(domain.lower, int) and isinstance(domain.upper, int)
        low = domain.lower
        high = domain.upper - 1 if is_integer else domain.upper  # Integer bounds are exclusive.
        is_log = "Log" in type(domain.get_sampler()).__name__
        value = _interpolate_log(low, high, fraction) if is_log else low + (high - low) * fraction
        config[key] = round(value) if is_integer else value
    return config


def _load_airfoil(data_directory: Path) -> Problem:
    table = pd.read_csv(data_directory / "airfoil/airfoil.csv").to_numpy()
    x = (table[:, :5] - table[:, :5].min(0)) / np.ptp(table[:, :5], axis=0)
    levels = dict(zip(map(tuple, x), table[:, 5], strict=True))
    return Problem(5, lambda point: levels[tuple(point)], rows=x)
