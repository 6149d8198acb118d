"""Non-dominated sorting and crowding distance. All objectives are maximised."""

from __future__ import annotations

import moocore
import numpy as np

from kendo_tune.trials.objectives import ObjectiveSpec

WORST_SCORE = -1e300  # below every reported score, but finite, so that differences are not NaN


def is_non_dominated(values: np.ndarray) -> np.ndarray:
    """Return a mask of the Pareto-optimal rows of the `(n, K)` values, duplicates included."""
    if values.shape[1] == 1 or not len(values):
        return (values == values.max(initial=-np.inf))[:, 0]
    return moocore.is_nondominated(values, maximise=True, keep_weakly=True)


def rank_trials(scores: np.ndarray, objectives: ObjectiveSpec) -> np.ndarray:
    """Return the indices of the `(N, Q)` rows that have a finite score, best first.

    The sort keys are constraint violation, Pareto rank and descending crowding distance. A
    missing objective counts as `WORST_SCORE`.
    """
    rows = np.flatnonzero(np.isfinite(scores).any(1))
    if not len(rows):
        return rows
    values = scores[rows, : objectives.objective_count]
    values = np.nan_to_num(values, nan=WORST_SCORE, neginf=WORST_SCORE)
    violations = rank_constraint_violations(scores[rows], objectives)
    if objectives.objective_count == 1:
        return rows[np.lexsort([-values[:, 0], violations])]
    ranks = compute_pareto_ranks(values, violations)
    return rows[np.lexsort([-compute_crowding_distances(values, ranks), ranks, violations])]


def compute_pareto_ranks(values: np.ndarray, violations: np.ndarray) -> np.ndarray:
    """Return the index of each row's front. Infeasible rows dominate no other row."""
    values = np.where(violations[:, None] > 0, WORST_SCORE, values)
    return moocore.pareto_rank(values, maximise=True)


def rank_constraint_violations(scores: np.ndarray, objectives: ObjectiveSpec) -> np.ndarray:
    """Return each row's sum of violation ranks; 0 if no outcome constraint is known to fail."""
    first = objectives.objective_count
    violations = np.fmax(objectives.lower_bounds[first:] - scores[:, first:], 0)
    # Ranks make the violations of constraints in different units comparable.
    ranks = (np.searchsorted(np.unique(np.append(column, 0)), column) for column in violations.T)
    return sum(ranks, np.zeros(len(scores), int))


def compute_crowding_distances(values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return NSGA-II crowding distances within each front, normalised by the front's extent.

    A boundary row has a one-sided gap instead of infinity; the best row of an objective gains 1.
    """
    distances = np.zeros(len(values))
    index = np.arange(len(values))
    for column in values.T:
        order = np.lexsort([column, ranks])
        sorted_values, fronts = column[order], ranks[order]
        first, last = np.searchsorted(fronts, fronts), np.searchsorted(fronts, fronts, "right") - 1
        previous, following = np.maximum(index - 1, first), np.minimum(index + 1, last)
        gaps = sorted_values[following] - sorted_values[previous]
        extent = sorted_values[last] - sorted_values[first]
        normalised_gaps = np.divide(gaps, extent, out=np.zeros_like(gaps), where=extent > 0)
        normalised_gaps[(index == last) & (extent > 0)] += 1
        distances[order] += normalised_gaps
    return distances
