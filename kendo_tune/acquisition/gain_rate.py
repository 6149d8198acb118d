"""Expected gain per unit of training, for a trial that can be stopped part of the way.

A *plan* trains to an intermediate report, and goes on to the end only if the forecast there
exceeds a threshold. A trial's priority is the best ratio of expected gain to expected cost over
all plans: a two-stage form of the Gittins index. Arrays are NumPy, with q trials and K objectives.
"""

from __future__ import annotations

import math

import numpy as np
from scipy.special import ndtr

from kendo_tune.acquisition.improvement import partition_nondominated_region

# Quadrature over the standardised change of the forecast, best first. A plan's threshold keeps a
# prefix of the nodes, which are dense in the upper tail, where unlikely trials have their gain.
_NODES = np.array([4.5, 3.7, 3.1, 2.6, 2.15, 1.75, 1.35, 0.95, 0.5, 0.0, -0.65, -1.6])
_CONTINUATION_PROBABILITIES = np.append(ndtr(-(_NODES[1:] + _NODES[:-1]) / 2), 1)
_NODE_WEIGHTS = np.diff(_CONTINUATION_PROBABILITIES, prepend=0)
_MAX_EXPLAINED_VARIANCE = 0.9999
_Z_RANGE = (-12, 12)  # of the margin in a plan's gain; the best plan does not change beyond it
_MIN_Z = -35  # the normal density underflows soon below it
_COST_EXPONENT = 0.93  # below 1, since models overrate what very short stages reveal
_MAX_SCORE = 100.0  # stands for an infinite corner; scores are standardised
_TIE_TOLERANCE = 1e-4  # a known score that only equals one on the front does not beat it
_TINY = 1e-300


def compute_expected_excess(z: np.ndarray) -> np.ndarray:
    """Return E[max(z + ε, 0)] for a standard normal ε."""
    z = np.maximum(z, _MIN_Z)
    return z * ndtr(z) + np.exp(-z * z / 2) / math.sqrt(2 * math.pi)


class FrontGain:
    """The hypervolume that a final score adds to an `(n, K)` front; for K = 1, its improvement.

    Args:
        tilts: `(K,)`. Volume at the score y counts with the weight `exp(tilts · y)`.
    """

    def __init__(self, front: np.ndarray, reference: np.ndarray, tilts: np.ndarray) -> None:
        self._front, self._reference, self._tilts = front, reference, tilts
        corners = np.stack(partition_nondominated_region(front, reference))
        self._corners = np.minimum(corners, _MAX_SCORE)[:, :, None]  # (2, boxes, 1, K)

    def compute_log_gain(self, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
        """Return the `(q,)` log expected gain of independent `(q, K)` Gaussians."""
        volumes = np.ones((self._corners.shape[1], len(mean)))
        for k, tilt in enumerate(self._tilts):
            corners, m, s = self._corners[..., k], mean[:, k], std[:, k]
            z = (m - corners) / s
            if tilt:  # E[max(exp(tilt y) - exp(tilt corner), 0)] / tilt
                excess = np.exp(tilt * m + (tilt * s) ** 2 / 2) * ndtr(z + tilt * s)
                excess = (excess - np.exp(tilt * corners) * ndtr(z)) / tilt
            else:
                excess = s * compute_expected_excess(z)
            volumes *= excess[0] - excess[1]
        return np.log(np.maximum(volumes.sum(0), _TINY))

    def compute_margin(self, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
        """Return the `(q,)` distance, in standard deviations, by which `mean` beats the front."""
        excess = mean - self._front[:, None]
        excess[abs(excess) < _TIE_TOLERANCE] = -_TIE_TOLERANCE
        over_front = (excess / std).max(2).min(0, initial=np.inf)
        return np.minimum(over_front, ((mean - self._reference) / std).min(1))


def compute_log_rate_factor(
    margin: np.ndarray, explained: np.ndarray, stage_cost: np.ndarray, final_cost: np.ndarray
) -> np.ndarray:
    """Return the `(q,)` log of the best plan's gain per cost, over the full training's gain.

    Args:
        margin: `(q,)` from `FrontGain.compute_margin`.
        explained: `(q, J)` share of the final score's variance that each of J reports explains.
        stage_cost: `(q, J)` cost of reaching that report.
        final_cost: `(q, J)` cost from that report to the end.
    """
    z = margin.clip(*_Z_RANGE)
    explained = explained.clip(0, _MAX_EXPLAINED_VARIANCE)[..., None]
    forecast, residual_std = z[:, None, None] + np.sqrt(explained) * _NODES, np.sqrt(1 - explained)
    gain = (_NODE_WEIGHTS * residual_std * compute_expected_excess(forecast / residual_std)).cumsum(
        2
    )
    cost = stage_cost[..., None] + _CONTINUATION_PROBABILITIES * final_cost[..., None]
    rate = (gain / cost**_COST_EXPONENT).max((1, 2)) / compute_expected_excess(z)
    return np.log(np.maximum(rate, _TINY))
