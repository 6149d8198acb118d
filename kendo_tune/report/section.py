"""The section type of the report, and the formatting of values in it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from kendo_tune.space.config_parser import format_label
from kendo_tune.space.placeholders import resolve_placeholders
from kendo_tune.space.search_space import SearchSpace

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LOG_SCALE_RATIO = 30  # max / min of positive values above which an axis is logarithmic
_AXIS_QUANTILE = 0.75  # of the gaps to the best value
_MAX_AXIS_SPAN = 2  # in multiples of that quantile; worse values are beyond the axis
_FAILURE_MARGIN = 0.08  # of an axis


@dataclass
class Section:
    """One question with its answer. Figures are factories, so that tables need no Matplotlib."""

    question: str
    paragraphs: list[str]
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    figures: dict[str, Callable[[], Figure]] = field(default_factory=dict)


class AxisRange(NamedTuple):
    low: float
    high: float
    is_log: bool

    def extend_worse_end(self, sign: int) -> AxisRange:
        """Add room beyond the worst value, where failed trials are drawn."""
        low, high, is_log = self
        if is_log:
            factor = (high / low) ** _FAILURE_MARGIN
            return (
                self._replace(low=low / factor) if sign > 0 else self._replace(high=high * factor)
            )
        margin = _FAILURE_MARGIN * (high - low)
        return self._replace(low=low - margin) if sign > 0 else self._replace(high=high + margin)


def compute_axis_range(
    values: np.ndarray,
    sign: int,
    typical_values: np.ndarray | None = None,
    required_mask: np.ndarray | None = None,
) -> AxisRange:
    """Return a logarithmic range, or a linear one that the few worst values do not stretch.

    Args:
        typical_values: Those that determine the range's span; by default, all `values`.
        required_mask: The `values` that must be within the range.
    """
    required = values[:0] if required_mask is None else values[required_mask & np.isfinite(values)]
    values = values[np.isfinite(values)]
    if not len(values):
        return AxisRange(0, 1, False)
    typical = values if typical_values is None or not len(typical_values) else typical_values
    best, worst = sign * (sign * values).max(), sign * (sign * values).min()
    if values.min() > 0 and values.max() > _LOG_SCALE_RATIO * values.min():
        return AxisRange(float(values.min()), float(values.max()), True)
    span = _MAX_AXIS_SPAN * np.quantile(abs(typical[np.isfinite(typical)] - best), _AXIS_QUANTILE)
    if span:
        span = abs(required - best).max(initial=span)
    if 0 < span < abs(worst - best):
        worst = best - sign * span
    low, high = sorted([float(best), float(worst)])
    if low == high:
        return AxisRange(low - (abs(low) or 1) / 2, high + (abs(low) or 1) / 2, False)
    return AxisRange(low, high, False)


def format_value(value: Any) -> str:
    """Format a value for display: a float to five significant digits, NaN as an empty string."""
    if isinstance(value, Real) and not isinstance(value, Integral):
        return "" if math.isnan(value) else f"{float(value):.5g}"
    return getattr(value, "__name__", None) or format_label(value, str)


def decode_value(space: SearchSpace, index: int, coordinate: float) -> Any:
    """Return parameter `index`'s value at `coordinate`; a branch is labelled by its constants."""
    parameter = space.parameters[index]
    if not parameter.options:
        return int(coordinate) if parameter.integer else float(coordinate)
    option = resolve_placeholders(parameter.options[int(coordinate)], space.objects)
    if isinstance(option, dict):
        constants = [value for value in option.values() if isinstance(value, str | Real | type)]
        return ", ".join(map(format_value, constants)) or f"option {int(coordinate)}"
    return option
