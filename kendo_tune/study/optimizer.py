"""Select the next point with the first applicable suggestion strategy."""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kendo_tune.execution import Executor, LocalExecutor, isolate_torch
from kendo_tune.gp.ensemble import Ensemble
from kendo_tune.models.curve_surrogates import CurveSurrogates
from kendo_tune.models.fidelity_surrogates import FidelityFitState, FidelitySurrogates
from kendo_tune.models.presets import Preset
from kendo_tune.models.prior_mean import PriorMean
from kendo_tune.models.surrogates import Surrogates
from kendo_tune.models.training_data import ModelOutputs, build_inputs
from kendo_tune.models.transfer import SourceTask
from kendo_tune.space.fidelity import Fidelity
from kendo_tune.space.priors import Prior
from kendo_tune.space.sampler import Sampler
from kendo_tune.study.curve_acquisition import CurveAcquisition
from kendo_tune.study.fidelity_proposal import FidelityProposer
from kendo_tune.study.proposal import Proposer
from kendo_tune.study.repeat_policy import select_repeat_row, select_unresolved_row
from kendo_tune.study.strategies import QUASI_RANDOM, STRATEGIES, Suggestion, SuggestionContext
from kendo_tune.trials.history import History

logger = logging.getLogger(__name__)

# Of a design point beyond the initial design, while results are pending or all equal. The others
# are uniform, so that a prior on a plateau cannot hold the search.
_LATE_PRIOR_PROBABILITY = 0.5
# Under `KendoScheduler` one of the first trials is trained to the end, so they avoid the bounds.
_CONTRACTED_POINT_COUNT, _CONTRACTED_SPREAD = 4, 0.6
NUMERICAL_ERRORS = (
    ArithmeticError,
    np.linalg.LinAlgError,
    torch.linalg.LinAlgError,  # type: ignore[attr-defined]
)


class Optimizer:
    """With a `fidelity`, `sampler`, `surrogates` and the proposer see only full-scale points."""

    def __init__(
        self,
        history: History,
        sampler: Sampler,
        preset: Preset,
        executor: Executor,
        seed: int,
        source_tasks: Sequence[SourceTask],
        prior: Prior | None = None,
        fidelity: Fidelity | None = None,
    ) -> None:
        self._queue_sampler = sampler
        if fidelity is not None:
            sampler, preset = fidelity.samplers[0], _restrict_to_target(preset)
        self._history, self.sampler, self._preset, self._seed = history, sampler, preset, seed
        self._executor, self._source_tasks = executor, source_tasks
        self._source_posteriors = [
            task.fit_posteriors(history.space, preset.model) for task in source_tasks
        ]
        self.prior = prior
        self.prior_mean = None if prior is None else PriorMean.from_prior(prior, history.space)
        self._proposer = Proposer(history, sampler, preset, executor)
        self.surrogates = self._create_surrogates(executor)
        self.curve_surrogates = CurveSurrogates(history, executor)
        if self.prior_mean is not None:
            self.curve_surrogates.user_prior = self.prior_mean.evaluate
        self.queue: list[np.ndarray] = []  # points to suggest first; NaN marks unspecified values
        self.fallback_count = 0
        self.fidelity_state = FidelityFitState()
        self._fidelity_proposer: FidelityProposer | None = None
        if fidelity is not None:
            models = FidelitySurrogates(history, fidelity, self._list_hints(), self.fidelity_state)
            reference_point = preset.acquisition.reference_point
            self._fidelity_proposer = FidelityProposer(history, models, prior, reference_point)

    def copy_state_from(self, other: Optimizer) -> None:
        self.surrogates.restore_state(other.surrogates.state)
        self.curve_surrogates.state = copy.deepcopy(other.curve_surrogates.state)
        self.fidelity_state.update(other.fidelity_state)
        self.queue, self.fallback_count = list(other.queue), other.fallback_count

    @property
    def has_planned_points(self) -> bool:
        """Whether the user's points or the initial design have not all been suggested."""
        return bool(self.queue) or self._is_in_initial_design

    @property
    def _is_in_initial_design(self) -> bool:
        history = self._history
        return len(history) < self._preset.acquisition.get_design_size(
            len(history.space.parameters), history.objectives.objective_count
        )

    def create_rng(self, *stream: int) -> np.random.Generator:
        """Return a generator seeded by the trial count, so that no random state is saved."""
        return np.random.default_rng([self._seed, len(self._history), *stream])

    def build_curve_acquisition(self, deciding_row: int | None = None) -> CurveAcquisition | None:
        """Return the priorities under the learning-curve model, or None if results are too few."""
        models = self.curve_surrogates.update_models(deciding_row)
        reference_point = self._preset.acquisition.reference_point
        return models and CurveAcquisition(self._history, models, reference_point, deciding_row)

    def ask(self, trial_id: str, remaining_trials: float = math.inf) -> np.ndarray | None:
        """Record a new trial and return its point, or None if no untried valid point remains."""
        history, rng = self._history, self.create_rng()
        with isolate_torch():
            try:
                point, retry_of = self._run_strategies(rng, remaining_trials)
            except NUMERICAL_ERRORS:
                self.handle_numerical_error()
                point, retry_of = QUASI_RANDOM
            if point is None:
                point = self._sample_design_point(rng)
            if point is None and history.objectives.repeats:
                point = self._select_final_repeat(rng)
        if point is not None:
            history.add_trial(trial_id, point, retry_of=retry_of)
        return point

    def predict_scores(self, rows: np.ndarray, outcome_index: int) -> np.ndarray:
        """Return the latest ensemble's predicted scores for `rows`, or NaN if there is none."""
        curves = self.curve_surrogates.latest_models
        if curves is not None and outcome_index in curves.ensembles.outcomes:
            inputs = curves.data.build_inputs(self._history["point"][rows], rows)
            mean, _ = curves.ensembles.outcomes[outcome_index].predict_final(inputs)
            return curves.data.warps[outcome_index].inverse(mean)
        models = self.surrogates.latest_models
        if models is None or outcome_index not in models.ensembles.outcomes:
            return np.full(len(rows), np.nan)
        x = torch.from_numpy(build_inputs(self._history.space, self._history["point"][rows]))
        with isolate_torch():
            mean = models.ensembles.outcomes[outcome_index].predict(x).marginal.mean.numpy()
        return models.data.warps[outcome_index].inverse(mean)

    def get_latest_weights(self) -> dict[int, dict[str, float]]:
        """Return the kernel weights at the latest suggestion, by outcome index."""
        models = self.curve_surrogates.latest_models or self.surrogates.latest_models
        ensembles = models.ensembles.outcomes if models else {}
        return {index: ensemble.get_kernel_weights() for index, ensemble in ensembles.items()}

    def fit_current_ensembles(self) -> ModelOutputs[Ensemble]:
        """Fit ensembles to all current results, without affecting later suggestions."""
        surrogates = self._create_surrogates(LocalExecutor())
        surrogates.restore_state(self.surrogates.state)
        with isolate_torch():
            return surrogates.update_models(blocking=True).ensembles

    def _sample_design_point(self, rng: np.random.Generator) -> np.ndarray | None:
        history, prior = self._history, self.prior
        if prior and not self._is_in_initial_design and rng.random() > _LATE_PRIOR_PROBABILITY:
            prior = None
        is_early = self.curve_surrogates.is_scheduled and len(history) < _CONTRACTED_POINT_COUNT
        spread = _CONTRACTED_SPREAD if is_early else 1.0
        return self.sampler.sample_design_point(
            len(history), history.tried_keys, rng, prior, spread
        )

    def _select_final_repeat(self, rng: np.random.Generator) -> np.ndarray | None:
        """Return a point to rerun once every config has been tried."""
        try:
            row = select_repeat_row(self._history, rng)
        except NUMERICAL_ERRORS:
            self.handle_numerical_error()
            return None
        row = select_unresolved_row(self._history) if row is None else row
        return None if row is None else self._history["point"][row].copy()

    def _list_hints(self) -> list[Sequence[Any]]:
        """Return, for each source task and for the prior, a prediction of each objective."""
        sources: list[Sequence[Any]] = [*self._source_posteriors]
        if self.prior_mean is not None:
            sources.append([self.prior_mean] * self._history.objectives.objective_count)
        return sources

    def _create_surrogates(self, executor: Executor) -> Surrogates:
        return Surrogates(self._history, self._preset, executor, self._list_hints())

    def _run_strategies(self, rng: np.random.Generator, remaining_trials: float) -> Suggestion:
        context = SuggestionContext(
            history=self._history,
            sampler=self.sampler,
            queue_sampler=self._queue_sampler,
            preset=self._preset,
            queue=self.queue,
            prior=self.prior,
            source_tasks=self._source_tasks,
            source_posteriors=self._source_posteriors,
            surrogates=self.surrogates,
            curve_surrogates=self.curve_surrogates,
            proposer=self._proposer,
            fidelity_proposer=self._fidelity_proposer,
            remaining_trials=remaining_trials,
            rng=rng,
        )
        for strategy in STRATEGIES:
            suggestion = strategy(context)
            if suggestion is not None:
                return suggestion
        return QUASI_RANDOM

    def handle_numerical_error(self) -> None:
        if not self.fallback_count:
            logger.warning(
                "KendoSearch's model failed with a numerical error, so this suggestion is "
                "quasi-random. The search continues; fallback_count counts these failures.",
                exc_info=True,
            )
        self.fallback_count += 1
        # Discard the hyperparameters, which may have caused the error.
        self.surrogates = self._create_surrogates(self._executor)
        self.curve_surrogates.reset_models()
        self.fidelity_state.update(FidelityFitState())


def _restrict_to_target(preset: Preset) -> Preset:
    """Return a preset whose ensembles are not trained on proxies, which may mislead."""

    def select_rows(history: History, ranked_rows: np.ndarray) -> np.ndarray:
        rows = ranked_rows[~history.proxy_mask[ranked_rows]]
        return preset.model.select_training_rows(history, rows)

    return preset.override(select_training_rows=select_rows, use_summaries=False)
