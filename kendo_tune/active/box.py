"""A continuous input domain, given by lower and upper bounds."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.stats import qmc

from kendo_tune.active.validation import MAX_COLUMNS, to_finite_array, to_rows


class Box:
    """Box bounds, with the same interface as `Pool`. A candidate is a point in input units."""

    def __init__(self, bounds: Any) -> None:
        bounds = to_finite_array(bounds, "bounds")
        if bounds.ndim != 2 or len(bounds) != 2 or not 0 < bounds.shape[1] <= MAX_COLUMNS:
            raise ValueError(
                "bounds must have the shape (2, d), with the lower bounds and then the upper ones, "
                f"for d up to {MAX_COLUMNS}; got {bounds.shape}."
            )
        self._low, self._high = bounds
        if (self._low >= self._high).any():
            column = np.argmax(self._low >= self._high)
            raise ValueError(
                f"bounds[0] must be less than bounds[1]; column {column} has {bounds[:, column]}."
            )
        self.column_count = len(self._low)
        self.unordered_columns = np.zeros(self.column_count, bool)

    def parse_rows(self, x: Any) -> np.ndarray:
        return to_rows(x, self.column_count)

    def encode_rows(self, rows: np.ndarray, first_row: int = 0) -> np.ndarray:
        return (to_finite_array(rows, "x", first_row) - self._low) / (self._high - self._low)

    def sample_candidates(
        self, count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `count` Sobol points and their features."""
        sobol = qmc.Sobol(self.column_count, seed=rng)
        unit = sobol.random_base2((count - 1).bit_length())[:count]
        return (self._low + unit * (self._high - self._low)).clip(self._low, self._high), unit

    def exclude_candidates(self, points: np.ndarray) -> None:
        """Do nothing: continuous candidates do not repeat."""

    def exclude_rows(self, rows: np.ndarray) -> None:
        """Do nothing: continuous candidates do not repeat."""

    def get_rows(self, points: np.ndarray) -> np.ndarray:
        return points
