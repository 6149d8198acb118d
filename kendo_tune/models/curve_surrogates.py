"""Keep one learning-curve ensemble per model output up to date with a history."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kendo_tune.execution import BackgroundCache, Executor, Job
from kendo_tune.gp.curve_ensemble import PROGRESS_EXPONENTS, CurveEnsemble
from kendo_tune.gp.curve_posterior import CurveDataset, fit_curve_hyperparameters
from kendo_tune.models.curve_data import CurveData, build_curve_data
from kendo_tune.models.training_data import ModelOutputs, OutputKey
from kendo_tune.trials.history import LEVELS_PER_DOUBLING, NO_LEVEL, History, Status

# From this many running trials on, decisions use stale hyperparameters instead of blocking.
ASYNC_FIT_MIN_RUNNING = 4
# A refit is due when the result count has grown by this fraction, clamped to this range.
_REFIT_GROWTH, _REFIT_INTERVAL_RANGE = 0.35, (3, 128)


@dataclass
class CurveFitState:
    """What an exact restore needs besides the history."""

    thetas: dict[OutputKey, dict[str, np.ndarray]] = field(default_factory=dict)
    members: dict[OutputKey, list[str]] = field(default_factory=dict)  # in use until the next fit
    fitted_at: int = 0  # the result count when the last fit started


class CurveModels(NamedTuple):
    data: CurveData
    ensembles: ModelOutputs[CurveEnsemble]


class CurveSurrogates:
    """The learning-curve model that the searcher and `KendoScheduler` share.

    Attributes:
        max_t: The scheduler's limit on progress, if it is known.
        is_scheduled: Whether a `KendoScheduler` uses the model.
    """

    def __init__(self, history: History, executor: Executor) -> None:
        self._history = history
        self._fit_cache: BackgroundCache[tuple[OutputKey, str], np.ndarray]
        self._fit_cache = BackgroundCache(executor, "curve-fit")
        self._version = -1  # of the history in `latest_models`
        self.max_t: float | None = None
        self.is_scheduled = False
        self.user_prior: Callable[[np.ndarray], np.ndarray] | None = None
        self.state = CurveFitState()
        self.latest_models: CurveModels | None = None

    @property
    def has_partial_curves(self) -> bool:
        """Whether trials are stopped early, so that this model should make the suggestions."""
        history = self._history
        if self.is_scheduled:
            return True
        if history.objectives.objective_count > 1:
            return False  # under fixed rungs, the sampled optima find more of a Pareto front
        is_stopped = (history["status"] == Status.STOPPED) & (history["progress"] > 0)
        return bool(is_stopped.any() and (is_stopped & ~history.complete_mask).any())

    def reset_models(self) -> None:
        self.state, self.latest_models, self._version = CurveFitState(), None, -1

    def update_models(self, required_row: int | None = None) -> CurveModels | None:
        """Return models of the current data, which include `required_row`, or None if too few."""
        history, models = self._history, self.latest_models
        lacks_row = required_row is not None and models and required_row not in models.data.rows
        if self._version != history.version or lacks_row:
            self.latest_models = None
            data = build_curve_data(history, self.max_t, required_row)
            if data is not None:
                outcomes = data.datasets.outcomes
                for k in outcomes.keys() & range(history.objectives.objective_count):
                    outcomes[k] = outcomes[k]._replace(user_prior=self.user_prior)
                self._refit_hyperparameters(data.datasets)
                ensembles = data.datasets.map_items(self._build_ensemble)
                self.latest_models = CurveModels(data, ensembles)
            self._version = history.version
        return self.latest_models

    def _build_ensemble(self, key: OutputKey, dataset: CurveDataset) -> CurveEnsemble:
        thetas = self.state.thetas[key]
        names = self.state.members.get(key, list(thetas))
        ensemble = CurveEnsemble(dataset, {name: thetas[name] for name in names})
        self.state.members.setdefault(key, ensemble.names)
        return ensemble

    def _count_results(self) -> int:
        """Count each trial once, and once more for each doubling of its progress."""
        levels = self._history["level"]
        levels = levels[levels != NO_LEVEL] - self._history.first_level
        return len(levels) + int(levels.sum()) // LEVELS_PER_DOUBLING

    def _refit_hyperparameters(self, datasets: ModelOutputs[CurveDataset]) -> None:
        state, cache, result_count = self.state, self._fit_cache, self._count_results()
        is_busy = (self._history["status"] == Status.RUNNING).sum() >= ASYNC_FIT_MIN_RUNNING
        has_unfitted_output = any(key not in state.thetas for key, _ in datasets.items())
        must_block = has_unfitted_output or not is_busy
        if cache.collect_results(force=must_block):
            self._store_fit_results()
        interval = np.clip(_REFIT_GROWTH * state.fitted_at, *_REFIT_INTERVAL_RANGE)
        is_due = has_unfitted_output or result_count - state.fitted_at >= interval
        if cache.is_running or not is_due:
            return
        jobs = {}
        for key, dataset in datasets.items():
            # All exponents give the same model of an output that does not depend on progress.
            member_count = len(PROGRESS_EXPONENTS) if dataset.improves else 1
            for name, exponent in list(PROGRESS_EXPONENTS.items())[:member_count]:
                start = state.thetas.get(key, {}).get(name)
                jobs[key, name] = Job(
                    fit_curve_hyperparameters, dataset, (exponent, start), is_cpu_only=True
                )
        if must_block or not cache.submit_jobs(jobs, result_count):
            cache.run_jobs(jobs, result_count, local=bool(is_busy))
            self._store_fit_results()

    def _store_fit_results(self) -> None:
        thetas: dict[OutputKey, dict[str, np.ndarray]] = {}
        for (key, name), theta in self._fit_cache.values.items():
            thetas.setdefault(key, {})[name] = theta
        self.state.thetas.update(thetas)
        self.state.members, self.state.fitted_at = {}, self._fit_cache.version
