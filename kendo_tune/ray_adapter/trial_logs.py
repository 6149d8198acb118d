"""Read Tune's trials: their reports from their logs, and their end reasons from its records."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
import pyarrow.fs
from ray.air.constants import TRAINING_ITERATION
from ray.tune.experiment import Trial
from ray.tune.result import AUTO_RESULT_KEYS

from kendo_tune.ray_adapter import internals
from kendo_tune.ray_adapter.run_files import RunFiles
from kendo_tune.trials.end_reason import EndReason
from kendo_tune.trials.objectives import get_metric, to_float
from kendo_tune.trials.repeats import RepeatGroup
from kendo_tune.trials.warm_start import ExternalTrial

logger = logging.getLogger(__name__)

Report = dict[str, Any]
ReportFilter = Callable[[str, list[Report]], list[Report]]  # takes a trial id and its reports
TUNE_RESULT_KEYS = {*AUTO_RESULT_KEYS, "config", "experiment_tag", "checkpoint_dir_name"}
# Tune logs a torch scalar as its repr.
_TENSOR_REPR = re.compile(r"tensor\(\[*([^,\])]+)\]*[,)].*", re.DOTALL)


def read_external_trials(
    trials: Sequence[Trial],
    all_trials: Iterable[Trial],
    groups: Mapping[str, RepeatGroup],
    run_files: RunFiles | None = None,
    read_errors: list[str] | None = None,
    report_filter: ReportFilter | None = None,
) -> list[ExternalTrial]:
    """Convert `trials`, a subset of a run's `all_trials`.

    Args:
        groups: The group of each trial that is a repeat, by trial id.
        run_files: The run's files, unless a KendoSearch has recorded how its trials ended.
        read_errors: Receives a message for each corrupt line of a log.
        report_filter: Selects the reports to keep, before the next trial's log is read.
    """
    full_length = _find_full_length(all_trials) if trials else None
    converted = []
    for trial in trials:
        log = read_log(trial, [] if read_errors is None else read_errors)
        reason = _infer_end_reason(trial, log, full_length, run_files)
        reports, group = _merge_reports(trial, log), groups.get(trial.trial_id)
        if report_filter:
            reports = report_filter(trial.trial_id, reports)
        converted.append(ExternalTrial(trial.trial_id, trial.config, reports, reason, group=group))
    return converted


def read_reports(trial: Trial, read_errors: list[str] | None = None) -> list[Report]:
    """Return every report of a trial that Tune has kept, in order."""
    return _merge_reports(trial, read_log(trial, [] if read_errors is None else read_errors))


def read_log(trial: Trial, read_errors: list[str]) -> list[Report]:
    """Return the reports in a trial's log; append to `read_errors` for each corrupt line."""
    if trial.storage is None or not trial.relative_logdir:
        return []
    directory, filesystem = trial.storage.trial_fs_path, trial.storage.storage_filesystem
    path = f"{directory}/result.json"
    try:
        with filesystem.open_input_stream(path) as stream:
            content = stream.readall()
    except FileNotFoundError:  # Tune's JSON logger may be disabled
        return _read_csv_log(filesystem, f"{directory}/progress.csv")
    lines = content.splitlines()
    if lines and b"tensor(" not in content:
        with contextlib.suppress(ValueError):  # it cannot skip a corrupt line
            return _parse_intact_log(lines)
    reports = []
    for line_number, line in enumerate(lines, 1):
        object_hook = _unwrap_tensors if b"tensor(" in line else None
        try:
            reports.append(json.loads(line, object_hook=object_hook))
        except ValueError:
            read_errors.append(f"Line {line_number} of {path} is truncated or corrupt; skipped.")
            logger.warning("%s", read_errors[-1])
    return reports


def _parse_intact_log(lines: Sequence[bytes]) -> list[Report]:
    """Parse all lines in one call. Each repeats the config, which is parsed once and shared."""
    config = json.loads(lines[0]).get("config")
    content, entry = b"[" + b",".join(lines) + b"]", b'"config": ' + json.dumps(config).encode()
    if not isinstance(config, dict) or content.count(entry) != len(lines):
        return json.loads(content)
    reports: list[Report] = json.loads(content.replace(entry, b'"config": null'))
    for report in reports:
        report["config"] = config
    return reports


def _read_csv_log(filesystem: pyarrow.fs.FileSystem, path: str) -> list[Report]:
    try:
        with filesystem.open_input_stream(path) as stream:
            frame = pd.read_csv(stream)
    except (FileNotFoundError, ValueError):
        return []
    # A CSV row has NaN for each key that its report lacked.
    return [_unwrap_tensors(row.dropna().to_dict()) for _, row in frame.iterrows()]


def _unwrap_tensors(report: dict[Any, Any]) -> Report:
    """Replace each string such as "tensor(0.5)" with the number in it, "0.5"."""
    matches = {k: _TENSOR_REPR.fullmatch(v) for k, v in report.items() if isinstance(v, str)}
    return report | {key: match[1] for key, match in matches.items() if match}


def _get_iteration(report: Report) -> int:
    return int(report.get(TRAINING_ITERATION, 0))


def _merge_reports(trial: Trial, log: Sequence[Report]) -> list[Report]:
    """Return a trial's `log`, completed with the reports that Tune's snapshot holds."""
    reports, iteration = list(log), _get_iteration(trial.last_result)
    logged_iteration = _get_iteration(log[-1]) if log else 0
    # The log is written at each report and `last_result` every few seconds: either may be ahead.
    if iteration > logged_iteration:
        reports.append(trial.last_result)
    elif log and iteration == logged_iteration:
        reports[-1] = trial.last_result
    lost_reports = _recover_lost_reports(trial, reports)
    if not lost_reports:
        return reports
    merged = []
    for report in reports:
        while lost_reports and _get_iteration(lost_reports[-1]) < _get_iteration(report):
            merged.append(lost_reports.pop())
        merged.append(report)
    return merged


def _recover_lost_reports(trial: Trial, reports: Sequence[Report]) -> list[Report]:
    """Return what Tune's snapshot holds of the iterations that `reports` lack, latest first.

    A trial that resumes overwrites its log with the last uploaded copy. The snapshot still has
    the report of each kept checkpoint, and each metric's extremes, which `scope="all"` needs.
    """
    iterations = set(map(_get_iteration, reports)) - {0}
    if len(iterations) == max(iterations, default=0):
        return []
    saved = {_get_iteration(report): report for report in internals.get_checkpoint_reports(trial)}
    lost = [report for i, report in saved.items() if i and i not in iterations]
    iterations.update(saved)
    if iteration := next((i for i in range(1, max(iterations)) if i not in iterations), None):
        lost += _recover_statistics(trial, [*reports, *lost], iteration)
    return sorted(lost, key=_get_iteration)[::-1]


def _recover_statistics(trial: Trial, reports: Sequence[Report], iteration: int) -> list[Report]:
    """Return reports at `iteration` with the extreme and last values that `reports` lack."""
    recovered: dict[str, Report] = {"min": {}, "max": {}, "last": {}}
    later_reports = [report for report in reports if _get_iteration(report) > iteration]
    for metric, statistics in trial.metric_analysis.items():
        if metric.partition("/")[0] in TUNE_RESULT_KEYS:
            continue
        values = {to_float(get_metric(report, metric)) for report in reports}
        for kind in ("min", "max"):
            if math.isfinite(value := to_float(statistics[kind])) and value not in values:
                recovered[kind][metric] = value
        if all(get_metric(report, metric) is None for report in later_reports):
            recovered["last"][metric] = statistics["last"]
    return [report | {TRAINING_ITERATION: iteration} for report in recovered.values() if report]


def _find_full_length(trials: Iterable[Trial]) -> int | None:
    """Return the largest `training_iteration`, if some trial was done at that iteration."""
    results = [trial.last_result for trial in trials]
    longest = max(map(_get_iteration, results), default=0)
    if any(result.get("done") and _get_iteration(result) == longest for result in results):
        return longest
    return None


def _infer_end_reason(
    trial: Trial, log: Sequence[Report], full_length: int | None, run_files: RunFiles | None
) -> EndReason:
    """Return why a trial ended, or `UNKNOWN` if Tune's records allow several reasons."""
    if trial.status == Trial.ERROR:
        return EndReason.CRASHED
    if trial.status != Trial.TERMINATED:
        return EndReason.INTERRUPTED
    if reason := internals.get_end_reason(trial):
        return reason
    last_result, last_logged = trial.last_result, log[-1] if log else {}
    iteration, logged_iteration = _get_iteration(last_result), _get_iteration(last_logged)
    if internals.meets_stop_criteria(last_result, trial.stopping_criterion):
        return EndReason.STOP_CRITERION
    if last_result.get("done"):
        # When a function returns, Tune sets `done` on its last report only after logging it.
        if log and logged_iteration == iteration and not last_logged.get("done"):
            return EndReason.COMPLETED
        # The trial, a Stopper and a scheduler all set `done` in the same way.
        tuner_state = run_files and run_files.tuner_state
        if tuner_state and not internals.has_tuner_scheduler(tuner_state):
            return EndReason.COMPLETED
        return EndReason.UNKNOWN
    # `done` is absent if Tune stopped the whole run or a scheduler stopped the paused trial, but
    # also if the function returned after a snapshot had cached its last report.
    if not iteration or logged_iteration > iteration:
        return EndReason.INTERRUPTED
    if iteration == full_length or (run_files and not run_files.may_have_been_stopped):
        return EndReason.UNKNOWN
    return EndReason.INTERRUPTED
