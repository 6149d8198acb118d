"""Predict the progress at which a config's training ends."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from kendo_tune.space.search_space import SearchSpace
from kendo_tune.trials.history import History

_LENGTH_TOLERANCE = 0.05  # relative error of a parameter that is proportional to the length
_PROVISIONAL_MULTIPLE = 2  # of the furthest progress, while nothing else bounds the length


@dataclass(frozen=True)
class TrialLengthModel:
    """The length is `max_length`, or proportional to one parameter such as `epochs`."""

    space: SearchSpace
    max_length: float
    is_provisional: bool = False  # whether `max_length` is only a guess
    parameter_index: int | None = None
    ratio: float = 1.0  # progress per unit of that parameter

    def predict_lengths(self, points: np.ndarray) -> np.ndarray:
        if self.parameter_index is None:
            return np.full(len(points), self.max_length)
        values = self.space.to_numeric_values(points)[:, self.parameter_index]
        return np.fmin(self.ratio * np.where(values > 0, values, np.nan), self.max_length)


def fit_trial_length(
    history: History, is_finished: np.ndarray, max_t: float | None
) -> TrialLengthModel:
    """Fit the lengths of the trials in the mask `is_finished`, given a scheduler's limit."""
    space, limit = history.space, max_t or math.inf
    progress = np.minimum(history["progress"], limit)
    is_finished = is_finished & (progress > 0)
    lengths, furthest = progress[is_finished], float(progress.max(initial=0))
    if furthest == lengths.max(initial=-1):
        constant = TrialLengthModel(space, furthest)
    else:
        guess = _PROVISIONAL_MULTIPLE * furthest or 1.0
        constant = TrialLengthModel(space, max_t or guess, is_provisional=max_t is None)

    is_uncapped = is_finished & (progress < limit)
    lengths_differ = len(np.unique(lengths)) > 1
    if not (lengths_differ or max_t):
        return constant
    upper_bounds = space.to_numeric_values(np.array([[p.high for p in space.parameters]], float))[0]
    indices = np.flatnonzero(space.encoding.discrete & (upper_bounds > 0))
    if not is_uncapped.any():
        indices = indices[upper_bounds[indices] == limit]
    if not len(indices):
        return constant
    values = space.to_numeric_values(history["point"])
    for index in indices:
        column, ratio = values[:, index], 1.0
        if is_uncapped.any():
            if not (column[is_uncapped] > 0).all():
                continue
            ratio = float(np.median(progress[is_uncapped] / column[is_uncapped]))
        predicted, longest = np.fmin(ratio * column, limit), ratio * upper_bounds[index]
        excess, tolerance = progress - predicted, _LENGTH_TOLERANCE * predicted
        is_consistent = (excess <= tolerance).all() and (excess >= -tolerance)[is_finished].all()
        # One length fits any parameter, so the parameter's upper bound must then explain max_t.
        if is_consistent and (lengths_differ or abs(longest / limit - 1) < _LENGTH_TOLERANCE):
            return TrialLengthModel(space, min(longest, limit), False, int(index), ratio)
    return constant
