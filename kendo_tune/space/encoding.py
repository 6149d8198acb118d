"""Convert points to and from the unit cube, and to the `D` feature columns of the models."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from kendo_tune.space.config_parser import format_label
from kendo_tune.space.parameters import Parameter

MAX_COLUMNS = 1200
# Unit coordinates of external trials are clipped to this range, where correlations are near zero.
_FEATURE_RANGE = (-10, 11)


class Encoding:
    """Vectorised conversions of `(n, P)` arrays.

    Each value of a discrete parameter maps to an interval of the unit cube, half a step to either
    side, so that uniform coordinates do not undersample the bounds.

    Attributes:
        discrete, unordered: `(P,)` masks of parameters.
        sizes: `(P,)` number of values of each parameter; infinite if continuous.
        column_parameters: `(D,)` index of each column's parameter.
        unordered_columns: `(D,)` mask of the columns of unordered choices.
        magnitude_columns: `(D,)` mask of log-scaled and integer columns.
        continuous_columns: `(D,)` mask of continuous, unconditional columns.
        tied_columns: Groups of columns that encode the same option in different choices.
    """

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._low = np.array([p.low for p in parameters], float)
        self._high = np.array([p.high for p in parameters], float)
        self._log = np.array([p.log for p in parameters], bool)
        self._bounded = np.array([p.bounded for p in parameters], bool)
        self._step_numerator = np.array([p.step.numerator or 1 for p in parameters], float)
        self._step_denominator = np.array([p.step.denominator for p in parameters], float)
        self._branches = [(i, *p.branch) for i, p in enumerate(parameters) if p.branch]
        step = np.array([float(p.step) for p in parameters])
        self.discrete = step > 0
        self._offset = self._apply_log_scale(self._low - step / 2)
        span = self._apply_log_scale(self._high + step / 2) - self._offset
        self._span = np.where(span > 0, span, 1.0)
        self.unordered = np.array([not p.ordered for p in parameters], bool)
        self.sizes = np.array([_count_values(p) for p in parameters])

        # An unordered choice with three or more options is one-hot encoded.
        widths = np.where(self.unordered & (self.sizes > 2), self.sizes, 1).astype(int)
        if widths.sum() > MAX_COLUMNS:
            raise ValueError(
                f"The space needs {widths.sum()} feature columns, one per parameter or unordered "
                f"option; the limit is {MAX_COLUMNS}. The widest parameter is "
                f"{parameters[int(widths.argmax())].name!r}."
            )
        column_parameter = np.repeat(np.arange(len(parameters)), widths)  # (D,)
        self.column_parameters = column_parameter
        self._widths, self._first_column = widths, widths.cumsum() - widths
        # Two one-hot vectors scaled by sqrt(1/2) are at distance 1.
        self._one_hot_scale = np.where(widths > 1, math.sqrt(0.5), 1.0)
        self.unordered_columns = self.unordered[column_parameter]
        is_integer = np.array([p.integer for p in parameters], bool)
        self.magnitude_columns = (self._log | is_integer)[column_parameter]
        self.tied_columns = self._find_tied_columns(parameters)
        is_unconditional = np.array([p.branch is None for p in parameters], bool)
        self.continuous_columns = (~self.discrete & is_unconditional)[column_parameter]

    def _find_tied_columns(self, parameters: Sequence[Parameter]) -> list[np.ndarray]:
        columns_by_options: dict[str, list[np.ndarray]] = {}
        for index, parameter in enumerate(parameters):
            # Boolean flags share their options but not their meaning.
            if len(parameter.options) > 1 and not isinstance(parameter.options[0], bool | np.bool_):
                columns = np.flatnonzero(self.column_parameters == index)
                columns_by_options.setdefault(format_label(parameter.options), []).append(columns)
        groups = [group for group in columns_by_options.values() if len(group) > 1]
        return [columns for group in groups for columns in np.array(group).T]

    def _apply_log_scale(self, values: np.ndarray) -> np.ndarray:
        # An external trial may have a non-positive value, which `to_features` treats as missing.
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.log(values, out=values.copy(), where=self._log)

    def to_unit(self, points: np.ndarray) -> np.ndarray:
        """Return unit-cube coordinates, NaN where a point has no value."""
        return (self._apply_log_scale(points) - self._offset) / self._span

    def from_unit(self, unit: np.ndarray, fixed: np.ndarray | None = None) -> np.ndarray:
        """Return the points nearest to `unit`, overridden by the non-NaN entries of `fixed`."""
        values = self._offset + self._span * unit.clip(0, 1)
        np.exp(values, out=values, where=self._log)
        # Set the bounds exactly: exp(log(bound)) has rounding error.
        values = np.where(unit <= 0, self._low, np.where(unit >= 1, self._high, values))
        points = self.round_to_grid(values).clip(self._low, self._high)
        if fixed is not None:
            points = np.where(np.isnan(fixed), points, fixed)
        for index, choice_index, option_index in self._branches:
            points[points[:, choice_index] != option_index, index] = np.nan
        return points

    def build_slice(self, unit: np.ndarray, fixed: np.ndarray, index: int) -> np.ndarray:
        """Return the points of `unit` that share the value which it gives parameter `index`."""
        return self.from_unit(unit, fixed)

    def round_to_grid(self, values: np.ndarray) -> np.ndarray:
        """Round each discrete parameter to the nearest multiple of its step."""
        if not self.discrete.any():
            return values
        step_counts = np.rint(values * self._step_denominator / self._step_numerator)
        # Dividing last gives the float nearest to the exact multiple.
        rounded = step_counts * self._step_numerator / self._step_denominator
        return np.where(self.discrete, rounded, values)

    def is_out_of_range(self, points: np.ndarray) -> np.ndarray:
        """Return an `(n, P)` mask of values that are out of bounds or off their grid."""
        out_of_bounds = self._bounded & ((points < self._low) | (points > self._high))
        return out_of_bounds | (abs(self.round_to_grid(points) - points) > 0)

    def to_features(self, points: np.ndarray) -> np.ndarray:
        """Return `(n, D)` model inputs. Missing numeric values are imputed with the centre."""
        unit = self.to_unit(points)
        unit = np.where(np.isfinite(unit), unit.clip(*_FEATURE_RANGE), 0.5)
        if not self.unordered.any():
            return unit
        features = np.zeros((len(points), len(self.column_parameters)))
        features[:, self._first_column] = np.where(self.unordered, 0.0, unit)
        # Option 1 of a binary choice has no column of its own.
        rows, indices = (self.unordered & (points < self._widths)).nonzero()
        columns = self._first_column[indices] + points[rows, indices].astype(int)
        features[rows, columns] = self._one_hot_scale[indices]
        return features


def _count_values(parameter: Parameter) -> float:
    if parameter.step:
        return float(round((parameter.high - parameter.low) / parameter.step) + 1)
    return 1.0 if parameter.low == parameter.high else math.inf


def hash_points(points: np.ndarray) -> list[bytes]:
    """Return one hashable key per point. Two keys are equal if and only if their points are."""
    if not points.size:
        return [b""] * len(points)
    # Canonicalise the bit patterns: NaN has many, and adding 0.0 turns -0.0 into 0.0.
    canonical = np.ascontiguousarray(np.where(np.isnan(points), np.inf, points + 0.0))
    return canonical.view(f"V{8 * points.shape[1]}").ravel().tolist()
