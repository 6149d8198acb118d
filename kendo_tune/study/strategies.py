"""The suggestion strategies, in priority order. A strategy returns None if it does not apply."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch

from kendo_tune.acquisition.feasibility import Feasibility, compute_success_threshold
from kendo_tune.gp.blas import limit_blas_threads
from kendo_tune.gp.posterior import GPPosterior
from kendo_tune.models.curve_surrogates import ASYNC_FIT_MIN_RUNNING, CurveSurrogates
from kendo_tune.models.presets import Preset
from kendo_tune.models.surrogates import FittedModels, Surrogates
from kendo_tune.models.training_data import build_inputs
from kendo_tune.models.transfer import SourceTask
from kendo_tune.space.priors import Prior
from kendo_tune.space.sampler import Sampler
from kendo_tune.study.curve_acquisition import CurveAcquisition
from kendo_tune.study.curve_proposal import CurveProposer
from kendo_tune.study.fidelity_proposal import FidelityProposer
from kendo_tune.study.local_refinement import is_refinement_due, refine_incumbent
from kendo_tune.study.proposal import Proposer, propose_transfer_point
from kendo_tune.study.repeat_policy import is_repeat_due, select_repeat_row
from kendo_tune.study.retry_policy import may_retry, select_retry_row
from kendo_tune.trials.history import History, Status

# Trials chosen from the source tasks alone; few, to limit the loss from negative transfer.
TRANSFER_TRIAL_COUNT = 2
_MIN_LOG_COST_STD = 0.25  # of full-scale trials, for their cost to steer a search with a fidelity


class Suggestion(NamedTuple):
    point: np.ndarray | None  # None requests the next point of the quasi-random design
    retry_of: int = -1  # the row of the crashed trial that this suggestion repeats


QUASI_RANDOM = Suggestion(None)


@dataclass
class SuggestionContext:
    """The inputs of one suggestion. The models are updated on first access."""

    history: History
    sampler: Sampler  # of full-scale points
    queue_sampler: Sampler  # of points at any fidelity
    preset: Preset
    queue: list[np.ndarray]
    prior: Prior | None
    source_tasks: Sequence[SourceTask]
    source_posteriors: Sequence[Sequence[GPPosterior]]
    surrogates: Surrogates
    curve_surrogates: CurveSurrogates
    proposer: Proposer
    fidelity_proposer: FidelityProposer | None
    remaining_trials: float  # that the budget allows, including this one
    rng: np.random.Generator

    @cached_property
    def is_blocking(self) -> bool:
        """Whether this suggestion waits for up-to-date hyperparameters and sampled optima."""
        return bool((self.history["status"] == Status.RUNNING).sum() < ASYNC_FIT_MIN_RUNNING)

    @cached_property
    def curve_acquisition(self) -> CurveAcquisition | None:
        """None unless the learning-curve model applies. It has no members for source tasks."""
        config, surrogates = self.preset.acquisition, self.curve_surrogates
        if not config.use_curve_model or self.source_tasks or not surrogates.has_partial_curves:
            return None
        with limit_blas_threads():
            models = surrogates.update_models()
            return models and CurveAcquisition(self.history, models, config.reference_point)

    @cached_property
    def models(self) -> FittedModels:
        history, models = self.history, self.surrogates.update_models(blocking=self.is_blocking)
        if self.fidelity_proposer is None:
            return models
        costs = history["cost"][history.candidate_mask & history.complete_mask]
        log_costs = np.log(costs[costs > 0])
        if history.objectives.cost and len(log_costs) and log_costs.std() > _MIN_LOG_COST_STD:
            return models
        # The cost is recorded only to compare fidelity levels.
        data = replace(models.data, datasets=replace(models.data.datasets, cost=None))
        return models._replace(data=data, ensembles=replace(models.ensembles, cost=None))


def suggest_queued_point(context: SuggestionContext) -> Suggestion | None:
    if not context.queue:
        return None
    point, tried_keys = context.queue.pop(0), context.history.tried_keys
    if context.sampler.fixed is not None:
        point = np.where(np.isnan(point), context.sampler.fixed, point)
    return Suggestion(
        context.queue_sampler.complete_partial_point(point, tried_keys, context.rng, context.prior)
    )


def suggest_transfer_point(context: SuggestionContext) -> Suggestion | None:
    history, tasks = context.history, context.source_tasks
    if not tasks or context.preset.is_learning or len(history) >= TRANSFER_TRIAL_COUNT:
        return None
    posteriors = context.source_posteriors
    return Suggestion(
        propose_transfer_point(tasks, posteriors, history, context.sampler, context.rng)
    )


def suggest_repeat(context: SuggestionContext) -> Suggestion | None:
    history = context.history
    if not (history.objectives.repeats and is_repeat_due(history, context.remaining_trials)):
        return None
    row = select_repeat_row(history, context.rng)
    return None if row is None else Suggestion(history["point"][row].copy())


def suggest_fidelity_level(context: SuggestionContext) -> Suggestion | None:
    """Apply under `fidelity`, unless its proxies mislead or are yet to give results."""
    if context.fidelity_proposer is None:
        return None
    if retry := suggest_retry(context):
        return retry
    has_failures = context.history.failed_mask.any()

    def compute_log_success(points: np.ndarray) -> np.ndarray | float:
        success = context.models.ensembles.success if has_failures else None
        if success is None or (labels := context.models.data.datasets.success) is None:
            return 0.0
        feasibility = Feasibility([], success, compute_success_threshold(success, labels.x))
        x = torch.from_numpy(build_inputs(context.history.space, points))
        return feasibility.compute_log_weight(x).numpy()

    with limit_blas_threads():
        point = context.fidelity_proposer.propose_point(
            context.rng, context.remaining_trials, compute_log_success
        )
    return None if point is None else Suggestion(point)


def suggest_initial_design(context: SuggestionContext) -> Suggestion | None:
    """Apply until the design is complete and the results are sufficient to fit a model."""
    history = context.history
    if not history.space.parameters:
        return QUASI_RANDOM
    size = context.preset.acquisition.get_design_size(
        len(history.space.parameters), history.objectives.objective_count
    )
    if context.source_tasks and not context.preset.is_learning:
        size += TRANSFER_TRIAL_COUNT  # the design must test the source tasks away from their optima
    if len(history) < size:
        return QUASI_RANDOM
    if context.curve_acquisition is not None:
        return None
    data = context.surrogates.get_training_data()
    return None if data.is_informative(history.objectives.objective_count) else QUASI_RANDOM


def suggest_retry(context: SuggestionContext) -> Suggestion | None:
    if not may_retry(context.history):
        return None  # without fitting `context.models`, which a later strategy may not need
    row = select_retry_row(context.history, context.models)
    return None if row is None else Suggestion(context.history["point"][row].copy(), row)


def suggest_from_learning_curves(context: SuggestionContext) -> Suggestion | None:
    if context.curve_acquisition is None:
        return None
    with limit_blas_threads():
        proposer = CurveProposer(context.curve_acquisition, context.sampler, context.rng)
        return Suggestion(proposer.propose_point(context.remaining_trials))


def suggest_local_refinement(context: SuggestionContext) -> Suggestion | None:
    history, preset, models = context.history, context.preset, context.models
    if not (context.is_blocking and is_refinement_due(history, preset, models)):
        return None
    sample_neighbours = partial(
        context.sampler.sample_local_candidates, history.tried_keys, context.rng
    )
    with torch.inference_mode():
        point = refine_incumbent(history, preset, models, sample_neighbours)
    return None if point is None else Suggestion(point)


def suggest_acquisition_maximum(context: SuggestionContext) -> Suggestion | None:
    models = context.models
    with torch.inference_mode():  # reduces the overhead of thousands of small tensor operations
        point = context.proposer.propose_point(models, context.rng, blocking=context.is_blocking)
    return None if point is None else Suggestion(point)


STRATEGIES: tuple[Callable[[SuggestionContext], Suggestion | None], ...] = (
    suggest_queued_point,
    suggest_transfer_point,
    suggest_repeat,
    suggest_fidelity_level,
    suggest_initial_design,
    suggest_retry,
    suggest_from_learning_curves,
    suggest_local_refinement,
    suggest_acquisition_maximum,
)
