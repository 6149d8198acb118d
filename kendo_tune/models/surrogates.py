"""Keep one ensemble per model output up to date with a history."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from kendo_tune.execution import BackgroundCache, Executor, Job
from kendo_tune.gp.dataset import Dataset
from kendo_tune.gp.ensemble import Ensemble
from kendo_tune.gp.fitting import fit_hyperparameters
from kendo_tune.gp.kernel_set import KernelSet, Thetas
from kendo_tune.gp.trend import MeanFunction
from kendo_tune.models.presets import ModelConfig, Preset
from kendo_tune.models.summaries import MAX_STALE_RESULTS, HistorySummary, Summaries
from kendo_tune.models.training_data import ModelOutputs, OutputKey, TrainingData
from kendo_tune.space.search_space import SearchSpace
from kendo_tune.trials.history import History

# A refit blocks once the number of results has doubled since the last fit, with the number of
# new results clamped between this and `MAX_STALE_RESULTS`.
MIN_STALE_RESULTS = 16
_MAX_REFIT_INTERVAL = 32  # new results after which a refit starts, whatever `refit_fraction` is

_MemberKey = tuple[OutputKey, str]  # an output and a kernel name


def build_kernel_set(
    space: SearchSpace, config: ModelConfig, source_posteriors: Sequence[MeanFunction] = ()
) -> KernelSet:
    return config.build_kernel_set(
        space.encoding.unordered_columns,
        len(space.parameters),
        has_fidelity_gap=True,
        source_posteriors=source_posteriors,
    )


@dataclass
class SurrogateState:
    """What an exact restore needs besides the history."""

    thetas: dict[OutputKey, Thetas] = field(default_factory=dict)
    fitted_at: int = 0  # `History.ended_trial_count` when the last fit started
    fit_count: int = 0
    summary: HistorySummary | None = None


class FittedModels(NamedTuple):
    data: TrainingData
    ensembles: ModelOutputs[Ensemble]
    summary: HistorySummary | None = None  # on which the outcomes' ensembles are based


class Surrogates:
    """Schedules hyperparameter refits and caches the training data and the ensembles.

    Ensembles are always conditioned on the current data; only hyperparameters can be stale.
    `source_posteriors[s][k]` is the GP of objective `k` on source task `s`.
    """

    def __init__(
        self,
        history: History,
        preset: Preset,
        executor: Executor,
        source_posteriors: Sequence[Sequence[MeanFunction]],
    ) -> None:
        self._history, self._preset = history, preset
        self._default_kernel_set = build_kernel_set(history.space, preset.model)
        self._transfer_kernel_sets: dict[OutputKey, KernelSet] = {
            index: build_kernel_set(history.space, preset.model, posteriors)
            for index, posteriors in enumerate(zip(*source_posteriors, strict=True))
        }
        self._fit_cache: BackgroundCache[_MemberKey, np.ndarray] = BackgroundCache(executor, "fit")
        self._summaries = Summaries(history, preset, executor, self._get_kernel_set)
        self._data: TrainingData | None = None
        self._modelled_data: TrainingData | None = None  # from which `latest_models` was built
        self._data_version = history.version
        self.state = SurrogateState()
        self.latest_models: FittedModels | None = None

    def restore_state(self, state: SurrogateState) -> None:
        """Copy `state`, dropping hyperparameters that do not match the current kernels."""
        thetas = {
            key: self._get_kernel_set(key).filter_compatible_thetas(output_thetas)
            for key, output_thetas in state.thetas.items()
        }
        self._summaries.set_summary(state.summary)
        self.state = replace(state, thetas=thetas, summary=self._summaries.current)
        self._data = self.latest_models = None

    def get_training_data(self) -> TrainingData:
        if self._data is None or self._data_version != self._history.version:
            self._data = self._summaries.build_training_data()
            self._data_version = self._history.version
        return self._data

    def update_models(self, *, blocking: bool) -> FittedModels:
        """Return ensembles of the current data; unless `blocking`, a refit may be asynchronous."""
        summaries = self._summaries
        if summaries.refresh_summary(self.get_training_data(), blocking=blocking):
            self.state.summary, self._data = summaries.current, None
        data, fit_count = self.get_training_data(), self.state.fit_count
        outcomes = {q: d for q, d in data.datasets.outcomes.items() if q not in summaries.outcomes}
        if datasets := replace(data.datasets, outcomes=outcomes):
            self._refit_hyperparameters(datasets, blocking=blocking)
        is_current = self._modelled_data is data and self.state.fit_count == fit_count
        if self.latest_models is None or not is_current:
            ensembles = data.datasets.map_items(lambda key, _: self._build_ensemble(key, data))
            self.latest_models = FittedModels(
                summaries.rank_by_posterior_mean(data, ensembles.outcomes),
                ensembles,
                summaries.current,
            )
            self._modelled_data = data
        return self.latest_models

    def _get_kernel_set(self, key: OutputKey) -> KernelSet:
        return self._transfer_kernel_sets.get(key, self._default_kernel_set)

    def _build_ensemble(self, key: OutputKey, data: TrainingData) -> Ensemble:
        if isinstance(key, int) and key in self._summaries.outcomes:
            return self._summaries.build_ensemble(key, data)
        dataset = dict(data.datasets.items())[key]
        return self._get_kernel_set(key).build_ensemble(dataset, self.state.thetas[key])

    def _refit_hyperparameters(self, datasets: ModelOutputs[Dataset], *, blocking: bool) -> None:
        state, cache, result_count = self.state, self._fit_cache, self._history.ended_trial_count
        has_unfitted_member = any(
            name not in state.thetas.get(key, {})
            for key, _ in datasets.items()
            for name in self._get_kernel_set(key).kernels
        )
        stale_limit = min(max(MIN_STALE_RESULTS, state.fitted_at), MAX_STALE_RESULTS)
        is_stale = result_count - state.fitted_at > stale_limit
        must_block = blocking or has_unfitted_member or is_stale
        if cache.collect_results(force=must_block):
            self._store_fit_results()

        interval = int(result_count * self._preset.model.refit_fraction)
        interval = max(1, min(interval, _MAX_REFIT_INTERVAL))
        is_due = has_unfitted_member or result_count - state.fitted_at >= interval
        if cache.is_running or not is_due:
            return
        jobs = self._build_fit_jobs(datasets)
        if must_block or not cache.submit_jobs(jobs, result_count):
            # Under load (not `blocking`), remote workers could be slower than this process.
            cache.run_jobs(jobs, result_count, local=not blocking)
            self._store_fit_results()

    def _build_fit_jobs(self, datasets: ModelOutputs[Dataset]) -> dict[_MemberKey, Job]:
        state, tolerance = self.state, self._preset.model.fit_tolerance
        jobs = {}
        for key, dataset in datasets.items():
            kernel_set = self._get_kernel_set(key)
            member_arguments = kernel_set.build_fit_arguments(
                dataset, state.thetas.get(key, {}), state.fit_count, tolerance
            )
            for name, arguments in zip(kernel_set.kernels, member_arguments, strict=True):
                jobs[key, name] = Job(fit_hyperparameters, arguments[0], tuple(arguments[1:]))
        return jobs

    def _store_fit_results(self) -> None:
        thetas: dict[OutputKey, Thetas] = {}
        for (key, name), theta in self._fit_cache.values.items():
            thetas.setdefault(key, {})[name] = theta
        self.state.thetas.update(thetas)
        self.state.fitted_at = self._fit_cache.version
        self.state.fit_count += 1
