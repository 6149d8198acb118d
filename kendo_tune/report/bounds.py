"""The report section on bounds to widen, and the values worth keeping in the next run."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from kendo_tune.report.section import Section, decode_value, format_value
from kendo_tune.report.sensitivity import SensitivityModel

_AT_BOUND, _NEAR_BOUND = 0.03, 0.15  # unit-cube distances from a bound
_INWARD_FRACTION = 0.25  # of the range: the value that a bound is compared with lies this far in
_MIN_GAIN = 0.01  # smallest gain that counts, in units of the model's cutoff
_LIKELY_GAIN, _POSSIBLE_GAIN = 0.75, 0.3  # posterior probabilities
# A value is kept if it is within this many cutoffs of the optimum with this probability.
_KEPT_GAP, _KEPT_PROBABILITY = 0.2, 0.15
_KEPT_TRIAL_COUNT = 3  # best trials whose values are always kept


def build_bounds_section(
    models: Sequence[SensitivityModel], best_points: np.ndarray, is_space_inferred: bool
) -> Section:
    """Test each bound that `best_points` are near, or towards which an objective improves."""
    space, rows = models[0].space, []
    likely: list[str] = []
    possible: list[str] = []
    unit = space.encoding.to_unit(best_points)
    for index, parameter in enumerate(space.parameters):
        is_active = np.isfinite(best_points[:, index])
        is_range = parameter.ordered and space.encoding.sizes[index] >= 3
        if not (is_range and is_active.any()) or index == models[0].fidelity_index:
            continue
        for side, unit_bound, bound in (("lower", 0, parameter.low), ("upper", 1, parameter.high)):
            if side == "lower" and parameter.integer and bound in (0, 1):
                continue  # a count has no lower values
            distances = abs(unit[:, index] - unit_bound)
            distances[best_points[:, index] == bound] = 0
            probability = max(_compute_gain_probability(m, index, bound) for m in models)
            if not (distances < _NEAR_BOUND).any() and probability < _LIKELY_GAIN:
                continue
            value = decode_value(space, index, bound)
            rows.append((parameter.name, side, value, np.mean(distances < _AT_BOUND), probability))
            # Values below 0 are seldom valid, so a mere possibility is not worth mentioning.
            if probability >= (_LIKELY_GAIN if value == 0 else _POSSIBLE_GAIN):
                direction = "above" if side == "upper" else "below"
                advice = likely if probability >= _LIKELY_GAIN else possible
                advice.append(f"{parameter.name} {direction} {format_value(value)}")
    paragraphs = []
    if likely:
        paragraphs.append(f"Yes, if such values are valid: expect gains from {', '.join(likely)}.")
    if possible:
        paragraphs.append(f"Possibly: the trials do not rule out gains from {', '.join(possible)}.")
    if not paragraphs:
        paragraphs.append("No. The results do not improve notably towards any bound.")
    if is_space_inferred:
        paragraphs.append(
            "The experiment saved no usable search space, so the bounds are inferred from the "
            "minimum and maximum of the evaluated configs."
        )
    columns = ["parameter", "side", "bound", "fraction at bound", "probability of gain"]
    table = pd.DataFrame(rows, columns=columns, dtype=object)
    return Section("Should a bound be widened?", paragraphs, {"bounds": table})


def _compute_gain_probability(model: SensitivityModel, index: int, bound: float) -> float:
    """Return the posterior probability that the objective still improves towards `bound`."""
    grid, samples, *_ = model.effects[index]
    if bound > grid.mean():
        grid, samples = grid[::-1], samples[::-1]
    if len(grid) < 2 or not math.isclose(grid[0], bound):  # the trials nearest to the bound failed
        return 0.0
    inner = max(round(_INWARD_FRACTION * (len(grid) - 1)), 1)
    # Compare halves as well, so that an optimum just inside the bound does not count.
    is_improving = samples[inner] - samples[0] > _MIN_GAIN * model.cutoff
    is_improving &= samples[0] <= samples[inner // 2]
    return float(is_improving.mean())


def select_promising_values(
    models: Sequence[SensitivityModel], best_points: np.ndarray
) -> list[np.ndarray]:
    """Return, for each parameter, sorted values whose span (or set of options) is worth keeping."""
    space = models[0].space
    points = np.concatenate([best_points, models[0].ranked_points[:_KEPT_TRIAL_COUNT]])
    selections = []
    for index, parameter in enumerate(space.parameters):
        kept = [points[np.isfinite(points[:, index]), index]]
        if index == models[0].fidelity_index:  # the next run needs its cheap values again
            kept.append(np.array([parameter.low, parameter.high]))
        ranges = []
        for model in models:
            grid, samples, *_ = model.effects[index]
            is_near_optimal = samples - samples.min(0) < _KEPT_GAP * model.cutoff
            is_kept = is_near_optimal.mean(1) >= _KEPT_PROBABILITY
            if parameter.ordered and len(grid) > 8:  # the optimum may lie between grid values
                is_kept = np.convolve(is_kept, [1, 1, 1], "same") > 0
            ranges.append(grid[is_kept])
        # An objective that ignores the parameter must not keep the whole range for the others.
        kept += [values for values in ranges if len(values) < len(grid)] or ranges
        selections.append(np.unique(np.concatenate(kept).clip(parameter.low, parameter.high)))
    return selections
