"""Gradient-free local search, which evaluates an acquisition function at valid configs only."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

# Maps centres, a maximum count and (minimum, maximum) distances to points near the centres.
NeighbourSampler = Callable[[np.ndarray, int, tuple[float, float]], np.ndarray]
_ELITE_COUNT = 4  # the best candidates, kept as the centres of the next round


def maximise_acquisition(
    acquisition: Callable[[np.ndarray], np.ndarray],
    candidates: np.ndarray,
    sample_neighbours: NeighbourSampler,
    samples_per_round: int,
    radii: Sequence[float] = (0.5, 0.15, 0.04),
) -> np.ndarray:
    """Return the best point after one round of sampling around the best candidates per radius.

    Args:
        radii: The maximum distance from a centre in each round, in the unit cube.
    """
    values = acquisition(candidates)
    for radius in radii:
        elite = np.argsort(-values, kind="stable")[:_ELITE_COUNT]
        candidates, values = candidates[elite], values[elite]
        neighbours = sample_neighbours(candidates, samples_per_round, (radius / 8, radius))
        if len(neighbours):
            candidates = np.concatenate([candidates, neighbours])
            values = np.concatenate([values, acquisition(neighbours)])
    if np.isnan(values).any():
        raise FloatingPointError("The acquisition function returned NaN for a candidate.")
    return candidates[values.argmax()]
