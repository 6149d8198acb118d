"""Expected improvement (EI) and expected hypervolume improvement (EHVI)."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kendo_tune.acquisition.normal import compute_expected_improvement
from kendo_tune.gp.outliers import is_outlier
from kendo_tune.gp.posterior import Gaussian
from kendo_tune.gp.warping import Warp

_MAX_BOXES = 512  # bounds the cost of EHVI with many objectives
_REFERENCE_MARGIN = 0.4  # below the nadir, as a fraction of the range; rewards extreme points
_OUTLIER_RATIO = 1000  # median gaps to the best score beyond which a score is ignored
INITIAL_TRIAL_COUNT = 5  # the first trials, whose median estimates a typical score
_IDEAL_GAP_RANK = 3  # the rank, from 0, of the score whose gap to the best sets the ideal point
_BEYOND_IDEAL_WEIGHT = 0.02  # of the volume beyond the ideal point
_MAX_IDEAL_DISTANCE = 100  # from the front, in warped units; a steep warp can give 1e17


def infer_reference_point(front: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return a `(K,)` point below the Pareto `front`, given all `(n, K)` scores in trial order.

    It is also below the median of the first trials. Otherwise a search that has found only one
    end of the front would gain no hypervolume by leaving it.
    """
    reference = []
    for front_values, column in zip(front.T, scores.T, strict=True):
        column = column[np.isfinite(column)]
        best_score = column.max()
        median_gap = np.median(best_score - np.unique(column))
        inliers = column[~is_outlier(column, best_score, median_gap, _OUTLIER_RATIO)]
        initial_median = np.median(inliers[:INITIAL_TRIAL_COUNT])
        nadir = front_values[front_values >= inliers.min()].min(initial=initial_median)
        score_range = (best_score - nadir) or 1
        reference.append(nadir - _REFERENCE_MARGIN * score_range)
    return np.array(reference)


def infer_ideal_point(scores: np.ndarray, gap_ratio: float) -> np.ndarray:
    """Return a `(K,)` estimate of each objective's maximum, given all `(n, K)` scores.

    It exceeds the best score by `gap_ratio` times the spread of the best few. Scores accumulate at
    a bound, such as a time of 0, where a GP still predicts improvement beyond it.
    """
    ranked = [np.sort(column[np.isfinite(column)])[-1 - _IDEAL_GAP_RANK :] for column in scores.T]
    return np.array([top[-1] + gap_ratio * (top[-1] - top[0]) for top in ranked])


def partition_nondominated_region(
    front: np.ndarray, reference: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Partition the region above `reference` that `front` does not dominate into disjoint boxes.

    BoTorch's partition takes longer than a whole suggestion, and its size is unbounded.
    Here, only the `_MAX_BOXES` boxes of largest volume are kept.

    Returns:
        `(box_count, K)` lower and upper corners; upper corners may be infinite.
    """
    objective_count = len(reference)
    lower, upper = reference[None], np.full((1, objective_count), np.inf)
    ideal = front.max(0, initial=-np.inf)
    finite_upper = ideal + 0.1 * (ideal - reference)  # gives unbounded boxes a finite volume
    is_same_axis = np.eye(objective_count, dtype=bool)[:, None]
    is_earlier_axis = np.tri(objective_count, k=-1, dtype=bool)[:, None]
    for point in front[np.argsort(-front[:, 0])]:
        is_split = (lower < point).all(1)
        # Part k of a split box exceeds the point in objective k, and in no earlier objective.
        new_lower = np.where(is_same_axis, point, lower[is_split])
        new_upper = np.where(is_earlier_axis, np.minimum(upper[is_split], point), upper[is_split])
        is_nonempty = (new_lower < new_upper).all(-1)
        lower = np.concatenate([lower[~is_split], new_lower[is_nonempty]])
        upper = np.concatenate([upper[~is_split], new_upper[is_nonempty]])
        if len(lower) > _MAX_BOXES:
            sides = (np.minimum(upper, finite_upper) - lower) / (finite_upper - reference)
            largest = np.argsort(-sides.prod(1))[:_MAX_BOXES]
            lower, upper = lower[largest], upper[largest]
    return lower, upper


class Improvement:
    """The expected hypervolume improvement over `front`, which for K = 1 is EI.

    The Gaussians are on the warped scales, but volume is measured in the metrics' own units,
    relative to the range of the front.

    Args:
        front: `(n, K)` warped Pareto-optimal values.
        reference: `(K,)` warped reference point.
        ideal: `(K,)` warped point beyond which, and beyond `front`, volume is discounted.
    """

    def __init__(
        self,
        front: np.ndarray,
        reference: np.ndarray,
        warps: Sequence[Warp],
        ideal: np.ndarray | None = None,
    ) -> None:
        lower, upper = partition_nondominated_region(front, reference)
        self._axes = []
        for k, warp in enumerate(warps):
            top, limit = lower[:, k].max(), np.inf
            if ideal is not None and ideal[k] < top + _MAX_IDEAL_DISTANCE:
                limit = max(ideal[k], top)
            levels = np.unique([*lower[:, k], *upper[:, k], limit, np.inf])
            lower_indices, upper_indices = np.searchsorted(levels, [lower[:, k], upper[:, k]])
            # The inverse warp is linearised between consecutive levels, and above the last one.
            knots = np.append(levels[:-1], levels[-2] + 0.1)
            # Next to an extreme penalty value, rounding can make a width negative.
            widths = np.diff(warp.inverse(knots)).clip(0)
            slopes = widths / (widths.sum() or 1) / np.diff(knots)
            slopes[levels[:-1] >= limit] *= _BEYOND_IDEAL_WEIGHT
            arrays = (levels[:-1], slopes[:, None], lower_indices, upper_indices)
            self._axes.append([torch.from_numpy(array) for array in arrays])

    def __call__(self, marginals: Sequence[Gaussian]) -> Tensor:
        """Return the `(q,)` improvement, given each objective's Gaussians at the same points."""
        volumes = None
        for f, axis in zip(marginals, self._axes, strict=True):
            levels, slopes, lower_indices, upper_indices = axis
            improvements = compute_expected_improvement(f, levels)  # (level_count, q)
            zero_row = torch.zeros_like(improvements[:1])
            increments = slopes * (improvements - torch.cat([improvements[1:], zero_row]))
            # Sum from the highest level down, so that rounding does not absorb the small terms.
            tail_sums = torch.cat([increments.flip(0).cumsum(0).flip(0), zero_row])
            sides = tail_sums[lower_indices] - tail_sums[upper_indices]  # (box_count, q)
            volumes = sides if volumes is None else volumes * sides
        assert volumes is not None
        return volumes.sum(0)
