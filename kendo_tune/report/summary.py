"""The results at the top of the page: what to use, what it cost, and what to do next."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kendo_tune.ray_adapter.results import ExperimentResults
from kendo_tune.report.bounds import select_promising_values
from kendo_tune.report.section import format_value
from kendo_tune.report.sensitivity import SensitivityModel
from kendo_tune.report.source_code import format_narrowed_space, format_source
from kendo_tune.report.trials import STATUSES, TrialRecords
from kendo_tune.study.termination import describe_gain, estimate_doubling_gain
from kendo_tune.trials.end_reason import EndReason
from kendo_tune.trials.leader import find_leading_trial

_DURATION_UNITS = (("h", 3600), ("min", 60), ("s", 0))


def build_summary(
    results: ExperimentResults,
    records: TrialRecords,
    best_rows: np.ndarray,
    models: Sequence[SensitivityModel],
    is_space_inferred: bool,
) -> dict[str, str]:
    """Return the texts that the run has, by name; `Report.summary` lists the names."""
    history = results.history
    summary: dict[str, str] = {}
    is_optimizing = results.settings.goal == "optimize"
    if len(best_rows):
        summary |= _describe_trial(results, best_rows[0])
        if len(best_rows) > 1:
            summary["best"] += f", first of {len(best_rows)} on the Pareto front"
    elif is_optimizing and (leader := find_leading_trial(history, results.is_tune_trial)):
        row, reason = leader
        summary |= _describe_trial(results, row)
        summary["best"] += f", which is {reason}"
    summary |= _describe_training(results, records)
    if is_optimizing:
        gain = estimate_doubling_gain(history, results.settings.reference_point)
        if gain is not None:
            summary["expected gain"] = describe_gain(gain, history.objectives)
    if models and len(best_rows):
        selections = select_promising_values(models, history["point"][best_rows])
        constants = results.get_config(best_rows[0]) if is_space_inferred else {}
        summary["next space"] = format_narrowed_space(history.space, selections, constants)
    return summary


def _describe_trial(results: ExperimentResults, row: int) -> dict[str, str]:
    table = results.build_table(np.array([row]))
    metrics, trial_id = results.history.objectives.metrics, table["trial_id"][0]
    values = ", ".join(f"{metric} {format_value(table[metric][0])}" for metric in metrics)
    texts = {"best": f"{values} in trial {trial_id}"}
    texts["config"] = format_source(results.get_config(row))
    if checkpoint := results.get_checkpoint_path(trial_id):
        texts["checkpoint"] = checkpoint
    return texts


def _describe_training(results: ExperimentResults, records: TrialRecords) -> dict[str, str]:
    """Compare the training with that of running each early-stopped trial to the median length."""
    progress, time_attr = records.progress, results.history.objectives.time_attr
    if not progress.sum():
        return {}
    unit = "iterations" if time_attr == "training_iteration" else time_attr
    texts = {"training spent": f"{_format_amount(progress.sum())} {unit}"}
    if seconds := np.nansum(list(map(results.get_training_seconds, records.trial_ids))):
        name, size = next(entry for entry in _DURATION_UNITS if seconds >= entry[1])
        texts["training spent"] += f", {seconds / (size or 1):,.1f} {name}"
    full_lengths = progress[records.statuses == "finished"]
    if len(full_lengths):
        is_cut = records.statuses == "stopped"
        is_cut |= (records.statuses == "diverged") & (records.end_reasons >= EndReason.PRUNED)
        is_cut &= records.end_reasons != EndReason.INTERRUPTED
        saved = (np.median(full_lengths) - progress[is_cut]).clip(0).sum()
        fraction = saved / (saved + progress.sum())
        texts["training saved"] = f"{_format_amount(saved)} {unit}, {fraction:.0%}"
    return texts


def _format_amount(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"


def format_overview(results: ExperimentResults, records: TrialRecords) -> str:
    objectives = results.history.objectives
    counts = {status: np.sum(records.statuses == status) for status in STATUSES}
    states = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
    if results.settings.goal == "learn":
        verbs = ["learn"] * len(objectives.metrics)
    else:
        verbs = ["minimise" if mode == "min" else "maximise" for mode in objectives.modes]
    goal = " and ".join(map(" ".join, zip(verbs, objectives.metrics, strict=True)))
    if objectives.outcome_constraints:
        goal += f", subject to {' and '.join(objectives.outcome_constraints)}"
    subject = "trials"
    if results.repeats.groups:
        subject += f" of {results.is_tune_trial.sum()} repeated configs"
    if inherited_count := len(results.experiment.inherited_ids.intersection(records.trial_ids)):
        subject += f", {inherited_count} of them from earlier runs"
    overview = f"{len(records.rows)} {subject}: {states or 'none yet'}. Objective: {goal}."
    if proxy_count := results.history.proxy_mask[records.rows].sum():
        overview += (
            f" {proxy_count} trials are below the upper bound of {objectives.fidelity}, and cannot "
            "be the best."
        )
    if repeat_count := results.history.repeat_mask[records.rows].sum():
        overview += f" {repeat_count} trials repeat a config."
    return overview
