"""Select a training subset of a large history, because an exact GP costs O(n³)."""

from __future__ import annotations

import numpy as np

from kendo_tune.trials.history import History

MAX_TRAINING_POINTS = 192
_CELL_SIZES = (0.02, 0.08, 0.25)  # side lengths of the grids, in the unit cube
_DENSE_RANK_COUNT = 1024  # ranks beyond this are strided, which bounds the cost of a selection


def select_training_rows(
    history: History, ranked_rows: np.ndarray, max_count: int = MAX_TRAINING_POINTS
) -> np.ndarray:
    """Return a sorted subset of `ranked_rows` (best first): the best, latest and a diverse rest.

    The best rows alone concentrate at one local optimum, so the subset also has the best row of
    each grid cell at several resolutions.
    """
    if len(ranked_rows) <= max_count:
        return np.sort(ranked_rows)
    quota = max_count // 8
    # The latest rows keep the search from revisiting regions that it has just evaluated.
    latest_rows = np.sort(ranked_rows)[len(ranked_rows) - 2 * quota :]
    selected = np.union1d(ranked_rows[:quota], latest_rows)
    stride = 1 + len(ranked_rows) // _DENSE_RANK_COUNT
    candidates = np.append(ranked_rows[:_DENSE_RANK_COUNT], ranked_rows[_DENSE_RANK_COUNT::stride])
    unit = np.nan_to_num(history.space.encoding.to_unit(history["point"][candidates])).clip(-1, 2)
    # Irrational weights map each cell's integer coordinates to a distinct hash.
    hash_weights = np.sqrt(np.pi + np.arange(unit.shape[1]))
    for cell_size in _CELL_SIZES:
        _, first_indices = np.unique(np.floor(unit / cell_size) @ hash_weights, return_index=True)
        best_per_cell = candidates[np.sort(first_indices)]
        selected = np.append(selected, _exclude_rows(best_per_cell, selected)[:quota])
    remaining = _exclude_rows(candidates, selected)
    evenly_spaced = np.linspace(0, len(remaining) - 1, max_count - len(selected)).astype(int)
    return np.union1d(selected, remaining[evenly_spaced])


def select_farthest_points(x: np.ndarray, max_count: int, leading_count: int) -> np.ndarray:
    """Return row indices of `x`: the first `leading_count`, then by farthest-point sampling."""
    if len(x) <= max_count:
        return np.arange(len(x))
    selected = []
    squared_distances, squared_norms = np.full(len(x), np.inf), np.square(x).sum(1)
    for step in range(max_count):
        row = step if step < leading_count else int(squared_distances.argmax())
        selected.append(row)
        to_row = squared_norms + squared_norms[row] - 2 * x @ x[row]
        squared_distances = np.minimum(squared_distances, to_row)
        squared_distances[row] = -np.inf
    return np.array(selected)


def _exclude_rows(rows: np.ndarray, excluded: np.ndarray) -> np.ndarray:
    return rows[~np.isin(rows, excluded)]
