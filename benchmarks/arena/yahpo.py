"""The YAHPO Gym surrogates: networks fitted to real tuning runs, stored as ONNX."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from ray import tune

from benchmarks.arena.task import make_numeric_domain

LCBENCH_EPOCHS = 50
_RBV2_OUTPUTS = "acc bac auc brier f1 logloss timetrain timepredict memory"
# The order of each network's categorical inputs (data set first), numeric inputs and outputs.
_COLUMNS = {
    "lcbench": (
        "OpenML_task_id",
        "epoch batch_size learning_rate momentum weight_decay num_layers max_units max_dropout",
        "time val_accuracy val_cross_entropy val_balanced_accuracy test_cross_entropy "
        "test_balanced_accuracy",
    ),
    "rbv2_xgboost": (
        "task_id booster num.impute.selected.cpo",
        "nrounds eta gamma lambda alpha subsample max_depth min_child_weight colsample_bytree "
        "colsample_bylevel rate_drop skip_drop trainsize repl",
        _RBV2_OUTPUTS,
    ),
    "rbv2_rpart": (
        "task_id num.impute.selected.cpo",
        "cp maxdepth minbucket minsplit trainsize repl",
        _RBV2_OUTPUTS,
    ),
}
_FIDELITIES = ("epoch", "trainsize", "repl")


class Surrogate:
    """One scenario on one data set: `surrogate(config) -> {metric: value}`."""

    def __init__(self, data_directory: Path, scenario: str, instance: str) -> None:
        directory = data_directory / "yahpo" / scenario
        self._categorical, self._numeric, self._outputs = map(str.split, _COLUMNS[scenario])
        self._codes = json.loads((directory / "encoding.json").read_text())
        spec = json.loads((directory / "config_space.json").read_text())
        parameters = {parameter["name"]: parameter for parameter in spec["hyperparameters"]}
        self._fixed = {
            name: parameters[name]["upper"] for name in _FIDELITIES if name in parameters
        }
        self._fixed[self._categorical[0]] = instance
        self._conditions = [
            (
                condition["child"],
                condition["parent"],
                condition.get("values") or [condition["value"]],
            )
            for condition in spec["conditions"]
        ]
        self.space = {
            name: _make_domain(parameter)
            for name, parameter in parameters.items()
            if name not in self._fixed
        }
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(str(directory / "model.onnx"), options)

    def __call__(self, config: dict[str, Any]) -> dict[str, float]:
        row = {**self._fixed, **config}
        for child, parent, values in self._conditions:
            if row[parent] not in values:
                row[child] = 0.0  # The networks were trained with inactive inputs set to 0.
        codes = [self._codes[name][row[name]] for name in self._categorical]
        inputs = {
            "x_cat": np.array([codes], np.int32),
            "x_cont": np.array([[row[name] for name in self._numeric]], np.float32),
        }
        return dict(zip(self._outputs, self._session.run(None, inputs)[0][0].tolist(), strict=True))

    def evaluate_epoch(self, config: dict[str, Any], epoch: int) -> dict[str, float]:
        """Return LCBench's metrics after `epoch` epochs; its own epoch 1 is the untrained model."""
        return self({**config, "epoch": epoch + 1})


load_surrogate = cache(Surrogate)


def _make_domain(parameter: dict[str, Any]) -> Any:
    if parameter["type"] == "categorical":
        return tune.choice(parameter["choices"])
    is_integer = parameter["type"] == "uniform_int"
    return make_numeric_domain(parameter["lower"], parameter["upper"], is_integer, parameter["log"])
