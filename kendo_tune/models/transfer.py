"""Source tasks for transfer learning: related runs and the GPs fitted to them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kendo_tune.execution import isolate_torch
from kendo_tune.gp.dataset import Dataset
from kendo_tune.gp.fitting import fit_gp
from kendo_tune.gp.kernels import Matern52
from kendo_tune.gp.posterior import GPPosterior
from kendo_tune.models.presets import PRESETS, ModelConfig
from kendo_tune.models.subsampling import select_training_rows
from kendo_tune.models.training_data import attach_prior_mean, build_inputs, build_training_data
from kendo_tune.space.search_space import SearchSpace
from kendo_tune.trials.history import History

MAX_SOURCE_TASKS = 8
_FIT_TOLERANCE = 0.1  # nats


class SourceTask(NamedTuple):
    points: np.ndarray  # (n, P), best first
    scores: np.ndarray  # (n, K), one column per objective

    @classmethod
    def from_history(cls, history: History) -> SourceTask:
        """Return the subset of a run's trials that a surrogate would be trained on."""
        data = build_training_data(history, PRESETS["default"])
        scores = data.scores[:, : history.objectives.objective_count]
        rows = data.ranked_rows[np.isfinite(scores[data.ranked_rows]).all(1)]
        # Complete trials first, so that the best point's score is observed and not predicted.
        rows = rows[np.argsort(~history.complete_mask[rows], kind="stable")]
        rows = rows[np.isin(rows, select_training_rows(history, rows))]
        return cls(history["point"][rows], scores[rows])

    def convert_to_space(self, old: SearchSpace, new: SearchSpace) -> SourceTask:
        points = [new.parse_config(old.to_config(point))[0] for point in self.points]
        return self._replace(points=np.array(points))

    def fit_posteriors(self, space: SearchSpace, config: ModelConfig) -> list[GPPosterior]:
        """Return one fitted GP per objective."""
        priors = config.build_priors(
            space.encoding.unordered_columns, len(space.parameters), has_fidelity_gap=True
        )
        x, posteriors = build_inputs(space, self.points), []
        with isolate_torch():
            for y in self.scores.T:
                # Not `fit_warp`: it amplifies gaps among the best trials, which do not transfer.
                warp = config.fit_multi_objective_warp(y)
                data = Dataset.from_arrays(x, warp(y))
                data = attach_prior_mean(data, space, config, is_objective=True)
                posteriors.append(fit_gp(data, Matern52(), priors, _FIT_TOLERANCE))
        return posteriors
