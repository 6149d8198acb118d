"""The report section on the regions of the search space in which trials crash or diverge."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import hypergeom

from kendo_tune.ray_adapter.results import ExperimentResults
from kendo_tune.report.figures import plot_failures
from kendo_tune.report.section import Section, decode_value, format_value
from kendo_tune.report.trials import TrialRecords
from kendo_tune.space.search_space import SearchSpace
from kendo_tune.trials.end_reason import Status

_MAX_THRESHOLDS = 16  # tested for each ordered parameter
_MAX_PAIRED_PARAMETERS = 8  # the most significant ones, whose regions are also intersected
_MAX_PAIRED_REGIONS = 32  # of each of them
_MIN_PAIR_ADVANTAGE = 10  # ratio of p-values by which an intersection must beat a single region
_MAX_ERROR_FILES = 200  # only the most recent failures' error files are read
_MAX_ERROR_ROWS = 8  # distinct messages in the errors table
_SIGNIFICANCE_LEVEL = 0.05  # family-wise error rate over all parameters


class _Region(NamedTuple):
    parameter_indices: list[int]
    description: str
    mask: np.ndarray  # the trials in the region
    p_value: float = 1.0  # Bonferroni-corrected for the number of regions tested


def build_failures_section(results: ExperimentResults, records: TrialRecords) -> Section:
    history, space = results.history, results.history.space
    question = "Where do trials crash?"
    if not records.failed_mask.any():
        return Section(question, ["Nowhere: no trial has crashed or diverged."])
    # The repeats of a config are not independent: they count once, as failed if any of them is.
    failed_rows = records.rows[records.failed_mask]
    is_repeat = history.repeat_mask
    failed_rows = np.where(is_repeat[failed_rows], history.config_rows[failed_rows], failed_rows)
    is_failed = np.isin(np.arange(len(history)), failed_rows)
    has_result = (history["status"] != Status.ABANDONED) | np.isfinite(history["scores"][:, 0])
    rows = np.flatnonzero(results.is_tune_trial & ~is_repeat & (is_failed | has_result))
    failed, points = is_failed[rows], history["point"][rows]
    regions = _find_failure_regions(space, points, failed)
    rates = [
        (description, mask.sum(), failed[mask].mean(), failed[~mask].mean())
        for _, description, mask, p_value in regions
        if p_value < _SIGNIFICANCE_LEVEL
    ]
    has_repeats = results.repeats.groups or is_repeat.any()
    subject = "configs had a failed repeat" if has_repeats else "trials failed"
    answer = f"{failed.sum()} of {len(rows)} {subject}"
    if rates:
        description, _, inside, outside = rates[0]
        answer += f": {inside:.0%} of those with {description}, and {outside:.0%} of the others."
    else:
        answer += ", with no significant association with any parameter or pair of parameters."
        if regions and failed.sum() > 1 and not regions[0].mask.all():
            _, description, mask, _ = regions[0]
            answer += f" The strongest is {description}, with {failed[mask].sum()} of {mask.sum()}."
    counts = Counter(records.statuses[records.failed_mask].tolist())
    answer += f" Causes: {' and '.join(f'{count} {status}' for status, count in counts.items())}."
    section = Section(question, [answer])
    columns = ["region", "trials", "failure rate", "rate elsewhere"]
    section.tables["failures"] = pd.DataFrame(rates, columns=columns)
    failed_indices = np.flatnonzero(records.failed_mask)[-_MAX_ERROR_FILES:]
    errors = Counter(_describe_failure(results, records, index) for index in failed_indices)
    error_counts = errors.most_common(_MAX_ERROR_ROWS)
    section.tables["errors"] = pd.DataFrame(error_counts, columns=["error", "trials"])
    if regions:
        indices = list(dict.fromkeys(i for region in regions for i in region.parameter_indices))
        section.figures["failures"] = partial(plot_failures, space, indices[:2], points, failed)
    return section


def _describe_failure(results: ExperimentResults, records: TrialRecords, index: int) -> str:
    if records.statuses[index] == "crashed":
        return results.get_error_message(records.trial_ids[index]) or "Crashed without a traceback"
    curves = records.curves[index][: results.history.objectives.objective_count]
    is_finite = all(len(values) and np.isfinite(values[-1]) for _, values in curves)
    return "Diverged to a huge finite value" if is_finite else "NaN, inf or no value"


def _find_failure_regions(
    space: SearchSpace, points: np.ndarray, failed: np.ndarray
) -> list[_Region]:
    """Return each parameter's region most associated with failure, most significant first.

    The intersection of two parameters' regions precedes them if it is clearly more significant.
    """
    candidates = [_list_regions(space, i, column, failed) for i, column in enumerate(points.T)]
    candidates = [regions for regions in candidates if regions]
    ranked = []
    for regions in candidates:
        masks = np.array([region.mask for region in regions])
        order, p_value = _rank_regions((masks & failed).sum(1), masks.sum(1), failed)
        best = regions[order[0]]._replace(p_value=p_value * len(regions) * len(candidates))
        ranked.append([best, *(regions[index] for index in order[1:_MAX_PAIRED_REGIONS])])
    ranked.sort(key=lambda regions: regions[0].p_value)
    singles = [regions[0] for regions in ranked]
    if len(ranked) < 2:
        return singles
    parts = [region for regions in ranked[:_MAX_PAIRED_PARAMETERS] for region in regions]
    masks = np.array([region.mask for region in parts], np.float32)
    first, second = np.triu_indices(len(parts), 1)
    failure_counts, sizes = (
        ((masks * failed) @ masks.T)[first, second],
        (masks @ masks.T)[first, second],
    )
    order, p_value = _rank_regions(failure_counts.astype(int), sizes.astype(int), failed)
    left, right = parts[first[order[0]]], parts[second[order[0]]]
    p_value *= sum(map(len, candidates)) ** 2 / 2
    if p_value * _MIN_PAIR_ADVANTAGE >= singles[0].p_value:
        return singles
    indices = left.parameter_indices + right.parameter_indices
    description = f"{left.description} and {right.description}"
    return [_Region(indices, description, left.mask & right.mask, p_value), *singles]


def _list_regions(
    space: SearchSpace, index: int, coordinates: np.ndarray, failed: np.ndarray
) -> list[_Region]:
    """Return the options or half-ranges of parameter `index` that contain a failure."""
    parameter, is_active = space.parameters[index], np.isfinite(coordinates)
    if len(np.unique(coordinates[is_active])) < 2:
        return []
    # The most significant half-range always has a failed trial on its boundary.
    values = np.unique(coordinates[failed & is_active])
    if parameter.ordered:
        ranks = np.linspace(0, len(values) - 1, min(len(values), _MAX_THRESHOLDS))
        values = values[np.unique(ranks.astype(int))]
        candidates = [(value, "≥", coordinates >= value) for value in values]
        candidates += [(value, "≤", coordinates <= value) for value in values]
    else:
        candidates = [(value, "=", coordinates == value) for value in values]
    return [
        _Region(
            [index], f"{parameter.name} {sign} {format_value(decode_value(space, index, v))}", mask
        )
        for v, sign, mask in candidates
    ]


def _rank_regions(
    failure_counts: np.ndarray, sizes: np.ndarray, failed: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the order of significance by Fisher's exact test, and the first one's p-value."""
    # Rank in log space: the probabilities underflow for thousands of trials.
    log_probabilities = hypergeom.logpmf(failure_counts, len(failed), failed.sum(), sizes)
    is_elevated = failure_counts > sizes * failed.mean()
    order = np.where(is_elevated, log_probabilities, 0).argsort(kind="stable")
    p_value = hypergeom.sf(failure_counts[order[0]] - 1, len(failed), failed.sum(), sizes[order[0]])
    return order, float(p_value)
