"""The report sections on the best trial or Pareto front, and on convergence."""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd

from kendo_tune.models.best_trial import estimate_best_trial
from kendo_tune.ray_adapter.results import ExperimentResults
from kendo_tune.report.figures import plot_pareto_front, plot_progress
from kendo_tune.report.section import Section, format_value
from kendo_tune.report.trials import TrialRecords
from kendo_tune.study.summary import compute_hypervolume, find_pareto_rows

_MIN_RECENT_GAIN = 0.01  # fraction of the total gain in the last quarter that counts as improving
_MAX_HYPERVOLUME_STEPS = 60  # trial counts at which the hypervolume is computed
_BASELINE_TRIAL_COUNT = 5  # the gain is measured from the median of this many first valid trials
_TOO_FEW_TRIALS = "Unknown: fewer than two trials are valid."


def build_best_section(results: ExperimentResults) -> tuple[Section, np.ndarray]:
    """Return the section, and the history rows of the best trial or the Pareto front."""
    history, objectives = results.history, results.history.objectives
    count = objectives.objective_count
    question = "What is the best config?" if count == 1 else "What is the front?"
    valid_rows = np.flatnonzero(history.valid_mask & results.is_tune_trial)
    if not len(valid_rows):
        return Section(question, [results.describe_no_valid_trial()]), valid_rows
    if count > 1:
        rows = find_pareto_rows(history, results.is_tune_trial)
        answer = f"{len(rows)} of the {len(valid_rows)} valid trials are Pareto-optimal."
        values = history.mean_scores[:, :count] * objectives.signs[:count]
        figure = partial(plot_pareto_front, objectives.metrics, values[valid_rows], values[rows])
        table = results.build_table(rows)
        return Section(question, [answer], {"front": table}, {"front": figure}), rows
    excluded_rows = results.find_rows_without_checkpoints(valid_rows)
    row, score, interval = estimate_best_trial(history, valid_rows, excluded_rows)
    rows = np.array([row])
    table, (metric, sign, _) = results.build_table(rows), objectives.outcomes[0]
    answer = f"Trial {table['trial_id'][0]}, with {metric} {format_value(table[metric][0])}."
    repeat_count = len(results.repeats.get_trial_ids(results.trial_ids[row]))
    if objectives.repeats:
        is_same_config = history.config_rows == history.config_rows[row]
        repeat_count = (is_same_config & history.complete_mask & ~history.failed_mask).sum()
    if repeat_count > 1:
        answer += f" That is the mean of {repeat_count} repeats."
    if interval:
        low, high = map(format_value, sorted(sign * bound for bound in interval))
        answer += (
            " The metric is noisy, so trials are ranked by posterior mean: this config's is "
            f"{format_value(sign * score)}, with a credible interval of {low} to {high}."
        )
    return Section(question, [answer], {"best": table}), rows


def build_progress_section(results: ExperimentResults, records: TrialRecords) -> Section:
    history, objectives = results.history, results.history.objectives
    question, rows = "Is the search still improving?", np.flatnonzero(results.is_tune_trial)
    is_valid = history.valid_mask[rows]
    if not is_valid.any():
        return Section(question, [_TOO_FEW_TRIALS])
    trials: pd.DataFrame | None
    if objectives.objective_count == 1:
        name, sign, _ = objectives.outcomes[0]
        scores = np.where(is_valid, history.mean_scores[rows, 0], np.nan)
        counts, best_scores = np.arange(len(rows)) + 1, np.fmax.accumulate(scores)
        baseline = np.median(scores[is_valid][:_BASELINE_TRIAL_COUNT])
        columns = {"number": np.searchsorted(rows, records.rows) + 1, "status": records.statuses}
        trials = pd.DataFrame(columns | {"value": records.values[:, 0]})
    else:
        name, sign = "hypervolume", 1
        counts, best_scores = _compute_hypervolume_curve(results, rows)
        baseline, trials = best_scores[0], None
    best_before_last_quarter = np.fmax.reduce([baseline, *best_scores[counts <= 0.75 * len(rows)]])
    total_gain = best_scores[-1] - baseline
    recent_fraction = (best_scores[-1] - best_before_last_quarter) / (total_gain or 1)
    if recent_fraction >= _MIN_RECENT_GAIN:
        verdict = "Yes"
    elif recent_fraction > 0:
        verdict = "Marginally"
    else:
        verdict = "No"
    last_improvement = counts[np.argmax(best_scores == best_scores[-1])]
    answer = (
        f"{verdict}: the last quarter of the trials contributed {recent_fraction:.1%} of the total "
        f"gain in {name}. The best value was reached by trial {last_improvement} of {len(rows)}."
    )
    table = pd.DataFrame({"trials": counts, f"best {name}": sign * best_scores})
    figure = partial(plot_progress, name, counts, sign * best_scores, sign, trials)
    answer = answer if is_valid.sum() > 1 else _TOO_FEW_TRIALS
    return Section(question, [answer], {"progress": table}, {"progress": figure})


def _compute_hypervolume_curve(
    results: ExperimentResults, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return trial counts, and the hypervolume of that many first trials of `rows`."""
    history, hypervolumes = results.history, []
    # Quadratic spacing gives more steps early, where the hypervolume changes fastest.
    fractions = np.linspace(0.01, 1, _MAX_HYPERVOLUME_STEPS) ** 2
    counts = np.unique(np.ceil(len(rows) * fractions).astype(int))
    for count in counts:
        mask = results.is_tune_trial & (np.arange(len(history)) <= rows[count - 1])
        front = find_pareto_rows(history, mask)
        hypervolumes.append(compute_hypervolume(history, front, results.settings.reference_point))
    return counts, np.array(hypervolumes)
