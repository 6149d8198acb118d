"""Build the acquisition function from fitted ensembles, and maximise it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kendo_tune.acquisition.composite import (
    CompositeAcquisition,
    DisagreementTerm,
    ImprovementTerm,
    InputTerm,
    LogTerm,
)
from kendo_tune.acquisition.disagreement import Disagreement
from kendo_tune.acquisition.feasibility import Feasibility, compute_success_threshold
from kendo_tune.acquisition.improvement import Improvement, infer_ideal_point, infer_reference_point
from kendo_tune.acquisition.information_gain import CANDIDATE_COUNT, InformationGainSelector
from kendo_tune.acquisition.maximise import maximise_acquisition
from kendo_tune.acquisition.optima import Optima, PathSearch, sample_optima
from kendo_tune.execution import BackgroundCache, Executor, Job
from kendo_tune.gp.ensemble import Ensemble
from kendo_tune.gp.posterior import MAX_PENDING_NOISE, GPPosterior
from kendo_tune.models.presets import Preset
from kendo_tune.models.surrogates import FittedModels
from kendo_tune.models.training_data import TrainingData, build_inputs
from kendo_tune.models.transfer import SourceTask
from kendo_tune.space.sampler import Sampler
from kendo_tune.trials.history import History, Status
from kendo_tune.trials.pareto import is_non_dominated

MAX_PENDING_POINTS = 96  # the latest running trials to condition on; older ones end soon
MAX_STALE_SUGGESTIONS = 32  # suggestions for which sampled optima can be reused
_MAX_UNOBSERVED_POINTS = 96  # the latest stopped or failed trials to condition on
_MAX_FRONT_SIZE = 64  # top-ranked trials that can define the Pareto front
_MIN_INCUMBENTS = 6  # top-ranked trials around which local candidates are sampled
_LOCAL_RADIUS_RANGE = (0.02, 1.0)  # of those candidates, in the unit cube
_SHORTLIST_SIZE = 64  # candidates that remain after screening
_COST_DECAY_TRIALS = 20  # the trial count at which the cost exponent has halved
_NOISE_EXPLORATION_SLOPE = 8  # exploration scale per unit of noise variance
_PARALLEL_EXPLORATION_SCALE = 1.6  # with several objectives, or with parallel trials
# Otherwise the scale is (this / trial count) to this power, and at least this.
_UNIT_EXPLORATION_TRIALS, _EXPLORATION_DECAY, _MIN_EXPLORATION_SCALE = 20, 0.3, 0.85
_PARALLEL_MIN_RUNNING = 3  # running trials from which that scale applies
_TRANSFER_STARTS_PER_TASK = 10  # best source trials from which the first point is optimised
_TRANSFER_SAMPLES_PER_ROUND = 256


class CandidateBudget(NamedTuple):
    global_count: int  # sampled over the whole space
    local_count: int  # sampled around the incumbents
    samples_per_round: int  # of the local search


_FULL_BUDGET, _REDUCED_BUDGET = CandidateBudget(256, 256, 96), CandidateBudget(64, 128, 48)
_REDUCED_BUDGET_MIN_RUNNING = 16  # from here on, suggestion latency matters more than precision


def get_ranked_rows_in_space(history: History, data: TrainingData) -> np.ndarray:
    return data.ranked_rows[history.candidate_mask[data.ranked_rows]]


def build_pending_inputs(history: History) -> Tensor:
    """Return the model inputs of the latest running trials."""
    points = history["point"][history["status"] == Status.RUNNING][-MAX_PENDING_POINTS:]
    return torch.from_numpy(build_inputs(history.space, points))


def propose_transfer_point(
    tasks: Sequence[SourceTask],
    posteriors: Sequence[Sequence[GPPosterior]],
    history: History,
    sampler: Sampler,
    rng: np.random.Generator,
) -> np.ndarray | None:
    """Maximise the sum of the source GPs' lower confidence bounds.

    The first trial is optimised over the space; later ones are among the tasks' best points.
    """

    def compute_lower_bound(points: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(build_inputs(history.space, points))
        predictions = (gp.predict(x) for task_gps in posteriors for gp in task_gps)
        return np.sum([(f.mean - f.variance.sqrt()).numpy() for f in predictions], 0)

    encoding, is_first_trial = history.space.encoding, len(history) == 0
    count_per_task = _TRANSFER_STARTS_PER_TASK if is_first_trial else 1
    candidates = np.concatenate([task.points[:count_per_task] for task in tasks])
    # Parameters that a source task lacks take the centre of their range.
    unit = np.nan_to_num(encoding.to_unit(candidates), nan=0.5)
    candidates = encoding.from_unit(unit, sampler.fixed)
    candidates = sampler.filter_candidates(candidates, history.tried_keys)
    if not len(candidates):
        return None
    if not is_first_trial:
        return candidates[compute_lower_bound(candidates).argmax()]
    sample_neighbours = partial(sampler.sample_local_candidates, history.tried_keys, rng)
    return maximise_acquisition(
        compute_lower_bound, candidates, sample_neighbours, _TRANSFER_SAMPLES_PER_ROUND
    )


class Proposer:
    def __init__(
        self, history: History, sampler: Sampler, preset: Preset, executor: Executor
    ) -> None:
        config = preset.acquisition
        self._history, self._sampler, self._config = history, sampler, config
        self._is_learning = preset.is_learning
        self._path_search = PathSearch(
            config.path_count, config.feature_count, config.scalarisation
        )
        # L-BFGS-B respects bounds, but not parameter constraints.
        if config.polish_paths and not sampler.constraints:
            free_columns = np.flatnonzero(history.space.encoding.continuous_columns).tolist()
            self._path_search = replace(self._path_search, free_columns=tuple(free_columns))
        # Keyed by member index and versioned by trial count.
        self._optima_cache: BackgroundCache[int, Optima] = BackgroundCache(executor, "optima")

    def propose_point(
        self, models: FittedModels, rng: np.random.Generator, *, blocking: bool
    ) -> np.ndarray | None:
        """Return the acquisition function's maximiser, or None if no untried candidate is found."""
        if self._is_learning:
            return self._propose_for_learning(models, rng)
        history, sampler = self._history, self._sampler
        pending = build_pending_inputs(history)
        budget = _REDUCED_BUDGET if len(pending) >= _REDUCED_BUDGET_MIN_RUNNING else _FULL_BUDGET
        sample_neighbours = partial(sampler.sample_local_candidates, history.tried_keys, rng)

        incumbents = self._select_incumbents(models.data)
        candidates = self._sample_global_candidates(budget.global_count, rng)
        if len(incumbents):
            local = sample_neighbours(incumbents, budget.local_count, _LOCAL_RADIUS_RANGE)
            candidates = np.concatenate([candidates, local])
        if not len(candidates):
            return None
        acquisition, candidates = self._build_acquisition(
            models, pending, incumbents, candidates, rng, blocking=blocking
        )
        return maximise_acquisition(
            lambda points: acquisition(self._to_inputs(points)).numpy(),
            candidates,
            sample_neighbours,
            budget.samples_per_round,
        )

    def _build_acquisition(
        self,
        models: FittedModels,
        pending: Tensor,
        incumbents: np.ndarray,
        candidates: np.ndarray,
        rng: np.random.Generator,
        *,
        blocking: bool,
    ) -> tuple[Callable[[Tensor], Tensor], np.ndarray]:
        """Return the log acquisition function, and the candidates that pass screening."""
        history, config = self._history, self._config
        feasibility = self._build_feasibility(models)
        ranked_rows = get_ranked_rows_in_space(history, models.data)
        valid_rows = ranked_rows[history.valid_mask[ranked_rows]][:_MAX_FRONT_SIZE]
        feasible_pending = pending[feasibility.is_likely_feasible(pending)]
        baseline = torch.cat([self._to_inputs(history["point"][valid_rows]), feasible_pending])
        if feasibility.constraints and not len(baseline):
            # Find a feasible point first: the objective terms would hold the search just outside
            # the constraint boundary.
            return feasibility.compute_log_weight, candidates

        # Stopped trials will not report again, so their remaining variance must attract nothing.
        stopped_rows = np.flatnonzero(
            (history["status"] == Status.STOPPED)
            & ~history.complete_mask
            & (history["progress"] > 0)
        )
        stopped = self._to_inputs(history["point"][stopped_rows[-_MAX_UNOBSERVED_POINTS:]])
        unobserved = torch.cat([pending, stopped])
        ensembles = self._get_objective_ensembles(models)
        members = self._select_member_indices(ensembles)
        # In a long noisy search, one noise-free pending point would outweigh hundreds of results
        # and repel the following suggestions from the optimum.
        max_noise = math.inf if models.summary else MAX_PENDING_NOISE
        objectives = [
            e.select_members(members).condition_on_pending(unobserved, max_noise) for e in ensembles
        ]

        weight_terms: list[LogTerm] = [
            InputTerm(feasibility.compute_log_weight),
            InputTerm(self._build_cost_penalty(models)),
        ]
        objective_terms: list[LogTerm] = []
        if config.use_improvement:
            improvement = self._build_improvement(models.data, objectives, baseline)
            # Summarised results average the noise out, however large its share of the variance.
            noise = 0.0 if models.summary else max(ensemble.noise for ensemble in objectives)
            scale = self._compute_exploration_scale(noise, len(pending), stopped_rows)
            objective_terms.append(ImprovementTerm(improvement, scale))
        if not config.needs_optima(len(objectives)):
            # Screen with the top members alone. Sampled optima would need all candidates.
            top_members = [ensemble.select_top_member() for ensemble in objectives]
            screening = CompositeAcquisition(top_members, weight_terms + objective_terms)
            values = screening(self._to_inputs(candidates)).numpy()
            candidates = candidates[np.argsort(-values, kind="stable")[:_SHORTLIST_SIZE]]
        else:
            is_constrained = (
                self._sampler.constraints or feasibility.constraints or feasibility.success
            )
            if models.summary and models.summary.optima and not is_constrained:
                optima = self._draw_stored_optima(models.summary.optima, objectives, rng)
            else:
                x = self._to_inputs(np.concatenate([candidates, incumbents]))
                is_feasible = feasibility.is_likely_feasible(x)
                if is_feasible.any():
                    x = x[is_feasible]
                optima = self._sample_optima(objectives, members, x, rng, blocking=blocking)
            objective_terms.insert(0, DisagreementTerm(Disagreement(objectives, optima)))
        return CompositeAcquisition(objectives, weight_terms + objective_terms), candidates

    def _propose_for_learning(
        self, models: FittedModels, rng: np.random.Generator
    ) -> np.ndarray | None:
        """Return the most informative candidate, weighted by feasibility and cost."""
        history = self._history
        candidates = self._sample_global_candidates(CANDIDATE_COUNT, rng)[:CANDIDATE_COUNT]
        if not len(candidates):
            return None
        x, feasibility = self._to_inputs(candidates), self._build_feasibility(models)
        is_feasible = feasibility.is_likely_feasible(x)
        if not is_feasible.any():
            return candidates[feasibility.compute_log_weight(x).argmax()]
        candidates, x = candidates[is_feasible.numpy()], x[is_feasible]
        # Failed trials yield no label, so the variance around them must attract nothing.
        failed = self._to_inputs(history["point"][history.failed_mask][-_MAX_UNOBSERVED_POINTS:])
        unobserved = torch.cat([build_pending_inputs(history), failed])
        selector = InformationGainSelector(
            self._get_objective_ensembles(models), x, unobserved, self._config.use_improvement
        )
        log_weight = feasibility.compute_log_weight(x) + self._build_cost_penalty(models)(x)
        return candidates[selector.select_next(log_weight)]

    def _to_inputs(self, points: np.ndarray) -> Tensor:
        return torch.from_numpy(build_inputs(self._history.space, points))

    def _get_objective_ensembles(self, models: FittedModels) -> list[Ensemble]:
        objective_count = self._history.objectives.objective_count
        return [models.ensembles.outcomes[index] for index in range(objective_count)]

    def _sample_global_candidates(self, count: int, rng: np.random.Generator) -> np.ndarray:
        points = self._sampler.sample_global(count, rng)
        return self._sampler.filter_candidates(points, self._history.tried_keys)

    def _select_incumbents(self, data: TrainingData) -> np.ndarray:
        """Return the top-ranked points: as many as are non-dominated, or `_MIN_INCUMBENTS`."""
        history = self._history
        rows = get_ranked_rows_in_space(history, data)
        scores = data.scores[rows[:_MAX_FRONT_SIZE], : history.objectives.objective_count]
        front_size = is_non_dominated(np.nan_to_num(scores, nan=-1e300)).sum()
        return history["point"][rows[: max(_MIN_INCUMBENTS, front_size)]]

    def _select_member_indices(self, ensembles: Sequence[Ensemble]) -> list[int]:
        """Return the members that have at least `min_member_weight` in any of `ensembles`."""
        weights = torch.stack([ensemble.weights for ensemble in ensembles]).amax(0).tolist()
        return [m for m, weight in enumerate(weights) if weight >= self._config.min_member_weight]

    def _prune_ensemble(self, ensemble: Ensemble) -> Ensemble:
        return ensemble.select_members(self._select_member_indices([ensemble]))

    def _build_feasibility(self, models: FittedModels) -> Feasibility:
        objectives, data, ensembles = self._history.objectives, models.data, models.ensembles
        constraints = [
            (self._prune_ensemble(ensemble), float(data.warps[q](objectives.lower_bounds[q])))
            for q, ensemble in ensembles.outcomes.items()
            if q >= objectives.objective_count
        ]
        if ensembles.success is None or data.datasets.success is None:
            return Feasibility(constraints, None)
        success = self._prune_ensemble(ensembles.success)
        threshold = compute_success_threshold(success, data.datasets.success.x)
        return Feasibility(constraints, success, threshold)

    def _build_cost_penalty(self, models: FittedModels) -> Callable[[Tensor], Tensor | float]:
        """Return `x -> log(cost(x) ** -exponent)`, up to a constant."""
        if models.ensembles.cost is None:
            return lambda x: 0.0
        log_cost = models.ensembles.cost.select_top_member()
        # Decay the exponent with the trial count: optimal configs are often expensive.
        exponent = self._config.cost_exponent / (1 + len(self._history) / _COST_DECAY_TRIALS)
        return lambda x: -exponent * log_cost.predict(x).marginal.mean

    def _build_improvement(
        self, data: TrainingData, objectives: list[Ensemble], baseline: Tensor
    ) -> Improvement:
        """Return the improvement over the posterior means at `baseline`, which exclude noise."""
        warps = [data.warps[k] for k in range(len(objectives))]
        means = np.column_stack([e.predict(baseline).marginal.mean.numpy() for e in objectives])
        front = means[is_non_dominated(means)]
        scores = data.scores[:, : len(objectives)]
        if self._config.reference_point is not None:
            reference = np.array(self._config.reference_point)
        elif len(objectives) == 1 or not len(front):
            reference = np.nanmin(scores, 0)
        else:
            raw_front = np.column_stack([warp.inverse(front[:, k]) for k, warp in enumerate(warps)])
            reference = infer_reference_point(raw_front, scores)

        def warp_point(point: np.ndarray) -> np.ndarray:
            return np.array([warp(value) for warp, value in zip(warps, point, strict=True)])

        ideal, gap_ratio = None, self._config.ideal_gap_ratio
        if len(objectives) > 1 and gap_ratio is not None:
            ideal = warp_point(infer_ideal_point(scores, gap_ratio))
        return Improvement(front, warp_point(reference), warps, ideal)

    def _compute_exploration_scale(
        self, noise: float, pending_count: int, stopped_rows: np.ndarray
    ) -> float:
        """Return the multiplier of the posterior standard deviation in the improvement term."""
        # Early hyperparameters are overconfident, and late trials should converge.
        decay = (_UNIT_EXPLORATION_TRIALS / len(self._history)) ** _EXPLORATION_DECAY
        # Under noise, the expected improvement near the incumbent never vanishes.
        scale = max(decay, _MIN_EXPLORATION_SCALE) + _NOISE_EXPLORATION_SLOPE * noise
        # Pending trials already exploit the incumbent, and a Pareto front can be disconnected.
        if pending_count >= _PARALLEL_MIN_RUNNING or self._history.objectives.objective_count > 1:
            scale = max(scale, _PARALLEL_EXPLORATION_SCALE)
        # Early stopping makes a poor trial cheaper than a good one, by this ratio of progress.
        if len(stopped_rows):
            progress = self._history["progress"]
            scale = max(scale, float(np.cbrt(progress.max() / np.median(progress[stopped_rows]))))
        limit = self._config.max_exploration_scale
        return min(max(scale, 1 / limit), limit)

    def _draw_stored_optima(
        self, stored: dict[str, Optima], objectives: list[Ensemble], rng: np.random.Generator
    ) -> list[Optima]:
        """Return `path_count` of each member's `stored` optima, under its current posteriors."""
        optima = []
        for posteriors in zip(*(ensemble.members for ensemble in objectives), strict=True):
            samples = stored[posteriors[0].name]
            indices = rng.choice(len(samples.x), self._config.path_count, replace=False)
            drawn = samples.select_samples(torch.from_numpy(indices))
            optima.append(drawn.update_values(posteriors))
        return optima

    def _sample_optima(
        self,
        objectives: list[Ensemble],
        members: list[int],
        x: Tensor,
        rng: np.random.Generator,
        *,
        blocking: bool,
    ) -> list[Optima]:
        """Return each member's sampled optima among `x`; unless `blocking`, possibly older ones."""
        cache, trial_count = self._optima_cache, len(self._history)
        # For each member, its posterior of every objective.
        posteriors = list(zip(*(ensemble.members for ensemble in objectives), strict=True))
        seeds = rng.integers(2**63, size=len(members)).tolist()
        jobs = {
            member: Job(sample_optima, x, (member_posteriors, self._path_search, seed))
            for member, member_posteriors, seed in zip(members, posteriors, seeds, strict=True)
        }
        cache.collect_results()
        is_recent = bool(cache.values) and trial_count - cache.version <= MAX_STALE_SUGGESTIONS
        if not blocking and is_recent:
            is_refreshing = cache.is_running or cache.submit_jobs(jobs, trial_count)
            if is_refreshing:
                # A member that was pruned in the cached batch uses another member's optima.
                default = next(iter(cache.values.values()))
                return [
                    cache.values.get(member, default).update_values(member_posteriors)
                    for member, member_posteriors in zip(members, posteriors, strict=True)
                ]
        cache.run_jobs(jobs, trial_count, local=not blocking)
        return list(cache.values.values())
