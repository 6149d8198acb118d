"""A finite input domain: a pool of rows, read in chunks and never copied as a whole."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import skew

from kendo_tune.active.validation import MAX_COLUMNS, to_finite_array, to_rows

MAX_CATEGORIES = 100  # distinct values of a non-numeric column
_CHUNK_CELL_COUNT = 2**20  # cells hashed at a time; bounds the peak memory
_SKEW_SAMPLE_SIZE = 10_000  # rows used to estimate a column's skewness
# A positive column is log-scaled if both its max / min ratio and its skewness exceed these.
_LOG_SCALE_RATIO, _LOG_SCALE_SKEW = 10, 1


class Pool:
    """Rows that can each be labelled once. A candidate is a row index."""

    def __init__(self, pool: Any) -> None:
        self._is_dataframe = isinstance(pool, pd.DataFrame)
        self._source = pool if self._is_dataframe else np.asarray(pool)
        shape = self._source.shape
        if len(shape) != 2 or not shape[0] or not 0 < shape[1] <= MAX_COLUMNS:
            raise ValueError(
                f"pool must have the shape (n, d), with n above 0 and d up to {MAX_COLUMNS}; "
                f"got {shape}."
            )
        self._frame = pd.DataFrame(self._source, copy=False)
        if not self._frame.columns.is_unique:
            raise ValueError(f"pool has duplicate column names: {list(self._frame.columns)}.")
        row_count, self.column_count = shape
        self._encoders = [
            _build_encoder(column, allow_categories=self._is_dataframe)
            for _, column in self._frame.items()
        ]
        self.unordered_columns = np.concatenate([encoder.unordered for encoder in self._encoders])
        step = _CHUNK_CELL_COUNT // self.column_count
        chunks = (self._frame.iloc[start : start + step] for start in range(0, row_count, step))
        # Duplicate rows have the same hash; only the first occurrence is a candidate.
        hashes = np.concatenate([self._hash_rows(chunk) for chunk in chunks])
        self._sorted_hashes, self._first_indices = np.unique(hashes, return_index=True)
        self._is_available = np.zeros(row_count, bool)
        self._is_available[self._first_indices] = True

    def parse_rows(self, x: Any) -> pd.DataFrame:
        """Return `x` with the pool's columns, matched by name if both have column names."""
        names = self._frame.columns
        if self._is_dataframe and isinstance(x, pd.Series) and names.isin(x.index).all():
            x = x.to_frame().T
        if not (self._is_dataframe and isinstance(x, pd.DataFrame)):
            array = np.asarray(x, dtype=object if self.unordered_columns.any() else None)
            return pd.DataFrame(to_rows(array, self.column_count), columns=names, copy=False)
        if missing := [name for name in names if name not in x.columns]:
            raise ValueError(f"x is missing the pool's columns {missing}.")
        return x[names]

    def encode_rows(self, rows: pd.DataFrame, first_row: int = 0) -> np.ndarray:
        pairs = zip(self._encoders, self._parse_columns(rows, first_row), strict=True)
        return np.column_stack([encoder.encode_values(values) for encoder, values in pairs])

    def _parse_columns(self, rows: pd.DataFrame, first_row: int = 0) -> list[np.ndarray]:
        pairs = zip(self._encoders, rows.items(), strict=True)
        return [encoder.parse_column(column, first_row) for encoder, (_, column) in pairs]

    def _hash_rows(self, rows: pd.DataFrame) -> np.ndarray:
        values = pd.DataFrame(dict(enumerate(self._parse_columns(rows))), copy=False)
        return pd.util.hash_pandas_object(values, index=False).to_numpy()

    def sample_candidates(
        self, count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of at most `count` available rows, and their features."""
        available = np.flatnonzero(self._is_available)
        indices = rng.choice(available, min(count, len(available)), replace=False)
        return indices, self.encode_rows(self._frame.iloc[indices])

    def exclude_candidates(self, indices: np.ndarray) -> None:
        self._is_available[indices] = False

    def exclude_rows(self, rows: pd.DataFrame) -> None:
        """Remove every row that equals one of `rows` from the candidates."""
        hashes = self._hash_rows(rows)
        indices = np.searchsorted(self._sorted_hashes, hashes)
        indices = indices.clip(max=len(self._sorted_hashes) - 1)
        matches = indices[self._sorted_hashes[indices] == hashes]
        self.exclude_candidates(self._first_indices[matches])

    def get_rows(self, indices: np.ndarray) -> Any:
        """Return rows in the pool's own type: an array or a DataFrame."""
        return self._source.take(indices, axis=0)


class _NumericEncoder:
    """Min-max scaling, after a log-like transform if the column is positive and right-skewed."""

    unordered = np.array([False])

    def __init__(self, column: pd.Series) -> None:
        self._name = f"Column {column.name!r}"
        values = self.parse_column(column, 0)
        low, high = values.min(), values.max()
        sample = values[:: 1 + len(values) // _SKEW_SAMPLE_SIZE]
        has_wide_range = low > 0 and high > _LOG_SCALE_RATIO * low and np.ptp(sample) > 0
        is_skewed = has_wide_range and skew(sample / high) > _LOG_SCALE_SKEW
        self._arcsinh_scale = low if is_skewed else None
        self._low, transformed_high = self._transform_values(np.array([low, high]))
        self._range = (transformed_high - self._low) or 1.0

    def _transform_values(self, values: np.ndarray) -> np.ndarray:
        # Unlike log, arcsinh is defined for the zero or negative values that a query may have.
        return values if self._arcsinh_scale is None else np.arcsinh(values / self._arcsinh_scale)

    def parse_column(self, column: pd.Series, first_row: int) -> np.ndarray:
        # Adding zero turns -0.0 into 0.0, so that both have the same hash.
        return to_finite_array(column, self._name, first_row) + 0.0

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        return (self._transform_values(values) - self._low) / self._range


class _CategoricalEncoder:
    """One-hot encoding, scaled so that any two categories are at distance 1."""

    def __init__(self, column: pd.Series) -> None:
        categories = list(column.dropna().unique()[: MAX_CATEGORIES + 1])
        if len(categories) > MAX_CATEGORIES:
            raise ValueError(
                f"Column {column.name!r} is not numeric, and has more than {MAX_CATEGORIES} "
                f"values, such as {categories[0]!r}. Convert it, drop it, or make it the index."
            )
        if column.isna().any():
            raise ValueError(
                f"Column {column.name!r} has a missing value in row {column.isna().argmax()}."
            )
        self._categories = pd.Index(categories, dtype=object)
        self.unordered = np.ones(len(self._categories), bool)

    def parse_column(self, column: pd.Series, first_row: int) -> np.ndarray:
        codes = self._categories.get_indexer(pd.Index(column, dtype=object))
        if (codes < 0).any():
            row = int(codes.argmin())
            raise ValueError(
                f"Column {column.name!r} has {column.iloc[row]!r} in row {first_row + row}, which "
                f"is not one of the pool's categories {list(self._categories)}."
            )
        return codes

    def encode_values(self, codes: np.ndarray) -> np.ndarray:
        return np.sqrt(0.5) * (codes[:, None] == np.arange(len(self._categories)))


def _build_encoder(
    column: pd.Series, *, allow_categories: bool
) -> _NumericEncoder | _CategoricalEncoder:
    if column.dtype == object:
        column = column.infer_objects()
    if allow_categories and not pd.api.types.is_numeric_dtype(column):
        return _CategoricalEncoder(column)
    return _NumericEncoder(column)
