"""The best trial, Pareto front and hypervolume of a Tune experiment."""

from __future__ import annotations

import contextlib
import gc
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import pandas as pd
import pyarrow.fs
from ray.tune import Checkpoint, Result
from ray.tune.experiment import Trial

from kendo_tune.execution import LocalExecutor
from kendo_tune.models.best_trial import estimate_best_trial
from kendo_tune.ray_adapter.curves import CurveRecorder, LearningCurve
from kendo_tune.ray_adapter.domains import build_search_space, infer_domains
from kendo_tune.ray_adapter.experiment import ExperimentReader, ExperimentSource
from kendo_tune.ray_adapter.internals import convert_to_result, has_deleted_checkpoints
from kendo_tune.ray_adapter.recovery import (
    get_saved_result,
    load_settings,
    load_space,
    recover_study,
)
from kendo_tune.ray_adapter.trial_logs import read_reports
from kendo_tune.space.config_parser import drop_trial_index
from kendo_tune.space.previous_values import complete_config
from kendo_tune.space.search_space import Config
from kendo_tune.study.serialization import load_user_code
from kendo_tune.study.settings import ReferencePoint
from kendo_tune.study.state_file import StateError
from kendo_tune.study.study import Study
from kendo_tune.study.summary import build_trial_table, compute_hypervolume, find_pareto_rows
from kendo_tune.trials.objectives import Names, ObjectiveSpec, to_float

logger = logging.getLogger(__name__)

_MAX_ERROR_LENGTH = 300  # characters of a trial's error message that are shown
_URI_PREFIXES = {"s3": "s3://", "gcs": "gs://"}  # by the type name of a filesystem


@dataclass(repr=False)
class BestResult(Result):
    """A `ray.tune.Result` with an estimate of the trial's metric.

    Attributes:
        estimate: The trial's score, the mean over its repeats or, if the metric is noisy, its
            posterior mean.
        interval: The 95% interval of that estimate, or None if no noise was detected.
    """

    estimate: float = float("nan")
    interval: tuple[float, float] | None = None


def best_result(
    results: ExperimentSource,
    metric: str | None = None,
    mode: str | None = None,
    scope: str | None = None,
    *,
    outcome_constraints: Sequence[str] | None = None,
    storage_filesystem: pyarrow.fs.FileSystem | None = None,
) -> BestResult:
    """Return the best trial that was fully trained, did not fail and meets `outcome_constraints`.

    Under `scope="all"`, stopped trials count too. The trial may be from a run that this extends.

    Args:
        results: A `ResultGrid`, an `ExperimentAnalysis`, or an experiment's path or URI.
        metric: Defaults to the experiment's, as do `mode`, `scope` and `outcome_constraints`.
    """
    run = ExperimentResults(results, storage_filesystem, metric, mode, scope, outcome_constraints)
    run.settings.require_mode(mode)
    history, objectives = run.history, run.history.objectives
    if objectives.objective_count > 1:
        raise ValueError(
            f"The experiment has several objectives, {list(objectives.metrics)}. Select one with "
            "metric=..., or use pareto_front."
        )
    rows = np.flatnonzero(history.valid_mask & run.is_tune_trial)
    if not len(rows):
        raise ValueError(run.describe_no_valid_trial())
    row, score, interval = estimate_best_trial(
        history, rows, run.find_rows_without_checkpoints(rows)
    )
    sign = objectives.outcomes[0].sign
    if interval is not None:
        low, high = sorted(sign * bound for bound in interval)
        interval = low, high
    result = run.get_result(row, with_dataframe=True)
    result_fields = {field.name: getattr(result, field.name) for field in fields(result)}
    return BestResult(**result_fields, estimate=sign * score, interval=interval)


def pareto_front(
    results: ExperimentSource,
    metric: Names = None,
    mode: Names = None,
    scope: str | None = None,
    *,
    outcome_constraints: Sequence[str] | None = None,
    storage_filesystem: pyarrow.fs.FileSystem | None = None,
) -> pd.DataFrame:
    """Return the Pareto-optimal trials among the valid, fully trained ones.

    The columns are `trial_id`, the metrics, `config/*` and `checkpoint`. The arguments are those
    of `best_result`.
    """
    run = ExperimentResults(results, storage_filesystem, metric, mode, scope, outcome_constraints)
    run.settings.require_mode(mode)
    rows = find_pareto_rows(run.history, run.is_tune_trial)
    checkpoints = pd.Series([run.get_result(row).checkpoint for row in rows], dtype=object)
    return run.build_table(rows).assign(checkpoint=checkpoints)


def hypervolume(
    results: ExperimentSource,
    reference_point: ReferencePoint | None = None,
    metric: Names = None,
    mode: Names = None,
    scope: str | None = None,
    *,
    outcome_constraints: Sequence[str] | None = None,
    storage_filesystem: pyarrow.fs.FileSystem | None = None,
) -> float:
    """Return the hypervolume that `pareto_front` dominates, in the product of the metrics' units.

    Args:
        reference_point: The worst value of interest for each objective. Defaults to the
            searcher's, or else to the worst among the valid trials. To compare experiments, pass
            the same point.
    """
    run = ExperimentResults(results, storage_filesystem, metric, mode, scope, outcome_constraints)
    run.settings.require_mode(mode)
    if reference_point is None:
        reference_point = run.settings.reference_point
    rows = find_pareto_rows(run.history, run.is_tune_trial)
    return compute_hypervolume(run.history, rows, reference_point)


@contextlib.contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """Parsing logs allocates millions of acyclic objects, which trigger futile collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class ExperimentResults:
    """An experiment's trials as a `History`, with each row's config, error and checkpoint.

    Attributes:
        is_tune_trial: Mask of the rows that ran in this experiment or in one that it extends. The
            others were passed as values or table rows, and have no `Result`.
    """

    @_suspend_garbage_collection()
    def __init__(
        self,
        source: ExperimentSource,
        filesystem: pyarrow.fs.FileSystem | None,
        metric: Names,
        mode: Names,
        scope: str | None,
        outcome_constraints: Sequence[str] | None,
    ) -> None:
        self.experiment = experiment = ExperimentReader(source, filesystem)
        self.settings = load_settings(
            experiment,
            metric=metric,
            mode=mode,
            scope=scope,
            outcome_constraints=outcome_constraints,
        )
        last_reports = [trial.last_result for trial in experiment.trials.values()]
        # The lengths of inherited trials, and of running ones, are known only from their logs.
        is_final = all(trial.is_finished() for trial in experiment.trials.values())
        self._curve_recorder = CurveRecorder(
            self.settings.objectives,
            last_reports if is_final and not experiment.inherited_ids else None,
        )
        experiment.report_filter = self._curve_recorder.record_reports
        space = load_space(experiment)
        if space is None:  # only these two options need the points to rank the trials
            needs_points = self.settings.objectives.fidelity or self.settings.objectives.repeats
            configs = [drop_trial_index(trial.config) for trial in experiment.trials.values()]
            space = build_search_space(infer_domains(configs) if needs_points else {})
        self.study = recover_study(experiment, self.settings, space, LocalExecutor())
        self.history = self.study.history
        self.trial_ids = list(self.history.row_by_trial_id)
        self.repeats = self.study.repeats
        tune_ids = experiment.trials.keys() | experiment.inherited_ids
        self.is_tune_trial = np.array([trial_id in tune_ids for trial_id in self.trial_ids], bool)

    def validate_objectives(self) -> None:
        """Raise ValueError if trials have completed and none has reported some objective."""
        metric, history = self._find_unreported_metric(), self.history
        if metric in history.objectives.metrics and history.complete_mask[self.is_tune_trial].any():
            raise ValueError(
                f"No trial has reported {metric!r}; the reported metrics are "
                f"{self.experiment.get_metric_names()}."
            )

    def prepare_models(self) -> bool:
        """Load the saved kernels, or infer a missing space; return whether one was inferred."""
        history, settings, state = self.history, self.settings, self.experiment.state
        is_inferred = not history.space.parameters
        if is_inferred:
            configs = [self.get_config(row) for row in range(len(history))]
            space = build_search_space(infer_domains(configs))
            points, _ = space.parse_configs(configs)
            history.replace_space(space, points, self.is_tune_trial)
        elif state:
            with contextlib.suppress(StateError):  # fall back to the preset's kernels
                settings = replace(settings, **load_user_code(state, {"constraints": ()}))
        self.study = Study(settings, history, LocalExecutor(), self.study.source_tasks)
        return is_inferred

    def build_table(self, rows: np.ndarray) -> pd.DataFrame:
        table = build_trial_table(self.history, rows, [self.get_config(row) for row in rows])
        return table.assign(trial_id=[self._select_trial_id(row) for row in rows])

    def find_rows_without_checkpoints(self, rows: np.ndarray) -> list[int]:
        """Return those of `rows` whose checkpoints `keep_checkpoints` has deleted."""
        trials = {row: self._find_trial(self.trial_ids[row]) for row in rows.tolist()}
        return [row for row, trial in trials.items() if trial and has_deleted_checkpoints(trial)]

    def read_curves(self, trial_id: str) -> list[LearningCurve] | None:
        """Return a trial's curve for each outcome, or None if its run is not found."""
        recorder, reader = self._curve_recorder, self.experiment.find_reader(trial_id)
        if reader and trial_id not in recorder.curves:
            reports = read_reports(reader.trials[trial_id], self.experiment.read_errors)
            recorder.record_reports(trial_id, reports)
        return recorder.curves.get(trial_id)

    def get_live_status(self, trial_id: str) -> str:
        """Return "paused", "running" or "pending" as of Tune's snapshot; "" for an ended trial."""
        trial = self.experiment.trials.get(trial_id)
        if trial is None or trial.is_finished():
            return ""
        if trial.status == Trial.PAUSED:
            return "paused"
        # Tune loads a running trial as pending.
        return "running" if trial.run_metadata.start_time else "pending"

    def get_training_seconds(self, trial_id: str) -> float:
        trial = self._find_trial(trial_id)
        return to_float(trial and trial.last_result.get("time_total_s"))

    def get_checkpoint_path(self, trial_id: str) -> str | None:
        """Return the path or URI of the checkpoint that `get_result` gives the trial."""
        reader = self.experiment.find_reader(trial_id)
        if reader is None or reader.trials[trial_id].checkpoint is None:
            return None
        checkpoint = self._convert_trial(reader, trial_id).checkpoint
        assert checkpoint is not None and checkpoint.filesystem is not None
        return _URI_PREFIXES.get(checkpoint.filesystem.type_name, "") + checkpoint.path

    def get_error_message(self, trial_id: str) -> str:
        """Return the last line of a trial's traceback, or an empty string."""
        trial = self._find_trial(trial_id)
        traceback = str((trial and trial.get_error()) or "")
        return traceback.strip().rpartition("\n")[2][:_MAX_ERROR_LENGTH]

    def get_result(self, row: int, *, with_dataframe: bool = False) -> Result:
        """Return a trial's `Result`; under `scope="all"`, with its best report's checkpoint."""
        trial_id = self._select_trial_id(row)
        reader = self.experiment.find_reader(trial_id)
        if reader is None:
            logger.warning(
                "Trial %s has no checkpoint: its run was moved or deleted. It was in one of %s.",
                trial_id,
                list(self.study.parent_experiments),
            )
            metrics = get_saved_result(self.history, row)
            identity = {"trial_id": trial_id, "config": self.get_config(row)}
            return Result(metrics | identity, checkpoint=None, error=None, path="")
        result = self._convert_trial(reader, trial_id)
        if trial_id in self.experiment.inherited_ids and result.metrics:
            config = self._complete_config(reader.trials[trial_id], row)
            result.metrics = result.metrics | {"config": config}
        if with_dataframe:
            result.metrics_dataframe = reader.read_dataframe(trial_id)
        return result

    def _convert_trial(self, reader: ExperimentReader, trial_id: str) -> Result:
        objectives = self.history.objectives
        result = convert_to_result(reader.analysis, reader.trials[trial_id])
        if objectives.scope == "all" and objectives.objective_count == 1:
            result.checkpoint = _select_best_checkpoint(result, objectives)
        return result

    def describe_no_valid_trial(self) -> str:
        """Return a message that explains why the experiment has no valid trial."""
        history, is_tune_trial = self.history, self.is_tune_trial
        metrics = list(history.objectives.metrics)
        prefix = f"No valid trial for metric={metrics[0] if len(metrics) == 1 else metrics!r}"
        if metric := self._find_unreported_metric():
            return f"{prefix}: none of the {is_tune_trial.sum()} trials reported {metric!r}."
        is_failed = is_tune_trial & history.failed_mask
        is_final = (
            ~history.live_mask if history.objectives.scope == "all" else history.complete_mask
        )
        is_final = is_final & ~np.isnan(history["scores"][:, 0])
        is_scored = is_tune_trial & ~is_failed & is_final
        incomplete_count = (is_tune_trial & ~is_failed & ~is_final).sum()
        outside_count = (is_scored & ~history["in_search_space"]).sum()
        outside = f"{outside_count} lie outside the search space, " if outside_count else ""
        if proxy_count := (is_scored & history["in_search_space"] & history.proxy_mask).sum():
            outside += (
                f"{proxy_count} are below the upper bound of {history.objectives.fidelity!r}, "
            )
        return (
            f"{prefix}: {is_failed.sum()} failed, {incomplete_count} incomplete, {outside}"
            f"{(is_scored & history.candidate_mask).sum()} violate outcome_constraints."
        )

    def _select_trial_id(self, row: int) -> str:
        """Return a row's trial or, for a group, one of the repeats that its mean is over."""
        return self.repeats.get_trial_ids(self.trial_ids[row])[0]

    def _find_trial(self, trial_id: str) -> Trial | None:
        reader = self.experiment.find_reader(trial_id)
        return reader.trials[trial_id] if reader else None

    def get_config(self, row: int) -> Config:
        trial = self._find_trial(self._select_trial_id(row))
        if trial is None:
            return self.history.space.to_config(self.history["point"][row])
        config = self._complete_config(trial, row)
        is_repeated = trial.trial_id in self.repeats.groups or self.history.objectives.repeats
        return drop_trial_index(config) if is_repeated else config

    def _complete_config(self, trial: Trial, row: int) -> Config:
        """Return a trial's config; an inherited one gains its `previous_values`."""
        if trial.trial_id not in self.experiment.inherited_ids:
            return trial.config
        return complete_config(trial.config, self.history.space, self.history["point"][row])

    def _find_unreported_metric(self) -> str | None:
        """Return the first metric that none of the experiment's trials has a value for."""
        scores = self.history["scores"][self.is_tune_trial]
        for outcome, column in zip(self.history.objectives.outcomes, scores.T, strict=True):
            if len(column) and np.isnan(column).all():
                return outcome.metric
        return None


def _select_best_checkpoint(result: Result, objectives: ObjectiveSpec) -> Checkpoint | None:
    """Return the kept checkpoint with the best score, or the latest if none has a score."""
    best_score, best_checkpoint = -np.inf, result.checkpoint
    for checkpoint, metrics in result.best_checkpoints or ():
        if (score := objectives.compute_scores(metrics)[0]) > best_score:
            best_score, best_checkpoint = score, checkpoint
    return best_checkpoint
