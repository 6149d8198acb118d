"""The parameter that buys accuracy with cost. Its upper bound is the *target*, or full scale.

The *gap* of a value is its distance below the target on a log scale: 0 at the target, and 1 at the
lower bound. A trial below the target is a *proxy*.
"""

from __future__ import annotations

import numpy as np

from kendo_tune.space.placeholders import resolve_placeholders
from kendo_tune.space.sampler import Sampler
from kendo_tune.space.search_space import SearchSpace

_MAX_THREE_LEVEL_RATIO = 20  # of the bounds; a wider range gets four levels
_DEFAULT_RATIO = 10.0  # stands for the ratio of the bounds if the lower one is not positive
_LEVEL_DRAWS = 256  # to find other values where the constraints exclude a level


def find_parameter_index(space: SearchSpace, name: str | None) -> int | None:
    names = [parameter.name for parameter in space.parameters] if name else []
    return names.index(name) if name in names else None


def find_target_rows(space: SearchSpace, name: str | None, points: np.ndarray) -> np.ndarray:
    """Return the mask of the `points` at the target; all of them if `space` has no `name`."""
    index = find_parameter_index(space, name)
    if index is None:
        return np.ones(len(points), bool)
    return points[:, index] == space.parameters[index].high


class Fidelity:
    """The levels of the parameter `name` at which trials run. The constructor validates it.

    Attributes:
        ratio: Of the upper to the lower bound.
        level_gaps: `(L,)` increasing from 0, the target.
        samplers: For each level, a sampler whose points are all at that level.
    """

    def __init__(self, space: SearchSpace, name: str, sampler: Sampler) -> None:
        index = find_parameter_index(space, name)
        if index is None:
            names = [parameter.name for parameter in space.parameters]
            raise ValueError(
                f"fidelity={name!r} must be one of the space's parameters, {names}. Give it a "
                "range or a choice of numbers whose largest value is the full scale, or pass "
                "fidelity=None."
            )
        parameter = space.parameters[index]
        if not (parameter.ordered and parameter.bounded and parameter.low < parameter.high):
            raise ValueError(
                f"fidelity={name!r} must be a bounded range or a choice of numbers, with at least "
                "two values."
            )
        if name not in space.required_names:
            raise ValueError(f"fidelity={name!r} must be in every config; it is conditional.")
        self.index, self.name, self.target = index, name, parameter.high
        self._options = np.array(resolve_placeholders(parameter.options, space.objects), float)
        bounds = self._to_values(np.array([parameter.low, parameter.high]))
        if not np.isfinite(bounds).all():
            raise ValueError(f"fidelity={name!r} must have finite values; got {bounds.tolist()}.")
        self._low, self._high = bounds
        self.ratio = self._high / self._low if self._low > 0 else _DEFAULT_RATIO
        points = self._select_level_points(space, sampler)
        self.level_gaps = self.compute_gaps(points)
        if not len(points) or self.level_gaps[0]:
            raise ValueError(
                f"No config with {name}={self._high:g}, the upper bound of fidelity, satisfies "
                "the constraints and the space."
            )
        self.samplers = [sampler.fix_parameter(index, value) for value in points[:, index]]

    def compute_gaps(self, points: np.ndarray) -> np.ndarray:
        """Return the `(n,)` gaps; NaN where the value is missing or out of range."""
        values = self._to_values(points[:, self.index])
        values = np.where((self._low <= values) & (values <= self._high), values, np.nan)
        if self._low > 0:
            return np.log(self._high / values) / np.log(self.ratio)
        return (self._high - values) / (self._high - self._low)

    def _to_values(self, column: np.ndarray) -> np.ndarray:
        if not len(self._options):
            return column
        return np.interp(column, np.arange(len(self._options)), self._options)

    def _select_level_points(self, space: SearchSpace, sampler: Sampler) -> np.ndarray:
        """Return a valid point for each level, with gaps as evenly spaced as the space allows."""
        gaps = np.linspace(0, 1, 3 + (self.ratio > _MAX_THREE_LEVEL_RATIO))
        spacing = np.geomspace if self._low > 0 else np.linspace
        values = spacing(self._high, self._low, len(gaps))
        if len(self._options):
            values = np.interp(values, self._options, np.arange(len(self._options)))
            values[0] = self.target
        rng, fixed = np.random.default_rng(0), np.full((len(gaps), len(space.parameters)), np.nan)
        fixed[:, self.index] = values
        completions = [
            sampler.complete_partial_point(point, set(), rng)
            for point in space.encoding.round_to_grid(fixed)
        ]
        points = np.vstack(
            [
                *(point for point in completions if point is not None),
                sampler.filter_candidates(sampler.sample_global(_LEVEL_DRAWS, rng), set()),
            ]
        )
        if not len(points):
            return points
        point_gaps = self.compute_gaps(points)
        points = points[np.nanargmin(abs(point_gaps - gaps[:, None]), axis=1)]
        return points[np.unique(self.compute_gaps(points), return_index=True)[1]]
