"""Predict one metric for arbitrary configs from the trials of a history."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from kendo_tune.gp.dataset import subsample_indices
from kendo_tune.models.learning_curve import LearningCurveModel
from kendo_tune.models.presets import Preset
from kendo_tune.models.regression import MAX_LABELS, EnsembleRegressor
from kendo_tune.models.surrogates import build_kernel_set
from kendo_tune.models.training_data import build_inputs
from kendo_tune.space.search_space import Config
from kendo_tune.trials.dataframe import read_configs
from kendo_tune.trials.history import History


class MetricPredictor:
    def __init__(self, history: History, outcome_index: int, preset: Preset) -> None:
        outcome = history.objectives.outcomes[outcome_index]
        self.space, self.metric = history.space, outcome.metric
        final = LearningCurveModel(history).predict(outcome_index)
        rows = np.flatnonzero(np.isfinite(final.value))
        if not len(rows):
            raise RuntimeError(f"No trial has a result for {self.metric!r} yet.")
        rows = rows[subsample_indices(len(rows), MAX_LABELS)]
        x = build_inputs(self.space, history["point"][rows], final.fidelity_gap[rows])
        y = outcome.sign * final.value[rows]
        kernel_set = build_kernel_set(self.space, preset.model)
        self.regressor = EnsembleRegressor.fit(x, y, kernel_set, preset.model)

    def predict(
        self, configs: Config | Sequence[Config] | pd.DataFrame
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the metric's predictive mean and standard deviation for each config."""
        if isinstance(configs, pd.DataFrame):
            configs = read_configs(configs, self.space)
        config_list = [configs] if isinstance(configs, dict) else list(configs)
        points = np.empty((len(config_list), len(self.space.parameters)))
        for index, config in enumerate(config_list):
            if not isinstance(config, dict):
                raise TypeError(f"configs must be config dicts or a DataFrame; got {config!r}.")
            points[index], parsed = self.space.parse_config(config)
            # Out-of-range numbers are not errors: the model extrapolates.
            if parsed.errors:
                raise ValueError(f"Config {index} cannot be predicted: {'; '.join(parsed.errors)}.")
        return self.regressor.predict(build_inputs(self.space, points))
