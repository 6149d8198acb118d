"""Detection of extreme scores, such as a diverged loss or a fixed penalty value."""

from __future__ import annotations

import numpy as np


def is_outlier(
    scores: np.ndarray, best_score: float, typical_gap: np.ndarray | float, ratio: float
) -> np.ndarray:
    """Return a mask of the `scores` that are more than `ratio` typical gaps below `best_score`."""
    return scores < best_score - ratio * typical_gap
