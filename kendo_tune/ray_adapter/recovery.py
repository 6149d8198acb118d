"""Rebuild a study from an experiment directory, and reconcile one with Tune after a restore."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
from ray.tune.experiment import Trial
from ray.tune.result import DEFAULT_METRIC

from kendo_tune.execution import Executor
from kendo_tune.models.transfer import MAX_SOURCE_TASKS
from kendo_tune.ray_adapter.domains import build_search_space
from kendo_tune.ray_adapter.experiment import ExperimentReader, ExperimentSource
from kendo_tune.ray_adapter.internals import get_unresolved_config
from kendo_tune.ray_adapter.trial_logs import read_external_trials
from kendo_tune.space.previous_values import fill_previous_values
from kendo_tune.space.sampler import Sampler
from kendo_tune.space.search_space import Config, SearchSpace
from kendo_tune.study import serialization
from kendo_tune.study.builder import SourceData
from kendo_tune.study.settings import Settings
from kendo_tune.study.study import Study
from kendo_tune.trials.dataframe import TrialTable
from kendo_tune.trials.end_reason import EndReason
from kendo_tune.trials.history import History
from kendo_tune.trials.objectives import ObjectiveSpec, get_metric
from kendo_tune.trials.repeats import RepeatGroup
from kendo_tune.trials.successive_halving import RungTable
from kendo_tune.trials.warm_start import ExternalTrial


def load_settings(experiment: ExperimentReader, **overrides: Any) -> Settings:
    """Return the experiment's settings without user code; `overrides` change its objectives."""
    if experiment.state:
        settings = serialization.deserialize_settings(experiment.state)
    else:
        metric, mode = experiment.read_objective()
        settings = Settings(ObjectiveSpec().with_defaults(metric, mode, DEFAULT_METRIC))
    objectives = settings.objectives.with_overrides(DEFAULT_METRIC, **overrides)
    if not objectives.is_complete:
        raise ValueError(
            "The experiment did not save its objective: pass metric and mode. Its trials "
            f"report {experiment.get_metric_names()}."
        )
    if not objectives.has_same_objectives(settings.objectives):
        return replace(settings, objectives=objectives, reference_point=None, min_gain=None)
    return replace(settings, objectives=objectives)


def load_space(experiment: ExperimentReader) -> SearchSpace | None:
    """Return the experiment's space with its trials' objects, or None if it cannot be loaded."""
    space = None
    if experiment.state:
        with contextlib.suppress(ValueError):
            space = serialization.load_space(experiment.state, build_search_space)
    else:
        space = experiment.read_space()
    if space is not None and space.has_placeholders:
        for unresolved_config, config in experiment.get_config_pairs():
            space.register_objects(unresolved_config, config)
    return space


def recover_study(
    experiment: ExperimentReader,
    settings: Settings,
    space: SearchSpace,
    executor: Executor,
    previous_values: Config | None = None,
) -> Study:
    """Return a study of the run's own and inherited trials; live ones count as interrupted."""
    state, saved = experiment.state, None
    if state and serialization.has_saved_layout(state, space):
        saved_settings = serialization.deserialize_settings(state)
        if saved_settings.objectives == settings.objectives:
            saved_settings = settings
        saved = serialization.deserialize_study(state, saved_settings, space, executor)
    if saved and saved.settings is settings:
        study = saved
        study.optimizer.queue, study.rungs, study.suggestion_count = [], RungTable(), 0
    else:
        study = _rescore_earlier_trials(experiment, saved, settings, space, executor)
    groups = experiment.files.repeat_groups
    unended_ids = [i for i in experiment.trials if not study.has_ended(i, groups.get(i))]
    trials = experiment.read_trials(unended_ids)
    if previous_values:
        configs = fill_previous_values([trial.config for trial in trials], space, previous_values)
        trials = [trial._replace(config=c) for trial, c in zip(trials, configs, strict=True)]
    study.add_external_trials(trials)
    study.abandon_running_trials()
    if state:
        study.parent_experiments |= serialization.get_parent_experiments(state)
    study.parent_experiments.update([experiment.files.origin])
    return study


def _rescore_earlier_trials(
    experiment: ExperimentReader,
    saved: Study | None,
    settings: Settings,
    space: SearchSpace,
    executor: Executor,
) -> Study:
    """Return a study with the rows of `saved`, and the results of the trials before this run's.

    A trial whose log is unavailable keeps its saved scores, if they include the objectives.
    """
    objectives = settings.objectives
    history = History(objectives, space)
    trials = experiment.read_inherited_trials()
    if saved is None:
        study = Study(settings, history, executor)
        study.add_external_trials(trials)
        return study

    def has_objectives(results: Sequence[Mapping[str, Any]]) -> bool:
        return all(any(get_metric(r, m) is not None for r in results) for m in objectives.metrics)

    trials = [t for t in trials if has_objectives(t.reports) or t.end_reason == EndReason.CRASHED]
    logged_ids = {t.group.group_id if t.group else t.trial_id for t in trials}
    logged_ids.update(experiment.trials)
    old = saved.history
    new_rows: dict[int, int] = {}
    for trial_id, row in old.row_by_trial_id.items():
        if trial_id not in logged_ids:
            result = get_saved_result(old, row)
            reason = EndReason(old["end_reason"][row]) or EndReason.INTERRUPTED
            if not (has_objectives([result]) or reason == EndReason.CRASHED):
                continue
            trials.append(ExternalTrial(trial_id, {}, [result], reason))
        new_rows[row] = history.add_trial(
            trial_id,
            old["point"][row],
            in_search_space=old["in_search_space"][row],
            retry_of=new_rows.get(old["retry_of"][row], -1),
        )
    source_tasks = saved.source_tasks if objectives.has_same_objectives(old.objectives) else ()
    study = Study(settings, history, executor, source_tasks)
    study.option_fingerprints = saved.option_fingerprints
    study.add_external_trials(trials)
    return study


def get_saved_result(history: History, row: int) -> dict[str, float]:
    """Return a row's scores in the metrics' units, with its progress and cost."""
    objectives = history.objectives
    values = [
        (objectives.time_attr, history["progress"][row] or math.nan),
        (objectives.cost_metric, history["cost"][row]),
    ]
    # In reverse, so that an objective's score replaces that of a constraint on the same metric.
    for outcome, score in zip(objectives.outcomes[::-1], history["scores"][row, ::-1], strict=True):
        values.append((outcome.metric, outcome.sign * score))
    return {name: float(value) for name, value in values if name and not math.isnan(value)}


def resume_study(
    experiment: ExperimentReader,
    settings: Settings,
    space: SearchSpace | None,
    executor: Executor,
    previous_values: Config | None,
) -> Study:
    """Return the experiment's study, converted to `space` if one is given."""
    saved_space = load_space(experiment)
    # Only the saved study, which needs the saved space, has the experiment's own external trials.
    if saved_space is not None and (experiment.state or space is None):
        saved_space_settings = settings
        try:
            Sampler(saved_space, settings.constraints, settings.seed)
        except ValueError:  # they may read a new parameter; the final space validates them
            saved_space_settings = replace(settings, constraints=())
        study = recover_study(experiment, saved_space_settings, saved_space, executor)
    elif space is not None:
        return recover_study(experiment, settings, space, executor, previous_values)
    else:
        raise ValueError(
            "The experiment directory has no search space that can be loaded here: pass space=..."
        )
    if space is not None:
        study.settings = settings
        study.replace_space(space, previous_values)
    return study


def reconcile_trials(
    study: Study,
    trials: Sequence[Trial],
    watched_ids: set[str] | None,
    groups: Mapping[str, RepeatGroup],
) -> set[str]:
    """Update a restored study from Tune's trials, which may be newer or older than its state.

    A `ConcurrencyLimiter` drops the completion of a trial that the restore has resumed, so the
    IDs of unfinished trials are returned, to be checked again.

    Args:
        watched_ids: The previous call's return value, or None for the first call.
        groups: The group of each trial that is a repeat, by trial id.
    """

    def needs_update(trial: Trial) -> bool:
        history = study.repeats.trials if trial.trial_id in groups else study.history
        row = history.row_by_trial_id.get(trial.trial_id)
        if row is None:
            return True
        if not trial.is_finished() or history.has_ended(trial.trial_id):
            return False
        return watched_ids is not None or history["end_reason"][row] == EndReason.NONE

    watched = [trial for trial in trials if watched_ids is None or trial.trial_id in watched_ids]
    updated = [trial for trial in watched if needs_update(trial)]
    if study.space.has_placeholders:
        for trial in updated:
            study.space.register_objects(get_unresolved_config(trial), trial.config)
    study.add_external_trials(read_external_trials(updated, trials, groups))
    live_ids = {trial.trial_id for trial in watched if not trial.is_finished()}
    if watched_ids is None:
        repeat_counts = Counter(groups.values())
        # The Repeater will create the remaining trials of these groups.
        open_ids = {group.group_id for group, count in repeat_counts.items() if count < group.size}
        study.abandon_running_trials(keep=live_ids | open_ids)
    return live_ids


def read_related(related: Sequence[ExperimentSource | pd.DataFrame]) -> list[SourceData]:
    """Read the trials of each experiment or table in `KendoSearch`'s `related` argument."""
    if not (isinstance(related, list | tuple) and len(related) <= MAX_SOURCE_TASKS):
        raise TypeError(
            f"related must be a list of at most {MAX_SOURCE_TASKS} experiments or tables."
        )
    sources = []
    for index, source in enumerate(related):
        name = f"related[{index}]"
        if isinstance(source, pd.DataFrame):
            sources.append(SourceData(name, TrialTable(source.copy())))
            continue
        experiment, objectives = ExperimentReader(source), None
        with contextlib.suppress(ValueError):  # the experiment may not have saved its objectives
            objectives = load_settings(experiment).objectives
        sources.append(SourceData(name, experiment.read_trials(), objectives))
    return sources
