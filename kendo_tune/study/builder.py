"""Buffer a study's inputs until its search space and objectives are known."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kendo_tune.execution import Executor, LocalExecutor
from kendo_tune.models.transfer import SourceTask
from kendo_tune.space.encoding import hash_points
from kendo_tune.space.search_space import Config, SearchSpace
from kendo_tune.study.settings import Settings
from kendo_tune.study.study import Study
from kendo_tune.trials.dataframe import TrialTable
from kendo_tune.trials.history import History
from kendo_tune.trials.objectives import ObjectiveSpec, get_metric
from kendo_tune.trials.warm_start import (
    ExternalTrial,
    convert_to_results,
    parse_initial_points,
    parse_prior_point,
)

logger = logging.getLogger(__name__)
_MIN_SOURCE_TRIALS = 3  # trials with a result that the GP of a source task needs


class SourceData(NamedTuple):
    """The trials of a related run, not yet converted to this study's space and objectives."""

    name: str
    trials: list[ExternalTrial] | TrialTable
    objectives: ObjectiveSpec | None = None  # the run's own, if it saved them


@dataclass
class StudyBuilder:
    """The inputs of a study that has not started.

    Attributes:
        default_metric: The metric's name if only a mode is given.
        base: An existing study to extend. It lacks the constraints if they fail in its space.
        accepts_any_space: Whether `space` is provisional. The buffers are then kept, since
            parsing them now would drop the parameters that the final space adds.
        previous_values: What the trials of `base` used for the parameters that `space` adds.
        has_new_prior: Whether `settings.prior` is yet to be validated and its config queued.
        rejected_ids: The `id` of each buffered trial or table for which `build` has raised. If it
            is invalid in a later build too, it is skipped, so that it does not block the others.
    """

    settings: Settings
    executor: Executor
    default_metric: str
    space: SearchSpace | None = None
    base: Study | None = None
    accepts_any_space: bool = False
    previous_values: Config | None = None
    has_new_prior: bool = False
    initial_points: list[Config] = field(default_factory=list)
    trials: list[ExternalTrial] = field(default_factory=list)
    tables: list[TrialTable] = field(default_factory=list)
    sources: list[SourceData] = field(default_factory=list)
    rejected_ids: set[int] = field(default_factory=set)
    _preview: Study | None = field(default=None, init=False, repr=False)

    @property
    def is_complete(self) -> bool:
        """Whether the space and the objectives are known."""
        return self.space is not None and self.settings.objectives.is_complete

    def add_external_trials(self, trials: Sequence[ExternalTrial]) -> None:
        """Buffer trials. If the objectives are known, invalid values raise now, not in `build`."""
        if self.settings.objectives.is_complete:
            for trial in trials:
                convert_to_results(trial, self.settings.objectives)
        self.trials += trials
        self._preview = None

    def add_table(self, table: TrialTable) -> None:
        self.tables.append(table)
        self._preview = None

    def get_preview(self) -> Study:
        """Return a cached study of the results so far, for inspection."""
        if self._preview is None:
            # These inputs and the constraints may be valid only in the final space.
            builder = replace(self, initial_points=[], previous_values=None, has_new_prior=False)
            builder.settings = self.base.settings if self.base else self.settings
            self._preview = builder._build_study()
        return self._preview

    def build(self) -> Study:
        """Return a study of all inputs. Neither the buffers nor `base` change, even on error."""
        study = self._build_study()
        study.validate_space()
        return study

    def _build_study(self) -> Study:
        settings = self.settings.with_defaults(None, None, self.default_metric)
        if self.space is None or not settings.objectives.is_complete:
            missing = "a search space" if self.space is None else "a metric and a mode"
            raise ValueError(
                f"KendoSearch needs {missing}, as an argument or from Tune. Tune passes its "
                "metric and mode only together with a param_space."
            )
        has_inputs = self.trials or self.sources or self.tables or self.initial_points
        has_new_prior = self.has_new_prior and settings.prior is not None
        has_changes = self.base is not None and (
            self.space is not self.base.space
            or self.previous_values
            or len(settings.constraints) != len(self.base.settings.constraints)
        )
        if self.base is None:
            study = Study(settings, History(settings.objectives, self.space), self.executor)
        elif has_inputs or has_changes or has_new_prior:
            study = self.base.copy()
        else:
            return self.base
        if has_changes:
            study.settings = replace(study.settings, constraints=settings.constraints)
            study.replace_space(self.space, self.previous_values)
        convert_trial = partial(convert_to_results, objectives=settings.objectives)
        study.add_external_trials([t for t in self.trials if self._try_input(convert_trial, t)])
        if self.sources:
            study.set_source_tasks([build_source_task(source, study) for source in self.sources])
        for table in self.tables:
            self._try_input(study.add_table, table)
        points = parse_initial_points(self.initial_points, study.space, study.sampler)
        if has_new_prior and settings.prior:
            points = _prepend_prior_point(settings.prior, points, study)
        study.optimizer.queue = [*study.optimizer.queue, *points]
        return study

    def _try_input(self, function: Callable[[Any], object], item: object) -> bool:
        """Return whether `function(item)` succeeds. Its first failure for `item` raises."""
        try:
            function(item)
        except (ValueError, TypeError) as error:
            if id(item) not in self.rejected_ids:
                self.rejected_ids.add(id(item))
                raise
            logger.warning("Skipping an evaluated point or table that was rejected: %s", error)
            return False
        return True


def _prepend_prior_point(prior: Config, points: list[np.ndarray], study: Study) -> list[np.ndarray]:
    """Put the prior's config first, unless it has run. It replaces an equal initial point."""
    prior_point = parse_prior_point(prior, study.space, study.sampler)
    others = [p for p in points if not np.array_equal(p, prior_point, equal_nan=True)]
    fixed = study.optimizer.sampler.fixed
    full_point = (
        prior_point if fixed is None else np.where(np.isnan(prior_point), fixed, prior_point)
    )
    has_run = hash_points(full_point[None])[0] in study.history.tried_keys
    return points if has_run else [prior_point, *others]


def build_source_task(source: SourceData, study: Study) -> SourceTask:
    """Score a related run on the study's objectives or, if it lacks those, on its own."""
    objectives = _select_source_objectives(source, study.history.objectives)
    objectives = replace(objectives, fidelity=None, repeats=None)
    source_study = Study(Settings(objectives), History(objectives, study.space), LocalExecutor())
    try:
        if isinstance(source.trials, TrialTable):
            source_study.add_table(source.trials)
        else:
            source_study.add_external_trials(source.trials)
    except ValueError as error:
        raise ValueError(f"{source.name}: {error}") from error
    task = SourceTask.from_history(source_study.history)
    if len(task.points) < _MIN_SOURCE_TRIALS:
        raise ValueError(
            f"{source.name} has {len(task.points)} trials with a value for "
            f"{list(objectives.metrics)}; it needs {_MIN_SOURCE_TRIALS}."
        )
    if np.isnan(task.points).all():
        names = [parameter.name for parameter in study.space.parameters]
        raise ValueError(f"{source.name} has none of this search's parameters, {names}.")
    return task


def _select_source_objectives(source: SourceData, target: ObjectiveSpec) -> ObjectiveSpec:
    own = source.objectives
    if own and own.objective_count == target.objective_count and isinstance(source.trials, list):
        last_results = [trial.reports[-1] for trial in source.trials if trial.reports]
        for metric in target.metrics:
            if all(get_metric(result, metric) is None for result in last_results):
                return replace(own, outcome_constraints=())
    return replace(target, outcome_constraints=(), cost=None)
