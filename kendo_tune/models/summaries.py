"""Keep the ensembles of a large history conditioned on all of its results.

A job summarises the results at inducing points (`gp.summary`). The driver conditions that summary
on the *recent* results, which have arrived since, so a suggestion's cost does not grow with N.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kendo_tune.acquisition.optima import Optima
from kendo_tune.execution import BackgroundCache, Executor, Job
from kendo_tune.gp.ensemble import Ensemble
from kendo_tune.gp.kernel_set import KernelSet
from kendo_tune.gp.posterior import GPPosterior
from kendo_tune.gp.summary import Summary
from kendo_tune.gp.warping import ClippedWarp
from kendo_tune.models.presets import Preset
from kendo_tune.models.subsampling import MAX_TRAINING_POINTS
from kendo_tune.models.summary_job import (
    DRIVER_SIZE,
    MAX_OBSERVATIONS,
    OutcomeProblem,
    SummaryRequest,
    SummaryResult,
    summarise_outcomes,
    summarise_within_budget,
)
from kendo_tune.models.training_data import TrainingData, build_inputs, build_training_data
from kendo_tune.space.sampler import Sampler
from kendo_tune.trials.history import History, Status
from kendo_tune.trials.pareto import rank_trials

MAX_STALE_RESULTS = 256  # recent results beyond which the driver summarises them itself
MAX_REFRESH_INTERVAL = 64  # recent results after which a job starts
MAX_NOISE_FREE_VARIANCE = 1e-3  # of an ensemble, for its outcome to count as noise-free
_MAX_LATEST_ROWS, _MAX_BEST_ROWS = 80, 16  # of the recent results, on which the driver conditions
_MAX_EVIDENCE_GAP = 15.0  # nats; a member further behind has no weight until the next summary
_MAX_INPUT_ELEMENTS = 4_000_000  # of one dataset; fewer observations are used if D is large
_BUDGET_FRACTION = 0.5  # of the time between two jobs, which a task may take
_MAX_BUDGET_S = 20.0  # a third of a task's timeout
_GLOBAL_CANDIDATE_COUNT, _LOCAL_CANDIDATE_COUNT = 256, 768  # over which paths are maximised
_CENTRE_COUNT, _LOCAL_RADIUS_RANGE = 64, (0.01, 1.0)  # top-ranked trials, and distances from them


class OutcomeSummary(NamedTuple):
    inducing_rows: np.ndarray  # (m,)
    inducing_x: Tensor  # (m, D)
    warp: ClippedWarp  # fitted to the summarised results, and applied to the recent ones too
    members: dict[str, Summary]  # by name


@dataclass(frozen=True)
class HistorySummary:
    progress: np.ndarray  # of each row when it was summarised; NaN if it was not
    outcomes: dict[int, OutcomeSummary]  # by outcome index; those with few results are absent
    optima: dict[str, Optima]  # by member name; they ignore all constraints
    job_index: int


class Summaries:
    """Schedules summary jobs, and builds training data and ensembles from the latest summary."""

    def __init__(
        self,
        history: History,
        preset: Preset,
        executor: Executor,
        get_kernel_set: Callable[[int], KernelSet],
    ) -> None:
        self._history, self._preset, self._get_kernel_set = history, preset, get_kernel_set
        self._cache: BackgroundCache[str, SummaryResult] = BackgroundCache(executor, "summary")
        self._incomplete: dict[int, HistorySummary] = {}  # by cache version, until the job ends
        self._last_start_time: float | None = None
        self._posteriors: dict[int, list[GPPosterior]] = {}
        self.current: HistorySummary | None = None

    def set_summary(self, summary: HistorySummary | None) -> None:
        """Use `summary`, unless its members differ from those of the current kernel sets."""
        for index, outcome in summary.outcomes.items() if summary else ():
            kernel_set = self._get_kernel_set(index)
            thetas = {name: member.theta for name, member in outcome.members.items()}
            if kernel_set.filter_compatible_thetas(thetas).keys() != kernel_set.kernels.keys():
                summary = None
        self.current, self._posteriors = summary if self._preset.model.use_summaries else None, {}

    @property
    def outcomes(self) -> dict[int, OutcomeSummary]:
        return self.current.outcomes if self.current else {}

    def build_training_data(self) -> TrainingData:
        """Return datasets that hold, for a summarised outcome, the inducing and recent rows."""
        history, config = self._history, self._preset.model
        if self.current is None:
            return build_training_data(history, self._preset)
        is_recent = self._find_recent_rows()

        def select_rows(index: int, ranked_rows: np.ndarray) -> np.ndarray:
            if index not in self.outcomes:
                return config.select_training_rows(history, ranked_rows)
            inducing_rows = self.outcomes[index].inducing_rows
            recent_rows = ranked_rows[is_recent[ranked_rows]]
            rows = [
                ranked_rows[np.isin(ranked_rows, inducing_rows, kind="table")],
                recent_rows[:_MAX_BEST_ROWS],
                np.sort(recent_rows)[-_MAX_LATEST_ROWS:],
            ]
            return np.unique(np.concatenate(rows))

        warps = {index: outcome.warp for index, outcome in self.outcomes.items()}
        return build_training_data(history, self._preset, select_rows, warps)

    def build_ensemble(self, index: int, data: TrainingData) -> Ensemble:
        """Return the summary of the outcome at `index`, conditioned on its recent results."""
        kernel_set, dataset = self._get_kernel_set(index), data.datasets.outcomes[index]
        if index not in self._posteriors:
            _, x, _, members = self.outcomes[index]
            zeros = x.new_zeros(len(x))
            inducing = dataset._replace(x=x, y=zeros, extra_noise=zeros)
            self._posteriors[index] = kernel_set.build_summary_posteriors(inducing, members)
        recent = dataset.select_rows(torch.from_numpy(self._find_recent_rows()[data.rows[index]]))
        min_evidence = max(gp.log_evidence for gp in self._posteriors[index]) - _MAX_EVIDENCE_GAP
        posteriors = [
            gp.condition_on_observations(recent)
            if gp.log_evidence > min_evidence
            else replace(gp, log_evidence=-math.inf)
            for gp in self._posteriors[index]
        ]
        return Ensemble.from_members(posteriors, self._preset.model.tempering)

    def rank_by_posterior_mean(
        self, data: TrainingData, ensembles: dict[int, Ensemble]
    ) -> TrainingData:
        """Rank the training rows first, by posterior mean: the top noisy scores are outliers."""
        noisy = {
            index: ensemble.select_top_member()
            for index, ensemble in ensembles.items()
            if index in self.outcomes and ensemble.noise > MAX_NOISE_FREE_VARIANCE
        }
        if not noisy:
            return data
        rows = np.unique(np.concatenate([data.rows[index] for index in noisy]))
        x = torch.from_numpy(build_inputs(self._history.space, self._history["point"][rows]))
        scores = data.scores[rows]
        for index, ensemble in noisy.items():
            mean = data.warps[index].inverse(ensemble.predict(x).marginal.mean.numpy())
            scores[:, index] = np.where(np.isfinite(scores[:, index]), mean, np.nan)
        other_rows = data.ranked_rows[~np.isin(data.ranked_rows, rows, kind="table")]
        rows = rows[rank_trials(scores, self._history.objectives)]
        return replace(data, ranked_rows=np.concatenate([rows, other_rows]))

    def refresh_summary(self, data: TrainingData, *, blocking: bool) -> bool:
        """Collect a finished job, and start one if due; return whether `current` changed.

        With `blocking`, the job has a fixed size, so its result does not depend on the executor.
        """
        history, cache, previous = self._history, self._cache, self.current
        if not self._preset.model.use_summaries or len(history) <= MAX_TRAINING_POINTS:
            return False
        if cache.collect_results():
            self._store_result()
        # `data` lacks the rows of trials that have started since the last result.
        has_score = np.pad(np.isfinite(data.scores), [(0, len(history) - len(data.scores)), (0, 0)])
        is_usable = has_score & (history["status"] != Status.RUNNING)[:, None]
        large_indices = np.flatnonzero(is_usable.sum(0) > MAX_TRAINING_POINTS).tolist()
        is_new = is_usable.any(1) & self._find_recent_rows()
        interval = min(len(history) * self._preset.model.refit_fraction, MAX_REFRESH_INTERVAL)
        new_scores = data.scores[np.flatnonzero(is_new)]
        # A clipped result would hide how much better than all others it is.
        is_due = len(new_scores) >= interval or any(
            index not in self.outcomes
            or (new_scores[:, index] > self.outcomes[index].warp.bounds[1]).any()
            for index in large_indices
        )
        must_block = blocking or (self.current is not None and len(new_scores) > MAX_STALE_RESULTS)
        if large_indices and is_due and (must_block or not cache.is_running):
            version = max([cache.version, *self._incomplete]) + 1
            request, self._incomplete[version] = self._build_request(is_usable, large_indices)
            job = Job(summarise_outcomes, request, (DRIVER_SIZE,))
            task = Job(summarise_within_budget, request, (self._measure_budget(),), fallback=job)
            if must_block or not cache.submit_jobs({"": task}, version):
                cache.run_jobs({"": job}, version, local=not blocking)
                self._store_result()
        return self.current is not previous

    def _find_recent_rows(self) -> np.ndarray:
        """Return a mask of the rows whose latest result is not in the summary."""
        is_recent = np.ones(len(self._history), bool)
        if self.current is not None:
            row_count = len(self.current.progress)
            is_recent[:row_count] = self._history["progress"][:row_count] != self.current.progress
        return is_recent

    def _measure_budget(self) -> float:
        """Return the seconds that a task may take, from the time since the previous job."""
        now = time.monotonic()
        elapsed_s, self._last_start_time = now - (self._last_start_time or now), now
        return min(_BUDGET_FRACTION * elapsed_s, _MAX_BUDGET_S)

    def _build_request(
        self, is_usable: np.ndarray, indices: list[int]
    ) -> tuple[SummaryRequest, HistorySummary]:
        """Return the job's input, and the summary that its result will complete."""
        history, preset = self._history, self._preset
        column_count = len(history.space.encoding.unordered_columns) + 1
        max_count = min(MAX_OBSERVATIONS, _MAX_INPUT_ELEMENTS // column_count)
        inducing_counts = {}

        def select_rows(index: int, ranked_rows: np.ndarray) -> np.ndarray:
            rows = ranked_rows[is_usable[ranked_rows, index]]
            if index not in indices:
                return rows[:0]
            inducing_rows = preset.model.select_training_rows(history, rows)
            inducing_counts[index] = len(inducing_rows)
            latest_rows = np.setdiff1d(rows, inducing_rows)[len(inducing_rows) - max_count :]
            return np.concatenate([inducing_rows, latest_rows])

        data = build_training_data(history, preset, select_rows)
        problems, outcomes = {}, {}
        for index, count in inducing_counts.items():
            dataset, warp = data.datasets.outcomes[index], data.warps[index]
            members = self.outcomes[index].members if index in self.outcomes else {}
            thetas = {name: member.theta for name, member in members.items()}
            problems[index] = OutcomeProblem(dataset, count, self._get_kernel_set(index), thetas)
            rows, x = data.rows[index][:count], dataset.x[:count].clone()
            outcomes[index] = OutcomeSummary(rows, x, ClippedWarp(warp.raw, warp.warped), {})
        job_index = self.current.job_index + 1 if self.current else 0
        request = SummaryRequest(
            problems,
            history.objectives.objective_count,
            self._sample_candidates(data, np.random.default_rng(job_index)),
            preset.acquisition.scalarisation,
            job_index,
        )
        progress = np.where(is_usable.any(1), history["progress"], np.nan)
        return request, HistorySummary(progress, outcomes, {}, job_index)

    def _sample_candidates(self, data: TrainingData, rng: np.random.Generator) -> Tensor:
        """Return `(q, D)` uniform inputs and ones near the best trials, ignoring constraints."""
        space = self._history.space
        if not self._preset.acquisition.needs_optima(self._history.objectives.objective_count):
            return torch.from_numpy(build_inputs(space, self._history["point"][:0]))
        sampler = Sampler(space, constraints=(), seed=0)
        centres = self._history["point"][data.ranked_rows[:_CENTRE_COUNT]]
        points = [
            sampler.sample_global(_GLOBAL_CANDIDATE_COUNT, rng),
            sampler.sample_local(centres, _LOCAL_CANDIDATE_COUNT, _LOCAL_RADIUS_RANGE, rng),
        ]
        return torch.from_numpy(build_inputs(space, np.concatenate(points)))

    def _store_result(self) -> None:
        (result,), version = self._cache.values.values(), self._cache.version
        summary = self._incomplete[version]
        self._incomplete = {key: value for key, value in self._incomplete.items() if key > version}
        outcomes = {
            index: outcome._replace(members=result.summaries[index])
            for index, outcome in summary.outcomes.items()
        }
        self.set_summary(replace(summary, outcomes=outcomes, optima=result.optima))
