"""Validation of the user's points and labels, and their conversion to arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from kendo_tune.trials.objectives import MAX_ABS_VALUE

MAX_COLUMNS = 500  # upper limit on d


def to_finite_array(values: Any, name: str, first_row: int = 0) -> np.ndarray:
    """Return a float64 copy of `values`. Error messages number its rows from `first_row`."""
    try:
        array = np.asarray(values)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"its dtype is {array.dtype}")
        array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}.") from error
    is_valid = abs(array) <= MAX_ABS_VALUE  # False for NaN
    if not is_valid.all():
        index = np.argwhere(~np.atleast_1d(is_valid))[0]
        raise ValueError(
            f"{name} must be finite, with absolute values of at most {MAX_ABS_VALUE:g}; "
            f"row {first_row + index[0]} has {np.atleast_1d(array)[tuple(index)]}."
        )
    return array


def to_rows(x: Any, column_count: int) -> np.ndarray:
    """Return `x` as an `(n, d)` array. A single row is accepted, as is a vector if d is 1."""
    array = np.asarray(x)
    if array.ndim == 2 and array.shape[1] == column_count:
        return array
    if array.shape == (column_count,) or (column_count == 1 and array.ndim < 2):
        return array.reshape(-1, column_count)
    raise ValueError(f"x must have the shape (n, {column_count}); got {array.shape}.")


def to_labels(y: Any, x: Any, row_count: int) -> np.ndarray:
    """Return `(row_count,)` labels, in `x`'s order if `y`'s pandas index is a permutation of it."""
    if isinstance(x, pd.DataFrame) and isinstance(y, pd.Series | pd.DataFrame):
        is_permutation = len(y) == row_count and y.index.is_unique and set(y.index) == set(x.index)
        if is_permutation:
            y = y.loc[x.index]
    labels = np.atleast_1d(to_finite_array(y, "y"))
    if labels.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(
            f"y must have one value for each of x's {row_count} rows; got shape {labels.shape}."
        )
    return labels.ravel()
